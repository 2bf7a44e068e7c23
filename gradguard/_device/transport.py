"""Arrays on their way from a compiled program to the host, on one device or on many."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._delivery.faults import Receive
from .._jax import pmap
from .._jax.arrays import is_key, wrap_key_data
from .._jax.meshes import remaining_axes, under_mesh
from .._jax.placement import Placement
from .._jaxpr.rewrite.local import NotReplayable
from .callback import call_host
from .shards import Assembly, Piece, as_it_lies, split_evenly


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bulk:
    """Marks the arrays that are too large to gather. Each device sends its shards of them.

    They arrive as a list of whole arrays, with a leading dimension for each manual mesh axis, or as a `NotReplayable`
    that says why they didn't. Everything else that is sent is replicated first, or else taken from the first shard.
    """

    arrays: Sequence[Any]


class _Call(NamedTuple):
    """The operands of one device's callback.

    Attributes:
        device: Its number within the mesh.
        shard: Its number along the manual axes alone.
        roll_call: See `_roll_call`.
    """

    device: Any
    shard: Any
    roll_call: Any
    repeats: Any
    shared: list[Any]
    pieces: list[Piece]


class _Packing:
    """A pytree as flat lists of plain arrays, and the way back."""

    def __init__(self, data: Any, manual_sizes: Sequence[int]) -> None:
        leaves, self._tree = jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, Bulk))
        self._is_bulk = [isinstance(leaf, Bulk) for leaf in leaves]
        shared = [_as_array(leaf) for leaf in leaves if not isinstance(leaf, Bulk)]
        bulk = [_as_array(x) for leaf in leaves if isinstance(leaf, Bulk) for x in leaf.arrays]
        assert sum(self._is_bulk) <= 1
        self._shared_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared]
        self._bulk_types = [jax.ShapeDtypeStruct((*manual_sizes, *x.shape), x.dtype) for x in bulk]
        self.shared, self.bulk = _plain_arrays(shared), _plain_arrays(bulk)

    def unpacker(self) -> Callable[[Assembly], Any]:
        """A function that gives the pytree. It outlives the trace, so it holds no tracer."""
        tree, is_bulk, shared_types, bulk_types = self._tree, self._is_bulk, self._shared_types, self._bulk_types

        def unpack(assembly: Assembly) -> Any:
            shared, bulk = assembly.result()
            if not isinstance(bulk, NotReplayable):
                bulk = _restored(bulk, bulk_types)
            others = iter(_restored(shared, shared_types))
            return tree.unflatten([bulk if marked else next(others) for marked in is_bulk])

        return unpack


def _as_array(x: Any) -> Any:
    return x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)


def _has_contents(x: Any) -> bool:
    """An array without any isn't sent: XLA gives an empty operand of a callback a sharding that it then refuses."""
    return x.size > 0 and x.dtype != jax.dtypes.float0


def _plain_arrays(arrays: Sequence[Any]) -> list[jax.Array]:
    return [jax.random.key_data(x) if is_key(x) else x for x in arrays if _has_contents(x)]


def _restored(arrays: Sequence[np.ndarray], types: Sequence[jax.ShapeDtypeStruct]) -> list[Any]:
    """The inverse of `_plain_arrays`."""
    sent, restored = iter(arrays), []
    for like in types:
        plain = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        array = np.asarray(next(sent), plain.dtype) if _has_contents(like) else np.zeros(plain.shape, plain.dtype)
        restored.append(wrap_key_data(jnp.asarray(array), like.dtype) if is_key(like) else array)
    return restored


class _Inbox:
    """The callback of one tripwire. It sorts the calls of the devices into steps, and has each step received once."""

    def __init__(self, packing: _Packing, receive: Receive, placement: Placement) -> None:
        self._unpack, self._receive = packing.unpacker(), receive
        self._shapes, self._manual_sizes = [x.shape for x in packing.bulk], [size for _, size in placement.axes]
        self._together = placement.together
        self._expected = placement.local_count if placement.together else 1
        self._open: list[Assembly] = []
        self._lock = threading.Lock()

    def __call__(self, call: _Call) -> None:
        device = int(call.device.item())
        if not self._together and device:  # the devices of one shard, along automatic axes, all have the same to say
            return
        with self._lock:
            # A device calls once in a step, so its call belongs to the oldest step that it hasn't called for.
            assembly = next((step for step in self._open if device not in step.arrived), None)
            if is_first := assembly is None:
                assembly = Assembly(self._shapes, self._manual_sizes, self._expected)
                self._open.append(assembly)
            assembly.arrived.add(device)
            if len(assembly.arrived) == self._expected:
                self._open.remove(assembly)
            assembly.add(device, int(call.shard), call.shared, call.pieces)
            if is_first:
                try:
                    self._receive(functools.partial(self._unpack, assembly), int(call.repeats))
                except Exception as error:
                    assembly.error = error
        if assembly.error is not None:  # every device fails, so that none waits for the others in a later collective
            raise assembly.error


