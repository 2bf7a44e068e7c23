"""Decompositions that have a derivative at repeated values.

The derivative of eigenvectors divides by the gaps between eigenvalues. For a loss such as `V f(w) V^T` those terms
pair up into `(f(w_i) - f(w_j)) / (w_i - w_j)`, whose limit at a tie is `f'(w)`. Dropping the tied terms gives a finite
gradient that lacks this limit, and nothing that reaches the rule can restore it. So under differentiation tied values
are moved apart by about the square root of the dtype's precision, and the quotient becomes a finite difference.
`ties.py` decides which values those are, and how far they move. All others stay as `jnp` gives them.
`quotients.py` divides by the gaps, and deals with a quotient that rounding has spoiled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .backward import bounded
from .floats import check_bound, floating, working
from .quotients import LossPrecision, adjoint, checked_turns, inverse, turns
from .ties import Ties, separate, uncertainty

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


def _mm(*matrices: Array) -> Array:
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def _static(eps: Any) -> float | None:
    return None if eps is None else float(eps)


Parts = tuple[Array, ...]
# From the values, the left vectors, the tangent of the matrix, and the right vectors.
Turns = Callable[[Array, Array, Array, Array], list[Array]]


def _plain_turns(is_singular: bool, values: Array, left: Array, da: Array, right: Array) -> list[Array]:
    return turns(is_singular, values, _mm(adjoint(left), da, right))


class _Eigh(NamedTuple):
    """The steps of an eigendecomposition's derivative. Its parts are the values and the vectors."""

    eps: float | None
    rounding: LossPrecision
    is_singular = False

    def plain(self, a: Array) -> Parts:
        return tuple(jnp.linalg.eigh(a, symmetrize_input=False))

    def separated(self, a: Array) -> tuple[Parts, Ties]:
        values, vectors = self.plain(a)
        noise = uncertainty(a, vectors, values, vectors)
        values, reflection, ties = separate(values, noise, self.eps, False, self.rounding.least)
        return (values, _mm(vectors, reflection.astype(a.dtype))), ties

    def tangents(self, parts: Parts, da: Array, turns: Turns) -> Parts:
        values, vectors = parts
        dvalues, turn = turns(values, vectors, da, vectors)
        return dvalues, _mm(vectors, turn)


class _Svd(NamedTuple):
    """The steps of a singular value decomposition's derivative. Its parts are `U`, `S` and `Vh`."""

    eps: float | None
    rounding: LossPrecision
    full: bool
    is_singular = True

    def plain(self, a: Array) -> Parts:
        return tuple(jnp.linalg.svd(a, full_matrices=self.full))

    def separated(self, a: Array) -> tuple[Parts, Ties]:
        whole_u, s, whole_vh = self.plain(a)
        rank, whole_v = s.shape[-1], adjoint(whole_vh)
        # The rule divides by a singular value itself only to turn a complex phase, or to leave the thin basis.
        positive = jnp.iscomplexobj(a) or a.shape[-2] != a.shape[-1]
        noise = uncertainty(a, whole_u[..., :rank], s, whole_v[..., :rank])
        s, reflection, ties = separate(s[..., ::-1], noise[..., ::-1], self.eps, positive, self.rounding.least)
        reflection = reflection[..., ::-1, ::-1].astype(a.dtype)
        u, v = (jnp.concatenate([_mm(x[..., :rank], reflection), x[..., rank:]], -1) for x in (whole_u, whole_v))
        return (u, s[..., ::-1], adjoint(v)), Ties(*(x[..., ::-1] for x in ties))

    def tangents(self, parts: Parts, da: Array, turns: Turns) -> Parts:
        whole_u, s, whole_vh = parts
        rank = s.shape[-1]
        u, v = whole_u[..., :rank], adjoint(whole_vh)[..., :rank]
        ds, together, apart = turns(s, u, da, v)

        def basis(thin: Array, whole: Array, turn: Array, leaving: Array) -> Array:
            moved = _mm(thin, turn)
            if thin.shape[-2] > rank:
                moved += (leaving - _mm(thin, _mm(adjoint(thin), leaving))) * inverse(s)[..., None, :].astype(da.dtype)
            if not self.full:
                return moved
            return jnp.concatenate([moved, -_mm(thin, _mm(adjoint(moved), whole[..., rank:]))], axis=-1)

        du = basis(u, whole_u, together + apart, _mm(da, v))
        dv = basis(v, adjoint(whole_vh), together - apart, _mm(adjoint(da), u))
        return du, ds, adjoint(dv)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _decompose(method: _Eigh | _Svd, a: Array) -> Parts:
    return method.plain(a)


@_decompose.defjvp
def _decompose_jvp(method: _Eigh | _Svd, primals: Any, tangents: Any) -> tuple[Parts, Parts]:
    if not primals[0].size:
        parts = method.plain(primals[0])
        return parts, tuple(map(jnp.zeros_like, parts))
    parts, ties = _separated(method, primals[0])

    def checked(values: Array, left: Array, da: Array, right: Array) -> list[Array]:
        change = _mm(adjoint(left), da, right)
        fixed_change = _mm(adjoint(lax.stop_gradient(left)), da, lax.stop_gradient(right))
        return checked_turns(method.is_singular, method.rounding, ties, values, change, fixed_change)

    rule = functools.partial(_plain_turns, method.is_singular) if method.eps == 0 else checked
    return parts, method.tangents(parts, tangents[0], rule)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _separated(method: _Eigh | _Svd, a: Array) -> tuple[Parts, Ties]:
    """The decomposition with its ties moved apart.

    It has a rule of its own, so that derivatives of all orders see the same values and vectors.
    """
    return method.separated(a)


@_separated.defjvp
def _separated_jvp(method: _Eigh | _Svd, primals: Any, tangents: Any) -> Any:
    parts, ties = _separated(method, primals[0])
    moved = method.tangents(parts, tangents[0], functools.partial(_plain_turns, method.is_singular))
    return (parts, ties), (moved, jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), ties))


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
    rounding can tell apart are left alone, however small beside the largest, and zeros move no further than rounding
    has moved them. A derivative that rounding would spoil, as in bfloat16, is recovered if it can be and is otherwise
    NaN. `eps=0` moves and checks nothing, and is right only for losses of the eigenvalues or of whole eigenspaces.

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
        eps: The relative distance by which ties are moved apart. If it is given, zeros move that far too.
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
        full = full / 2 + adjoint(full) / 2
    else:
        lower = jnp.tril(adjoint(full) if UPLO == "U" else full)
        full = lower + adjoint(jnp.tril(lower, -1))
    values, vectors = _decompose(_Eigh(_static(eps), LossPrecision.of(a.dtype)), full)
    return EighResult(values.astype(jnp.finfo(a.dtype).dtype), vectors.astype(a.dtype))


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
    u, s, vh = _decompose(_Svd(_static(eps), LossPrecision.of(a.dtype), full_matrices), working(a))
    return SVDResult(u.astype(a.dtype), s.astype(real), vh.astype(a.dtype))
