"""Whether a value is finite, infinite or NaN, and bringing a value to the host to look at it."""

import enum
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_inexact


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

        value = multihost_utils.process_allgather(value, tiled=True)
    array = np.asarray(value)
    if is_inexact(array) and array.dtype.itemsize < 4:
        return array.astype(np.float32)
    return array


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
