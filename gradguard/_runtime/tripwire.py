"""The primitive that calls the host when a flag is set, and costs almost nothing when it isn't.

A `cond` around `jax.debug.callback` has an effect, which takes `jit` off its fast path. The tripwire has none: values
flow through it, and it becomes that `cond` only when it is lowered. Like any pure operation it is dropped if its
results aren't used, so it also ties tangents and cotangents to itself.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._diagnose.invariants import TRIPWIRE
from .._program import compat
from .._program.local import PASS_THROUGH

Levels = tuple[tuple[int | None, ...], ...]  # for each vmap, outermost first: the mapped axis of each payload array


class Setting(NamedTuple):
    """Where a tripwire ended up. `axes` are the manual mesh axes around it, with their sizes.

    With `together`, all shards act as one, as they always do where there are no such axes.
    """

    compiled: bool
    devices: int = 1
    axes: tuple[tuple[Any, int], ...] = ()
    in_loop: bool = False
    together: bool = True

    @property
    def spans_processes(self) -> bool:
        return self.devices > jax.local_device_count()

    @property
    def lockstep(self) -> bool:
        """Whether every device of several processes calls its host, so that each process hears of each fault."""
        return self.spans_processes and self.together


class Alarm:
    """What a tripwire sends, and to whom.

    Attributes:
        message: Set for a user's check, which an enclosing `checked` takes over.
        together: Inside a `shard_map`, whether all shards act as one when any of their flags is set.
    """

    message: str | None = None
    together = False

    def prepare(
        self, flag: Any, payload: list[Any], levels: Levels, setting: Setting
    ) -> tuple[Any, Callable[..., None]]:
        """Traced on the device once the flag is set. Gives a pytree to send, and the function that receives it.

        That function gets a thunk for the pytree. In a compiled program it runs in the callback, so it must not call
        the thunk, or use JAX or NumPy: that can deadlock.
        """
        raise NotImplementedError


def _pack(x: Any) -> Any:
    """Keys and 64-bit values reach a callback changed, so they travel as 32-bit words."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if x.dtype == jnp.complex128:
        return _pack(jnp.stack([x.real, x.imag], axis=-1))
    return lax.bitcast_convert_type(x, jnp.uint32) if x.dtype.itemsize == 8 and x.dtype != jnp.complex64 else x


def _unpack(words: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(np.array(words)), dtype=dtype)
    return np.array(words).reshape(-1).view(dtype).reshape(shape)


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


def _roll_call(setting: Setting) -> jax.Array:
    """A collective of all devices. XLA runs collectives in one order, and the branch that holds this one with them.

    So when the callback beside it raises, no device has begun a collective that the others will now never join.
    """
    count = lambda axes: lax.psum(lax.axis_index(axes), axes)
    if setting.axes:
        return count(tuple(axis for axis, _ in setting.axes))
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.sharding.AbstractMesh((setting.devices,), ("devices",)) if mesh.empty else mesh
    return jax.shard_map(lambda: count(mesh.axis_names), mesh=mesh, in_specs=(), out_specs=jax.P())()


