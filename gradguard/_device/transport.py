"""Sending a pytree of arrays from a compiled program to the host, from one device or from many."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
from .._jaxpr.rewrite.side_effects import NotReplayable
from .callback import call_host
from .pieces import ArrayInPieces
from .shards import ArrayPiece, ShardAssembler, split_evenly, with_positions


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bulk:
    """Wraps the arrays of a pytree that are too large to gather on each device. Each device sends its shards of them.

    On the host it is replaced by a list of whole arrays, with a leading dimension for each manual mesh axis, or by a
    `NotReplayable` that says why they didn't arrive. The rest of the pytree is replicated before it is sent, or else
    taken from the first shard.

    Attributes:
        keeps_pieces: An array that was sharded arrives as an `ArrayInPieces`, and isn't put together.
    """

    arrays: Sequence[Any]
    keeps_pieces: bool = field(default=False, metadata={"static": True})


class _CallbackOperands(NamedTuple):
    """What one device passes to its callback.

    Attributes:
        device: Its number within the mesh.
        shard: Its number along the manual axes alone.
        synchronized: The result of `_synchronize`. It is an operand only so that the callback waits for it.
        repeats: The number of failing iterations that this call stands for.
        shared: The arrays that are the same on all devices.
        pieces: Its shards of the `Bulk` arrays.
    """

    device: Any
    shard: Any
    synchronized: Any
    repeats: Any
    shared: list[Any]
    pieces: list[ArrayPiece]


class _FlatPayload:
    """A pytree flattened into arrays that a callback can take: the `shared` ones, and those of its one `Bulk`."""

    def __init__(self, data: Any, manual_sizes: Sequence[int]) -> None:
        leaves, self._tree = jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, Bulk))
        self._is_bulk = [isinstance(leaf, Bulk) for leaf in leaves]
        shared = [_as_array(leaf) for leaf in leaves if not isinstance(leaf, Bulk)]
        bulk = [_as_array(x) for leaf in leaves if isinstance(leaf, Bulk) for x in leaf.arrays]
        assert sum(self._is_bulk) <= 1
        self._keeps_pieces = any(isinstance(leaf, Bulk) and leaf.keeps_pieces for leaf in leaves)
        self._shared_types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shared]
        self._bulk_types = [jax.ShapeDtypeStruct((*manual_sizes, *x.shape), x.dtype) for x in bulk]
        self.shared, self.bulk = _plain_arrays(shared), _plain_arrays(bulk)

    def unpacker(self) -> Callable[[ShardAssembler], Any]:
        """A function that rebuilds the pytree on the host. It outlives the trace, so it must not refer to a tracer."""
        tree, is_bulk, shared_types, bulk_types = self._tree, self._is_bulk, self._shared_types, self._bulk_types
        keeps_pieces = self._keeps_pieces

        def unpack(assembler: ShardAssembler) -> Any:
            shared, bulk = assembler.result()
            if not isinstance(bulk, NotReplayable):
                bulk = _restored(bulk, bulk_types, keeps_pieces)
            others = iter(_restored(shared, shared_types))
            return tree.unflatten([bulk if marked else next(others) for marked in is_bulk])

        return unpack


def _as_array(x: Any) -> Any:
    return x if getattr(x, "dtype", None) == jax.dtypes.float0 else jnp.asarray(x)


def _has_contents(x: Any) -> bool:
    """Whether an array has any bytes to send. XLA gives a callback's empty operand a sharding that it then refuses."""
    return x.size > 0 and x.dtype != jax.dtypes.float0


def _plain_arrays(arrays: Sequence[Any]) -> list[jax.Array]:
    return [jax.random.key_data(x) if is_key(x) else x for x in arrays if _has_contents(x)]


def _restored(arrays: Sequence[Any], types: Sequence[jax.ShapeDtypeStruct], keeps_pieces: bool = False) -> list[Any]:
    """The inverse of `_plain_arrays`."""
    sent, restored = iter(arrays), []
    for like in types:
        plain = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        array = next(sent) if _has_contents(like) else np.zeros(plain.shape, plain.dtype)
        if not (keeps_pieces and isinstance(array, ArrayInPieces) and array.split_axes and array.dtype == like.dtype):
            array = np.asarray(array, plain.dtype)
        restored.append(wrap_key_data(jnp.asarray(array), like.dtype) if is_key(like) else array)
    return restored


