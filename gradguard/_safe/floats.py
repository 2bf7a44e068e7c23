"""Dtypes, their limits, and the checks of the options that all safe primitives share."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax


def check_bound(name: str, value: Any) -> None:
    if value is not None and not isinstance(value, jax.core.Tracer) and not np.all(np.asarray(value) >= 0):
        raise ValueError(f"{name} must be zero or positive, but got {value!r}.")


def floating(name: str, *values: Any, real: bool = True) -> list[jax.Array]:
    """The values in the floating dtype that `jnp` would compute in."""
    dtype = jnp.result_type(*values)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float) if jnp.dtype(dtype).itemsize == 8 else jnp.float32
    if real and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{name} takes real numbers, but got {dtype}.")
    if all(jax.typeof(value).weak_type and jax.typeof(value).dtype == dtype for value in values):
        return [jnp.asarray(value) for value in values]
    return [jnp.asarray(value, dtype) for value in values]


def working(x: jax.Array) -> jax.Array:
    """16-bit values in 32 bits, so that no intermediate result leaves their narrow range."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in `dtype`, with infinities replaced by its largest values. NaN stays."""
    if jnp.iscomplexobj(x):
        return x.astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    x = jnp.where(x > largest, largest, jnp.where(x < -largest, -largest, x))
    return x if x.dtype == dtype else x.astype(dtype)


def binary_scale(largest: jax.Array) -> jax.Array:
    """A power of two that brings numbers of the given size so near 1 that their fourth powers are in range.

    Squares would do for the value and the slope, but a second derivative divides by the square of a sum of squares.
    """
    step = jnp.finfo(largest.dtype).maxexp * 5 // 16
    largest = lax.stop_gradient(largest)
    scale = jnp.ones_like(largest)
    for power in (step, 2 * step, 3 * step):
        edge = 2.0 ** (power - step // 2)
        scale = jnp.where(largest > edge, 2.0**-power, jnp.where(largest < 1 / edge, 2.0**power, scale))
    return scale
