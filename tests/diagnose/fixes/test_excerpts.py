"""A large step's patch is proven on the operations around the edit, and is as good as one proven on the whole step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.fixes import candidates, regressions
from gradguard._diagnose.fixes.excerpt import cut, failing_rows, selection
from gradguard._diagnose.fixes.excerpt.fewer_rows import NeedsAllRows, Rows
from gradguard._jax.config import enable_x64
from gradguard._replay import float64_run, replay
from gradguard._replay.replay import Replay
from gradguard._replay.run import Run

MODEL = """
def extra(x):
    {body}

def layer(x, w):
    x = x + jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w) @ w
    return (x + 0.1 * extra(x)) @ w

def loss(weights, x):
    {layers}
    return jnp.mean((x - 1) ** 2)
"""
WRITTEN_OUT = "for w in weights:\n        x = layer(x, w)"
SCANNED = "x, _ = jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, weights)"
MASKED_ROOT = "return jnp.where(x > 0, jnp.sqrt(x), 0)"

RANDOM = np.random.default_rng(0)
WEIGHTS, X = np.float32(RANDOM.normal(size=(4, 8, 8)) / 4), np.float32(RANDOM.normal(size=(40, 8)))
PADDED = np.where(np.arange(40)[:, None] == 37, 0, X)


@pytest.fixture
def tested(monkeypatch):
    """Every step counts as large. Gives the runs that are tested at other inputs."""
    monkeypatch.setattr(replay, "LARGE_WORK", 0)
    monkeypatch.setattr(selection, "SMALL", 0)
    runs, search = [], regressions._RegressionSearch.run
    monkeypatch.setattr(
        regressions._RegressionSearch, "run", lambda self, few: runs.append(self._after) or search(self, few)
    )
    return runs


def model(program, body, layers=WRITTEN_OUT):
    return program(MODEL.format(body=body, layers=layers))


def has_products(run):
    return any(node.name == "dot_general" for node in run.replay.graph.nodes)


def assert_right(original, report, x):
    """The patched gradient against the original's finite differences in 64 bits."""
    gradient = original.patched(report).value_and_grad(WEIGHTS, x)[1]
    direction = RANDOM.normal(size=WEIGHTS.shape)
    with enable_x64(True):
        ahead, behind = (original.module.loss(WEIGHTS + step * direction, np.float64(x)) for step in (1e-8, -1e-8))
        slope = float(ahead - behind) / 2e-8
    assert np.sum(gradient * np.float32(direction)) == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize("layers", [WRITTEN_OUT, SCANNED], ids=["written out", "scanned"])
def test_a_fault_in_every_layer_is_proven_in_one(program, tested, layers):
    original = model(program, MASKED_ROOT, layers)
    report = original.explain(WEIGHTS, X)
    (finding,) = report.findings
    assert finding.details["proof"]["excerpt"] and "operations around the edit" in finding.fix
    assert tested and not any(map(has_products, tested))
    assert sum(node.name == "sqrt" for node in tested[-1].replay.graph.nodes) == 1
    assert_right(original, report, X)


def test_a_small_step_is_proven_as_a_whole(program):
    proof = program("def loss(x):\n    return jnp.linalg.norm(x)").explain(np.zeros(2)).findings[0].details["proof"]
    assert proof["verdict"] == "convention" and "excerpt" not in proof


def test_the_operations_after_an_edit_refute_a_slope_of_zero(program, tested):
    original = program("""
        def loss(w, x):
            x = x @ w[0] + w[1, 0]
            n = jnp.linalg.norm(x, axis=1, keepdims=True)
            x = x / jnp.where(n > 0, n, 1) * jnp.sin(n)
            for _ in range(20):
                x = 0.1 * jnp.tanh(x @ w[2]) + x
            return jnp.sum(x)
    """)
    weights = WEIGHTS.copy()
    weights[1] = 0
    report = original.explain(weights, PADDED)
    assert report.patch() and "safe_norm" not in report.patch()
    true = original.value_and_grad(weights + np.float32(1e-5), PADDED)[1]
    np.testing.assert_allclose(original.patched(report).value_and_grad(weights, PADDED)[1][1, 0], true[1, 0], rtol=1e-2)


TRUNK = """
def trunk(x):
    for _ in range(30):
        x = x + 0.1 * jnp.tanh(x @ (0.1 + jnp.eye(8)))
    return jnp.sum(x**2)

def loss(p):
    {}
"""
# In each, the safe primitive is right for some of the operations around the edit, and not for the step.
BEYOND_THE_NEAREST = {
    "one line, two uses": (
        "a, n = [jnp.linalg.norm(v) for v in p]\n    return a + trunk(1 + p[1] / jnp.where(n > 0, n, 1) * jnp.sin(n))"
    ),
    "a factor behind a product": (
        "n, s = jnp.linalg.norm(p[1], keepdims=True), jnp.sum(p[1] ** 2)\n"
        "    return trunk(1 + (n @ jnp.ones((1, 8))) * (p[1] / jnp.sqrt(jnp.where(s > 0, s, 1))))"
    ),
    "a curvature behind a product": "return trunk(jnp.cos(jnp.linalg.norm(p[1], keepdims=True) @ jnp.ones((1, 8))))",
    "a healthy use with another domain": (
        "a, b = [jnp.sqrt(s) for s in (jnp.sum(p[0] ** 2), p[1, 0] + 1e-3)]\n    return a + trunk(b + p[1])"
    ),
}


