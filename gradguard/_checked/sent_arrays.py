"""The arrays that a failing step has sent, as a replay takes them: back on the step's own devices, or whole."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._device.pieces import ArrayInPieces
from .._diagnose.nonfinite.shards import UNKNOWN_AXIS
from .._jaxpr.finiteness import FINITE, Finiteness, worst
from .._replay import sharded
from .fault_info import TripwireInfo


def worst_of_sent(array: Any) -> Finiteness:
    parts = array.pieces.values() if isinstance(array, ArrayInPieces) else [array]
    return max(map(worst, parts), default=FINITE)


def whole(arrays: Sequence[Any]) -> list[Any]:
    return [np.asarray(array) if isinstance(array, ArrayInPieces) else array for array in arrays]


def should_go_back(arrays: Sequence[Any], info: TripwireInfo) -> bool:
    """Whether a step is too large to be gathered, and could be replayed on its own devices.

    A compiled loop that reports as it runs may occupy them for hours, whatever the thread that started it does.
    """
    placement = info.placement
    if not placement.local_devices or placement.axes or placement.calls_in_loop:
        return False
    return sum(array.nbytes for array in arrays if isinstance(array, ArrayInPieces)) > sharded.MAX_GATHERED_BYTES


def on_own_devices(arrays: Sequence[Any], info: TripwireInfo) -> list[Any]:
    """Each array that came in pieces is sharded as it was in the step or, if that isn't known, along the same axis."""
    known = [each if isinstance(each, jax.NamedSharding) else None for each in info.shardings]
    devices = info.placement.local_devices
    axes = next((dict(each.mesh.shape) for each in known if each), {UNKNOWN_AXIS: len(devices)})
    mesh = jax.sharding.Mesh(np.reshape(devices, tuple(axes.values())), tuple(axes))

    def placed(array: ArrayInPieces, own: jax.NamedSharding | None) -> jax.Array:
        if own and dict(own.mesh.shape) == axes and _divides(own, array.shape):
            return array.on_devices(jax.NamedSharding(mesh, own.spec))
        even = [axis for axis in [*array.split_axes, *range(len(array.shape))] if array.shape[axis] % mesh.size == 0]
        return array.on_devices(jax.NamedSharding(mesh, jax.P(*[None] * even[0], tuple(axes)) if even else jax.P()))

    return [placed(array, own) if isinstance(array, ArrayInPieces) else array for array, own in zip(arrays, known)]


def _divides(sharding: jax.NamedSharding, shape: tuple[int, ...]) -> bool:
    """Inside a program XLA pads an array that its devices don't divide. An argument can't be sharded so."""
    try:
        sharding.shard_shape(shape)
    except ValueError:
        return False
    return True
