"""Keeps a step's arguments in host memory until a replay needs them. Nothing here waits for a device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_key
from ..._jax.placement import is_accelerator

SMALL_BYTES = 1024  # a counter or a learning rate stays on its device, and so keeps its weak type
_FORGOTTEN = object()


def host_bytes(value: Any) -> int:
    """The host memory that a copy of a value takes. It is the same in all processes that have equally many devices."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if not isinstance(value, jax.Array):
        return 0
    sharding = value.sharding
    one_shard = math.prod(sharding.shard_shape(value.shape)) * value.dtype.itemsize
    every_shard = one_shard * len(sharding.addressable_devices)
    return min(every_shard, value.size * value.dtype.itemsize) if _is_on_accelerator(value) else every_shard


def _is_on_accelerator(array: jax.Array) -> bool:
    return is_accelerator(next(iter(array.sharding.device_set)).platform)


def copied(values: Sequence[Any]) -> list[Any]:
    """Copies of the JAX arrays among some values, for a step that may donate them."""
    return [_copy(x) if isinstance(x, jax.Array) else x for x in values]


_compiled_copy = jax.jit(jnp.copy)


def _copy(array: jax.Array) -> jax.Array:
    if not array.committed and jax.device_count() == 1 and jax.sharding.get_abstract_mesh().empty:
        # With one device the result can land nowhere else, and this takes a third of the time of `device_put`.
        return _compiled_copy(array)
    if is_key(array):  # `device_put` would return the key's own buffer, whatever `may_alias` says
        return jax.random.wrap_key_data(_copy(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    # Naming the sharding would commit the copy to its device, so that is done only where JAX requires it: for an array
    # that spans processes, which is committed anyway.
    return jax.device_put(array, None if array.is_fully_addressable else array.sharding, may_alias=False)


def is_complex(dtype: Any) -> bool:
    """`dtype` is None for a leaf that is no array."""
    return dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating)


def placed_like(entries: np.ndarray, model: Any) -> Any:
    """An array with these entries, and with the dtype and the sharding of `model`."""
    entries = np.array(entries, getattr(model, "dtype", None))
    if not isinstance(model, jax.Array):
        return entries
    return _placed(model.shape, model.sharding, model.committed, entries.__getitem__)


def _placed(shape: tuple[int, ...], sharding: jax.sharding.Sharding, is_committed: bool, part: Any) -> jax.Array:
    """A JAX array whose shards are `part(index)`."""
    if is_committed:
        return jax.make_array_from_callback(shape, sharding, part)
    with jax.default_device(next(iter(sharding.device_set))):  # uncommitted, like the original
        return jax.device_put(part((slice(None),) * len(shape)))


class _Offloaded:
    """An accelerator's array in pinned host memory: one copy of each distinct shard of this process."""

    def __init__(self, array: jax.Array) -> None:
        self._key_type = jax.random.key_impl(array) if is_key(array) else None
        if self._key_type is not None:
            array = jax.random.key_data(array)
        self._like = array.shape, array.sharding, array.committed
        distinct = {self._name(shard.index): shard.data for shard in array.addressable_shards}
        self._shards = {
            name: jax.device_put(data, data.sharding.with_memory_kind("pinned_host"), may_alias=False)
            for name, data in distinct.items()
        }

    def _name(self, index: Sequence[slice]) -> tuple[Any, ...]:
        """A hashable form of a shard's index."""
        return tuple(part.indices(length) for part, length in zip(index, self._like[0]))

    def on_device(self) -> jax.Array:
        array = _placed(*self._like, lambda index: np.array(self._shards[self._name(index)]))
        return array if self._key_type is None else jax.random.wrap_key_data(array, impl=self._key_type)


class StoredLeaf:
    """One leaf of a step's arguments.

    It starts out *borrowed*: it is the caller's own object. That is enough for what is passed at every step, such as a
    frozen model, which then costs no memory. Anything else must be copied with `secure`, before the step donates it or
    a data loader fills its buffer again.

    Attributes:
        size: The bytes of host memory that its copy takes.
        type: Its shape and its dtype.
    """

    __slots__ = ("_is_constant", "_value", "is_borrowed", "size", "type")

    def __init__(self, value: Any) -> None:
        self._value, self.size = value, host_bytes(value)
        self.is_borrowed, self._is_constant = True, False
        self.type = getattr(value, "shape", ()), getattr(value, "dtype", None)

    def secure(self) -> "StoredLeaf":
        """Replace a borrowed value by a copy."""
        value = self._value
        if not self.is_borrowed or self.is_lost:
            return self
        self.is_borrowed = False
        if isinstance(value, np.ndarray):
            self._value = value.copy()
        elif isinstance(value, jax.Array) and self.size > SMALL_BYTES and _is_on_accelerator(value):
            self._value = _Offloaded(value)
        elif isinstance(value, jax.Array) and not self._is_constant:
            self._value = _copy(value)
        return self

    @property
    def is_from_jax(self) -> bool:
        return isinstance(self._value, jax.Array | _Offloaded)

    @property
    def is_surely_unchanged(self) -> bool:
        """False for a batch that wasn't copied. Even as a JAX array, it may share its memory with a loader's buffer."""
        return self._is_constant or not (self.is_borrowed and self.size)

    def holds(self, value: Any) -> bool:
        """Whether this still equals `value`. Only a NumPy array is compared, since nothing else changes in place."""
        if self.is_lost:
            return False
        if not isinstance(value, np.ndarray):
            return True
        kept = self._value
        if not isinstance(kept, np.ndarray) or (value.shape, value.dtype) != self.type:
            return False
        begins_alike = value.flat[:16].tobytes() == kept.flat[:16].tobytes()  # a quick way out for a new batch
        return begins_alike and np.array_equal(value, kept)

    def borrow(self, value: Any) -> int:
        """Drop the copy of a JAX array that is passed again, and so isn't donated. Returns the bytes saved."""
        if self._is_constant or not isinstance(value, jax.Array):
            return 0
        self._value, self.is_borrowed, self._is_constant = value, True, True
        return self.size

    def forget(self) -> None:
        """Drop a value that is too large to keep."""
        self._value = _FORGOTTEN

    @property
    def is_lost(self) -> bool:
        """Whether it was forgotten, or donated while it was only borrowed."""
        return self._value is _FORGOTTEN or (isinstance(self._value, jax.Array) and self._value.is_deleted())

    def get(self) -> Any:
        """The value, on its devices. It must not be donated."""
        return self._value.on_device() if isinstance(self._value, _Offloaded) else self._value

    def for_step(self) -> Any:
        """The value, or a copy of it that a step may donate."""
        if self._is_constant or isinstance(self._value, _Offloaded):
            return self.get()
        return copied([self._value])[0]
