"""Whether a value is finite, infinite or NaN, and bringing a value to the host to look at it."""

import enum
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_inexact
from .._jax.config import enable_x64
from .devices import is_split


class Finiteness(enum.IntEnum):
    """From best to worst, so that `max` gives the worst of several. An infinity often turns into NaN further on."""

    FINITE = 0
    INF = 1
    NAN = 2


FINITE, INF, NAN = Finiteness


def to_host(value: Any) -> np.ndarray:
    """A value as a NumPy array, with floats of under 32 bits widened so that NumPy can compute with them.

    If the value spans processes, all of them must call this together.
    """
    if isinstance(value, jax.Array) and not value.is_fully_addressable and not value.is_fully_replicated:
        from jax.experimental import multihost_utils

        with enable_x64(True):  # or the result of a 64-bit run would be rounded
            value = multihost_utils.process_allgather(value, tiled=True)
    elif is_split(value):
        value = _gathered(value)
    array = np.asarray(value)
    if is_inexact(array) and array.dtype.itemsize < 4:
        return array.astype(np.float32)
    return array


def _gathered(value: Any) -> np.ndarray:
    """`np.asarray` would keep its result for as long as the array lives, and then until a garbage collection.

    Each shard on an accelerator keeps its own copy too. So they are read through another array with the same buffers.
    """
    buffers = [shard.data for shard in value.addressable_shards]
    with enable_x64(True):
        other: Any = jax.make_array_from_single_device_arrays(value.shape, value.sharding, buffers)
    whole = np.empty(value.shape, value.dtype)
    for shard in other.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    return whole


def of_entries(values: Any, xp: ModuleType = np) -> Any:
    """The `Finiteness` of each entry, as small integers. `xp` is NumPy or `jax.numpy`."""
    return (~xp.isfinite(values)).astype(np.int8) + xp.isnan(values).astype(np.int8)


@jax.jit
def _worst_on_device(value: jax.Array) -> jax.Array:
    return jnp.max(of_entries(value, jnp), initial=FINITE.value)


def worst(value: Any) -> Finiteness:
    """The `Finiteness` of an array's worst entry. Integers, booleans and keys are finite."""
    if not is_inexact(value) and not isinstance(value, float | complex):
        return FINITE
    if isinstance(value, jax.Array) and (len(value.devices()) > 1 or next(iter(value.devices())).platform != "cpu"):
        return Finiteness(int(_worst_on_device(value)))
    array = to_host(value)
    if np.isfinite(array).all():
        return FINITE
    return NAN if np.isnan(array).any() else INF
