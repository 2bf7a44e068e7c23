"""The derivatives of `safe_eigh` and `safe_svd` at ties are right or NaN, whatever rounds the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._safe import quotients


@pytest.fixture(autouse=True)
def full_products():
    """The tests round products themselves where they want that, so a GPU must not."""
    with jax.default_matmul_precision("highest"):
        yield


SPECTRA = [[1, 1, 1, 1, 1], [1, 1, 1, 2, 3], [0, 0, 0, 1, 2], [0, 0, 0, 0, 0], [0.3, 0.7, 1, 1.5, 2]]
IS_AT_ZERO = np.repeat([0 in spectrum for spectrum in SPECTRA], 8)
RANDOM = np.random.default_rng(0)
VALUES = np.repeat(np.array(SPECTRA, float), 8, axis=0)
VECTORS = np.linalg.qr(RANDOM.normal(size=(len(VALUES), 5, 5)))[0]
WEIGHTS, OTHER_WEIGHTS = RANDOM.normal(size=(2, *VECTORS.shape))
# Some matrices are diagonal, and their losses are the sum of all entries, or a single entry.
VECTORS[::8] = VECTORS[1::8] = np.eye(5)
WEIGHTS[::8], WEIGHTS[1::8] = 1, np.eye(5, k=1) * np.eye(5)[1]
MATRICES = (VECTORS * VALUES[:, None]) @ VECTORS.mT

FUNCTIONS = {
    "exponential": lambda w, xp: xp.exp(w / 2),
    "identity": lambda w, xp: w,
    "whitening": lambda w, xp: (w + 1e-3) ** -0.5,
}


def true_gradient(f, weights=WEIGHTS, values=VALUES, vectors=VECTORS):
    """That of `sum(weights * f(matrix))`, from divided differences in 64 bits."""
    slopes, results = f(values + 1e-30j, np).imag / 1e-30, f(values, np)
    gaps = values[:, :, None] - values[:, None]
    is_tied = np.abs(gaps) < 1e-9
    divided = np.where(is_tied, slopes[:, None], (results[:, :, None] - results[:, None]) / np.where(is_tied, 1, gaps))
    return vectors @ (divided * (vectors.mT @ (weights + weights.mT) / 2 @ vectors)) @ vectors.mT


def errors(found, true):
    return np.linalg.norm(np.asarray(found, float) - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2))


def tf32(x):
    return jax.lax.reduce_precision(x, 8, 10)


@jax.custom_vjp
def tf32_product(a, b):
    return tf32(a) @ tf32(b)


tf32_product.defvjp(
    lambda a, b: (tf32_product(a, b), (a, b)), lambda ab, g: (tf32(g) @ tf32(ab[1]).mT, tf32(ab[0]).mT @ tf32(g))
)


def applied(f, w, v, product=jnp.matmul):
    return product(v * f(w, jnp)[:, None], v.mT)


def gradient_of(decompose):
    """One compiled derivative serves every loss of the parts."""
    parts = jax.jit(lambda a: jax.vjp(lambda a: tuple(decompose(a)), a)[0])
    pulled = jax.jit(lambda a, cotangents: jax.vjp(lambda a: tuple(decompose(a)), a)[1](cotangents)[0])
    return lambda loss, a: pulled(a, jax.jit(jax.grad(lambda parts: loss(*parts)))(parts(a)))


through_eigh = gradient_of(gg.safe_eigh)


@pytest.mark.parametrize("product", [jnp.matmul, tf32_product])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_the_matrix_is_right_in_any_units(name, product):
    f = FUNCTIONS[name]
    for unit in (1, 1e-12, 1e12) if name == "exponential" else (1,):
        loss = lambda w, v, unit=unit: jnp.sum(WEIGHTS * applied(f, w / unit, v, product))
        found = through_eigh(loss, np.float32(MATRICES * unit)) * unit
        assert errors(found, true_gradient(f)).max() < 1e-2


def test_two_functions_or_one_that_cancels_are_right_or_nan(on_cpu):
    """A few in a hundred are off at tied zeros. Which ones depends on the basis that the solver picks."""
    exponential, logarithm = FUNCTIONS["exponential"], lambda w, xp: xp.log(1 + w)
    one = lambda w, v: jnp.sum(OTHER_WEIGHTS * applied(logarithm, w, v))
    both = lambda w, v: one(w, v) + jnp.sum(WEIGHTS * applied(exponential, w, v))
    true = true_gradient(logarithm, OTHER_WEIGHTS)
    for loss, expected in ((one, true), (both, true + true_gradient(exponential))):
        error = errors(through_eigh(loss, np.float32(MATRICES)), expected)
        assert error[~IS_AT_ZERO].max() < 1e-2 and not (error > 0.1).any()


@pytest.mark.slow
def test_a_jittered_log_determinant_agrees_with_jnp():
    def derivatives(eigh):
        loss = lambda a: jnp.sum(jnp.log(eigh(a)[0] + 1e-3))
        along = np.float32(WEIGHTS[18:24])
        return jax.jit(lambda a: jax.jvp(jax.value_and_grad(loss), (a,), (along,)))(np.float32(MATRICES[18:24]))

    ((value, slope), (_, curvature)), ((plain_value, _), _) = derivatives(gg.safe_eigh), derivatives(jnp.linalg.eigh)
    inverse = np.linalg.inv(MATRICES[18:24] + 1e-3 * np.eye(5))
    assert float(value) == pytest.approx(float(plain_value), rel=1e-4) and errors(slope, inverse).max() < 2e-3
    assert errors(curvature, -inverse @ (WEIGHTS + WEIGHTS.mT)[18:24] / 2 @ inverse).max() < 2e-2


@pytest.mark.slow
def test_bfloat16():
    a, f = jnp.asarray(MATRICES, jnp.bfloat16), FUNCTIONS["exponential"]
    found = through_eigh(lambda w, v: jnp.sum(WEIGHTS * applied(f, w, v)), a)
    assert errors(found, true_gradient(f, WEIGHTS, *np.linalg.eigh(np.asarray(a, float)))).max() < 5e-2


@pytest.mark.slow
def test_a_gpu_is_expected_to_have_tf32_products(monkeypatch):
    """No fit can tell that the quotient of two functions is spoiled."""
    monkeypatch.setattr(quotients, "current_platform", lambda: "cuda")
    terms = [(FUNCTIONS["exponential"], WEIGHTS), (lambda w, xp: 1 / (1 + w), OTHER_WEIGHTS)]
    loss = lambda w, v: sum(jnp.sum(weights * applied(f, w, v, tf32_product)) for f, weights in terms)
    with jax.default_matmul_precision(None):
        found = gradient_of(gg.safe_eigh)(loss, np.float32(MATRICES))
    error = errors(found, sum(true_gradient(*term) for term in terms))
    assert not (error > 0.1).any() and error[-8:].max() < 1e-2
    assert quotients.LossPrecision.of(jnp.float32).eps == np.finfo(np.float32).eps


@pytest.mark.slow
def test_with_tf32_two_functions_seldom_fit_by_chance(monkeypatch):
    monkeypatch.setattr(quotients, "current_platform", lambda: "cuda")
    random = np.random.default_rng(1)
    values = np.repeat([[1.0, 1, 2, 3, 4], [1, 1, 1, 2, 3], [0, 0, 1, 2, 3], [0, 0, 0, 1, 2]], 250, axis=0)
    vectors = np.linalg.qr(random.normal(size=(1000, 5, 5)))[0]
    functions = FUNCTIONS["exponential"], lambda w, xp: xp.log(1 + w)
    terms, through = list(zip(functions, random.normal(size=(2, 1000, 5, 5)))), gradient_of(gg.safe_eigh)

    def errors_of(terms):
        loss = lambda w, v: sum(jnp.sum(weights * applied(f, w, v, tf32_product)) for f, weights in terms)
        with jax.default_matmul_precision(None):
            found = through(loss, np.float32((vectors * values[:, None]) @ vectors.mT))
        return errors(found, sum(true_gradient(*term, values, vectors) for term in terms))

    assert np.sum(errors_of(terms) > 0.1) <= 8
    assert np.sum(errors_of(terms[:1]) < 0.02) >= 995


@pytest.mark.slow
def test_singular_values(on_cpu):
    through_svd, a = gradient_of(gg.safe_svd), np.float32(MATRICES)
    for product in (jnp.matmul, tf32_product):
        rebuilt = lambda u, s, vh, product=product: jnp.sum(WEIGHTS * product(u * s[:, None], vh))
        assert errors(through_svd(rebuilt, a), WEIGHTS).max() < 1e-2
    # This is a function of `a.T @ a` that isn't 0 at 0, so its cotangents cancel there.
    found = through_svd(lambda u, s, vh: jnp.sum(WEIGHTS * applied(FUNCTIONS["exponential"], s**2, vh.mT)), a)
    true = 2 * MATRICES @ true_gradient(FUNCTIONS["exponential"], values=VALUES**2)
    np.testing.assert_allclose(found, true, atol=2e-3 * np.abs(true).max())


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    f, a, along = FUNCTIONS["exponential"], np.float32(MATRICES), np.float32(WEIGHTS)
    function = lambda a, **options: applied(f, *gg.safe_eigh(a, **options))
    error = errors(jax.jit(lambda a: jax.jvp(function, (a,), (along,))[1])(a), true_gradient(f))
    assert error[~IS_AT_ZERO].max() < 1e-2 and not (error > 0.1).any()
    with_eps = jax.jit(lambda a: jax.jvp(lambda a: function(a, eps=3e-4), (a,), (along,))[1])(a)
    assert errors(with_eps, true_gradient(f)).max() < 2e-2

    def curvature(fun):
        return jax.jit(lambda a: jax.jvp(jax.grad(lambda a: jnp.sum(OTHER_WEIGHTS * fun(a))), (a,), (along,))[1])(a)

    found = curvature(lambda a: applied(lambda w, xp: 1 + w**2, *gg.safe_eigh(a)))
    error = errors(found, curvature(lambda a: jnp.linalg.matrix_power((a + a.mT) / 2, 2)))
    assert error[-8:].max() < 1e-3 and not (error > 0.1).any()
