"""`gg.compare(fun)`: a function against itself, as JAX may run it in other ways."""

import itertools
import threading

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import blames, import_nnx, pytest_on_devices

import gradguard as gg
from gradguard._compare.itself import compare, eager
from gradguard._compare.itself.search import fewest

matrix = pytest.mark.matrix
X = np.array([0.3, 1.3, 2.3, 3.3], np.float32)
CHECKS = ["jit", "vmap", "remat", "sharding", "matmul_precision"]


def itself(fun, *args, argnums: int | None = 0, has_aux=False, **kwargs):
    report = gg.compare(fun, argnums=argnums, has_aux=has_aux)(*args, **kwargs)
    assert [check.name for check in report.checks] == CHECKS
    assert gg.Report.from_json(report.to_json()) == report
    print(report)  # shown if the test fails
    return report


def having(status, report):
    return [check.name for check in report.checks if check.status == status]


def note(report, name):
    return report.checks[CHECKS.index(name)].note


def only_finding(report, check, kind):
    assert having("failed", report) == [check]
    (finding,) = report.findings
    assert (finding.kind, finding.details["check"]) == (kind, check) and not report.ok
    return finding


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


# Healthy programs


def test_each_check_passes_with_its_gap_or_is_skipped_with_its_reason():
    report = itself(lambda w, x: jnp.sum(jnp.tanh(jnp.dot(x, w, precision="highest"))), normal(4), x=normal(3, 4))
    assert not report.findings and having("passed", report) == ["jit", "vmap", "remat"]
    assert "gap" in note(report, "jit") or "equal" in note(report, "jit")
    assert "one device" in note(report, "sharding") and "highest precision" in note(report, "matmul_precision")


def recurrent_loss(params, tokens, key, dtype):
    def step(h, x):
        h = jax.checkpoint(lambda h: jnp.tanh(h @ params["w"].astype(dtype) + x))(h)
        return h, h

    x = params["embedding"].astype(dtype)[tokens]
    x = x * jax.random.bernoulli(key, 0.9, x.shape)
    _, hs = lax.scan(step, jnp.zeros_like(x[0]), x)
    # A softmax ignores the shift, so its gradient is only noise.
    logits = (hs @ params["embedding"].T.astype(dtype)).astype(jnp.float32) + params["shift"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], -1).mean(), logits.argmax(-1)


@matrix
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_model_with_dropout_integers_and_a_scan_is_healthy(dtype):
    params = {"embedding": normal(11, 16), "w": 0.2 * normal(16, 16, seed=1), "shift": jnp.zeros(())}
    tokens = np.random.default_rng(0).integers(11, size=(5, 8))
    report = itself(recurrent_loss, params, tokens, jax.random.key(0), dtype, has_aux=True)
    assert not report.findings and having("passed", report) == ["jit", "vmap", "remat"]


@matrix
def test_an_equinox_model_is_healthy():
    import equinox as eqx

    @eqx.filter_jit
    def loss(model, x, key):
        return jnp.mean(eqx.nn.Dropout(0.2)(jax.vmap(model)(x), key=key) ** 2)

    report = itself(loss, eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0)), normal(5, 4), jax.random.PRNGKey(1))
    assert not report.findings and having("passed", report) == ["jit", "vmap", "remat"]


@matrix
@pytest.mark.parametrize("argnums", [0, None])
def test_an_nnx_model_is_healthy_and_keeps_its_state(argnums):
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))
    before = jax.tree.leaves(nnx.state(model))
    report = itself(lambda model, x: jnp.mean(jnp.sin(model(x))), model, normal(6, 4), argnums=argnums)
    assert not report.findings and having("passed", report)[:2] == ["jit", "vmap"]
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


@matrix
def test_adam_on_a_gradient_that_is_only_noise_is_healthy():
    import optax

    optimizer = optax.adam(1e-2)

    def step(params, state, x):
        loss = lambda p: -jax.nn.log_softmax(x @ p["w"] + p["shift"])[:, 0].mean()
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = {"w": normal(4, 7), "shift": jnp.zeros((6, 1))}
    assert not itself(step, params, optimizer.init(params), normal(6, 4, seed=1), argnums=None).findings


