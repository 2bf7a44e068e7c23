"""Keeping a large step's sharded arrays on their devices, while a diagnosis computes with them and looks at them.

A model is sharded because no one memory holds it. So a replay runs on the step's mesh, and the host sees one array at a
time, or some rows of it. A small step is gathered wherever that is quicker.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import is_concrete, is_inexact, is_key
from .._jax.config import enable_x64
from .._jaxpr.devices import devices_of, is_split
from .._jaxpr.finiteness import to_host

# NumPy runs most operations of a step this small sooner than XLA could compile them for a mesh.
MAX_GATHERED_BYTES = 32 << 20
PART_ENTRIES = 1 << 21  # of a sharded array, that come to the host together


def stays_sharded(values: Iterable[Any]) -> bool:
    """Whether the sharded ones of a step's inputs are too large to be gathered."""
    return sum(value.nbytes for value in values if is_split(value)) > MAX_GATHERED_BYTES


def gathered(value: Any) -> Any:
    """A value as a NumPy array of its own dtype. Keys go to the current device."""
    if is_key(value):
        bits = jnp.asarray(to_host(jax.random.key_data(value)))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(value))
    return to_host(value).astype(value.dtype, copy=False) if is_split(value) else np.asarray(value)


def gathered_if_small(values: list[Any]) -> list[Any]:
    """Values from inside a step, to test a part of it with. They leave its mesh, unless they are large."""
    if stays_sharded(values):
        return values
    return [gathered(value) if len(devices_of(value)) > 1 else value for value in values]


class Layout:
    """How the values of a run are to be sharded: like an input of the same shape. It is empty for a small step.

    XLA shards a result by its operands alone. The gradient of a weight is a sum over the batch, and so every device
    would get all of it. In the user's step it is the update that tells XLA otherwise.
    """

    def __init__(self, inputs: Iterable[Any]) -> None:
        split = [value for value in inputs if is_split(value) and not value.sharding.mesh.explicit_axes]
        self._by_shape = {value.shape: value.sharding for value in split} if stays_sharded(split) else {}

    def __bool__(self) -> bool:
        return bool(self._by_shape)

    def constrained(self, traced: Any) -> Any:
        """For a result inside `jit`."""
        sharding = self._by_shape.get(traced.shape) if is_inexact(traced) else None
        return traced if sharding is None else jax.lax.with_sharding_constraint(traced, sharding)

    def sent(self, array: np.ndarray) -> Any:
        """An array from the host, which stays there if no input has its shape."""
        return _sent(array, self._by_shape[array.shape]) if array.shape in self._by_shape else array

    def placed(self, value: Any) -> Any:
        """A result that has been computed, split if it isn't yet. Waiting for it keeps few results under way."""
        if not self or not is_concrete(value) or is_key(value):
            return value
        sharding = self._by_shape.get(value.shape)
        if sharding and not is_split(value) and (not value.committed or devices_of(value) == sharding.device_set):
            value = _split_as(sharding)(value)
        return jax.block_until_ready(value)


@functools.lru_cache(maxsize=32)
def _split_as(sharding: jax.sharding.Sharding) -> Callable[[Any], jax.Array]:
    return jax.jit(lambda value: value, out_shardings=sharding)


def sharded_like(value: Any, array: np.ndarray) -> Any:
    """A new array in the place of `value`: on its devices if that is split, and otherwise on the host as it is."""
    return _sent(array, value.sharding) if is_split(value) else array


def _sent(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put` would round 64 bits, and have several processes compare their copies."""
    with enable_x64(True):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def rows_per_part(value: Any) -> int | None:
    """How many rows of an array to bring to the host together, or None for all of it.

    Other processes' shards can only come through a collective, which gives the whole array.
    """
    if not is_split(value) or not value.is_fully_addressable or value.size <= PART_ENTRIES:
        return None
    return max(1, PART_ENTRIES // math.prod(value.shape[1:]))


def rows_on_host(value: Any, start: int, stop: int) -> np.ndarray:
    """`to_host(value[start:stop])`. Each device cuts its own shard, since XLA might gather the array to slice it."""
    if rows_per_part(value) is None:
        return to_host(value)[start:stop]
    stop = min(stop, len(value))
    rows = np.empty((stop - start, *value.shape[1:]), value.dtype)
    for shard in value.addressable_shards:
        first, end, _ = shard.index[0].indices(len(value))
        low, high = max(start, first), min(stop, end)
        if low < high and shard.replica_id == 0:
            with enable_x64(True):
                own = jax.lax.dynamic_slice_in_dim(shard.data, low - first, high - low)
            rows[(slice(low - start, high - start), *shard.index[1:])] = own
    return to_host(rows)


def in_parts(*arrays: Any) -> Iterator[list[np.ndarray]]:
    """Some arrays of one shape on the host: all at once or, if the first is large and sharded, some rows at a time."""
    if (count := rows_per_part(arrays[0])) is None:
        yield list(map(to_host, arrays))
        return
    for start in range(0, len(arrays[0]), count):
        yield [rows_on_host(array, start, start + count) for array in arrays]


def joined(parts: Iterable[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """One array from results for each of `in_parts`. `np.concatenate` would hold every entry twice."""
    whole, start = None, 0
    for part in parts:
        if part.shape == tuple(shape):
            return part
        whole = np.empty(shape, part.dtype) if whole is None else whole
        whole[start : start + len(part)] = part
        start += len(part)
    assert whole is not None
    return whole


class HostArrays(Sequence[np.ndarray]):
    """Arrays that come to the host only as they are read, so that a loop over them holds one at a time."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return len(self._arrays)

    @overload
    def __getitem__(self, i: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, i: slice) -> "HostArrays": ...
    def __getitem__(self, i: int | slice) -> "np.ndarray | HostArrays":
        return HostArrays(self._arrays[i]) if isinstance(i, slice) else to_host(self._arrays[i])
