import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import gradguard as gg
from gradguard._jax.config import enable_x64

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64]

# The twin in JAX, the true function, its domain, and its slopes.
PRIMITIVES = {
    "log": (jnp.log, mp.log, lambda x: x > 0, lambda x: [1 / x]),
    "log1p": (jnp.log1p, mp.log1p, lambda x: x > -1, lambda x: [1 / (1 + x)]),
    "sqrt": (jnp.sqrt, mp.sqrt, lambda x: x > 0, lambda x: [0.5 / mp.sqrt(x)]),
    "rsqrt": (jax.lax.rsqrt, lambda x: x**-0.5, lambda x: x > 0, lambda x: [-0.5 * x**-1.5]),
    "exp": (jnp.exp, mp.exp, lambda x: abs(x) < 1000, lambda x: [mp.exp(x)]),
    "arcsin": (jnp.arcsin, mp.asin, lambda x: abs(x) < 1, lambda x: [(1 - x * x) ** -0.5]),
    "arccos": (jnp.arccos, mp.acos, lambda x: abs(x) < 1, lambda x: [-((1 - x * x) ** -0.5)]),
    "arctanh": (jnp.arctanh, mp.atanh, lambda x: abs(x) < 1, lambda x: [1 / (1 - x * x)]),
    "arccosh": (jnp.arccosh, mp.acosh, lambda x: x > 1, lambda x: [(x * x - 1) ** -0.5]),
    "divide": (jnp.divide, lambda x, y: x / y, lambda x, y: y != 0, lambda x, y: [1 / y, -x / y**2]),
    "power": (
        jnp.power,
        mp.power,
        lambda x, y: x > 0 and abs(y) < 8,
        lambda x, y: [y * x ** (y - 1), x**y * mp.log(x)],
    ),
    "hypot": (jnp.hypot, mp.hypot, lambda x, y: x or y, lambda x, y: [x / mp.hypot(x, y), y / mp.hypot(x, y)]),
    "arctan2": (jnp.arctan2, mp.atan2, lambda y, x: y != 0, lambda y, x: [x / (x * x + y * y), -y / (x * x + y * y)]),
    "xlogy": (jax.scipy.special.xlogy, lambda x, y: x * mp.log(y), lambda x, y: y > 0, lambda x, y: [mp.log(y), x / y]),
}


def arity(name):
    return PRIMITIVES[name][2].__code__.co_argcount


def whole_range(dtype, seed, count):
    """Numbers of every size and sign, moderate ones, ones next to ±1, and the special ones."""
    info, random = jnp.finfo(dtype), np.random.default_rng(seed)
    sizes = np.concatenate(
        [
            2.0 ** random.uniform(info.minexp, info.maxexp - 0.01, count),
            random.uniform(0, 3, count),
            1 + float(info.eps) * random.integers(-9, 9, 8),
        ]
    )
    special = [0, 0, 1, -1, 2, float(info.max), -float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    return random.permutation(np.concatenate([sizes * random.choice([-1, 1], len(sizes)), special])).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PRIMITIVES)
def test_finite_everywhere_and_right_inside_the_domain(name, dtype):
    _, exact, inside, slopes = PRIMITIVES[name]
    info = jnp.finfo(dtype)
    low, high = float(info.tiny), float(info.max)
    both = jax.jit(jax.vmap(jax.value_and_grad(getattr(gg, f"safe_{name}"), range(arity(name)))))

    @settings(max_examples=4, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**32))
    def check(seed):
        args = [whole_range(dtype, [seed, i], 40) for i in range(arity(name))]
        value, grads = both(*args)
        assert all(x.dtype == dtype for x in (value, *grads))
        for row in np.stack([np.asarray(x, np.float64) for x in (*args, value, *grads)], axis=1):
            assert np.isfinite(row).all(), row
            point, ours = [mp.mpf(x) for x in row[: len(args)]], row[len(args) :]
            if not inside(*point) or any(0 < abs(x) < low for x in point):
                continue
            truth = [exact(*point), *slopes(*point)]
            # A result that is subnormal, or nearly overflows, is held only to being finite.
            if all(x == 0 or 4 * low < abs(x) < high / 4 for x in truth):
                condition = 1 + (1 + abs(point[1])) * abs(mp.log(point[0])) if name == "power" else 1
                for found, true in zip(ours, truth):
                    assert abs(found - true) <= (160 if info.bits == 64 else 8) * float(info.eps) * condition * abs(
                        true
                    ), row

    with enable_x64(dtype == jnp.float64), mp.workprec(120):
        check()


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIMITIVES)
def test_transforms_nan_and_bounds(name):
    safe, twin = getattr(gg, f"safe_{name}"), PRIMITIVES[name][0]
    point = jnp.array([1.7, 0.6] if name == "arccosh" else [0.6, 1.7])[: arity(name)]
    through_scan = lambda f: lambda x: jax.lax.scan(lambda c, _: (c + f(*x), None), 0.0, length=2)[0]

    @jax.jit
    def derivatives(x):
        return [[jax.hessian(lambda x, f=f: f(*x))(x), jax.jacrev(jax.grad(through_scan(f)))(x)] for f in (safe, twin)]

    np.testing.assert_allclose(*derivatives(point), rtol=2e-5, atol=1e-6)
    for edge in (0.0, -1.0, 1.0):
        assert np.isfinite(derivatives(jnp.full_like(point, edge))[0]).all()
    for i in range(len(point)):
        value, grads = jax.jit(jax.value_and_grad(lambda x: safe(*x)))(point.at[i].set(jnp.nan))
        assert jnp.isnan(value) and jnp.isnan(grads).any()
    assert jnp.abs(jax.jit(jax.grad(lambda x: safe(*x, max_grad=0.125)))(point)).max() == 0.125
    with pytest.raises(ValueError, match="max_grad must be"):
        safe(*point, max_grad=-1)


