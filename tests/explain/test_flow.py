"""Zero, vanishing and exploding gradients, and the tables of `gg.gradient_flow`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from support import GOOD, ROOT, blames, load

import gradguard as gg
from gradguard._jax.config import enable_x64

ZERO = {
    "rounding": (lambda x: jnp.floor(x).sum(), True),  # culprit
    "comparison": (lambda x: jnp.sum(x > 2) * 1.0, True),  # culprit
    "integer_cast": (lambda x: x.astype(int).sum() * 1.0, True),  # culprit
    "dead_relu": (lambda x: jax.nn.relu(-x).sum(), False),  # culprit
    "clip": (lambda x: jnp.clip(x, -1, 0.5).sum(), False),  # culprit
    "saturation": (lambda x: jax.nn.sigmoid(50 * x).sum(), False),  # culprit
    "underflow": (lambda x: jnp.exp(-200 * x).sum(), False),  # culprit
    "mask": (lambda x: jnp.where(GOOD > 9, x, 0).sum(), False),  # culprit
    "dropped": (lambda x: jnp.append(x, 1.0).at[:2].set(0).sum(), False),  # culprit
    "single": (lambda x: jax.nn.softmax(x[:, None]).sum(), True),  # culprit
    "branch": (lambda x: lax.cond(jnp.sum(GOOD) > 9, lambda: jnp.sin(x).sum(), lambda: 1.0), False),  # culprit
}


@pytest.mark.parametrize("reason", ZERO)
def test_each_reason_for_a_zero(reason):
    fun, always = ZERO[reason]
    (finding,) = gg.explain(fun)(GOOD).findings
    assert (finding.kind, finding.details["reason"], finding.details["every_input"]) == ("zero", reason, always)
    assert blames(finding) and finding.fix


def test_a_saturated_softmax():
    (finding,) = gg.explain(lambda x: jax.nn.softmax(100 * x) @ GOOD)(GOOD).findings
    assert finding.details["reason"] == "saturation"


@pytest.mark.parametrize(
    ("reason", "block"),
    [
        ("dropped", lambda h: h[:2]),  # culprit
        ("mask", lambda h: h * jnp.array([1.0, 1, 0])),  # culprit
        ("dead_relu", lambda h: jnp.where(h > 0, h, 0)),  # culprit
        ("clip", lambda h: lax.scan(lambda h, _: (jnp.clip(h, 0, 5), None), h, length=2)[0]),  # culprit
    ],
)
def test_a_leaf_that_is_blocked_after_it_joins_others(reason, block):
    def loss(p):
        joined = jnp.append(p["a"], p["b"])
        return jnp.sum(block(gg.scale_gradient(joined, 0.5)) ** 2)

    (finding,) = gg.explain(loss)({"a": GOOD, "b": -3.0}).findings
    assert (finding.details["reason"], finding.leaves) == (reason, ["p['b']"]) and blames(finding)


def test_a_relu_written_by_hand_is_one_cause():
    def loss(p):
        hidden = p["first"] - 9
        hidden = jnp.where(hidden > 0, hidden, 0)  # culprit
        return (hidden @ p["second"] - 1) ** 2

    (finding,) = gg.explain(loss)({"first": GOOD, "second": GOOD}).findings
    assert finding.details["reason"] == "dead_relu" and len(finding.leaves) == 2 and blames(finding)


def test_unused_and_frozen_leaves():
    loss, params = lambda p: p["a"] ** 2, {"a": 1.0, "b": 1.0, "c": 1.0}
    (finding,) = gg.explain(loss)(params).findings
    assert (finding.details["reason"], finding.leaves) == ("unused", ["p['b']", "p['c']"])
    assert not gg.explain(loss, frozen=["'b'", "'c'"])(params).findings


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (lambda x: jnp.sum((x - GOOD) ** 2), GOOD),
        (lambda x: jnp.sum((x - GOOD) * (x - GOOD)), GOOD),
        (lambda x: x**2 - 2 * x, 1.0),
        (lambda x: jnp.mean((x - GOOD) ** 2), 2.5),
        (lambda x: jnp.cos(x), 0.0),
        (lambda p: jnp.append(GOOD, p["new"]) @ p["w"], {"new": 1.0, "w": np.array([1, 1, 0], np.float32)}),
        (lambda x: jnp.maximum(0.0, 1 - x).sum(), GOOD + 1),
        (
            lambda p: jnp.sum((GOOD + 2 * (GOOD @ p["a"] @ p["b"])) ** 2),
            {"a": jnp.ones((2, 1)), "b": jnp.zeros((1, 2))},
        ),
    ],
)
def test_a_minimum_and_a_fresh_adapter_are_not_faults(loss, params):
    report = gg.explain(loss)(params)
    assert not report.findings, report


def test_two_factors_that_both_start_at_zero():
    (finding,) = gg.explain(lambda p: (p["a"] * p["b"] - 1) ** 2)({"a": 0.0, "b": 0.0}).findings
    assert finding.details["reason"] == "zero_init"


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_the_flowsheets_split_cancels_and_k0_does_not(x64):
    flowsheet = load("flowsheet", ROOT / "examples")
    with enable_x64(x64):
        report = gg.explain(flowsheet.objective)(flowsheet.START)
    assert report.ok and [(f.details["reason"], f.leaves) for f in report.findings] == [
        ("cancellation", ["params['split']"])
    ]


def test_one_element_that_cancels():
    (finding,) = gg.explain(lambda x: x[0] ** 2 + 3 * x[1] * x[0] / x[1])(GOOD + 0.3).findings
    assert finding.details["elements"] == {"x": [[1]]}


@pytest.mark.slow
def test_chaos_is_not_taken_for_cancellation():
    def loss(p):
        def step(s, _):
            x, y, z = s
            return s + 0.01 * jnp.array([10 * (y - x), x * (p["rho"] - z) - y, x * y - 8 / 3 * z]), None

        return lax.scan(step, p["start"], length=2500)[0][2]

    (finding,) = gg.explain(loss)({"rho": 28.0, "start": jnp.array([1.0, 1, 20])}).findings
    assert finding.kind == "exploding" and "x, y, z = s" not in finding.frames[0].source


def only_warning(fun, *args, **options):
    report = gg.explain(fun, **options)(*args)
    assert report.ok and len(report.findings) == 1 and blames(report.findings[0]), report
    return report.findings[0]


@pytest.mark.slow
def test_reference_programs():
    def sigmoid(x):
        return jax.nn.sigmoid(x)  # culprit

    def bell(x):
        return jnp.exp(x**2)  # culprit

    def scanned(y):
        return lax.scan(lambda y, _: (1.1 * y + 0.1, None), y, length=50)[0]  # culprit

    def unrolled(y):
        for _ in range(50):
            y = 1.1 * y + 0.1  # culprit
        return y

    with enable_x64(True):
        for x in (10.0, -10.0):
            finding = only_warning(sigmoid, x)
            assert finding.kind == "vanishing" and finding.details["slope"] == pytest.approx(4.54e-5, rel=1e-3)
        assert only_warning(bell, 5.0).details["norm"] == pytest.approx(7.20e11, rel=1e-3)
        for loop in (scanned, unrolled):
            finding = only_warning(loop, 1.0)
            assert finding.kind == "exploding" and "grows 1.1×" in finding.cause


def mlp(activation, gain):
    def loss(weights, x):
        for w in weights:
            x = x @ w
            x = activation(x)  # culprit
        return jnp.mean((x - 1) ** 2)

    random = np.random.default_rng(0)
    normal = lambda *shape: random.normal(size=shape).astype(np.float32)
    return loss, [gain * normal(64, 64) / 8 for _ in range(30)], normal(16, 64)


def recurrent(radius):
    def loss(w, xs):
        def step(h, x):
            h = h @ w + x  # culprit
            return h, jnp.mean(h)

        return lax.scan(step, jnp.zeros(16), xs)[1].mean()

    random = np.random.default_rng(0)
    w = random.normal(size=(16, 16))
    return (
        loss,
        (radius * w / max(abs(np.linalg.eigvals(w)))).astype(np.float32),
        random.normal(size=(60, 16)).astype(np.float32),
    )


@pytest.mark.slow
def test_deep_and_recurrent_networks():
    assert only_warning(*mlp(jax.nn.sigmoid, 1)).kind == "vanishing"
    finding = only_warning(*recurrent(1.5))
    assert finding.kind == "exploding" and finding.details["rate"] == pytest.approx(1.5, rel=0.05)
    for loss, *args in (mlp(jax.nn.relu, 2**0.5), recurrent(0.9)):
        assert not gg.explain(loss)(*args).findings


def test_float16():
    def loss(x):
        return jnp.sum(jnp.sin(x) * 1e-9)  # culprit

    assert not gg.explain(loss)(GOOD).findings
    assert only_warning(loss, GOOD, float16=True).details["reason"] == "float16"


@pytest.mark.slow
def test_the_tables():
    def loss(p, x):
        hidden = jax.nn.relu(x * p["w"])
        return lax.scan(lambda h, _: (jnp.tanh(9 * h), None), hidden, length=2)[0].sum()

    leaves, lines = gg.gradient_flow(loss)({"w": jnp.array([1.0, -1.0])}, jnp.ones((3, 2))).tables
    rows = {row[lines.columns.index("operation")]: dict(zip(lines.columns, row)) for row in lines.rows}
    assert [rows["jax.nn.relu"][key] for key in ("shape", "mean", "std", "zeros", "dead")] == [
        "(3, 2)",
        0.5,
        pytest.approx(0.5),
        0.5,
        0.5,
    ]
    assert rows["jnp.tanh"]["saturated"] == 0.5
    assert leaves.rows[0][:5] == ["p['w']", "(2,)", "float32", 0.0, pytest.approx(1)]


def test_tree_stats():
    table = gg.tree_stats({"big": jnp.array([3e30, 4e30]), "odd": jnp.array([0, 2, np.nan, np.inf]), "f": print})
    big, odd = (dict(zip(table.columns, row)) for row in table.rows)
    assert (big["norm"], big["std"]) == pytest.approx((5e30, 5e29), rel=1e-5)
    assert (odd["mean"], odd["zeros"], odd["non-finite"]) == (1, 0.25, 0.5)


def test_a_large_gradient_is_not_followed_through_a_longer_path_that_carries_none():
    def loss(w):
        steep = 1e8 * w
        return steep + 0.0 * jnp.sin(jnp.cos(jnp.sin(w)))

    (finding,) = gg.explain(loss)(1.0).findings
    assert finding.frames[0].source.strip() == "steep = 1e8 * w" and "multiplies it by 1e+08" in finding.cause


@pytest.mark.matrix
def test_an_adjoint_that_blows_up_on_a_dissipative_system_needs_another_adjoint():
    def loss(c):
        return odeint(lambda y, t, c: -30 * (y - jnp.cos(t)) + c * y * y, 1.0, jnp.array([0.0, 1.8]), c)[-1]

    (finding,) = gg.explain(loss)(0.0).findings
    assert finding.kind == "exploding" and "Possibly" in finding.cause and "checkpoints" in finding.fix
