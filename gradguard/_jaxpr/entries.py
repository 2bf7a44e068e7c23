"""Finding and reading one entry of an array that may be sharded.

To index along a sharded dimension, or to flatten one, XLA gathers the whole array on every device. A masked reduction
moves only its result. With a single device, indexing is quicker.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import is_floating, is_key


def _is_at(x: Any, axis: int, position: Any) -> jax.Array:
    """True at one position along an axis, in a shape that broadcasts to the array's."""
    shape = [length if d == axis else 1 for d, length in enumerate(x.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, axis) == position


def first_true(flag: Any) -> jax.Array:
    """The index of the first true entry, with one number for each dimension. All are zero if there is none."""
    if not flag.size or not flag.ndim:
        return jnp.zeros(flag.ndim, jnp.int32)
    if jax.device_count() == 1:
        return jnp.stack(jnp.unravel_index(jnp.argmax(flag), flag.shape)).astype(jnp.int32)
    index = []
    for axis, length in enumerate(flag.shape):
        along = jnp.any(flag, axis=[d for d in range(flag.ndim) if d != axis])
        index.append(jnp.min(jnp.where(along, lax.iota(jnp.int32, length), length)) % length)
        flag = flag & _is_at(flag, axis, index[-1])
    return jnp.stack(index)


def without_first_true(flag: jax.Array) -> jax.Array:
    """The same booleans, with the first true one made false."""
    index = first_true(flag)
    is_first = functools.reduce(operator.and_, [_is_at(flag, axis, index[axis]) for axis in range(flag.ndim)])
    return flag & ~is_first


def take(x: Any, position: Any, axis: int) -> Any:
    """`x` at one position along an axis, which is dropped."""
    if jax.device_count() == 1 or is_key(x) or x.dtype == jax.dtypes.float0:
        return lax.dynamic_index_in_dim(x, position, axis, keepdims=False)
    is_there = _is_at(x, axis, position)
    if x.dtype == jnp.bool_:
        return jnp.any(x & is_there, axis)
    if not is_floating(x) or x.dtype.itemsize not in (2, 4):
        return jnp.sum(jnp.where(is_there, x, jnp.zeros((), x.dtype)), axis, dtype=x.dtype)
    # A sum of floats would lose the sign of a zero, and flush the smallest numbers.
    bits = lax.bitcast_convert_type(x, jnp.uint16 if x.dtype.itemsize == 2 else jnp.uint32)
    return lax.bitcast_convert_type(jnp.max(jnp.where(is_there, bits, jnp.zeros((), bits.dtype)), axis), x.dtype)


def first_failure(flag: Any, payload: Sequence[Any], levels: Sequence[Sequence[int | None]]) -> tuple[Any, list[Any]]:
    """The index of a flag's first true entry, and the `payload` arrays for that element of the batch.

    The flag has one leading axis for each enclosing `vmap`. `levels` gives, for each of those from the outermost, the
    mapped axis of each array in the payload.
    """
    index = first_true(flag)
    for i, dims in enumerate(levels):
        payload = [x if d is None else take(x, index[i], d) for x, d in zip(payload, dims)]
    return index, list(payload)