@pytest.mark.parametrize("name", BEYOND_THE_NEAREST)
def test_an_excerpt_offers_no_edit_that_the_step_refutes(program_with_gradguard, tested, monkeypatch, name):
    monkeypatch.setattr(candidates.Candidates, "_stabilized", lambda self: ())  # that is right, and slow to prove
    report = program_with_gradguard(TRUNK.format(BEYOND_THE_NEAREST[name])).explain(np.zeros((2, 8), np.float32))
    assert "safe_" not in report.patch() and "safe" in report.findings[0].fix


def test_a_real_fault_is_not_masked(program, tested):
    report = model(program, "return jnp.log(x)").explain(WEIGHTS, X)
    assert report.findings[0].details["proof"]["verdict"] == "masks" and not report.patch()


def test_an_overflow_is_compared_with_the_whole_step_in_64_bits(program, tested):
    original = model(program, "return 0.01 * jnp.log(1 + jnp.exp(50 * x))")
    report = original.explain(WEIGHTS, X)
    proof = report.findings[0].details["proof"]
    assert proof["verdict"] == "right" and "excerpt" not in proof
    assert not any(map(has_products, tested))
    assert_right(original, report, X)


def test_a_step_too_large_for_64_bits_is_proven_on_an_excerpt(program, tested, monkeypatch):
    is_possible = property(lambda wide: not has_products(wide.run))
    monkeypatch.setattr(float64_run.Float64Run, "is_possible", is_possible)
    original = model(program, "return 0.01 * jnp.log(1 + jnp.exp(50 * x))")
    report = original.explain(WEIGHTS, X)
    assert report.findings[0].details["proof"]["excerpt"]
    assert_right(original, report, X)


@pytest.mark.parametrize(
    ("body", "x"),
    [(MASKED_ROOT, X), ("return jnp.linalg.norm(x, axis=1, keepdims=True)", PADDED)],
    ids=["root", "norm"],
)
def test_large_arrays_are_cut_to_the_failing_rows(program, tested, monkeypatch, body, x):
    monkeypatch.setattr(failing_rows, "MAX_ENTRIES", 100)
    original = model(program, body)
    report = original.explain(WEIGHTS, x)
    assert report.findings[0].details["proof"]["excerpt"]
    assert all(40 not in aval.shape for aval in tested[-1].replay.graph.avals)
    assert_right(original, report, x)


def test_rows_that_depend_on_each_other_are_all_kept(program, tested, monkeypatch):
    monkeypatch.setattr(failing_rows, "MAX_ENTRIES", 100)
    monkeypatch.setattr(cut, "LARGEST_SHARE", 1)
    report = model(program, "x = x - x.mean(axis=0)\n    " + MASKED_ROOT).explain(WEIGHTS, X)
    assert report.findings[0].details["proof"]["excerpt"]
    assert any(40 in aval.shape for aval in tested[-1].replay.graph.avals)


@jax.custom_vjp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (2 * jnp.cos(x) * cotangent,))


def gradient_on(rows, fun):
    subject = loss_subject(lambda x: jnp.sum(fun(x) ** 2), 0, False, (X,), {})
    return Run(Replay(rows.subject(subject), gradient=True)).gradients[0]


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jax.nn.softmax(x) * (jnp.arange(40) > 5)[:, None] * np.arange(40.0)[:, None],
        lambda x: doubled_slope(gg.safe_norm(x, axis=1)) + jax.nn.relu(x[:, 0]),
        lambda x: jnp.concatenate(jnp.split(x.reshape(40, 2, 4), 2, axis=2)[::-1], axis=1).T + jnp.std(x, 1),
    ],
    ids=["positions", "custom rules", "moves"],
)
def test_a_step_on_some_rows_gives_those_rows(fun):
    rows = Rows(40, [1, 7, 30])
    expected = jax.grad(lambda x: jnp.sum(fun(x) ** 2))(X)
    np.testing.assert_allclose(gradient_on(rows, fun), expected[np.array(rows.kept)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fun", [lambda x: x[1:], lambda x: x.reshape(10, 32), lambda x: jnp.cumsum(x, 0)])
def test_an_operation_across_the_rows_is_refused(fun):
    with pytest.raises(NeedsAllRows):
        gradient_on(Rows(40, [1, 7, 30]), fun)


def test_a_fault_that_stays_in_64_bits_needs_no_such_run_of_the_whole_step(program, tested, monkeypatch):
    at = float64_run.Float64Run.at

    def only_in_part(wide, *args):
        assert wide.rewrite or not has_products(wide.run)
        return at(wide, *args)

    monkeypatch.setattr(float64_run.Float64Run, "at", only_in_part)
    original = model(program, "return jnp.linalg.norm(x, axis=1, keepdims=True)")
    assert original.explain(WEIGHTS, PADDED).patch()


def test_a_root_cause_is_still_found_in_a_large_step(program, tested):
    finding = (
        model(program, "p = jax.nn.sigmoid(20 + 0.1 * x)\n    return 1e-3 * jnp.log(1 - p)")
        .explain(WEIGHTS, X)
        .findings[0]
    )
    assert "sigmoid" in finding.details["root"]["frames"][0]["source"]
