import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import gradguard as gg
from gradguard._jax.config import enable_x64

norm = lambda x: mp.sqrt(sum(v * v for v in x))
logsumexp = lambda x: max(x) + mp.log(sum(mp.exp(max(v - max(x), -9999)) for v in x))
EXACT = {
    "norm": (jnp.linalg.norm, lambda x: [norm(x)]),
    "normalize": (lambda x: x / jnp.linalg.norm(x), lambda x: [v / (norm(x) or 1) for v in x]),
    "std": (jnp.std, lambda x: [norm([v - sum(x) / len(x) for v in x]) / mp.sqrt(len(x))]),
    "logsumexp": (jax.nn.logsumexp, lambda x: [logsumexp(x)]),
    "softmax": (jax.nn.softmax, lambda x: [mp.exp(max(v - logsumexp(x), -9999)) for v in x]),
    "log_softmax": (jax.nn.log_softmax, lambda x: [v - logsumexp(x) for v in x]),
}


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("name", EXACT)
def test_the_whole_range(name, dtype):
    safe, info = getattr(gg, f"safe_{name}"), jnp.finfo(dtype)
    both = jax.jit(lambda x: (safe(x), jax.jacrev(safe)(x)))

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.integers(info.minexp + 4, info.maxexp - 4), st.lists(st.integers(-15, 15), min_size=3, max_size=3))
    def check(exponent, entries):
        x = np.array([entry * 2.0**exponent for entry in entries])
        value, slopes = both(x.astype(dtype))
        assert value.dtype == dtype and jnp.isfinite(value).all() and jnp.isfinite(slopes).all()
        truth = EXACT[name][1]([mp.mpf(v) for v in x])
        size = max(map(abs, truth)) + ("log" in name)
        if size < float(info.max):
            assert all(
                abs(a - b) <= 8 * float(info.eps) * size for a, b in zip(np.ravel(value).astype(np.float64), truth)
            )

    with enable_x64(dtype == jnp.float64), mp.workprec(1200):
        check()


@pytest.mark.parametrize("name", EXACT)
def test_derivatives_match_the_twin_and_nan_stays(name):
    x, safe = jnp.array([0.3, -1.2, 2.0]), getattr(gg, f"safe_{name}")
    ours, theirs = (jax.jit(lambda x, f=f: (jax.jacrev(f)(x), jax.hessian(f)(x))) for f in (safe, EXACT[name][0]))
    for a, b in zip(ours(x), theirs(x)):
        np.testing.assert_allclose(a, b, atol=2e-6)
    assert all(jnp.isfinite(d).all() for d in ours(0 * x))
    assert jnp.isnan(safe(x.at[0].set(jnp.nan))).all()


@pytest.mark.slow
def test_reference_values():
    with enable_x64(True):
        value, grads = jax.value_and_grad(gg.safe_logsumexp)(jnp.array([1000.0, 1001, 1002]))
        assert value == pytest.approx(1002.4076059644444, rel=1e-15)
        np.testing.assert_allclose(grads, [0.09003057, 0.24472847, 0.66524096], atol=5e-9)
        assert gg.safe_softmax(jnp.array([1.0, 2, 1000])).tolist() == [0, 0, 1]
    for size in (1e20, 1e-30):
        value, grads = jax.jit(jax.value_and_grad(gg.safe_norm))(size * jnp.array([3.0, 4.0]))
        np.testing.assert_allclose([value, *grads], [5 * size, 0.6, 0.8], rtol=1e-6)
    assert not jax.grad(gg.safe_std)(jnp.full(7, 0.1)).any()


def test_masked_rows():
    x = jnp.array([[-jnp.inf, -jnp.inf], [0.0, -jnp.inf]])
    assert gg.safe_softmax(x).tolist() == gg.safe_softmax(jnp.zeros((2, 2)), where=x == 0).tolist() == [[0, 0], [1, 0]]
    assert jax.jacrev(lambda x: gg.safe_logsumexp(x, 1))(x).sum(axis=(1, 2)).tolist() == [0, 1]
    assert jnp.isfinite(gg.safe_log_softmax(x)).all() and not jax.jacrev(gg.safe_log_softmax)(x).any()


