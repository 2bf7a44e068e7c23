"""`safe_eigh` and `safe_svd` move only tied values, and those by little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import further

import gradguard as gg
from gradguard._jax.config import enable_x64

DTYPES = [np.float32, np.complex64, np.float64]
SINGLE = lambda dtype: np.finfo(dtype).bits == 32


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def draw(seed, dtype, *shape):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if np.issubdtype(dtype, np.complexfloating) else real


def rotated(values, dtype, rows=None, seeds=8):
    """A batch of matrices with these values: Hermitian ones, or ones with this many `rows`."""
    size = len(values)
    right = np.linalg.qr(draw(0, dtype, seeds, size, size))[0]
    left = right if rows is None else np.linalg.qr(draw(1, dtype, seeds, rows, size))[0]
    return ((left * np.array(values)) @ adjoint(right)).astype(dtype)


@jax.jit
def eigenvalues(a):
    """As they come back under differentiation, and as `jnp` has them."""
    return jax.jvp(lambda a: gg.safe_eigh(a)[0], (a,), (a,))[0], jnp.linalg.eigh(a)[0]


@jax.jit
def singular_values(a):
    return jax.jvp(lambda a: gg.safe_svd(a, False)[1], (a,), (a,))[0], jnp.linalg.svd(a, False)[1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_resolved_values_stay_as_they_are(dtype):
    wide = 1e5 if SINGLE(dtype) else 1e13
    grades = np.array([wide, 1, 1 / wide])
    matrices = [
        np.diag([1e6, 2, 1]),
        np.diag([1e15, 1e-15, 3e-15]),
        np.diag([1, 1 + 1e-5, -1e-9]),
        grades[:, None] ** 0.5 * (np.eye(3) + 0.2) * grades**0.5,
        *rotated([wide, 2, 1], dtype),
    ]
    batch = np.concatenate([np.array(matrices) * scale for scale in (1e-18, 1, 1e18)]).astype(dtype)
    with enable_x64(not SINGLE(dtype)):
        np.testing.assert_array_equal(*eigenvalues(batch))
        np.testing.assert_array_equal(*singular_values(np.pad(batch, ((0, 0), (0, 2), (0, 0)))))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-3), (np.float64, 2e-6)])
def test_a_log_determinant_beside_a_large_value(dtype, tolerance):
    values = np.array([[1e6, 3, 2, 1], [1e6, 2, 1, 1], [1e6, 1, 1, 1], [1e12, 1, 1e-12, 1e-12]])
    with enable_x64(not SINGLE(dtype)):
        for spectrum in (lambda a: gg.safe_eigh(a)[0], lambda a: gg.safe_svd(a)[1]):
            both = jax.jit(jax.value_and_grad(lambda a, spectrum=spectrum: jnp.log(spectrum(a)).sum()))
            value, slopes = both((np.eye(4) * values[:, None]).astype(dtype))
            np.testing.assert_allclose(value, np.log(values).sum(), rtol=1e-4)
            np.testing.assert_allclose(np.diagonal(slopes, axis1=1, axis2=2), 1 / values, rtol=tolerance)


@pytest.mark.parametrize("values", [[1, 1, 1.0001, 5], [0, 0, 1e-6, 1], [-1e-6, 0, 0, 1], [1, 1, 1.0001, 1.0001]])
def test_a_tie_stays_clear_of_its_neighbours(values):
    moved, plain = eigenvalues(np.diag(values).astype(np.float32))
    assert (np.diff(moved) > 0).all()
    assert np.abs(moved - plain).max() <= 0.11 * np.diff(np.unique(values)).min()


SMALL = [[1, 1, 1, 2], [0, 0, 0, 1], [0, 0, 0.05, 1], [0.01, 0.01, 1, 1]]
LARGE = [[0] * 28 + [0.5, 1], [1] * 30]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spectra", "dtype"),
    [(SMALL, np.float32), further(SMALL, np.complex64), further(SMALL, np.float64), (LARGE, np.float32)],
)
def test_ties_split_by_rounding_keep_their_gradient(spectra, dtype):
    """The references are polynomials of the matrix, in 64 bits. The constant makes a step that is too small show."""

    def through_eigh(a):
        w, v = gg.safe_eigh(a)
        return (v * (1 + w + w**2)[..., None, :]) @ adjoint(v)

    def through_svd(a):
        u, s, vh = gg.safe_svd(a, full_matrices=False)
        return (u * (s + s**3)[..., None, :]) @ vh

    def quadratic(a):
        a = (a + adjoint(a)) / 2
        return a + a @ a

    batch = lambda rows: np.concatenate([rotated(values, dtype, rows) for values in spectra])
    for ours, theirs, a in (
        (through_eigh, quadratic, batch(None)),
        (through_svd, lambda a: a + a @ adjoint(a) @ a, batch(len(spectra[0]) + 2)),
    ):
        weights = draw(2, dtype, *a.shape)
        gradient = lambda f, a, weights=weights: jax.jit(jax.grad(lambda a: (weights * f(a)).real.sum()))(a)
        with enable_x64(True):
            true = np.asarray(gradient(theirs, a.astype(weights.dtype)))
        with enable_x64(not SINGLE(dtype)):
            found = np.asarray(gradient(ours, a))
        errors = np.abs(found - true).max((1, 2)) / np.abs(true).max((1, 2))
        assert errors.max() < (1e-2 if SINGLE(dtype) else 1e-6)


def test_eps_zero_and_empty_matrices():
    values, _ = jax.jvp(lambda a: gg.safe_eigh(a, eps=0)[0], (jnp.eye(3),), (jnp.eye(3),))
    assert values.tolist() == jnp.linalg.eigh(jnp.eye(3))[0].tolist()
    assert eigenvalues(jnp.zeros((0, 0)))[0].shape == singular_values(jnp.zeros((2, 0)))[0].shape == (0,)


@pytest.mark.slow
def test_close_values_of_a_large_dense_matrix_stay_as_they_are():
    matrices = rotated(np.logspace(0, 4, 512), np.float32, seeds=1)
    np.testing.assert_array_equal(*eigenvalues(matrices))
    np.testing.assert_array_equal(*singular_values(matrices))


@pytest.mark.slow
def test_the_zeros_of_a_large_gram_matrix_are_tied():
    """They come apart, but stay within a few times the rounding that `jnp` leaves in them."""
    x = draw(0, np.float32, 40, 256).astype(np.float32)
    moved, plain = eigenvalues(x.T @ x)
    assert (np.diff(moved) > 0).all() and (moved[:216] > plain[:216]).all()
    assert np.abs(moved[:216]).max() < 3 * np.abs(plain[:216]).max()


@pytest.mark.parametrize("values_of", [lambda a: gg.safe_eigh(a)[0], lambda a: gg.safe_svd(a)[1]])
def test_a_loss_of_tied_values_near_its_minimum(values_of):
    """An elastic energy close to rest has a smaller slope than the step by which ties are moved apart."""
    slope = jax.jit(jax.grad(lambda a: jnp.sum((values_of(a) - 1) ** 2)))
    for stretches in ([1, 1, 1], [1.0001] * 3, [1.001, 0.9997, 0.9997]):
        a = jnp.diag(jnp.array(stretches, jnp.float32))
        np.testing.assert_allclose(slope(a), 2 * (a - jnp.eye(3)), atol=1e-6)