def _send(data: Any, receive: Callable[..., None], setting: Setting) -> None:
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, data))
    types = [(leaf.shape, leaf.dtype) for leaf in leaves]

    def callback(*words: Any) -> None:
        receive(lambda: tree.unflatten([_unpack(x, *kind) for x, kind in zip(words, types)]))

    words = [_pack(leaf if setting.axes else _replicated(leaf)) for leaf in leaves]
    if setting.lockstep:
        shared = _once_in(setting.devices // jax.process_count(), lambda _, *words: callback(*words))
        jax.debug.callback(shared, _roll_call(setting), *words, partitioned=not setting.axes)
    elif setting.axes and setting.together:
        first = lax.axis_index(tuple(axis for axis, _ in setting.axes)) == 0
        lax.cond(first, lambda: jax.debug.callback(callback, *words), lambda: None)
    else:
        jax.debug.callback(callback, *words)


def _lower(
    ctx: Any, *args: Any, count: int, alarm: Alarm, levels: Levels, in_loop: bool, devices: Any
) -> Sequence[Any]:
    axes = tuple(compat.manual_axes().items())
    setting = Setting(
        True, compat.device_count(ctx), axes, in_loop or "while" in str(ctx.name_stack), alarm.together or not axes
    )

    def watch(flag: Any, *payload: Any) -> list[Any]:
        if axes and alarm.together:
            flag = lax.pmax(flag.astype(jnp.int32), tuple(axis for axis, _ in axes)) > 0
        fire = lambda: _send(*alarm.prepare(flag, list(payload), levels, setting), setting)
        with compat.lenient():
            lax.cond(jnp.any(flag), fire, lambda: None)
        return []

    mlir.lower_fun(watch, multiple_results=True)(
        ctx.replace(avals_in=ctx.avals_in[count:], avals_out=[]), *args[count:]
    )
    return args[: count + 1]


def _impl(*args: Any, count: int, alarm: Alarm, levels: Levels, **_: Any) -> Sequence[Any]:
    flag = args[count]
    if np.any(np.asarray(flag) if getattr(flag, "is_fully_addressable", True) else np.asarray(jnp.any(flag))):
        with jax.core.eval_context(), compat.lenient():
            data, receive = alarm.prepare(jnp.asarray(flag), list(args[count + 1 :]), levels, Setting(False))
            receive(lambda: data)
    return args[: count + 1]


def _batch(axis: Any, args: Any, dims: Any, *, count: int, levels: Levels, **params: Any) -> Any:
    if all(dim is None for dim in dims[count:]):
        return _tripwire.bind(*args, count=count, levels=levels, **params), dims[: count + 1]
    flag = batching.bdim_at_front(args[count], dims[count], axis.size)
    levels = (tuple(dims[count + 1 :]), *levels)
    outs = _tripwire.bind(*args[:count], flag, *args[count + 1 :], count=count, levels=levels, **params)
    return outs, [*dims[:count], 0]


def _jvp(primals: Any, tangents: Any, *, count: int, **params: Any) -> Any:
    outs = _tripwire.bind(*primals, count=count, **params)
    tied = [t if type(t) is ad.Zero else _tie.bind(t, outs[-1])[0] for t in tangents[:count]]
    return outs, [*tied, ad.Zero(jax.typeof(outs[-1]).to_tangent_aval())]


_tripwire = core.Primitive(TRIPWIRE)
_tripwire.multiple_results = True
_tripwire.def_impl(_impl)
_tripwire.def_abstract_eval(lambda *avals, count, **_: avals[: count + 1])
mlir.register_lowering(_tripwire, _lower, cacheable=False)
batching.fancy_primitive_batchers[_tripwire] = _batch
ad.primitive_jvps[_tripwire] = _jvp

# The identity on its first operand. Using it keeps the second, a tripwire's flag, and so that tripwire, in the program.
_tie = core.Primitive(PASS_THROUGH + "tie")
_tie.multiple_results = True
_tie.def_impl(lambda x, flag: [x])
_tie.def_abstract_eval(lambda x, flag: [x])
mlir.register_lowering(_tie, lambda ctx, x, flag: [x])
batching.primitive_batchers[_tie] = lambda args, dims: (_tie.bind(*args), dims[:1])
ad.primitive_jvps[_tie] = lambda xs, ts: (_tie.bind(*xs), _tie.bind(ad.instantiate_zeros(ts[0]), xs[1]))
ad.primitive_transposes[_tie] = lambda cts, x, flag: [
    cts[0] if type(cts[0]) is ad.Zero else _tie.bind(cts[0], flag)[0],
    None,
]


def trip(values: Sequence[Any], flag: Any, payload: Sequence[Any], alarm: Alarm) -> tuple[list[Any], Any]:
    """`values` and `flag`, unchanged. If any entry of the flag is set, `alarm` gets the payload."""
    if not compat.is_staging() and not any(isinstance(x, jax.core.Tracer) for x in (*values, flag, *payload)):
        _impl(flag, *payload, count=0, alarm=alarm, levels=())
        return list(values), flag
    params = {"count": len(values), "alarm": alarm, "levels": (), "in_loop": compat.is_tracing_loop()}
    *values, flag = _tripwire.bind(*values, flag, *payload, devices=compat.device_request(), **params)
    return values, flag
