"""The primitive that calls the host when a flag is set, and costs almost nothing when it isn't.

A `cond` around a callback has an effect, which takes `jit` off its fast path. The tripwire has none: values
flow through it, and it becomes that `cond` only when it is lowered. Like any pure operation it is dropped if its
results aren't used, so it also ties tangents and cotangents to itself.

A `gg.check` is the exception: it is kept even if its result is unused. See `_jaxpr/rewrite/keeping.py`.

The operands are `count` values, then the flag, then the payload. The results are those values and the flag.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._calls.logging_trace import is_being_logged
from .._jax import lowering, primitives
from .._jax.arrays import KeysAsBits, is_key, is_traced
from .._jax.config import allow_promotion
from .._jax.meshes import summed
from .._jax.placement import Placement, program_placement
from .._jax.primitives import device_request, on_terms, register_unreduced_rule
from .._jax.tracing import is_staging, is_tracing_loop
from .._jaxpr.flat import substituted
from .._jaxpr.rewrite import keeping
from .._jaxpr.rewrite.side_effects import PASS_THROUGH, TRIPWIRE
from .alarm import Alarm, Levels
from .lowering import cold_branch, hoist, ordering


def _lower(ctx: Any, *args: Any, count: int, alarm: Alarm, **params: Any) -> Sequence[Any]:
    if lowering.is_exporting(ctx):
        alarm.left_out("An exported program can't call Python")
        return args[: count + 1]
    program = program_placement(ctx)
    find_calls = functools.partial(hoist.calls_of_tripwire, program=program, alarm=alarm, **params)
    operands = lowering.operands(ctx, args)
    flag, *payload = operands[count:]
    for call in lowering.emit(ctx, find_calls, flag, payload):
        done = cold_branch.emit(ctx, call, shared=program.on_accelerator and alarm.can_wait)
        if alarm.precedes_an_error:  # `done` is never negative, but the flag has to wait for it
            operands[count] = lowering.emit(ctx, lambda flag, done: flag & (done >= 0), flag, done)
        elif alarm.comes_first:
            operands = ordering.after(ctx, done, operands[: count + 1])
    return [x.value for x in operands[: count + 1]]


def is_set(flag: Any) -> bool:
    """Whether any entry of a flag that isn't traced is true."""
    if not isinstance(flag, jax.Array):
        return bool(np.any(flag))
    with jax.transfer_guard_device_to_host("allow"):  # `jax.device_get` would do, but takes several times as long
        return bool(np.asarray(flag if flag.is_fully_addressable else jnp.any(flag)).any())


def _fire_eagerly(flag: Any, payload: Sequence[Any], alarm: Alarm, levels: Levels) -> None:
    with jax.core.eval_context(), allow_promotion(), jax.transfer_guard("allow"):
        payload = list(map(summed, payload))
        data, receive = alarm.prepare(jnp.asarray(flag), payload, levels, Placement(compiled=False))
        receive(lambda: data, 1)


def _impl(*args: Any, count: int, alarm: Alarm, keys: KeysAsBits, levels: Levels, **_: Any) -> Sequence[Any]:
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
    payload = list(map(summed, args[count + 1 :]))
    return on_terms(lambda terms: _tripwire.bind(*terms, *payload, count=count, **params), args[: count + 1])


_tripwire = core.Primitive(TRIPWIRE)
_tripwire.multiple_results = True
_tripwire.def_impl(_impl)
_tripwire.def_abstract_eval(lambda *avals, count, **_: avals[: count + 1])
keeping.register(_tripwire, has_marker=lambda alarm, **_: alarm.has_user_check)
mlir.register_lowering(_tripwire, _lower, cacheable=False)
batching.fancy_primitive_batchers[_tripwire] = _batch
ad.primitive_jvps[_tripwire] = _jvp
primitives.register(_tripwire, lambda count, **_: count + 1)
register_unreduced_rule(_tripwire, _on_unreduced)

# `tie(x, flag)` returns `x`. Tangents go through it, so that a program which uses only the gradient still depends on a
# tripwire's flag, and JAX doesn't drop that tripwire as dead code.
_tie = core.Primitive(PASS_THROUGH + "tie")
_tie.multiple_results = True
_tie.def_impl(lambda x, flag: [x])
_tie.def_abstract_eval(lambda x, flag: [x])
mlir.register_lowering(_tie, lambda ctx, x, flag: [x])
batching.primitive_batchers[_tie] = lambda args, dims: (_tie.bind(*args), dims[:1])
primitives.register(_tie, lambda: 1)
register_unreduced_rule(_tie, lambda x, flag: on_terms(lambda terms: _tie.bind(*terms, flag), [x]))
ad.primitive_jvps[_tie] = lambda xs, ts: (_tie.bind(*xs), _tie.bind(ad.instantiate_zeros(ts[0]), xs[1]))
ad.primitive_transposes[_tie] = lambda cts, x, flag: [
    cts[0] if type(cts[0]) is ad.Zero else _tie.bind(cts[0], flag)[0],
    None,
]


def bind(values: list[Any], others: list[Any], alarm: Alarm, keys: KeysAsBits, levels: Levels) -> list[Any]:
    """Bind the primitive, and return `values` followed by the flag.

    `others` is the flag and then the unwrapped payload.
    """
    markers = [np.False_] if alarm.has_user_check else []
    where = {"in_loop": is_tracing_loop(), "devices": device_request()}
    count = len(values) + len(markers)
    *passed, flag = _tripwire.bind(
        *values, *markers, *others, count=count, alarm=alarm, keys=keys, levels=levels, **where
    )
    if markers:
        keeping.keep(passed.pop())
    return [*passed, flag]


def trip(values: Sequence[Any], flag: Any, payload: Sequence[Any], alarm: Alarm) -> tuple[list[Any], Any]:
    """Set a tripwire: if any entry of `flag` is true, `alarm` gets the payload.

    Returns `values` and `flag` unchanged. Go on with those, or the tripwire is dropped as dead code.
    """
    if not is_staging() and not is_traced([*values, flag, *payload]):
        if not is_set(flag):
            return list(values), flag
        if alarm.message is None or not is_being_logged():
            _fire_eagerly(flag, payload, alarm, levels=())
            return list(values), flag
        passing = []  # bind it anyway, so that an eager `checked` around the check finds it in its operation log
    else:
        passing = [i for i, x in enumerate(values) if not is_key(x)]
    hoist.enable()
    keys = KeysAsBits(payload)
    *passed, flag = bind([values[i] for i in passing], [flag, *keys.unwrap(payload)], alarm, keys, levels=())
    return substituted(values, passing, passed), flag
