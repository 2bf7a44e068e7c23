"""A QR decomposition that can be differentiated where the matrix doesn't have full rank.

The columns of Q and the rows of R before the first zero on R's diagonal depend smoothly on the matrix. JAX's rule
loses them too, since it solves with all of R. The later ones have no derivative, and get NaN times a tangent. If
nothing uses them, `_repair/strong_zeros.py` takes that 0 * NaN for 0. Otherwise it stays a fault.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.config import allow_promotion
from .._safe.quotients import adjoint

Array = jax.Array


def qr(matrix: Array, *, full_matrices: bool, pivoting: bool = False, **params: Any) -> Any:
    """In place of the primitive. A matrix of full rank keeps JAX's own rule."""
    if pivoting or not matrix.size:
        return NotImplemented

    def decompose(matrix: Array) -> list[Array]:
        return lax.linalg.qr_p.bind(matrix, full_matrices=full_matrices, pivoting=pivoting, **params)

    @jax.custom_jvp
    def deficient(matrix: Array) -> list[Array]:
        return decompose(matrix)

    @deficient.defjvp
    def deficient_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        q, r = deficient(*primals)
        with allow_promotion():
            return [q, r], _tangents(primals[0], q, r, tangents[0])

    with allow_promotion():
        q, r = deficient(matrix)
        has_full_rank = _is_leading(r)[..., -1, None, None]
        own_q, own_r = decompose(jnp.where(has_full_rank, matrix, jnp.eye(*matrix.shape[-2:], dtype=matrix.dtype)))
        return jnp.where(has_full_rank, own_q, q), jnp.where(has_full_rank, own_r, r)


def _is_leading(r: Array) -> Array:
    """Which entries of the diagonal come before its first zero."""
    return jnp.cumsum(jnp.diagonal(r, axis1=-2, axis2=-1) == 0, axis=-1) == 0


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)


def _mixed(tangent: Array, axis: int) -> Array:
    """A sum with irregular weights, so that terms which aren't zero are unlikely to cancel."""
    weights = 2 + jnp.sin(lax.broadcasted_iota(jnp.float32, tangent.shape, tangent.ndim + axis))
    return jnp.sum(tangent * weights.astype(tangent.dtype), axis, keepdims=True)


def _tangents(matrix: Array, q: Array, r: Array, tangent: Array) -> list[Array]:
    size = min(matrix.shape[-2:])
    leading = _is_leading(r)
    columns, rows = leading[..., None, :], leading[..., :, None]
    identity = jnp.eye(size, dtype=r.dtype)

    # The usual rule, on the leading columns. The others are masked, since their number isn't static.
    basis = jnp.where(columns, q[..., :size], 0)
    triangle = jnp.where(columns, r[..., :size, :size], identity)
    solved = lax.linalg.triangular_solve(triangle, jnp.where(columns, tangent[..., :size], 0))
    within = _product(adjoint(basis), solved)
    below = jnp.tril(within, -1)
    rotation = below - adjoint(below) + identity * (within - jnp.conj(within)) / 2
    dq = _product(basis, rotation - within) + solved
    dr = jnp.triu(_product(adjoint(dq), matrix) + _product(adjoint(basis), tangent))

    # The other rows of R move only if a column leaves the span of the leading ones, or is outside it already.
    anything = _mixed(_mixed(tangent, -1), -2)
    leaving = _mixed(tangent - _product(solved, r[..., :size, :]), -2)
    is_outside = jnp.any(jnp.where(rows, 0, r[..., :size, :]) != 0, axis=-2, keepdims=True)
    is_undefined = jnp.triu(jnp.broadcast_to(~rows, dr.shape))
    dr += jnp.where(is_undefined, jnp.nan, 0) * (leaving + jnp.where(is_outside, anything, 0))

    # A complete decomposition has further columns of Q, which are undefined too, and rows of R that are always zero.
    extra, batch = q.shape[-1] - size, [(0, 0)] * (q.ndim - 2)
    is_defined = jnp.pad(columns, [*batch, (0, 0), (0, extra)])
    dq = jnp.pad(dq, [*batch, (0, 0), (0, extra)]) + jnp.where(is_defined, 0, jnp.nan) * anything
    return [dq, jnp.pad(dr, [*batch, (0, extra), (0, 0)])]
