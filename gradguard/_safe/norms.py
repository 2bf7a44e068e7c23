"""Norms and deviations that have a slope at zero, and square nothing that could overflow or underflow."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .backward import bounded
from .elementwise import safe_power
from .floats import binary_scale, check_bound, floating, saturate, working

Array = jax.Array
Axis = int | tuple[int, ...] | None


def _rescaled(x: Array, axis: Axis) -> tuple[Array, Array]:
    x = working(x)
    scale = binary_scale(jnp.max(jnp.abs(x), axis=axis, keepdims=True, initial=0))
    return saturate(x, x.dtype) * scale.astype(x.dtype), scale


def _dot(a: Array, b: Array, axis: Axis) -> Array:
    return jnp.sum((jnp.conj(a) * b).real, axis=axis, keepdims=True)


def _root(square: Array) -> tuple[Array, Array]:
    """The root of a sum of squares, and its reciprocal, both 0 at 0."""
    root = jnp.sqrt(jnp.where(square == 0, 1, square))
    return jnp.where(square == 0, 0, root), jnp.where(square == 0, 0, 1 / root)


def _real_dtype(x: Array) -> Any:
    return jnp.finfo(x.dtype).dtype


def _centred(x: Array, axis: Axis, count: float | None) -> tuple[Array, Array]:
    x, scale = _rescaled(x, axis)
    if count is None:
        return x, scale
    # Rounding in the mean would leave a constant with a small deviation, and so with a slope of size 1.
    shifted = x - lax.stop_gradient(jnp.max(x.real, axis=axis, keepdims=True))
    return (shifted - jnp.mean(shifted, axis=axis, keepdims=True)) / math.sqrt(count), scale


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _length(x: Array, axis: Axis, count: float | None) -> Array:
    """The Euclidean norm or, given the `count` to divide by, the standard deviation."""
    scaled, scale = _centred(x, axis, count)
    return saturate(_root(_dot(scaled, scaled, axis))[0] / scale, _real_dtype(x))


@_length.defjvp
def _length_jvp(axis: Axis, count: float | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    scaled, _ = _centred(primals[0], axis, count)
    slope = scaled * (_root(_dot(scaled, scaled, axis))[1] / math.sqrt(count or 1)).astype(scaled.dtype)
    out = _length(primals[0], axis, count)
    return out, _dot(slope, working(tangents[0]), axis).astype(out.dtype)


def _other_norm(x: Array, ord: Any, axis: Axis) -> Array:
    x32 = working(x)
    largest = lax.stop_gradient(jnp.max(jnp.abs(x32), axis=axis, keepdims=True))
    info = jnp.finfo(x32.dtype)
    scale = jnp.clip(largest, info.tiny, 0.25 / info.tiny)
    return saturate(_unit_norm(x32, scale, ord, axis), _real_dtype(x)) * (largest != 0).astype(_real_dtype(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _unit_norm(x: Array, scale: Array, ord: Any, axis: Axis) -> Array:
    return _plain_norm(x / scale.astype(x.dtype), ord, axis) * scale


@_unit_norm.defjvp
def _unit_norm_jvp(ord: Any, axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A norm's slope does not depend on scale, so the tangent is never multiplied by it."""
    x, scale = primals
    _, tangent = jax.jvp(lambda u: _plain_norm(u, ord, axis), (x / scale.astype(x.dtype),), (tangents[0],))
    return _unit_norm(x, scale, ord, axis), tangent


def _plain_norm(x: Array, ord: Any, axis: Axis) -> Array:
    vector = x.ndim == 1 if axis is None else isinstance(axis, int) or len(axis) == 1
    if vector and not isinstance(ord, str) and 0 < ord < math.inf:
        return safe_power(jnp.sum(safe_power(jnp.abs(x), ord), axis=axis, keepdims=True), 1 / ord)
    if vector and not isinstance(ord, str) and -math.inf < ord < 0:
        least = lax.stop_gradient(jnp.min(jnp.abs(x), axis=axis, keepdims=True))
        ratios = jnp.where(least == 0, 1, jnp.abs(x) / jnp.where(least == 0, 1, least))
        return least * safe_power(jnp.sum(safe_power(ratios, ord), axis=axis, keepdims=True), 1 / ord)
    return jnp.linalg.norm(x, ord, axis, keepdims=True)