def test_donated_arguments_survive_and_any_results_are_compared():
    x = jnp.asarray(X)
    report = itself(jax.jit(lambda x: {"next": x + 1, "best": x.argmax()}, donate_argnums=0), x, argnums=None)
    assert having("passed", report) == ["jit", "vmap"] and not x.is_deleted()
    assert "argnums=None" in note(report, "remat") and "no matrix product" in note(report, "matmul_precision")


@matrix
def test_a_cond_that_guards_a_root_is_healthy_under_vmap():
    """It becomes a `select`, but JAX stops the gradient of the branch that is not taken."""
    report = itself(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.sin, x), -1.0)
    assert not report.findings and "vmap" in having("passed", report)


def test_a_long_loop_stays_compiled_and_the_note_says_so(monkeypatch):
    monkeypatch.setattr(eager, "MAX_EAGER_OPERATIONS", 10)
    report = itself(jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: jnp.cos(x), x)), X, argnums=None)
    assert "jit" in having("passed", report) and "loop" in note(report, "jit")


def test_a_nan_that_both_runs_have_is_mentioned():
    report = itself(jnp.log, X - 1, argnums=None)
    assert not report.findings and "NaN" in note(report, "jit")


def test_numpy_arguments_are_not_written_to():
    def loss(w, scale):
        scale *= 2
        return jnp.sum(w * scale)

    scale = X.copy()
    assert not itself(loss, X, scale).findings and np.array_equal(scale, X)


def test_a_callback_in_a_custom_derivative_runs_only_in_the_eager_call():
    calls = []
    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(calls.append, g) or g,))
    assert not itself(lambda x: jnp.sin(logged(x)).sum(), X).findings
    jax.effects_barrier()
    assert len(calls) == 1


@matrix
def test_an_assertion_sees_only_the_given_values(caplog):
    import equinox as eqx

    report = itself(lambda x: eqx.error_if(x, x.max() > 1, "too large").sum(), jnp.ones(3))
    assert "vmap" in having("passed", report) and "pure_callback failed" not in caplog.text


# Checks that can't run


@pytest.mark.parametrize("fun", [lambda x: np.asarray(x).sum(), lambda x: jnp.log(-x)], ids=["numpy", "all NaN"])
def test_a_report_in_which_nothing_was_compared_is_not_ok(fun):
    report = itself(fun, jnp.asarray(X), argnums=None)
    assert having("skipped", report) == CHECKS and [finding.kind for finding in report.findings] == ["unverified"]
    assert not report.ok


@matrix
def test_a_result_that_is_only_noise_is_no_pass():
    noise = lambda x: x * x / 3 - x / 3 * x
    x = normal(64)
    if np.array_equal(jax.jit(noise)(x), noise(x)):
        pytest.skip("this compiler rounds as an eager run does")
    assert "jit" in having("skipped", itself(noise, x, argnums=None))
    report = itself(lambda x: (x + 1, noise(x)), x, argnums=None)
    assert "jit" in having("passed", report) and "no digit of output[1]" in note(report, "jit")


def test_python_control_flow_is_no_pass():
    report = itself(lambda x: x * 2 if x > 0 else x, jnp.float32(1))
    assert having("passed", report) == ["remat"] and "abstract" in note(report, "jit")


def test_a_callback_that_has_no_batching_rule_is_no_pass():
    report = itself(lambda x: jax.pure_callback(np.sin, x, x), jnp.asarray(X), argnums=None)
    assert having("passed", report) == ["jit"] and "can't be vmapped" in note(report, "vmap")


def test_a_side_effect_with_a_result_is_not_repeated():
    from jax.experimental import io_callback

    calls = []
    report = itself(lambda x: io_callback(lambda x: calls.append(x) or x, x, x), jnp.asarray(X), argnums=None)
    assert having("skipped", report) == CHECKS and not report.ok and not calls


def test_a_mutable_array_is_left_alone():
    total = jax.new_ref(jnp.zeros(4))

    def add(x):
        total[...] += x
        return total[...]

    assert having("skipped", itself(add, X, argnums=None)) == CHECKS and not total[...].any()


