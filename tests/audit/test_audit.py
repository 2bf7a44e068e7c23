import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import blames, further, import_nnx

import gradguard as gg
from gradguard._audit.audit import DETECTORS

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
KEYS = jax.random.split(jax.random.key(0), 6)
X, W = jax.random.normal(KEYS[0], (8, 4)), 0.3 * jax.random.normal(KEYS[1], (4, 3))
BATCH = {"x": X, "y": jnp.arange(8) % 3, "target": X[:, 0]}


def only(name, loss, model=W, batch=BATCH, **options):
    report = gg.audit(model, loss, batch, skip=DETECTORS.keys() - {name}, **options)
    assert {check.status for check in report.checks if check.name == name} != {"skipped"}, report
    return report.findings


def failed(report):
    return [check.name for check in report.checks if check.status == "failed"]


def reuse_in_a_loop(w, batch, key):
    return jax.lax.scan(lambda h, _: (h + jax.random.normal(key), None), (batch["x"] @ w).sum(), length=3)[0]  # culprit


def split_twice(w, batch, key):
    first = jax.random.normal(jax.random.split(key)[0])
    return first * w.sum() + jax.random.uniform(jax.random.split(key)[0])  # culprit


def proper_keys(w, batch, key):
    a, b, c = jax.random.split(key, 3)
    noise = jax.lax.scan(lambda h, i: (h + jax.random.normal(jax.random.fold_in(a, i)), None), 0.0, jnp.arange(3))[0]
    noise += jax.random.normal(jax.random.fold_in(c, 1)) + jax.random.normal(jax.random.fold_in(c, 2))
    return noise + jax.lax.cond(w.sum() > 0, lambda: jax.random.normal(b), lambda: jax.random.uniform(b))


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("shape_contract", lambda w, b: jnp.mean((b["x"] @ w[:, :1] - b["target"]) ** 2)),  # culprit
        ("shape_contract", lambda w, b: jnp.mean(cross_entropy(b["x"] @ w, b["y"]) * b["target"][:, None])),  # culprit
        ("double_softmax", lambda w, b: cross_entropy(jax.nn.softmax(b["x"] @ w), b["y"]).mean()),  # culprit
        ("double_softmax", lambda w, b: -jax.nn.log_softmax(jax.nn.softmax(b["x"] @ w))[:, 0].mean()),  # culprit
        ("key_reuse", reuse_in_a_loop),
        ("key_reuse", split_twice),
        ("hidden_nan", lambda w, b: jnp.nan_to_num(jnp.log(b["x"] @ w)).sum()),  # culprit
    ],
)
def test_a_lint_names_its_line(name, loss):
    (finding,) = only(name, loss)
    assert blames(finding)


def distances(w, batch):
    z = batch["x"] @ w
    return jnp.mean(jnp.sum(z**2, 1, keepdims=True) + jnp.sum(batch["x"] ** 2, 1) - 2 * z @ batch["x"][:, :3].T)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("shape_contract", distances),
        ("shape_contract", lambda w, b: (lambda s: jax.nn.relu(s[:, None] - s).mean())(b["x"] @ w[:, 0])),
        ("double_softmax", lambda w, b: -jnp.log(jax.nn.softmax(b["x"] @ w))[:, 0].mean()),
        ("key_reuse", proper_keys),
        ("hidden_nan", lambda w, b: jnp.nan_to_num(jnp.nan_to_num(jnp.log(b["x"])) @ w).sum()),
    ],
)
def test_a_lint_leaves_intended_code_alone(name, loss):
    assert not only(name, loss)


def test_leaks_between_examples_and_from_the_future():
    def mixing(w, batch):
        hidden = batch["x"] @ w
        return jax.nn.softmax(hidden, axis=0)  # culprit

    def peeking(w, batch):
        hidden = batch @ w
        return hidden + jnp.roll(hidden, -1, axis=1)  # culprit

    assert blames(*only("batch_independence", lambda w, b: mixing(w, b).sum(), evaluate=mixing))
    assert blames(
        *only("causality", lambda w, b: peeking(w, b).sum(), batch=X.reshape(2, 4, 4), evaluate=peeking, causal=True)
    )


@pytest.mark.slow
@pytest.mark.matrix
def test_a_flax_cnn_with_batch_normalisation_is_silent():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.norm = nnx.Conv(1, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.head = nnx.Linear(64, 3, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.gelu(self.norm(self.conv(x))).reshape(len(x), -1))

    model, batch = Net(nnx.Rngs(0)), (jax.random.normal(KEYS[2], (8, 4, 4, 1)), BATCH["y"])
    report = gg.audit(model, lambda m, b: cross_entropy(m(b[0]), b[1]).mean(), batch, logits=lambda m, b: m(b[0]))
    assert not report.findings, report
    assert not model.norm.mean[...].any()


@pytest.mark.matrix
def test_a_causal_transformer_is_silent():
    model = {name: 0.1 * jax.random.normal(key, (8, 8)) for name, key in zip("epqkv", KEYS)}

    def logits(m, tokens):
        x = m["e"][tokens[:, :-1]] + m["p"][:6]
        q, k, v = ((x @ m[name])[:, :, None] for name in "qkv")
        return (x + jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0]) @ m["e"].T

    tokens = jax.random.randint(KEYS[5], (4, 7), 0, 8)
    report = gg.audit(
        model,
        lambda m, t: cross_entropy(logits(m, t), t[:, 1:]).mean(),
        tokens,
        logits=logits,
        labels=tokens[:, 1:],
        causal=True,
    )
    assert not report.findings, report
    assert {check.name for check in report.checks if check.status == "skipped"} == {
        "eval_determinism",
        "replicas",
        "grad_accumulation",
        "frozen_leaves",
    }


