"""The softmax family, defined for rows in which everything is masked."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .backward import bounded
from .floats import floating, saturate, working

Array = jax.Array
Axis = int | tuple[int, ...] | None


def _parts(x: Array, axis: Axis) -> tuple[Array, Array, Array]:
    """`x` less its row's largest entry, the sum of exponentials of that (1 for an empty row), and that entry."""
    x = working(x)
    x = jnp.where(x == jnp.inf, jnp.finfo(x.dtype).max, x)
    top = lax.stop_gradient(jnp.max(x, axis=axis, keepdims=True, initial=-jnp.inf))
    empty = top == -jnp.inf
    shifted = x - jnp.where(empty, 0, top)
    return shifted, jnp.where(empty, 1, jnp.sum(jnp.exp(shifted), axis=axis, keepdims=True)), top


def _weighted(weights: Array, tangent: Array, axis: Axis) -> Array:
    return jnp.sum(working(weights) * working(tangent), axis=axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axis: Axis) -> Array:
    shifted, total, _ = _parts(x, axis)
    return (jnp.exp(shifted) / total).astype(x.dtype)


@_softmax.defjvp
def _softmax_jvp(axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    p = _softmax(primals[0], axis)
    return p, (working(p) * (working(tangents[0]) - _weighted(p, tangents[0], axis))).astype(p.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _logsumexp(x: Array, axis: Axis) -> Array:
    _, total, top = _parts(x, axis)
    return saturate(top + jnp.log(total), x.dtype)


@_logsumexp.defjvp
def _logsumexp_jvp(axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,) = primals
    return _logsumexp(x, axis), _weighted(_softmax(x, axis), tangents[0], axis).astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_softmax(x: Array, axis: Axis) -> Array:
    shifted, total, _ = _parts(x, axis)
    return saturate(shifted - jnp.log(total), x.dtype)


@_log_softmax.defjvp
def _log_softmax_jvp(axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    out = _log_softmax(x, axis)
    moving = (working(tangent) - _weighted(_softmax(x, axis), tangent, axis)).astype(x.dtype)
    return out, jnp.where(out == jnp.finfo(x.dtype).min, 0, moving)


def _masked(name: str, x: ArrayLike, where: ArrayLike | None, max_grad: Any) -> Array:
    (x,) = bounded(floating(name, x), max_grad)
    return x if where is None else jnp.where(where, x, -jnp.inf)


def safe_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, max_grad: Any = None) -> Array:
    """`jax.nn.softmax`. A row that is all `-inf`, or all masked by `where`, gives zeros with slope 0.

    ```python
    padding = jnp.full(3, -jnp.inf)
    assert not gg.safe_softmax(padding).any()   # jax.nn.softmax gives NaN
    ```

    Args:
        x: The logits, a real array.
        axis: The axis or axes over which the probabilities sum to 1.
        where: A mask that broadcasts with `x`. Entries where it is false count as `-inf`.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The probabilities. Masked entries are 0.
    """
    return _softmax(_masked("safe_softmax", x, where, max_grad), axis)


def safe_log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, max_grad: Any = None) -> Array:
    """`jax.nn.log_softmax`. A masked entry gives the dtype's lowest number, with slope 0.

    ```python
    log_p = gg.safe_log_softmax(jnp.zeros(2), where=jnp.array([True, False]))
    assert log_p.tolist() == [0, jnp.finfo(log_p.dtype).min]
    ```

    Args:
        x: The logits, a real array.
        axis: The axis or axes over which the probabilities sum to 1.
        where: A mask that broadcasts with `x`. Entries where it is false count as `-inf`.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The logarithms of the probabilities.
    """
    return _log_softmax(_masked("safe_log_softmax", x, where, max_grad), axis)


def safe_logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    max_grad: Any = None,
) -> Array:
    """`jax.nn.logsumexp`. An empty sum, or with weights `b` one that is not positive, gives the lowest number.

    ```python
    padding = jnp.full(3, -jnp.inf)
    assert jnp.isfinite(gg.safe_logsumexp(padding))
    assert not jax.grad(gg.safe_logsumexp)(padding).any()
    ```

    Args:
        a: A real array.
        axis: The axis or axes to sum over. By default all.
        b: A weight for each exponential, which broadcasts with `a`.
        keepdims: Keep the reduced axes, with size 1.
        where: A mask that broadcasts with `a`. Entries where it is false are left out.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        `log(sum(b * exp(a)))` along `axis`.
    """
    if b is None:
        out = _logsumexp(_masked("safe_logsumexp", a, where, max_grad), axis)
    else:
        a, b = jnp.broadcast_arrays(*bounded(floating("safe_logsumexp", a, b), max_grad))
        a, weights = working(_masked("safe_logsumexp", a, where, None)), working(b)
        _, _, top = _parts(jnp.where(weights == 0, -jnp.inf, a), axis)
        limit = 0.69 * jnp.finfo(a.dtype).maxexp  # only entries of weight 0 can lie above the top
        shifted = saturate(a, a.dtype) - jnp.where(top == -jnp.inf, 0, top)
        total = jnp.sum(weights * jnp.exp(jnp.minimum(shifted, limit)), axis=axis, keepdims=True)
        out = saturate(jnp.where(total <= 0, -jnp.inf, top + jnp.log(jnp.where(total <= 0, 1, total))), b.dtype)
    return out if keepdims else jnp.squeeze(out, axis)
