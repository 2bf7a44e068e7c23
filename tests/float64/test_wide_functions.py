"""In 64 bits a program gives what JAX itself gives there, also where JAX's functions are written by dtype."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from wide_functions import WIDE, both_ways, with_slope

import gradguard as gg
from gradguard._float64.widen import widened
from gradguard._jax.config import enable_x64
from gradguard._jaxpr.flat import lower

ILL_CONDITIONED = np.diag([1, 1e-4, 1e-9])
RHS = np.array([1.0, 2.0, 3.0])


def compare(fun, x, rtol=1e-9):
    for own, true in zip(*both_ways(fun, x), strict=True):
        np.testing.assert_allclose(own[np.isfinite(true)], true[np.isfinite(true)], rtol=rtol, atol=1e-300)
        assert not np.isfinite(own[np.isinf(true)]).any()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "fun",
    [
        special.ndtr,
        stats.cauchy.cdf,
        jnp.arcsinh,
        jnp.log10,
        jax.nn.selu,
        slow(special.gamma),
        slow(special.log_ndtr),
        slow(special.erfc),
        slow(special.erfinv),
        slow(special.i1e),
        slow(stats.norm.logpdf),
        slow(jax.nn.gelu),
    ],
)
def test_values_and_slopes_beyond_float32(fun):
    compare(with_slope(fun), WIDE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (jax.vmap(special.ndtr, 1, 1), WIDE.reshape(4, 6)),
        (lambda x: lax.map(jax.checkpoint(special.ndtr), x), WIDE),
        (jax.vmap(jax.grad(special.ndtr)), WIDE),
        (lambda a: jnp.linalg.pinv(a, hermitian=True), ILL_CONDITIONED),
        (lambda a: jnp.linalg.lstsq(a, RHS)[0], ILL_CONDITIONED),
    ],
)
def test_transformed_calls_and_static_arguments(fun, x):
    compare(with_slope(fun), x)


@pytest.mark.slow
@pytest.mark.parametrize("fun", [jnp.sinc, lambda x: jnp.frexp(x)[0]])
def test_in_float64_differentiates_the_64_bit_algorithm(fun):
    jaxpr, consts = lower(with_slope(gg.in_float64(fun)), [jax.ShapeDtypeStruct(WIDE.shape, np.float32)])
    with enable_x64(True):
        found, expected = jax.jit(lambda x: (widened(jaxpr)(*consts, x), with_slope(fun)(x)))(WIDE)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-300)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_constants_that_float32_cannot_hold():
    scaled = jax.jit(lambda x: lax.map(lambda y: jnp.maximum(y * 1e-50, 1e-51) * 1e60, x))
    x = jnp.array([0.0, 3.0])
    np.testing.assert_allclose(gg.in_float64(scaled)(x), [1e9, 3e10], rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: gg.in_float64(scaled)(x).sum())(x), [0, 1e10], rtol=1e-6)
    for gap in (1e-9, 2e-9):  # the two programs are the same in float32
        found = gg.in_float64(lambda x, gap=gap: x * (1 + gap) - x)(x[1])
        np.testing.assert_allclose(found, 3 * gap, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit])
def test_numpy_scalars_that_float32_cannot_hold(wrap):
    def rate(x, floor):
        return (x * np.exp(-120) + floor) * np.exp(120) + jnp.abs(x * np.complex128(1e-50j)) / 1e-50

    widened_rate = gg.in_float64(lambda x: rate(x, np.exp(-121)))
    found = wrap(jax.value_and_grad(widened_rate))(jnp.float32(3))
    np.testing.assert_allclose(found, [6 + math.exp(-1), 2], rtol=1e-6)


def test_a_reference_restores_only_the_constants_that_are_lost():
    x = np.float32(0.3)
    jaxpr, consts = lower(lambda x: [x - 0.3, x * 1e-50, (1 - 1e-9) * x], [jnp.asarray(x)])
    with enable_x64(True):
        found = widened(jaxpr)(*consts, np.float64(x))
    assert list(map(float, found)) == [0, float(x) * 1e-50, (1 - 1e-9) * float(x)]


@pytest.mark.slow
def test_a_ratio_of_two_overflows():
    ratio = gg.in_float64(lambda x: special.gamma(x + 0.5) / special.gamma(x))
    np.testing.assert_allclose(ratio(jnp.float32(50)), math.exp(math.lgamma(50.5) - math.lgamma(50)), rtol=1e-6)


@pytest.mark.slow
def test_a_solvers_threshold_is_that_of_64_bits():
    solve = lambda x: jax.scipy.sparse.linalg.gmres(lambda v: 2 * v, x)[0]
    np.testing.assert_allclose(gg.in_float64(solve)(jnp.full(2, 1e-10)), 5e-11, rtol=1e-6)
