"""The quick tests of a gradient's formula and accuracy pass only what the full ones would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import further

import gradguard as gg
from gradguard._jax.config import enable_x64
from gradguard._verify import verdicts
from gradguard._verify.problem import DerivativeProblem
from gradguard._verify.screen_formula import clear_formula

X = np.linspace(0.1, 2, 40, dtype=np.float32)


def test_a_right_and_accurate_gradient_needs_neither_full_test_and_no_eager_call(monkeypatch):
    monkeypatch.setattr(verdicts, "check_formula", lambda *_: pytest.fail("the full test was compiled"))
    monkeypatch.setattr(verdicts, "accuracy_of", lambda *_, **__: pytest.fail("the full test was compiled"))
    monkeypatch.setattr(verdicts, "actual_derivatives", lambda *_: pytest.fail("the gradient was computed eagerly"))
    assert not gg.explain(lambda x: jnp.sum(jnp.sin(x) * x), verify=True)(X).findings


def test_an_error_in_one_small_slope_still_shows():
    def loss(x):
        return jnp.sum(x[1:] ** 2) * 1e-3 + 1e-9 * (jnp.sqrt(x[0] ** 2 + 1) - x[0]) * x[0] ** 2

    findings = gg.explain(loss, verify=True)(np.float32([3e3, 1e-3, 2e-3])).findings
    assert [finding.kind for finding in findings] == ["inaccurate"]


def passes_the_screen(loss, leaves, spoil=lambda gradients: None):
    problem = DerivativeProblem(jax.make_jaxpr(loss)(*leaves).jaxpr, leaves, range(len(leaves)), [0], "reverse", 1)
    with enable_x64(True):
        exact = list(map(np.array, jax.grad(loss, range(len(leaves)))(*map(np.float64, leaves))))
    spoil(exact)
    return clear_formula(problem, exact) is not None


def of_many_scales(large, small, tiny, unused):
    return jnp.sum(jnp.sin(large) * 2.0 ** -jnp.arange(40)) + jnp.sum(small**2) / 2**20 + tiny.sum()


@pytest.mark.parametrize(
    ("leaf", "entries", "factor", "offset"),
    [
        (0, 0, 1.001, 0),
        (0, 22, 1.01, 0),  # adds under a millionth to the slope
        (1, slice(None), 1.01, 0),  # so does this whole leaf
        (2, slice(None), 1.01, 0),  # its values are nearly 0
        (3, 1, 1, 1e-7),  # the loss doesn't depend on it
        (0, 5, np.nan, 0),
    ],
)
def test_the_screen_sees_an_error_that_adds_little_to_the_slope(leaf, entries, factor, offset):
    def spoil(gradients):
        gradients[leaf][entries] = gradients[leaf][entries] * factor + offset

    leaves = [X, X, X * np.float32(1e-20), X]
    assert passes_the_screen(of_many_scales, leaves) and not passes_the_screen(of_many_scales, leaves, spoil)


@pytest.mark.parametrize(
    "term",
    [
        lambda x: jnp.abs(x - X[3]),
        lambda x: jnp.abs(x - X[3]) / 2**20 + jnp.maximum(x, X[3]) / 2**20,
        further(lambda x: jnp.where(x > X[3], 1.0, 0.0)),
        further(lambda x: x + jax.lax.stop_gradient(jnp.round(x) - x)),
    ],
)
def test_the_screen_passes_no_kink_jump_or_surrogate(term):
    assert not passes_the_screen(lambda x, y: jnp.sum(jnp.sin(x)) + term(y[3]), [X, X])


def test_the_screen_passes_no_fine_quantiser():
    assert not passes_the_screen(lambda x: jnp.sum(jnp.round(x * 2**16) / 2**16 + x**2 / 100), [X])


def test_the_screen_moves_entries_without_a_slope_in_both_directions():
    def loss(x, bias):
        return jnp.sum(jnp.sin(x)) + jax.nn.relu(jnp.minimum(bias[::2], -bias[1::2])).sum() / 2**25

    assert not passes_the_screen(loss, [X, 0 * X])