@pytest.mark.slow
def test_options_match_jnp():
    x = jax.random.normal(jax.random.key(0), (3, 4))
    for ord, axis in ((1, 0), (3, 1), (jnp.inf, 1), (-1, 0), (0, 1), ("nuc", None), (2, None), (None, (0, 1))):
        ours, theirs = (
            jax.jit(jax.value_and_grad(lambda x, f=f, o=ord, a=axis: (f(x, o, a) ** 2).sum()))
            for f in (gg.safe_norm, jnp.linalg.norm)
        )
        for a, b in zip(ours(x), theirs(x)):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
        assert jnp.isfinite(ours(0 * x)[1]).all()
    np.testing.assert_allclose(
        gg.safe_std(x, 1, ddof=1, keepdims=True), jnp.std(x, 1, ddof=1, keepdims=True), rtol=1e-5
    )
    np.testing.assert_allclose(gg.safe_logsumexp(x, 1, jnp.abs(x)), jax.nn.logsumexp(x, 1, jnp.abs(x)), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(gg.safe_norm)(x + 2j), jax.grad(jnp.linalg.norm)(x + 2j), rtol=1e-5)


def h(x):
    return x.conj().T


def through_eigh(a):
    w, v = gg.safe_eigh(a)
    return (v * (w**3 + w)) @ h(v)


def through_svd(a):
    u, s, vh = gg.safe_svd(a, full_matrices=False)
    return (u * (s**3 + s)) @ vh


def cubed(a):
    return a @ h(a) @ a + a


def cubed_hermitian(a):
    return cubed((a + h(a)) / 2)


@functools.partial(jax.jit, static_argnums=0)
def value_and_gradient(f, a, weights):
    return f(a), jax.grad(lambda a: jnp.sum(weights * f(a)).real)(a)


@pytest.mark.slow
@pytest.mark.parametrize("values", [[1, 1, 2], [0, 0, 3], [2, 2, 2], [0, 0, 0], [1, 2, 3]])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-3), (np.complex128, 1e-6)])
def test_decompositions_at_repeated_values(values, dtype, tolerance):
    random = np.random.default_rng(0)
    draw = lambda *shape: (
        random.normal(size=shape) + (1j * random.normal(size=shape) if dtype == np.complex128 else 0)
    ).astype(dtype)
    basis, tall = np.linalg.qr(draw(3, 3))[0], np.linalg.qr(draw(4, 3))[0]
    with enable_x64(dtype == np.complex128):
        square, oblong = (((left * values) @ h(basis)).astype(dtype) for left in (basis, tall))
        for ours, theirs, a in (
            (through_eigh, cubed_hermitian, square),
            (through_svd, cubed, oblong),
            (through_svd, cubed, h(oblong)),
        ):
            weights = draw(*a.shape)
            (value, found), (true_value, true) = (value_and_gradient(f, a, weights) for f in (ours, theirs))
            np.testing.assert_allclose(found, true, atol=tolerance * np.abs(true).max())
            np.testing.assert_allclose(value, true_value, atol=1e-4)


@pytest.mark.slow
def test_decompositions_match_jnp_elsewhere():
    a = jax.random.normal(jax.random.key(1), (2, 3, 3))
    for safe, twin in ((gg.safe_eigh, jnp.linalg.eigh), (gg.safe_svd, jnp.linalg.svd)):
        hessian = lambda f: jax.jit(jax.hessian(lambda a: sum(jnp.sum(part**4) for part in f(a))))(a)
        np.testing.assert_allclose(hessian(safe), hessian(twin), rtol=2e-3, atol=2e-3)
        assert all(part.dtype == jnp.bfloat16 for part in safe(a.astype(jnp.bfloat16)))


@pytest.mark.parametrize("name", ["norm", "normalize", "std"])
def test_curvature_in_any_units(name):
    x, power = np.float32([1, 2, -3]), 0 if name == "normalize" else 1
    hessian = jax.jit(jax.hessian(getattr(gg, f"safe_{name}")))
    for unit in (1e-14, 1e-10, 1e-6, 1e6, 1e10, 1e14):
        np.testing.assert_allclose(hessian(x * unit) * unit ** (2 - power), hessian(x), atol=1e-5)