def test_checks_that_get_no_time_are_skipped(monkeypatch, settings):
    ended = threading.Event()
    monkeypatch.setitem(compare.CHECKS, "jit", lambda baseline: ended.wait(30) and ())
    settings(time_budget=0.3)
    report = itself(jnp.sum, X)
    ended.set()
    assert having("skipped", report) == CHECKS and not report.ok


def test_bad_calls_are_refused():
    with pytest.raises(TypeError, match="no array"):
        itself(lambda x: None, X, argnums=None)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: itself(jnp.sum, x))(X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.grad(lambda scale: itself(lambda x: jnp.sum(scale * x), X))(1.0)


# The compiler


def test_a_rewrite_that_overflows_names_its_pass_and_line():
    def pull(mass, distance):
        mass = jnp.abs(mass)
        force = mass / distance / distance  # culprit
        return force * 1e10

    if jax.jit(pull)(np.float32(1e30), np.float32(1e20)):
        pytest.skip("this XLA doesn't turn a / b / b into a / (b * b)")
    finding = only_finding(itself(pull, X * 1e30, jnp.asarray(X * 1e20), argnums=None), "jit", "inaccurate")
    assert finding.details["xla_passes"] == ["algsimp"] and blames(finding)
    assert "closer to the first value" in finding.cause


@matrix
def test_a_constant_that_is_added_and_taken_away():
    def rounded(x):
        return (x + 12582912.0) - 12582912.0  # culprit

    report = itself(rounded, jnp.asarray(X), argnums=None)
    if np.array_equal(jax.jit(rounded)(X), X.round()):  # newer XLA leaves it alone
        assert not report.findings
    else:
        finding = only_finding(report, "jit", "inaccurate")
        assert finding.details["xla_passes"] == ["algsimp"] and blames(finding)


@matrix
def test_a_compensated_sum_survives():
    def add(carry, x):
        total, lost = carry
        new = total + (x - lost)
        return (new, (new - total) - (x - lost)), None

    report = itself(lambda xs: lax.scan(add, (1e8, 0.0), xs)[0], jnp.abs(normal(50)), argnums=None)
    assert not report.findings and "jit" in having("passed", report)


def test_excess_precision_is_named():
    def quantise(x):
        x = jnp.tanh(x)
        shifted = x.astype(jnp.bfloat16) + 256  # culprit
        return shifted.astype(jnp.float32) - 256

    if jnp.array_equal(jax.jit(quantise)(X), quantise(X)):
        pytest.skip("this compiler rounds the sum to 16 bits")
    finding = only_finding(itself(quantise, jnp.asarray(X), argnums=None), "jit", "inaccurate")
    assert finding.details["xla_option"] == "xla_allow_excess_precision" and blames(finding)


@matrix
def test_a_nan_from_a_fused_multiply_add():
    def spread(a, b):
        variance = a * a - b * b  # culprit
        return jnp.sqrt(variance)

    x = normal(32)
    if not jnp.isnan(jax.jit(spread)(x, x)).any():
        pytest.skip("this compiler doesn't fuse a product and a sum. With XLA_FLAGS='' it may")
    report = itself(spread, x, x, argnums=None)
    finding = report.findings[0]
    assert finding.details["check"] == "jit" and finding.details["xla_passes"] == ["fusion"] and blames(finding)
    assert "nan under jit" in finding.cause.lower()


def test_the_search_gives_only_what_it_has_tested():
    assert fewest(range(20), lambda some: 13 in some) == [13]
    assert fewest(range(20), lambda some: {0, 19} <= set(some)) == [0, 19]
    assert fewest(range(20), lambda some: False) == fewest(range(20), lambda some: len(some) > 5) == []


# State outside JAX


def test_numpy_noise_inside_a_jit_is_found():
    rng = np.random.default_rng(0)

    @jax.jit
    def loss(x):
        x = x * 2
        x = x + 1e-5 * rng.normal(size=4)  # culprit
        return jnp.sum(x**2)

    assert blames(only_finding(itself(loss, X), "jit", "differs"))


@matrix
def test_a_python_counter_under_a_checkpoint_is_found():
    steps = itertools.count(1)

    @jax.checkpoint
    def block(x):
        return jnp.sin(x) / next(steps)  # culprit

    finding = only_finding(itself(lambda x: block(block(x)).sum(), X), "jit", "differs")
    assert blames(finding) and "jax.checkpoint" in finding.cause


def test_a_numpy_buffer_that_the_function_changes_is_not_put_down_to_xla():
    buffer = np.ones(4, np.float32)

    def loss(x):
        buffer[...] += 1
        return jnp.sum(x * buffer)  # culprit

    finding = only_finding(itself(loss, X), "jit", "differs")
    assert blames(finding) and "Python's state" in finding.title


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit], ids=["plain", "jit"])
def test_numpy_noise_in_a_custom_derivative_is_found(wrap):
    rng = np.random.default_rng(0)
    noisy = jax.custom_vjp(lambda x: x)
    noisy.defvjp(lambda x: (x, None), lambda _, g: (g * rng.random(),))
    report = itself(wrap(lambda x: jnp.sin(noisy(x)).sum()), X)  # culprit
    # Some versions of JAX keep the rule's own line, which then stands above that of its call.
    assert blames(only_finding(report, "jit", "differs"), depth=2) and not having("passed", report)