def safe_norm(
    x: ArrayLike, ord: Any = None, axis: Axis = None, keepdims: bool = False, *, eps: Any = None, max_grad: Any = None
) -> Array:
    """`jnp.linalg.norm`, with slope 0 at the zero vector. It is right for entries of 1e20 or 1e-30 in float32.

    ```python
    assert not jax.grad(gg.safe_norm)(jnp.zeros(3)).any()   # jnp.linalg.norm gives NaN
    ```

    Args:
        x: A real or complex array.
        ord: Which norm, as for `jnp.linalg.norm`. By default the root of the sum of squares.
        axis: The axis of the vectors, or the two axes of the matrices. By default the whole array.
        keepdims: Keep the reduced axes, with size 1.
        eps: A floor for the result, which has slope 0 there.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The norms, as a real array.
    """
    check_bound("eps", eps)
    (x,) = bounded(floating("safe_norm", x, real=False), max_grad)
    shape = jax.eval_shape(lambda x: jnp.linalg.norm(x, ord, axis, keepdims), x).shape
    vector = x.ndim == 1 if axis is None else isinstance(axis, int) or len(axis) == 1
    if ord == 0:
        norm = jnp.linalg.norm(x, ord, axis, keepdims) + 0 * jnp.sum(jnp.where(jnp.isnan(x), x.real, 0), axis).reshape(
            shape
        )
    elif ord in (None, "fro", "f") or (vector and ord == 2):
        norm = _length(x, axis, None).reshape(shape)
    else:
        norm = _other_norm(x, ord, axis).reshape(shape)
    return norm if eps is None else jnp.where(norm <= eps, jnp.asarray(eps, norm.dtype), norm)


def _unit(x: Array, eps: Array, axis: Axis) -> tuple[Array, Array, Array]:
    """The result, the reciprocal of the length that was divided by, and where `eps` stood in for that length."""
    scaled, scale = _rescaled(x, axis)
    root, inverse = _root(_dot(scaled, scaled, axis))
    floored = root / scale < eps
    by_eps = 1 / jnp.where(floored, eps, 1)
    unit = jnp.where(floored, working(x) * by_eps.astype(scaled.dtype), scaled * inverse.astype(scaled.dtype))
    return unit, jnp.where(floored, by_eps, inverse * scale), floored


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _normalize(x: Array, eps: Array, axis: Axis) -> Array:
    return _unit(x, eps, axis)[0].astype(x.dtype)


@_normalize.defjvp
def _normalize_jvp(axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, eps = primals
    unit, inverse, floored = _unit(x, eps, axis)
    # Scaling first puts the large factor last in the backward pass; the cap leaves room for a sum of cotangents.
    cap = float(jnp.finfo(x.dtype).max) / (2 + 2 * math.sqrt(x.size / max(inverse.size, 1)))
    tangent = working(tangents[0]) * jnp.where(inverse > cap, cap, inverse).astype(unit.dtype)
    radial = jnp.where(floored, 0, _dot(unit, tangent, axis)).astype(unit.dtype)
    return _normalize(x, eps, axis), (tangent - unit * radial).astype(x.dtype)


def safe_normalize(x: ArrayLike, axis: Axis = -1, eps: Any = None, *, max_grad: Any = None) -> Array:
    """`x / max(norm(x, axis), eps)`. Without `eps`, the zero vector stays zero, with slope 0.

    ```python
    unit = gg.safe_normalize(jnp.array([[3.0, 4.0], [0.0, 0.0]]))
    assert jnp.allclose(unit, jnp.array([[0.6, 0.8], [0.0, 0.0]]))
    ```

    Args:
        x: A real or complex array.
        axis: The axis or axes of each vector. With None, the whole array is one vector.
        eps: A floor for the Euclidean norm that is divided by.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        An array of the shape of `x`.
    """
    check_bound("eps", eps)
    (x,) = bounded(floating("safe_normalize", x, real=False), max_grad)
    return _normalize(x, jnp.asarray(0 if eps is None else eps, _real_dtype(working(x))), axis)


def safe_std(
    x: ArrayLike, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False, eps: Any = None, max_grad: Any = None
) -> Array:
    """`jnp.std`, with slope 0 for a constant. It is 0 if there are no more than `ddof` entries.

    ```python
    assert not jax.grad(gg.safe_std)(jnp.ones(4)).any()   # jnp.std gives NaN
    ```

    Args:
        x: A real or complex array.
        axis: The axis or axes to reduce. By default all.
        ddof: The sum of squares is divided by the number of entries less this.
        keepdims: Keep the reduced axes, with size 1.
        eps: A floor for the result, which has slope 0 there.
        max_grad: Clip each entry of the gradient that flows back to an input to this size. Reverse mode only.

    Returns:
        The standard deviations, as a real array.
    """
    check_bound("eps", eps)
    (x,) = bounded(floating("safe_std", x, real=False), max_grad)
    shape = jax.eval_shape(lambda x: jnp.sum(x, axis, keepdims=keepdims), x).shape
    count = x.size // max(math.prod(shape), 1) - ddof
    if count > 0:
        std = _length(x, axis, count).reshape(shape)
    else:
        std = jnp.sum(jnp.where(jnp.isnan(x), x.real, 0), axis, keepdims=keepdims)
    return std if eps is None else jnp.where(std <= eps, jnp.asarray(eps, std.dtype), std)