@pytest.mark.slow
def test_regression_and_contrastive_models_are_silent_and_users_add_detectors():
    def contrastive(model, batch):
        a, b = (gg.safe_normalize(jax.vmap(model)(batch["x"] + shift)) for shift in (0, 0.1))
        return cross_entropy(5 * a @ b.T, jnp.arange(8)).mean()

    detectors = {
        "mine": lambda setup: f"loss {setup.call(setup.loss):.0f}",
        "other": lambda setup: setup.skip("not today"),
    }
    model = eqx.nn.MLP(4, 3, 8, 1, key=KEYS[3])
    report = gg.audit(
        model, lambda m, b: jnp.mean((jax.vmap(m)(b["x"])[:, 0] - b["target"]) ** 2), BATCH, detectors=detectors
    )
    assert failed(report) == ["mine"] and report.checks[-1].note == "not today"
    assert gg.Report.from_json(report.to_json()) == report
    assert not failed(gg.audit(model, contrastive, BATCH, skip="correct_gradients"))
    with pytest.raises(ValueError, match="no check named"):
        gg.audit(model, contrastive, BATCH, skip=["typo"])


@pytest.mark.slow
@pytest.mark.parametrize("logits_use_averages", [False, True])
def test_stale_batch_statistics_dont_hide_a_fit(logits_use_averages):
    def forward(model, batch, with_averages):
        hidden = batch["x"] @ model["first"]
        mean, std = (model["mean"], model["std"]) if with_averages else (hidden.mean(0), hidden.std(0))
        return jax.nn.relu((hidden - mean) / std) @ model["last"]

    first, last = jax.random.normal(KEYS[2], (4, 32)) / 9, jax.random.normal(KEYS[3], (32, 3)) / 9
    options = {
        "model": {"first": first, "last": last, "mean": jnp.zeros(32), "std": jnp.ones(32)},
        "batch": BATCH | {"x": X / 4 + 1},
        "logits": lambda model, batch: forward(model, batch, logits_use_averages),
        "evaluate": lambda model, batch: forward(model, batch, True),
    }
    loss = lambda model, batch: cross_entropy(forward(model, batch, False), batch["y"]).mean()
    assert only("overfit_one_batch", loss, **options) == []


def logits_of(w, batch):
    return batch["x"] @ w


def mean_loss(w, batch):
    return cross_entropy(logits_of(w, batch), batch["y"]).mean()


@pytest.mark.parametrize("name", ["init_loss", "logit_grad_scale"])
def test_a_sum_in_place_of_a_mean(name):
    assert only(name, lambda w, b: 8 * mean_loss(w, b), logits=logits_of)
    assert not only(name, mean_loss, logits=logits_of)


def test_noise_in_evaluation():
    noisy = lambda w, b, key: logits_of(w, b) + jax.random.normal(key, (8, 3))
    assert only("eval_determinism", mean_loss, evaluate=noisy)[0].title == "Evaluation is random"
    assert not only("eval_determinism", mean_loss, evaluate=logits_of)


@pytest.mark.parametrize("carries_over", [False, True])
def test_a_gradient_that_is_carried_over(carries_over):
    def step(optimizer, w, state, batch):
        grads = jax.grad(mean_loss)(w, batch) + carries_over * state[1]
        updates, inner = optimizer.update(grads, state[0], w)
        return w + updates, (inner, grads)

    start = lambda optimizer, w: (optimizer.init(w), 0 * w)
    findings = only("grad_accumulation", mean_loss, train_step=step, init_state=start)
    assert ["2.00 times" in finding.cause for finding in findings] == [True] * carries_over


@pytest.mark.parametrize("train_step", [None, lambda optimizer, w, state, batch: (w, state)])
def test_training_that_gets_nowhere_ends_after_one_round(train_step):
    (finding,) = only("overfit_one_batch", lambda w, b: 1 + 0 * w.sum(), train_step=train_step)
    assert "After 60 Adam steps" in finding.cause


@pytest.mark.parametrize("is_weighted", [False, further(True)])
def test_accumulation_is_compared_with_the_loss(is_weighted):
    def loss(w, batch):
        return jnp.sum((batch["x"] @ w)[:, 0] ** 2 * batch["mask"]) / batch["mask"].sum()

    def step(optimizer, w, state, batch):
        halves = jax.tree.map(lambda a: a.reshape(2, -1, *a.shape[1:]), batch)
        shares = halves["mask"].sum(1) / batch["mask"].sum() if is_weighted else jnp.full(2, 0.5)
        grads = jnp.tensordot(shares, jax.vmap(jax.grad(loss), (None, 0))(w, halves), 1)
        updates, state = optimizer.update(grads, state, w)
        return w + updates, state

    batch = {"x": X, "mask": jnp.array([1.0, 0, 0, 0, 1, 1, 1, 1])}
    assert bool(only("grad_accumulation", loss, batch=batch, train_step=step)) != is_weighted
