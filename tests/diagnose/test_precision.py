"""The line that loses the digits, and what a narrower format would do."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax
from support import blames, report_raised_by

import gradguard as gg
from gradguard._diagnose.precision.arithmetic import Format
from gradguard._diagnose.precision.search import Ranking
from gradguard._float64 import stepwise
from gradguard._replay import switched

SMALL = np.float32([0.01, 0.02])


def versine(x):
    top = 1 - jnp.cos(x)  # culprit
    return jnp.sum(top / x**2)


def inaccuracy_in(report):
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("inaccurate", "error") and blames(finding), finding
    return finding


def inaccuracy(loss, *args):
    return inaccuracy_in(gg.explain(loss, verify=True)(*args))


@pytest.mark.matrix
def test_a_large_model_gets_the_same_report_step_by_step(monkeypatch):
    monkeypatch.setattr(stepwise, "MAX_COMPILED_INPUTS", 0)
    monkeypatch.setattr(switched, "is_quick_to_compile", lambda *args, **kwargs: False)
    raised = report_raised_by(lambda: gg.checked_grad(versine, verify=1)(SMALL))
    for details in (inaccuracy(versine, SMALL).details, inaccuracy_in(raised).details):
        assert (details["mechanism"], details["digits_lost"]) == ("cancellation", 7.2) and details["share"] > 0.99
        assert details["numeric"] == pytest.approx(-0.01 / 12, rel=1e-3)


@pytest.mark.slow
def test_a_checked_step_reports_it_with_a_proven_edit():
    report = report_raised_by(lambda: jax.jit(gg.checked_grad(versine, verify=1))(SMALL))
    assert report.findings[0].kind == "inaccurate" and blames(report.findings[0]) and "sin_over_x" in report.patch()


@pytest.mark.slow
def test_an_underflow_after_a_while_loop():
    def loss(w):
        scale = lax.while_loop(lambda s: s > 1e-4, lambda s: s / 2, jnp.float32(1)).astype(jnp.float16)
        tiny = w.astype(jnp.float16) * scale * 0.002  # culprit
        return jnp.sum((tiny.astype(jnp.float32) * 2**16) ** 2)

    assert inaccuracy(loss, jnp.array([0.3, 0.7])).details["mechanism"] == "underflow"


@pytest.mark.slow
def test_a_rounding_that_jit_skips_is_still_explained():
    def loss(w):
        shifted = w + 300  # culprit
        return jnp.sum(jnp.sin(shifted.astype(jnp.float32)))

    w = jnp.array([0.3, 0.7], jnp.bfloat16)
    is_accurate = lambda grad: np.allclose(np.float32(grad(w)), np.cos(np.float32(w) + 300), atol=0.01)
    assert not is_accurate(jax.grad(loss))
    assert ("Under jit" in inaccuracy(loss, w).cause) == is_accurate(jax.jit(jax.grad(loss)))


@pytest.mark.slow
def test_the_flow_charts_the_error_by_line():
    report = gg.gradient_flow(versine)(SMALL)
    chart, line = report.charts[-1], versine.__code__.co_firstlineno + 1
    assert [finding.kind for finding in report.findings] == ["inaccurate"]
    assert chart.x[0].endswith(f":{line}") and chart.y[0] > 1 > 0.01 > chart.y[1]


@given(count=st.integers(2, 5000), seed=st.integers(0, 100))
@settings(derandomize=True, deadline=None, max_examples=30)
def test_the_guilty_line_is_found_in_a_logarithmic_number_of_runs(count, seed):
    random, runs = np.random.default_rng(seed), []
    errors, guilty = random.uniform(0, 1e-3, count), random.integers(count)
    errors[guilty] = 1

    def measure(lines):
        runs.append(lines)
        return np.linalg.norm(errors[lines])

    ranking = Ranking([[line] for line in range(count)], measure)
    assert next(iter(ranking)).sites == [guilty] and len(runs) <= 2 * np.ceil(np.log2(count))
    assert list(ranking) and len(runs) <= 24 * np.ceil(np.log2(count + 1)) + 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_simulated_format_rounds_as_the_real_one(dtype):
    random = np.random.default_rng(0)
    x = np.float32(10 ** random.uniform(-10, 6, 10_000) * random.choice([-1, 1], 10_000))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(jax.jit(Format.of(dtype).round)(x), x.astype(dtype).astype(np.float32))


def network(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.mean((hidden - 0.5) ** 2)


WEIGHTS, INPUTS = (np.float32(np.random.default_rng(0).normal(size=shape)) / 3 for shape in [(16, 8), (32, 16)])


@pytest.mark.parametrize("dtype", ["bfloat16", "tf32"])
def test_a_simulation_gives_about_the_real_error(dtype):
    report = gg.simulate_precision(network, dtype=dtype)(WEIGHTS, INPUTS)
    real = jnp.bfloat16 if dtype == "bfloat16" else jnp.float16  # which has the digits of TF32
    with jax.default_matmul_precision("highest"):
        exact, narrow = (jax.grad(network)(WEIGHTS.astype(d), INPUTS.astype(d)) for d in (jnp.float32, real))
    error = np.linalg.norm(np.float32(narrow) - exact) / np.linalg.norm(exact)
    assert report.ok and error / 4 < report.tables[0].rows[0][1] < error * 2


@pytest.mark.slow
def test_a_simulation_names_the_fewest_lines_to_keep_wide():
    def loss(w, x):
        hidden = x @ w
        centred = (hidden + 200) - 200  # culprit
        return jnp.mean(jnp.sin(3 * centred))

    report = gg.simulate_precision(loss)(WEIGHTS, INPUTS)
    (finding,) = report.findings
    assert blames(finding) and len(finding.details["lines"]) == 1
    assert [row[2] for row in report.tables[1].rows] == ["float32", None, None]
    _, error, allowed, kept = report.tables[0].rows[0]
    assert kept < allowed < error
    assert gg.simulate_precision(loss, products_only=True)(WEIGHTS, INPUTS).ok


def test_a_simulation_keeps_the_dropout_mask_and_a_finite_fill():
    def loss(w, x, key):
        scores = jnp.where(jnp.arange(32)[:, None] < 30, x @ w, jnp.finfo(x.dtype).min)
        kept = jax.random.bernoulli(key, 0.05, (64, *scores.shape))
        return jnp.mean((kept * jax.nn.softmax(scores) - 0.01) ** 2)

    report = gg.simulate_precision(loss)(WEIGHTS, INPUTS, jax.random.key(0))
    assert report.ok and report.tables[0].rows[0][1] < 0.02


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="'bfloat16', 'float16' or 'tf32'"):
        gg.simulate_precision(network, dtype="float8")


def test_a_factor_that_16_bits_round_is_no_wrong_rule():
    """The rule is right as a formula. Its scores are only 0.13% off, but they are large, and go into an `exp`."""
    keys = np.ones(2, jnp.bfloat16)

    def weights(scores):
        return jnp.exp(1000 * scores - 288)

    @jax.custom_vjp
    def attend(values):
        return jnp.sum(weights(jnp.float32(keys) * 12**-0.5) * values)

    def backward(_, cotangent):
        scaled = (jnp.ones_like(cotangent, jnp.bfloat16) * keys) * 12**-0.5  # culprit
        return (cotangent * weights(jnp.float32(scaled)),)

    attend.defvjp(lambda values: (attend(values), None), backward)
    finding = inaccuracy(attend, SMALL)
    assert "constant 0.288675 becomes 0.28906" in finding.cause and "derivative of" not in finding.cause
    assert "lstsq" not in finding.fix


def test_digits_lost_in_a_package_get_its_line_and_advice_for_the_caller(tmp_path):
    file = tmp_path / "site-packages" / "moments.py"
    file.parent.mkdir()
    file.write_text("def spread(x):\n    squares = (x * x).mean()\n    return squares - x.mean() ** 2\n")
    spread = runpy.run_path(str(file))["spread"]

    def loss(w):
        return jnp.log(spread(w * (1000 + np.sin(np.arange(64, dtype=np.float32)))))  # culprit

    finding = inaccuracy(loss, np.float32(1.5))
    assert finding.details["library_frames"][0]["line"] == 3 and "the terms of the `-`" in finding.cause
    assert "the call's arguments" in finding.fix and "Rewrite" not in finding.fix


@pytest.mark.matrix
def test_a_backward_solve_that_magnifies_rounding_needs_another_adjoint():
    diffrax = pytest.importorskip("diffrax")
    term = diffrax.ODETerm(lambda t, y, rate: jnp.array([-rate * (y[0] - 1), y[0]]))

    def loss(rate):
        options = {"args": rate, "adjoint": diffrax.BacksolveAdjoint()}
        solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 4, 0.02, jnp.array([2.0, 0]), **options)  # culprit
        return solution.ys[0, 1]

    assert "RecursiveCheckpointAdjoint" in inaccuracy(loss, jnp.float32(5)).fix
