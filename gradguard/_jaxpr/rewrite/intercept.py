"""Hooks on the values and derivatives of a function, in forward and reverse mode. JAX still differentiates it as usual.

`custom_vjp` would refuse forward mode. Instead the inputs go through one identity primitive, and the outputs through
another:

    inputs, carriers = enter(inputs, zeros)
    outputs = leave(fun(*inputs), inputs, carriers)

The *carriers* are arrays of zeros whose only purpose is to connect the two. When JAX transposes the tangent program,
their cotangents flow from `leave` back to `enter`. So they bring the outputs' cotangents, and a flag, to where the
inputs' cotangents arrive, and one hook can see all of them.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ..._jax import primitives
from ..._jax.arrays import KeysAsBits, is_inexact, is_key, is_tracer
from ..._jax.equations import jaxpr_and_consts
from ..._jax.meshes import manual_axes, summed
from ..._jax.primitives import device_request, register_unreduced_rule
from ..flat import substituted
from ..interpreter import Interpreter
from ..sites import HOOK_PRIMITIVES
from . import keeping
from .paired import paired, zeros


class Hooks:
    """What to do with a function's values and derivatives. Subclasses override the methods, which are traced.

    Derivatives are given for floating-point outputs only. In each method, `moving` lists the positions of the inputs
    that are differentiated.

    Attributes:
        observes: Whether the hooks leave every number as it is, so that a replay can do without them. If they do,
            `tangents` is never called.
        reports_faults: Whether `outputs` sets a tripwire for faults.
        has_users_checks: Whether the last output says if a `gg.check` has failed. It is then kept, used or not.
        fault_filter: Set if `gradguard run` has put the hooks there, and not the user.
        keys: Which inputs are random keys. They pass the two primitives as their bits, and the methods get keys again.
        vmaps: The vmaps that were applied before differentiation, innermost first: the inputs' axes, the name and the
            size. `outputs` sees one element of the batch. The other methods see all, with the outputs' batch axes
            first.
    """

    observes = True
    reports_faults = has_users_checks = False
    fault_filter: Any = None
    keys: KeysAsBits
    vmaps: tuple[tuple[tuple[int | None, ...], Any, int], ...] = ()

    def under_vmap(self, dims: Sequence[int | None], axis: Any) -> "Hooks":
        other = copy.copy(self)
        other.vmaps = (*self.vmaps, (tuple(dims), axis.name, axis.size))
        return other

    def mapped(self, jaxpr: core.Jaxpr, values: Sequence[Any]) -> core.Jaxpr:
        """The function's jaxpr under these vmaps. `values` are its inputs, and may start with extra constants."""
        if not self.vmaps:
            return jaxpr
        fun: Any = Interpreter(jaxpr)
        for dims, name, size in self.vmaps:
            fun = jax.vmap(fun, (*[None] * (len(values) - len(dims)), *dims), axis_name=name, axis_size=size)
        # As a call it holds its own constants, and so has just the same inputs.
        return jaxpr_and_consts(jax.make_jaxpr(jax.jit(lambda *values: fun(*values)))(*values))[0]

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        """From the function's outputs: the ones to go on with, and a flag that is handed to `cotangents`."""
        return outs, jnp.zeros((), bool)

    def tangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any]) -> list[Any]:
        """Forward mode: from the inputs' tangents and those found for the outputs, the ones to go on with."""
        return found

    def check_tangents(self, inputs: list[Any], moving: list[int], found: list[Any], flag: Any) -> list[Any]:
        """Forward mode, for hooks that `reports_faults`: the outputs' tangents, unchanged.

        `flag` is that from `outputs`, and is also set if the inputs' tangents weren't finite.
        """
        return found

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        """Reverse mode: from the outputs' cotangents and those found for the inputs, the ones to go on with.

        An output that isn't differentiated, such as a loss's `aux`, has None in `given`.
        """
        return found


def _largest(arrays: Sequence[Any], dtype: Any) -> Any:
    """The entry of the largest magnitude in some arrays, or a NaN if there is one."""
    entries = jnp.concatenate([jnp.zeros(1, dtype), *(jnp.ravel(x).real.astype(dtype) for x in arrays)])
    return entries[jnp.argmax(jnp.abs(entries))]


def _moving(values: Sequence[Any], tangents: Sequence[Any]) -> list[int]:
    """The positions of the floating-point values whose tangents aren't known to be zero."""
    return [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(jax.typeof(values[i]))]


def _tangent_types(values: Sequence[Any]) -> list[Any]:
    return [jax.typeof(value).to_tangent_aval() for value in values]