def test_an_impure_callback_is_repeated_by_remat():
    rng = np.random.default_rng(0)
    draw = lambda: rng.random(4, np.float32)

    @jax.checkpoint
    def loss(x):
        mask = jax.pure_callback(draw, jax.ShapeDtypeStruct((4,), np.float32))  # culprit
        return jnp.sum(x * mask)

    report = itself(loss, X)
    assert having("failed", report) == ["jit", "remat"] and not having("passed", report)
    assert len(report.findings) == 2 and all(map(blames, report.findings))


@matrix
def test_python_that_treats_tracers_differently_is_not_put_down_to_xla():
    report = itself(lambda x: x if isinstance(x, jax.core.Tracer) else 2 * x, jnp.asarray(X), argnums=None)
    assert "not the cause" in only_finding(report, "jit", "differs").cause


# Remat


@matrix
def test_a_residual_that_is_rounded_only_if_it_is_stored():
    @jax.custom_vjp
    def scale(w, shifted):
        return w

    scale.defvjp(lambda w, shifted: (w, shifted), lambda shifted, g: (g * (shifted.astype(jnp.float32) - 256), None))

    @jax.checkpoint
    def step(w, x):
        return scale(w, x.astype(jnp.bfloat16) + 256), None

    report = itself(lambda w, xs: lax.scan(step, w, xs)[0].sum(), jnp.ones(4), jnp.stack([X, X]) / 4 + 1)
    (finding,) = [finding for finding in report.findings if finding.details["check"] == "remat"]
    assert finding.kind == "inaccurate" and finding.details["xla_option"] == "xla_allow_excess_precision"


# vmap


centre = jax.custom_batching.custom_vmap(lambda x: x - x.mean())
centre.def_vmap(lambda size, batched, x: (x - x.mean(), True))


@matrix
@pytest.mark.parametrize("source", ["normalised", "integers", "key"])
def test_the_other_element_differs_whatever_the_arguments_are(source):
    prepare, x = {
        "normalised": (lambda x: x / jnp.linalg.norm(x), X),
        "integers": (lambda i: jnp.asarray(X)[i], jnp.arange(4)),
        "key": (lambda key: jax.random.uniform(key, (4,)), jax.random.key(0)),
    }[source]
    only_finding(itself(lambda x: centre(prepare(x)), x, argnums=None), "vmap", "differs")


def test_a_batch_of_equal_elements_is_mentioned():
    halve = lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
    assert "were the same" in note(itself(halve, X, argnums=None), "vmap")
    assert "were the same" in note(itself(jnp.exp, jnp.zeros(4), argnums=None), "vmap")
    assert "were the same" not in note(itself(jnp.exp, X, argnums=None), "vmap")


def test_a_batching_rule_that_mixes_the_elements_is_found():
    def model(x):
        x = jnp.cumsum(x)
        x = centre(x)  # culprit
        return jnp.sort(x)

    assert blames(only_finding(itself(model, X, argnums=None), "vmap", "differs"))


