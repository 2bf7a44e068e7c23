"""`gg.audit_step` on one device: the forms of a step, each kind of fault, and what is deliberate."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same, blames, further, import_nnx

import gradguard as gg

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.normal(size=(8, 16)))
PARAMS = {"w": np.float32(RANDOM.normal(size=(16, 4)) / 4), "v": np.float32(RANDOM.normal(size=4))}
SGD = optax.sgd(0.05)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"]) @ params["v"] - x[:, 0]) ** 2)


def audit(loss_and_grads, optimizer=SGD, batch=X, **options):
    def step(params, opt_state, x):
        value, grads = loss_and_grads(params, x)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return gg.audit_step(step, **options)(PARAMS, optimizer.init(PARAMS), batch)


def outcome(report, name):
    return next(check for check in report.checks if check.name == name)


def assert_passes(report, *names):
    assert not report.findings, report
    assert {outcome(report, name).status for name in names or ["loss_slope"]} == {"passed"}, report


def only_finding(report, check, severity="error"):
    assert [(each.details["check"], each.severity) for each in report.findings] == [(check, severity)], report
    return report.findings[0]


def microbatches(divisor):
    def loss_and_grads(params, x):
        values, grads = jax.lax.map(lambda part: jax.value_and_grad(loss)(params, part), x.reshape(4, 2, -1))
        return values.mean(), jax.tree.map(lambda g: g.sum(0) / divisor, grads)  # culprit

    return loss_and_grads


def plain_step(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), value


def test_donated_arguments_are_unharmed_and_nothing_is_printed(capsys):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, x):
        jax.debug.print("a step")
        return plain_step(params, x)

    arguments = jax.tree.map(jnp.asarray, (PARAMS, X))
    report = gg.audit_step(step)(*arguments)
    assert_passes(report, "loss_slope", "batch_split", "frozen_leaves")
    assert "no random numbers" in outcome(report, "key_reuse").note and outcome(report, "replicas").status == "skipped"
    assert_same(arguments, (PARAMS, X))
    jax.effects_barrier()
    assert not capsys.readouterr().out


def reads_its_loss(params, x):
    params, value = jax.jit(plain_step)(params, x)
    assert float(value) > 0
    return params, value


def returns_metrics(params, x):
    params, value = plain_step(params, x)
    return params, {"norm": optax.tree.norm(params), "loss": value}


def test_an_argument_that_looks_like_a_result_is_not_state():
    def step(w, x):
        def loss(w):
            restored = x @ w @ w.T
            return jnp.mean((restored - x) ** 2), restored

        (value, restored), grad = jax.value_and_grad(loss, has_aux=True)(w)
        return w - 0.05 * grad, value, restored

    assert_passes(gg.audit_step(step)(PARAMS["w"], X), "batch_split", "loss_slope")


@pytest.mark.parametrize("step", [reads_its_loss, further(returns_metrics), further(gg.watch(jax.jit(plain_step)))])
def test_forms_of_a_step(step):
    assert_passes(gg.audit_step(step)(PARAMS, x=X))


@pytest.mark.parametrize("factor", [further(1), 3])
def test_an_nnx_model_is_left_as_it_was(factor):
    nnx = import_nnx()
    model = nnx.Linear(16, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, jax.tree.map(lambda g: factor * g, grads))  # culprit
        return value

    before = jax.tree.map(np.array, nnx.state((model, optimizer)))
    report = gg.audit_step(step)(model, optimizer, X)
    assert_same(nnx.state((model, optimizer)), before)
    assert [(each.details["factor"], blames(each)) for each in report.findings] == [(3, True)] * (factor != 1)
    assert outcome(report, "frozen_leaves").status == "passed"


def test_an_nnx_object_in_a_closure_is_refused():
    nnx = import_nnx()
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="isn't among its arguments"):
        gg.audit_step(lambda params, x: plain_step(params, norm(x)))(PARAMS, X)
    assert not norm.mean[...].any()


@pytest.mark.matrix
def test_an_equinox_model():
    model, optimizer = eqx.nn.MLP(16, 1, 4, 1, key=jax.random.key(0)), optax.adam(1e-2)

    @eqx.filter_jit(donate="all")
    def step(model, opt_state, x):
        value, grads = eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)
        updates, opt_state = optimizer.update(grads, opt_state)
        return value, eqx.apply_updates(model, updates), opt_state

    assert_passes(gg.audit_step(step)(model, optimizer.init(eqx.filter(model, eqx.is_array)), X))


@pytest.mark.parametrize(("divisor", "words"), [(1, "is 4 times"), further(16, "is 1/4 of")])
def test_microbatches_that_are_not_averaged(divisor, words):
    finding = only_finding(audit(microbatches(divisor)), "loss_slope")
    assert blames(finding) and finding.details["factor"] == 4 / divisor
    assert words in finding.cause and "4 is the number of microbatches" in finding.cause


def overwritten(params, x):
    total = 0.0
    for part in x.reshape(2, 4, -1):
        value, grads = jax.value_and_grad(loss)(params, part)  # culprit
        total += value / 2
    return total, grads


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), lambda y, g: (g * (1 - y),))


def wrong_rule(params, x):
    def loss(params):
        hidden = squash(x @ params["w"])  # culprit
        return jnp.mean((hidden @ params["v"] - x[:, 0]) ** 2)

    return jax.value_and_grad(loss)(params)


def scale_left_in(params, x):
    value, grads = jax.value_and_grad(lambda params: 1024 * loss(params, x))(params)
    return value / 1024, {"w": grads["w"] / 1024, "v": grads["v"]}


def test_a_wrong_rule():
    finding = only_finding(audit(wrong_rule), "loss_slope")
    assert blames(finding) and finding.leaves == ["params['w']"] and "custom derivative" in finding.cause


@pytest.mark.matrix
def test_an_overwritten_gradient_and_a_loss_scale():
    finding = only_finding(audit(overwritten), "loss_slope")
    assert blames(finding) and "never used" in finding.cause
    finding = only_finding(audit(scale_left_in), "loss_slope")
    assert finding.leaves == ["params['v']"] and "1024 is the loss's scale" in finding.cause


def with_a_target(params, x):
    return jax.value_and_grad(lambda p: loss(p | {"v": jax.lax.stop_gradient(p["v"])}, x) + jnp.sum(p["v"] ** 2))(
        params
    )


def clipped_by_hand(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return value, jax.tree.map(lambda g: g * jnp.minimum(1, 0.01 / optax.tree.norm(grads)), grads)


def returns_the_root(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jnp.sqrt(value), grads


@pytest.mark.parametrize(
    ("loss_and_grads", "optimizer"),
    [
        (with_a_target, optax.adamw(optax.warmup_constant_schedule(0, 1e-2, 100))),
        further(microbatches(4), optax.chain(optax.clip_by_global_norm(0.01), optax.lion(1e-3))),
        further(clipped_by_hand, SGD),
        further(returns_the_root, SGD),
        further(jax.value_and_grad(loss), optax.MultiSteps(SGD, 4)),
        further(gg.checked_value_and_grad(loss), gg.guard(optax.adam(1e-2))),
    ],
)
def test_what_is_deliberate_gets_no_finding(loss_and_grads, optimizer):
    assert_passes(audit(loss_and_grads, optimizer), "loss_slope", "frozen_leaves")


def test_a_mean_of_means_needs_unequal_counts():
    def loss_and_grads(params, batch):
        def masked(params, part):
            errors = (jnp.tanh(part["x"] @ params["w"]) @ params["v"]) ** 2
            return jnp.sum(errors * part["mask"]) / part["mask"].sum()  # culprit

        halves = jax.tree.map(lambda a: a.reshape(2, 4, *a.shape[1:]), batch)
        return jax.tree.map(lambda a: a.mean(0), jax.vmap(jax.value_and_grad(masked), (None, 0))(params, halves))

    mask = np.float32([1, 0, 0, 0, 1, 1, 1, 1])
    finding = only_finding(audit(loss_and_grads, batch={"x": X, "mask": mask}), "batch_split")
    assert blames(finding) and "from 1 to 4" in finding.cause and finding.details["gap"] > 0.1
    assert_passes(audit(loss_and_grads, batch={"x": X, "mask": np.ones(8, np.float32)}), "batch_split")


@pytest.mark.matrix
def test_statistics_of_a_microbatch_are_a_warning():
    def loss_and_grads(params, x):
        centred = lambda params, part: loss(params, part - part.mean(0))
        return jax.tree.map(lambda a: a.mean(0), jax.vmap(jax.value_and_grad(centred), (None, 0))(params, x))

    report = audit(lambda params, x: loss_and_grads(params, x.reshape(2, 4, -1)))
    assert report.ok and "other microbatches" in only_finding(report, "batch_split", "warning").cause


def with_dropout(key_of_step, key_of_part):
    def dropped(params, part, key):
        return loss(params, part * jax.random.bernoulli(key, 0.8, part.shape))

    def step(params, key, count, x):
        step_key, grads, total = key_of_step(key, count), jax.tree.map(jnp.zeros_like, params), 0.0
        for i, part in enumerate(x.reshape(2, 4, -1)):
            value, more = jax.value_and_grad(dropped)(params, part, key_of_part(step_key, i))
            total, grads = total + value / 2, jax.tree.map(lambda a, b: a + b / 2, grads, more)
        return optax.apply_updates(params, SGD.update(grads, SGD.init(params))[0]), key, count + 1, total

    others = ["replicas", "batch_split", "loss_slope", "frozen_leaves"]
    return gg.audit_step(jax.jit(step), skip=others)(PARAMS, jax.random.key(0), jnp.array(0), X)


@pytest.mark.parametrize(
    ("key_of_step", "key_of_part", "words"),
    [
        (lambda key, _: key, jax.random.fold_in, "at every step"),
        further(jax.random.fold_in, lambda key, _: key, "for 2 microbatches"),
    ],
)
def test_a_repeated_key(key_of_step, key_of_part, words):
    assert words in only_finding(with_dropout(key_of_step, key_of_part), "key_reuse").cause


def test_fresh_keys_pass_and_a_skipped_check_says_so():
    report = with_dropout(jax.random.fold_in, jax.random.fold_in)
    assert_passes(report, "key_reuse")
    assert outcome(report, "key_reuse").note == "no draw is repeated within the step or in the next"
    assert outcome(report, "loss_slope") == gg.Outcome("loss_slope", gg.OutcomeStatus.SKIPPED, "on request")


@pytest.mark.matrix
def test_a_frozen_leaf_can_be_declared_and_a_late_one_is_not_frozen():
    with_rate = lambda rate: optax.multi_transform({"w": SGD, "v": optax.sgd(rate)}, {"w": "w", "v": "v"})
    finding = only_finding(audit(jax.value_and_grad(loss), with_rate(0.0)), "frozen_leaves", "warning")
    assert (finding.kind, finding.leaves) == ("frozen", ["params['v']"])
    assert_passes(audit(jax.value_and_grad(loss), with_rate(0.0), frozen=["params['v']"]), "frozen_leaves")
    assert_passes(audit(jax.value_and_grad(loss), with_rate(lambda count: 0.1 * (count > 5000))), "frozen_leaves")


def test_a_step_without_a_loss_is_not_passed_for_its_slope():
    report = gg.audit_step(lambda params, x: plain_step(params, x)[0])(PARAMS, X)
    assert outcome(report, "loss_slope").status == "skipped" and "loss=" in outcome(report, "loss_slope").note


def test_a_step_that_is_not_finite_gets_its_line():
    def step(w, x):
        value, grad = jax.value_and_grad(lambda w: jnp.sum(jnp.sqrt(w * x)))(w)  # culprit
        return w - 0.1 * grad, value

    report = gg.audit_step(step)(jnp.ones(3), jnp.arange(4.0)[:, None])
    (finding,) = report.findings
    assert finding.kind == "nonfinite" and blames(finding)
    assert {check.status for check in report.checks} == {"skipped"}


@pytest.mark.parametrize(
    ("program", "error", "words"),
    [
        (lambda: gg.audit_step(loss)(PARAMS, X), TypeError, "no state to audit"),
        (lambda: gg.audit_step(plain_step, skip=["slope"]), ValueError, "no check named slope"),
        (lambda: gg.audit_step(plain_step, loss="loss"), TypeError, "loss must be a function"),
        (lambda: jax.jit(gg.audit_step(plain_step))(PARAMS, X), TypeError, "concrete arrays"),
        (lambda: gg.audit_step(jax.jit(plain_step).lower(PARAMS, X).compile())(PARAMS, X), TypeError, "ahead of time"),
    ],
)
def test_bad_input(program, error, words):
    with pytest.raises(error, match=words):
        program()