def _checks_tangents(hooks: Hooks) -> bool:
    """Whether forward-mode tangents are checked.

    Inside a `shard_map` they aren't. The flag's carrier would differ between shards, and so no longer have the type
    that it was declared with.
    """
    return hooks.reports_faults and not manual_axes()


def _any_nonfinite(arrays: Sequence[Any]) -> Any:
    return functools.reduce(jnp.logical_or, [~jnp.isfinite(summed(x)).all() for x in arrays])


def _boundary_primitive(name: str, fun: Callable[..., Sequence[Any]], jvp: Any, batch: Any) -> core.Primitive:
    """A primitive whose results are its first `count` operands. Differentiating it makes it go away."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(fun)
    primitive.def_abstract_eval(lambda *avals, count, **_: avals[:count])
    lowering = lambda ctx, *args, **params: mlir.lower_fun(fun, multiple_results=True)(ctx, *args, **params)
    mlir.register_lowering(primitive, lowering, cacheable=False)
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batch
    primitives.register(primitive, lambda count, **_: count)
    register_unreduced_rule(primitive, lambda *args, **params: jax.jit(functools.partial(fun, **params))(*args))
    return primitive


def _enter_jvp(args: Any, tangents: Any, *, count: int, inputs: int, hooks: Hooks) -> Any:
    """The operands are the function's `inputs`, and then the carriers."""
    values, carriers = args[:inputs], _tangent_types(args[inputs:])
    if not (moving := _moving(values, tangents[:inputs])):
        return args, tangents

    def forward(*args: Any) -> list[Any]:
        return [*args[inputs:], *map(zeros, carriers)]

    def watching(*args: Any) -> list[Any]:
        *passed, last = forward(*args)
        # A NaN in the last carrier tells `_leave` that the tangents were not finite when they came in.
        return [*passed, jnp.where(_any_nonfinite(args[inputs:]), jnp.nan, last)]

    def backward(*args: Any) -> list[Any]:
        found, (*given, flag) = args[inputs : inputs + len(moving)], args[inputs + len(moving) :]
        if all(ct is None for ct in found):
            return list(found)
        arrays = [jnp.zeros_like(args[i]) if ct is None else ct for i, ct in zip(moving, found)]
        is_flagged = jnp.zeros((), bool) if flag is None else jnp.any(flag > 0)
        passed = hooks.cotangents(hooks.keys.wrap(args[:inputs]), moving, given, arrays, is_flagged)
        return [None if ct is None else new for ct, new in zip(found, passed)]

    linear = [tangents[i] for i in moving]
    avals = [*map(jax.typeof, linear), *carriers]
    outs = paired(forward, backward, values, linear, avals, len(moving), watching if _checks_tangents(hooks) else None)
    return args, [*substituted(tangents[:inputs], moving, outs[: len(moving)]), *outs[len(moving) :]]


def _enter_batch(axis: Any, args: Any, dims: Any, *, count: int, inputs: int, hooks: Hooks) -> Any:
    """Inputs that aren't mapped stay so: a checked loss under `vmap` must not copy the parameters for each example."""
    if any(dim is not None for dim in dims):
        if axis.size == 0:  # the batch is empty
            return args, dims
        carriers = [batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(args[inputs:], dims[inputs:])]
        args, hooks = [*args[:inputs], *carriers], hooks.under_vmap(dims[:inputs], axis)
        dims = [*dims[:inputs], *[0] * len(carriers)]
    return _enter.bind(*args, count=count, inputs=inputs, hooks=hooks), dims


def _outputs(hooks: Hooks, values: Sequence[Any], outs: Sequence[Any], moving: list[int]) -> tuple[list[Any], Any]:
    """Call `hooks.outputs` on each element of the batch."""
    fun: Any = lambda values, outs: hooks.outputs(hooks.keys.wrap(values), list(outs), moving)
    for dims, name, size in hooks.vmaps:
        fun = jax.vmap(fun, (dims, 0), axis_name=name, axis_size=size)
    return fun(tuple(values), outs)


def _leave_impl(*args: Any, count: int, inputs: int, hooks: Hooks, **_: Any) -> list[Any]:
    return _outputs(hooks, args[count : count + inputs], args[:count], [])[0]