class _HostCallback:
    """The callback of one tripwire. Every device calls it, and it calls `receive` once for each failing step."""

    def __init__(self, payload: _FlatPayload, receive: Receive, placement: Placement) -> None:
        self._unpack, self._receive = payload.unpacker(), receive
        self._shapes, self._manual_sizes = [x.shape for x in payload.bulk], [size for _, size in placement.axes]
        self._together = placement.together
        self._expected = placement.local_count if placement.together else 1
        self._open: list[ShardAssembler] = []
        self._lock = threading.Lock()

    def __call__(self, call: _CallbackOperands) -> None:
        device = int(call.device.item())
        if not self._together and device:  # the devices of one shard, along automatic axes, all have the same to say
            return
        with self._lock:
            # A device calls once in a step, so its call belongs to the oldest step that it hasn't called for.
            assembler = next((step for step in self._open if device not in step.arrived), None)
            if is_first := assembler is None:
                assembler = ShardAssembler(self._shapes, self._manual_sizes, self._expected)
                self._open.append(assembler)
            assembler.arrived.add(device)
            if len(assembler.arrived) == self._expected:
                self._open.remove(assembler)
            assembler.add(device, int(call.shard), call.shared, call.pieces)
            if is_first:
                try:
                    self._receive(functools.partial(self._unpack, assembler), int(call.repeats))
                except Exception as error:
                    assembler.error = error
        if assembler.error is not None:  # every device fails, so that none waits for the others in a later collective
            raise assembler.error


def _synchronize(axes: Sequence[Any]) -> jax.Array:
    """A collective of all devices, for a callback that may raise.

    If a callback raises while another device is already in a later collective, that device waits for ever. XLA runs
    collectives in one order on all devices, so with this one in the callback's branch no later one can have begun.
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


def _leaves_sharding_to_xla(mesh: Any, placement: Placement) -> bool:
    """Whether each device passes the shards that XLA has given it. On automatic axes only XLA knows them."""
    return mesh.are_all_axes_auto and placement.platform != "tpu"


def send(data: Any, repeats: Any, receive: Receive, placement: Placement, may_raise: bool) -> None:
    """Trace callbacks that hand a pytree to `receive`.

    That is called once in each process, or once for each shard of a `shard_map` if they don't act `together`.
    """
    payload = _FlatPayload(data, [size for _, size in placement.axes])
    callback, zero = _HostCallback(payload, receive, placement), np.int32(0)
    if placement.devices == 1:
        pieces = [ArrayPiece(x, []) for x in payload.bulk]
        call_host(callback, _CallbackOperands(zero, zero, zero, repeats, payload.shared, pieces), placement.platform)
        return

    mesh = _mesh_of([*payload.bulk, *payload.shared], placement)
    manual = tuple(mesh.manual_axes)
    others = tuple(axis for axis in mesh.axis_names if axis not in manual)
    shard = lax.axis_index(manual) if manual else zero

    def numbers(shard: Any) -> tuple[Any, Any]:
        """This device's number and its `synchronized`. Call it where all mesh axes are manual."""
        device = lax.axis_index(others) if others else zero
        if not placement.together:
            return device, zero
        device += shard * math.prod(mesh.shape[axis] for axis in others)
        if not may_raise:
            return device, zero
        return device, _synchronize(others or manual) + (_synchronize(manual) if others and manual else 0)

    def from_each_device(shard: Any, repeats: Any, shared: list[Any], pieces: list[ArrayPiece]) -> None:
        device, synchronized = numbers(shard)
        call_host(callback, _CallbackOperands(device, shard, synchronized, repeats, shared, pieces), placement.platform)

    on_each_device = functools.partial(jax.shard_map, mesh=mesh, axis_names=remaining_axes(mesh), check_vma=False)
    if not others:
        from_each_device(shard, repeats, payload.shared, [ArrayPiece(x, []) for x in payload.bulk])
        return
    with under_mesh(mesh):
        shared = [_replicated(x, mesh) for x in payload.shared]
        if payload.bulk and _leaves_sharding_to_xla(mesh, placement):
            # A `shard_map` has to be told how each array is split, and a wrong guess moves it between the devices.
            specs = {"in_specs": (), "out_specs": (jax.P(others), jax.P())}
            device, synchronized = on_each_device(lambda: (numbers(zero)[0][None], numbers(zero)[1]), **specs)()
            call = _CallbackOperands(
                device, shard, synchronized, repeats, shared, [with_positions(x) for x in payload.bulk]
            )
            call_host(callback, call, placement.platform, partitioned=True)
        else:
            split = [split_evenly(x, mesh) for x in payload.bulk]
            in_specs = jax.P(), jax.P(), jax.P(), [spec for _, spec in split]
            mapped = on_each_device(from_each_device, in_specs=in_specs, out_specs=None)
            mapped(shard, jnp.asarray(repeats), shared, [piece for piece, _ in split])