def test_reference_values():
    with enable_x64(True):
        assert jax.value_and_grad(gg.safe_log)(0.0, eps=1e-10) == pytest.approx((-23.0259, 0), abs=5e-5)
        assert jax.value_and_grad(gg.safe_log)(0.001) == pytest.approx((-6.9078, 1000), abs=5e-5)
        assert jax.value_and_grad(gg.safe_sqrt)(0.0) == (0, 0)
        assert jax.value_and_grad(gg.safe_sqrt)(1e-4) == pytest.approx((0.01, 50))
        assert np.isfinite(jax.tree.leaves(jax.value_and_grad(gg.safe_divide, (0, 1))(1.0, 0.0))).all()
        for fun in (gg.safe_xlogy, gg.safe_hypot, gg.safe_arctan2, lambda x, y: gg.safe_sqrt(x - y) * 0):
            assert np.isfinite(jax.grad(lambda x, fun=fun: fun(x, x))(0.0))


def test_floors_broadcasting_and_integers():
    assert jax.value_and_grad(gg.safe_divide, (0, 1))(1.0, -0.01, eps=0.5) == (-2, (-2, 0))
    assert gg.safe_divide(0, 0) == 0 and gg.safe_power(-2.0, 3) == -8 and gg.safe_power(-2.0, 0.5) == 0
    assert jax.grad(lambda y: gg.safe_divide(jnp.ones((2, 3)), y).sum())(jnp.array([1.0, 2.0, 0.0])).tolist() == [
        -2,
        -0.5,
        0,
    ]
    assert jax.jit(gg.safe_log)(jnp.float16(0), 1e-10) == pytest.approx(np.log(6.104e-5), rel=1e-3)
    with pytest.raises(ValueError, match="eps must be"):
        gg.safe_sqrt(1.0, eps=-1e-3)


def test_safe_where():
    entropy = lambda p: gg.safe_where(p > 0, lambda p: p * jnp.log(p), 0.0, p).sum()
    for derivative in (jax.grad, jax.jacfwd):
        assert derivative(entropy)(jnp.array([0.0, 1.0, -1.0])).tolist() == [0, 1, 0]
    assert jnp.diag(jax.hessian(entropy)(jnp.array([0.0, 2.0]))).tolist() == [0, 0.5]


def test_clipping_and_scaling():
    tree = {"a": jnp.zeros((10, 10)), "b": jnp.zeros((10, 5)), "name": None}
    for size in (1, 1e35):
        grads = jax.grad(
            lambda t, s=size: (lambda t: 100 * s * t["a"].sum() + 50 * s * t["b"].sum())(gg.clip_gradient(t, 1.0))
        )(tree)
        assert jnp.linalg.norm(grads["a"]) == pytest.approx(0.9428, abs=5e-5)
    assert jax.jit(jax.grad(lambda x: gg.scale_gradient(x, -0.5) ** 2))(3.0) == -3
    assert jnp.isnan(jax.grad(lambda x: gg.clip_gradient(x, max_grad=1) * jnp.nan)(1.0))


@pytest.mark.parametrize("fun", [gg.safe_log, gg.safe_log1p, gg.safe_rsqrt, gg.safe_sqrt, gg.safe_exp])
def test_nan_survives_fusion_into_a_large_sum(fun):
    x = jnp.ones(100_000).at[5].set(jnp.nan)
    assert jnp.isnan(jax.jit(lambda x: fun(x).sum())(x))


def test_curvature_near_zero_and_far_from_it():
    @jax.jit
    def curvatures(small, large):
        of_small = [jax.grad(jax.grad(f))(small) / small for f in (gg.safe_arcsin, gg.safe_arccos, gg.safe_arctanh)]
        mixed = lambda f, x, y: jax.jacfwd(jax.grad(f), 1)(x, y)
        return [*of_small, mixed(gg.safe_power, 2.0, 0.0), mixed(gg.safe_arctan2, 0.0, large) * large**2]

    np.testing.assert_allclose(curvatures(1e-10, 1e10), [1, -1, 2, 0.5, -1], rtol=1e-5)
