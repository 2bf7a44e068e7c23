"""The primitive that calls the host when a flag is set, and costs almost nothing when it isn't.

A `cond` around `jax.debug.callback` has an effect, which takes `jit` off its fast path. The tripwire has none: values
flow through it, and it becomes that `cond` only when it is lowered. Like any pure operation it is dropped if its
results aren't used, so it also ties tangents and cotangents to itself.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._diagnose.invariants import TRIPWIRE
from .._program import compat, passive
from .._program.calls import is_traced
from .._program.derivative import substituted
from .._program.local import PASS_THROUGH
from .output import warn
from .transport import Placement, Receive, send

Levels = tuple[tuple[int | None, ...], ...]  # for each vmap, outermost first: the mapped axis of each payload array


class Alarm:
    """What a tripwire sends, and to whom.

    Attributes:
        message: Set for a user's check, which an enclosing `checked` takes over.
        together: Inside a `shard_map`, whether all shards act as one when any of their flags is set.
        may_raise: Whether the function that receives the data may raise, to stop a loop.
    """

    message: str | None = None
    together = False
    may_raise = False

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        """Traced on the device once the flag is set. Gives a pytree to send, and the function that receives it.

        That function gets a thunk for the pytree. In a compiled program it runs in the callback, so it must not call
        the thunk, or use JAX or NumPy: that can deadlock.
        """
        raise NotImplementedError

    def left_out(self) -> None:
        """Called instead of `prepare` for `jax.export`."""
        warn("An exported program can't call Python, so its checks are left out. on_fault='status' keeps them.")


def _in_any_shard(flag: Any, axes: Sequence[Any]) -> Any:
    # A collective refuses a mix of axes along which a value varies and others. Where none is known to, it takes all.
    varying = [axis for axis in axes if axis in compat.varying_axes(flag)]
    return lax.pmax(flag.astype(jnp.int32), tuple(varying or axes)) > 0


def _lower(
    ctx: Any, *args: Any, count: int, alarm: Alarm, keys: passive.Keys, levels: Levels, in_loop: bool, devices: Any
) -> Sequence[Any]:
    if compat.is_exporting(ctx):
        alarm.left_out()
        return args[: count + 1]
    if not ctx.avals_in[count].size:
        return args[: count + 1]
    axes = tuple(compat.manual_axes().items())
    in_loop = in_loop or compat.is_lowering_loop(ctx)
    placement = Placement(True, compat.device_count(ctx), axes, in_loop, alarm.together or not axes)

    def watch(flag: Any, *payload: Any) -> list[Any]:
        if axes and alarm.together:
            flag = _in_any_shard(flag, [axis for axis, _ in axes])

        def fire() -> None:
            data, receive = alarm.prepare(flag, keys.wrap(list(map(compat.summed, payload))), levels, placement)
            send(data, receive, placement, alarm.may_raise)

        with compat.lenient():
            lax.cond(jnp.any(flag), fire, lambda: None)
        return []

    mlir.lower_fun(watch, multiple_results=True)(
        ctx.replace(avals_in=ctx.avals_in[count:], avals_out=[]), *args[count:]
    )
    return args[: count + 1]


def is_set(flag: Any) -> bool:
    """Whether any entry of a flag that isn't traced is true."""
    if not isinstance(flag, jax.Array):
        return bool(np.any(flag))
    with jax.transfer_guard_device_to_host("allow"):  # `jax.device_get` would do, but takes several times as long
        return bool(np.asarray(flag if flag.is_fully_addressable else jnp.any(flag)).any())


def _fire_eagerly(flag: Any, payload: Sequence[Any], alarm: Alarm, levels: Levels) -> None:
    with jax.core.eval_context(), compat.lenient(), jax.transfer_guard("allow"):
        payload = list(map(compat.summed, payload))
        data, receive = alarm.prepare(jnp.asarray(flag), payload, levels, Placement(compiled=False))
        receive(lambda: data)


def _impl(*args: Any, count: int, alarm: Alarm, keys: passive.Keys, levels: Levels, **_: Any) -> Sequence[Any]:
    if is_set(args[count]):
        _fire_eagerly(args[count], keys.wrap(args[count + 1 :]), alarm, levels)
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


def _on_unreduced(*args: Any, count: int, **params: Any) -> list[Any]:
    payload = list(map(compat.summed, args[count + 1 :]))
    return compat.on_terms(lambda terms: _tripwire.bind(*terms, *payload, count=count, **params), args[: count + 1])


_tripwire = core.Primitive(TRIPWIRE)
_tripwire.multiple_results = True
_tripwire.def_impl(_impl)
_tripwire.def_abstract_eval(lambda *avals, count, **_: avals[: count + 1])
mlir.register_lowering(_tripwire, _lower, cacheable=False)
batching.fancy_primitive_batchers[_tripwire] = _batch
ad.primitive_jvps[_tripwire] = _jvp
passive.register(_tripwire, lambda count, **_: count + 1)
compat.register_unreduced_rule(_tripwire, _on_unreduced)

# The identity on its first operand. Using it keeps the second, a tripwire's flag, and so that tripwire, in the program.
_tie = core.Primitive(PASS_THROUGH + "tie")
_tie.multiple_results = True
_tie.def_impl(lambda x, flag: [x])
_tie.def_abstract_eval(lambda x, flag: [x])
mlir.register_lowering(_tie, lambda ctx, x, flag: [x])
batching.primitive_batchers[_tie] = lambda args, dims: (_tie.bind(*args), dims[:1])
passive.register(_tie, lambda: 1)
compat.register_unreduced_rule(_tie, lambda x, flag: compat.on_terms(lambda terms: _tie.bind(*terms, flag), [x]))
ad.primitive_jvps[_tie] = lambda xs, ts: (_tie.bind(*xs), _tie.bind(ad.instantiate_zeros(ts[0]), xs[1]))
ad.primitive_transposes[_tie] = lambda cts, x, flag: [
    cts[0] if type(cts[0]) is ad.Zero else _tie.bind(cts[0], flag)[0],
    None,
]


def trip(values: Sequence[Any], flag: Any, payload: Sequence[Any], alarm: Alarm) -> tuple[list[Any], Any]:
    """`values` and `flag`, unchanged. If any entry of the flag is set, `alarm` gets the payload."""
    if not compat.is_staging() and not is_traced([*values, flag, *payload]):
        if is_set(flag):
            _fire_eagerly(flag, payload, alarm, levels=())
        return list(values), flag
    passing, keys = [i for i, x in enumerate(values) if not passive.is_key(x)], passive.Keys(payload)
    *passed, flag = _tripwire.bind(
        *(values[i] for i in passing),
        flag,
        *keys.unwrap(payload),
        count=len(passing),
        alarm=alarm,
        keys=keys,
        levels=(),
        in_loop=compat.is_tracing_loop(),
        devices=compat.device_request(),
    )
    return substituted(values, passing, passed), flag