@matrix
def test_a_callback_that_is_batched_wrongly_is_found_in_a_scan():
    normalise = lambda x: x / np.max(x)

    def step(total, x):
        scale = jax.pure_callback(normalise, x, lax.stop_gradient(x), vmap_method="expand_dims")  # culprit
        return total + jnp.sum(scale * x), None

    report = itself(lambda xs: lax.scan(step, 0.0, xs)[0], jnp.abs(normal(3, 4)))
    assert blames(only_finding(report, "vmap", "differs"))


@matrix
def test_rbg_keys_are_found():
    def loss(x, key):
        keep = jax.random.bernoulli(key, 0.5, x.shape)  # culprit
        return jnp.sum(x * keep)

    finding = only_finding(itself(loss, normal(32), jax.random.key(0, impl="rbg")), "vmap", "differs")
    assert blames(finding) and "first key" in finding.cause


# Matrix products. A CPU rounds their operands, as an accelerator does by default, only if it is told to.


@pytest.fixture
def coarse_products():
    with jax.default_matmul_precision("F16_F16_F32"):
        try:
            jnp.matmul(jnp.eye(8), jnp.eye(8))
        except ValueError:
            pytest.skip("this JAX can't round a product's operands on a CPU")
        yield


def distances(x, w):
    x = x + 0.01 * jnp.tanh(x @ w)
    squares = jnp.sum(x * x, axis=1)
    inner = x @ x.T  # culprit
    return squares[:, None] + squares - 2 * inner


def test_a_product_that_needs_its_digits_is_found(coarse_products):
    report = itself(distances, normal(8, 16) + 100, normal(16, 16), argnums=None)
    assert blames(only_finding(report, "matmul_precision", "inaccurate"))


@matrix
def test_products_that_only_round_pass(coarse_products):
    report = itself(lambda *args: distances(*args).mean(), normal(8, 16), normal(16, 16))
    assert not report.findings and "gap" in note(report, "matmul_precision")


# Several devices. The last test runs the others in a process that has them.

on_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def mesh_of(kind):
    return jax.make_mesh((4,), ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),))


@on_devices
def test_devices_split_arguments_that_are_not_sharded():
    report = itself(lambda w, x: jnp.mean(jnp.tanh(x @ w)), normal(3), normal(8, 3))
    assert not report.findings and "on 4 devices" in note(report, "sharding")
    assert "first axis" in note(itself(jnp.sum, normal(3)), "sharding")


@on_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_agree_on_a_healthy_shard_map(kind):
    def shard(w, x):
        return lax.pmean(jnp.mean(jnp.tanh(x @ w) ** 2), "data")

    with jax.set_mesh(mesh_of(kind)):
        loss = jax.shard_map(shard, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        report = itself(loss, normal(3), jax.device_put(normal(8, 3), jax.P("data")))
    assert not report.findings and having("passed", report) == CHECKS[:4]


@on_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_devices_with_different_copies_of_a_result_are_found(kind):
    def step(w, x):
        options = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
        gradient = jax.shard_map(jax.grad(lambda w, x: jnp.mean((x @ w) ** 2)), **options)(w, x)  # culprit
        return w - 0.1 * gradient

    with jax.set_mesh(mesh_of(kind)):
        report = itself(step, normal(3), jax.device_put(normal(8, 3), jax.P("data")), argnums=None)
    finding = only_finding(report, "sharding", "differs")
    assert blames(finding) and "check_vma" in finding.cause


@on_devices
def test_devices_with_different_copies_are_explained_without_a_line():
    options = {"in_specs": jax.P("data"), "out_specs": jax.P(), "check_vma": False}
    report = itself(jax.shard_map(jnp.sum, mesh=mesh_of("Auto"), **options), normal(8))
    assert "check_vma" in only_finding(report, "sharding", "differs").cause


@on_devices
def test_devices_that_round_their_partial_sums_are_found():
    """Each shard's sum overflows float16 on its own, though the total is small."""
    x = jnp.repeat(jnp.float16([6e4, -6e4, 6e4, -5e4]), 2)

    def total(x):
        ones = jnp.ones_like(x)
        return x @ ones  # culprit

    assert blames(only_finding(itself(total, x, argnums=None), "sharding", "inaccurate"))


@pytest.mark.matrix
def test_in_a_process_with_several():
    assert "skipped" not in pytest_on_devices(4, __file__, "-k", "test_devices")
