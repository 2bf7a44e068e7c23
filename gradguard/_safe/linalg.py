"""Decompositions that have a derivative at repeated values.

The derivative of eigenvectors divides by the gaps between eigenvalues. For a loss such as `V f(w) V^T` those terms
pair up into `(f(w_i) - f(w_j)) / (w_i - w_j)`, whose limit at a tie is `f'(w)`. Dropping the tied terms gives a finite
gradient that lacks this limit, and nothing that reaches the rule can restore it. So under differentiation tied values
are moved apart by about the square root of the dtype's precision, and the quotient becomes a finite difference.
`ties.py` decides which values those are, and how far they move. All others stay as `jnp` gives them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .backward import bounded
from .floats import check_bound, floating, working
from .ties import separation, uncertainty

Array = jax.Array


class EighResult(NamedTuple):
    """What `safe_eigh` returns: a named tuple with the fields of `jnp.linalg.eigh`'s result.

    ```python
    result = gg.safe_eigh(jnp.diag(jnp.array([2.0, 1.0])))
    assert jnp.allclose(result.eigenvalues, jnp.array([1.0, 2.0]))
    ```

    Attributes:
        eigenvalues: In ascending order, of shape `(..., n)`.
        eigenvectors: One in each column, of shape `(..., n, n)`.
    """

    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    """What `safe_svd` returns: a named tuple with the fields of `jnp.linalg.svd`'s result.

    ```python
    a = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    result = gg.safe_svd(a)
    assert jnp.allclose(result.U * result.S @ result.Vh, a, atol=1e-2)
    ```

    Attributes:
        U: The left singular vectors, one in each column.
        S: The singular values, in descending order.
        Vh: The conjugates of the right singular vectors, one in each row.
    """

    U: Array
    S: Array
    Vh: Array


def _h(x: Array) -> Array:
    return jnp.conj(jnp.swapaxes(x, -1, -2))


def _mm(*matrices: Array) -> Array:
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def _inverse(x: Array) -> Array:
    small = jnp.abs(x) < jnp.finfo(x.dtype).tiny
    return jnp.where(small, 0, 1 / jnp.where(small, 1, x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eigh(a: Array, eps: float | None) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(a, symmetrize_input=False)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(eps: float | None, primals: Any, tangents: Any) -> Any:
    values, vectors = _eigh(primals[0], eps)
    noise = uncertainty(primals[0], vectors, values, vectors)
    values = values + separation(values, noise, eps, positive=False)
    change = _mm(_h(vectors), tangents[0], vectors)
    mixing = _inverse(values[..., None, :] - values[..., :, None]).astype(change.dtype)
    return (values, vectors), (jnp.diagonal(change, axis1=-2, axis2=-1).real, _mm(vectors, mixing * change))


def safe_eigh(
    a: ArrayLike,
    UPLO: str | None = None,
    symmetrize_input: bool = True,
    *,
    eps: float | None = None,
    max_grad: Any = None,
) -> EighResult:
    """`jnp.linalg.eigh`, with a derivative at repeated eigenvalues that is right for any loss that ignores the basis.

    Under differentiation, and only then, tied eigenvalues come back moved apart by about `eps` times their size:
    by default 3e-4 in float32 and 1e-8 in float64. That is also the accuracy of the gradient at a tie. Eigenvalues that
    rounding can tell apart are left alone, however small beside the largest. `eps=0` moves nothing, and is right only
    for losses of the eigenvalues or of whole eigenspaces.

    ```python
    def loss(a):
        w, v = gg.safe_eigh(a)
        return jnp.sum(v * jnp.exp(w) @ v.T)   # the sum of the matrix exponential

    assert jnp.allclose(jax.grad(loss)(jnp.eye(2)), jnp.e, rtol=1e-2)   # jnp.linalg.eigh gives NaN
    ```

    Args:
        a: Symmetric or Hermitian matrices, of shape `(..., n, n)`.
        UPLO: The triangle that is read if `symmetrize_input` is false: `"L"`, the default, or `"U"`.
        symmetrize_input: Decompose the mean of `a` and its conjugate transpose.
        eps: The relative distance by which ties are moved apart.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        An `EighResult`, which unpacks into the eigenvalues and the eigenvectors.
    """
    check_bound("eps", eps)
    (a,) = bounded(floating("safe_eigh", a, real=False), max_grad)
    if UPLO not in (None, "L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', but got {UPLO!r}.")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"safe_eigh needs square matrices, but got shape {a.shape}.")
    full = working(a)
    if symmetrize_input:
        full = full / 2 + _h(full) / 2
    else:
        lower = jnp.tril(_h(full) if UPLO == "U" else full)
        full = lower + _h(jnp.tril(lower, -1))
    values, vectors = _eigh(full, eps)
    return EighResult(values.astype(jnp.finfo(a.dtype).dtype), vectors.astype(a.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _svd(a: Array, full: bool, eps: float | None) -> tuple[Array, Array, Array]:
    u, s, vh = jnp.linalg.svd(a, full_matrices=full)
    return u, s, vh


@_svd.defjvp
def _svd_jvp(full: bool, eps: float | None, primals: Any, tangents: Any) -> Any:
    (a,), (da,) = primals, tangents
    whole_u, s, whole_vh = _svd(a, full, eps)
    rank = s.shape[-1]
    u, v = whole_u[..., :rank], _h(whole_vh)[..., :rank]
    # The rule divides by a singular value itself only to turn a complex phase, or to leave the thin basis.
    is_complex = jnp.iscomplexobj(a)
    positive = is_complex or a.shape[-2] != a.shape[-1]
    noise = uncertainty(a, u, s, v)
    s = s + separation(s[..., ::-1], noise[..., ::-1], eps, positive)[..., ::-1]
    change = _mm(_h(u), da, v)
    # The Hermitian part of the change turns both bases the same way, and the rest turns them against each other.
    together = (change + _h(change)) / 2 * _inverse(s[..., None, :] - s[..., :, None]).astype(a.dtype)
    apart = (change - _h(change)) / 2 * _inverse(s[..., None, :] + s[..., :, None]).astype(a.dtype)
    if not is_complex:
        # The diagonal is zero already, but reverse mode would add and subtract a term of size 1/s there.
        apart = jnp.where(jnp.eye(rank, dtype=bool), 0, apart)
    inverse = _inverse(s)[..., None, :].astype(a.dtype)

    def basis(thin: Array, whole: Array, turn: Array, leaving: Array) -> Array:
        moved = _mm(thin, turn)
        if thin.shape[-2] > rank:
            moved += (leaving - _mm(thin, _mm(_h(thin), leaving))) * inverse
        return jnp.concatenate([moved, -_mm(thin, _mm(_h(moved), whole[..., rank:]))], axis=-1) if full else moved

    du = basis(u, whole_u, together + apart, _mm(da, v))
    dv = basis(v, _h(whole_vh), together - apart, _mm(_h(da), u))
    return (whole_u, s, whole_vh), (du, jnp.diagonal(change, axis1=-2, axis2=-1).real, _h(dv))


def safe_svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, *, eps: float | None = None, max_grad: Any = None
) -> Any:
    """`jnp.linalg.svd`, with a derivative at repeated and at zero singular values.

    ```python
    def loss(a):
        u, _, vh = gg.safe_svd(a)
        return (u @ vh)[0, 1]   # an entry of the nearest orthogonal matrix

    assert jnp.isfinite(jax.grad(loss)(jnp.eye(2))).all()
    ```

    Args:
        a: Real or complex matrices, of shape `(..., m, n)`.
        full_matrices: Make `U` and `Vh` square. Otherwise they have `min(m, n)` columns and rows.
        compute_uv: If false, compute only the singular values.
        eps: The relative distance by which ties are moved apart under differentiation, as for `safe_eigh`.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        An `SVDResult`, which unpacks into `U`, `S` and `Vh`. With `compute_uv=False`, only the array `S`.
    """
    check_bound("eps", eps)
    (a,) = bounded(floating("safe_svd", a, real=False), max_grad)
    real = jnp.finfo(a.dtype).dtype
    if not compute_uv:
        return jnp.linalg.svd(working(a), compute_uv=False).astype(real)
    u, s, vh = _svd(working(a), full_matrices, eps)
    return SVDResult(u.astype(a.dtype), s.astype(real), vh.astype(a.dtype))
