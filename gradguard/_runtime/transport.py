"""Arrays on their way from a compiled program to the host, on one device or on many."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.passive import is_key

Receive = Callable[[Callable[[], Any]], None]  # gets a function that gives the data


class Placement(NamedTuple):
    """Where a tripwire ended up.

    Attributes:
        compiled: Whether it is part of a compiled program, and not run eagerly.
        devices: The number of that program's devices.
        axes: The manual mesh axes around it, with their sizes.
        in_loop: Whether it is in the body of a `scan` or a `while_loop`.
        together: Whether all shards act as one, as they always do where there are no manual axes.
    """

    compiled: bool
    devices: int = 1
    axes: tuple[tuple[Any, int], ...] = ()
    in_loop: bool = False
    together: bool = True

    @property
    def spans_processes(self) -> bool:
        return self.devices > jax.local_device_count()


def _pack(x: Any) -> Any:
    """Keys and 64-bit values reach a callback changed, so they travel as 32-bit words."""
    if is_key(x):
        return jax.random.key_data(x)
    if x.dtype == jnp.complex128:
        return _pack(jnp.stack([x.real, x.imag], axis=-1))
    return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize == 8 and x.dtype != jnp.complex64 else x


def _unpack(words: Any, like: jax.ShapeDtypeStruct) -> Any:
    if is_key(like):
        bits = jax.eval_shape(jax.random.key_data, like)
        return jax.random.wrap_key_data(jnp.asarray(_unpack(words, bits)), dtype=like.dtype)
    if words is None:
        return np.zeros(like.shape, like.dtype)
    return np.array(words).reshape(-1).view(like.dtype).reshape(like.shape)


def _replicated(x: Any) -> Any:
    """Gathering first spares the user XLA's warning about moving a sharded array straight to one device."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or not x.ndim:
        return x
    whole = jax.NamedSharding(mesh, jax.P())
    return jax.sharding.reshard(x, whole) if mesh.explicit_axes else lax.with_sharding_constraint(x, whole)


def _once_in(copies: int, callback: Callable[..., None]) -> Callable[..., None]:
    """For a callback that each of a process's devices makes: the first runs it, and all share in its exception."""
    lock, calls, failure = threading.Lock(), 0, None

    def shared(*args: Any) -> None:
        nonlocal calls, failure
        with lock:
            first, calls = calls == 0, (calls + 1) % copies
            if first:
                failure = None
                try:
                    callback(*args)
                except Exception as error:
                    failure = error
            if failure is not None:
                raise failure

    return shared


def _roll_call(placement: Placement) -> jax.Array:
    """A collective of all devices. XLA runs collectives in one order, and the branch that holds this one with them.

    So when the callback beside it raises, no device has begun a collective that the others will now never join.
    """
    count = lambda axes: lax.psum(lax.axis_index(axes), axes)
    if placement.axes:
        return count(tuple(axis for axis, _ in placement.axes))
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.sharding.AbstractMesh((placement.devices,), ("devices",)) if mesh.empty else mesh
    return jax.shard_map(lambda: count(mesh.axis_names), mesh=mesh, in_specs=(), out_specs=jax.P())()


def send(data: Any, receive: Receive, placement: Placement, may_raise: bool) -> None:
    """Trace a callback that hands a pytree to `receive`: once in each process, or in each shard if they act apart.

    If `receive` may raise, every device calls the host, so that they all fail at the same point.
    """
    leaves, tree = jax.tree.flatten(data)
    leaves = [x if x.dtype == jax.dtypes.float0 else jnp.asarray(x) for x in map(_as_array, leaves)]
    types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]

    def callback(words: list[Any]) -> None:
        receive(lambda: tree.unflatten(list(map(_unpack, words, types))))

    # An array without contents isn't sent: XLA gives an empty operand of a callback a sharding that it then refuses.
    words = [
        _pack(x if placement.axes else _replicated(x)) if x.size and x.dtype != jax.dtypes.float0 else None
        for x in leaves
    ]
    if placement.devices > 1 and placement.together and (may_raise or placement.spans_processes):
        copies = placement.devices // jax.process_count() if placement.spans_processes else placement.devices
        shared = _once_in(copies, lambda _, words: callback(words))
        jax.debug.callback(shared, _roll_call(placement), words, partitioned=not placement.axes)
    elif placement.axes and placement.together:
        first = lax.axis_index(tuple(axis for axis, _ in placement.axes)) == 0
        lax.cond(first, lambda: jax.debug.callback(callback, words), lambda: None)
    else:
        jax.debug.callback(callback, words)


def _as_array(x: Any) -> Any:
    return x if hasattr(x, "dtype") else jnp.asarray(x)