def _leave_jvp(args: Any, tangents: Any, *, count: int, inputs: int, hooks: Hooks, exact: bool, **_: Any) -> Any:
    """The operands are the function's `count` outputs, its `inputs`, and then the carriers.

    With `exact`, there is a carrier for each output's cotangent. Otherwise one scalar stands for all.
    """
    values, carriers = args[count : count + inputs], _tangent_types(args[count + inputs :])
    moving = _moving(values, tangents[count : count + inputs])
    outs, flag = _outputs(hooks, values, args[:count], moving)
    floats = [i for i, out in enumerate(outs) if is_inexact(jax.typeof(out))]
    needed = [] if hooks.observes else moving  # to take the inputs' tangents in would keep the unused ones alive

    def forward(flag: Any, *args: Any) -> list[Any]:
        found, given = list(args[inputs:][: len(floats)]), list(args[inputs + len(floats) :][: len(needed)])
        return found if hooks.observes else hooks.tangents(hooks.keys.wrap(args[:inputs]), moving, given, found)

    def watching(flag: Any, *args: Any) -> list[Any]:
        is_excused = jnp.any(flag) | jnp.isnan(args[-1]).any()
        return hooks.check_tangents(hooks.keys.wrap(args[:inputs]), moving, forward(flag, *args), is_excused)

    def backward(flag: Any, *args: Any) -> list[Any]:
        cts = args[inputs:]
        carried = (
            cts if exact else [zeros(carriers[0]) + _largest([ct for ct in cts if ct is not None], carriers[0].dtype)]
        )
        return [*cts, *[None] * len(needed), *carried, zeros(carriers[-1]) + jnp.any(flag).astype(carriers[-1].dtype)]

    linear = [tangents[i] for i in [*floats, *(count + i for i in needed), *range(count + inputs, len(args))]]
    avals = _tangent_types([outs[i] for i in floats])
    linear = list(map(ad.instantiate_zeros, linear))
    watch = watching if _checks_tangents(hooks) and moving else None
    passed = paired(forward, backward, [flag, *values], linear, avals, len(floats), watch)
    # An output that has no derivative must not get one: it may go on into a `while_loop`, which has no reverse mode.
    passed = [tangents[i] if type(tangents[i]) is ad.Zero else new for i, new in zip(floats, passed)]
    return outs, substituted(tangents[:count], floats, passed)


def _leave_batch(axis: Any, args: Any, dims: Any, *, count: int, inputs: int, hooks: Hooks, **params: Any) -> Any:
    params |= {"count": count, "inputs": inputs}
    if all(dim is None for dim in dims):
        return _leave.bind(*args, hooks=hooks, **params), dims[:count]
    if axis.size == 0:
        return args[:count], dims[:count]
    given = range(count, count + inputs)
    args = [x if i in given else batching.bdim_at_front(x, dims[i], axis.size) for i, x in enumerate(args)]
    outs = _leave.bind(*args, hooks=hooks.under_vmap(dims[count : count + inputs], axis), **params)
    outs = [x[0] if dim is None else x for x, dim in zip(outs, dims)]  # an output that wasn't batched stays so
    return outs, [None if dim is None else 0 for dim in dims[:count]]


_enter = _boundary_primitive(HOOK_PRIMITIVES[0], lambda *args, **_: args, _enter_jvp, _enter_batch)
_leave = _boundary_primitive(HOOK_PRIMITIVES[1], _leave_impl, _leave_jvp, _leave_batch)
keeping.register(_leave, has_marker=lambda hooks, **_: hooks.has_users_checks)


def intercept(fun: Any, inputs: Sequence[Any], out_avals: Sequence[Any] | None, hooks: Hooks) -> list[Any]:
    """`fun(*inputs)`, for a flat function with results of types `out_avals`, with `hooks` called along the way.

    If the types aren't known, one number stands for all of the outputs' cotangents: their largest entry.
    """
    scalar = jax.core.ShapedArray((), jnp.result_type(float))
    carriers = [scalar] if out_avals is None else [aval.to_tangent_aval() for aval in out_avals if is_inexact(aval)]
    # The last carrier holds the flag. It takes its mesh from the first.
    typed = carriers[0] if carriers else scalar
    carriers.append(typed.update(shape=(), dtype=scalar.dtype, sharding=typed.sharding.update(spec=jax.P())))
    hooks.keys = KeysAsBits(inputs)
    params = {"inputs": len(inputs), "hooks": hooks}
    entered = _enter.bind(
        *hooks.keys.unwrap(inputs), *map(zeros, carriers), count=len(inputs) + len(carriers), **params
    )
    # Only what may have a derivative needs to come from `_enter`. The rest stays what it was, such as a NumPy array.
    outs = fun(*(new if is_tracer(old) and is_inexact(old) else old for new, old in zip(entered, inputs)))
    passing = [i for i, out in enumerate(outs) if not is_key(out)]
    left = _leave.bind(
        *KeysAsBits(outs).unwrap(outs),
        *entered,
        count=len(outs),
        exact=out_avals is not None,
        devices=device_request(),
        **params,
    )
    if hooks.has_users_checks:
        keeping.keep(left[-1])
    return substituted(outs, passing, [left[i] for i in passing])