def _roll_call(axes: Sequence[Any]) -> jax.Array:
    """A collective of all devices. XLA runs collectives in one order, and the branch that holds this one with them.

    So when the callback beside it raises, no device has begun a collective that the others will now never join.
    """
    return lax.psum(lax.axis_index(tuple(axes)), tuple(axes))


def _mesh_of(arrays: Sequence[Any], placement: Placement) -> Any:
    """The program's mesh. If nothing names one, as when only `in_shardings` does, a row of all its devices."""
    if placement.pmap_axes:
        return pmap.as_mesh(placement.pmap_axes)
    meshes = [placement.mesh, *(jax.typeof(x).sharding.mesh for x in arrays)]
    row = jax.sharding.AbstractMesh((placement.devices,), ("devices",))
    return next((mesh for mesh in meshes if not mesh.empty), row)


def _replicated(x: jax.Array, mesh: Any) -> jax.Array:
    whole = jax.NamedSharding(mesh, jax.P())
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, whole)
    return lax.with_sharding_constraint(x, whole) if mesh.auto_axes else x


def _sends_as_it_lies(mesh: Any, placement: Placement) -> bool:
    """Whether XLA is left to pass each device its shards, as it must be where only XLA knows them. A TPU can't."""
    return mesh.are_all_axes_auto and placement.platform != "tpu"


def send(data: Any, repeats: Any, receive: Receive, placement: Placement, may_raise: bool) -> None:
    """Trace callbacks that hand a pytree to `receive`: once in each process, or in each shard if they act apart."""
    packing = _Packing(data, [size for _, size in placement.axes])
    inbox, zero = _Inbox(packing, receive, placement), np.int32(0)
    if placement.devices == 1:
        pieces = [Piece(x, []) for x in packing.bulk]
        call_host(inbox, _Call(zero, zero, zero, repeats, packing.shared, pieces), placement.platform)
        return

    mesh = _mesh_of([*packing.bulk, *packing.shared], placement)
    manual = tuple(mesh.manual_axes)
    others = tuple(axis for axis in mesh.axis_names if axis not in manual)
    shard = lax.axis_index(manual) if manual else zero

    def numbers(shard: Any) -> tuple[Any, Any]:
        """A device's number and the roll call, inside a `shard_map` over the other axes."""
        device = lax.axis_index(others) if others else zero
        if not placement.together:
            return device, zero
        device += shard * math.prod(mesh.shape[axis] for axis in others)
        if not may_raise:
            return device, zero
        return device, _roll_call(others or manual) + (_roll_call(manual) if others and manual else 0)

    def from_each_device(shard: Any, repeats: Any, shared: list[Any], pieces: list[Piece]) -> None:
        device, roll_call = numbers(shard)
        call_host(inbox, _Call(device, shard, roll_call, repeats, shared, pieces), placement.platform)

    on_each_device = functools.partial(jax.shard_map, mesh=mesh, axis_names=remaining_axes(mesh), check_vma=False)
    if not others:
        from_each_device(shard, repeats, packing.shared, [Piece(x, []) for x in packing.bulk])
        return
    with under_mesh(mesh):
        shared = [_replicated(x, mesh) for x in packing.shared]
        if packing.bulk and _sends_as_it_lies(mesh, placement):
            # A `shard_map` has to be told how each array is split, and a wrong guess moves it between the devices.
            specs = {"in_specs": (), "out_specs": (jax.P(others), jax.P())}
            device, roll_call = on_each_device(lambda: (numbers(zero)[0][None], numbers(zero)[1]), **specs)()
            call = _Call(device, shard, roll_call, repeats, shared, [as_it_lies(x) for x in packing.bulk])
            call_host(inbox, call, placement.platform, partitioned=True)
        else:
            split = [split_evenly(x, mesh) for x in packing.bulk]
            in_specs = jax.P(), jax.P(), jax.P(), [spec for _, spec in split]
            mapped = on_each_device(from_each_device, in_specs=in_specs, out_specs=None)
            mapped(shard, jnp.asarray(repeats), shared, [piece for piece, _ in split])
