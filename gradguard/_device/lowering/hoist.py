"""Moving tripwires out of loops, branches and nested functions, when a program is lowered for an accelerator.

At each tripwire the host waits for the device's flag: in a `scan`, once in every iteration. So as a sub-program is
lowered, its tripwires are taken out, and what they would have sent comes back as further results:

    for x in xs:                            count, kept = 0, zeros
        y = f(x)                            for x in xs:
        if bad(y): call_host(x)     ->          y = f(x)
                                                kept = where(count > 0, kept, x)
                                                count += bad(y)
                                            if count > 0: call_host(kept, count)

The last line then joins the step's other calls, in `cold_branch`. This happens after all transformations, so it changes
no derivative, and a diagnosis never sees it.

A primitive's lowering rule can't reach the loop around it. So JAX's lowering rules for control flow are wrapped, the
first time that a tripwire is traced for an accelerator. Equations that hold no tripwire go straight to JAX's own rule.
"""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ..._jax import lowering
from ..._jax.equations import jaxpr_and_consts, settings_of
from ..._jax.meshes import shard_map_axes, summed
from ..._jax.patches.lowering_rules import wrap_main_function, wrap_rules
from ..._jax.placement import Placement, expects_accelerator, is_accelerator, program_placement
from ..._jaxpr.interpreter import Interpreter, masked_update
from ..._jaxpr.rewrite.paired import zeros
from ..._jaxpr.rewrite.side_effects import TRIPWIRE
from ..._jaxpr.sites import CALLS, CONTROL, HOOK_PRIMITIVES, LOOPS, REMAT, Body, Site, bodies, loop_counts
from ..._settings import settings
from ..alarm import PendingCall, can_call_host, pending_call, with_leading_dimensions
from . import cold_branch, ordering
from .collect import LoopCollector, collector_for, joined

Hoisted = tuple[list[Any], list[PendingCall]]  # a sub-program's results, and the calls that it would have made

_HOISTS_FROM = CALLS | CONTROL
# The identity on the outputs of `checked`. If it isn't differentiated, it lowers to a tripwire.
_LEAVE = HOOK_PRIMITIVES[1]

# For each value of `report_in_loops`: the jaxprs that have been searched, and whether they hold a tripwire.
_holds_tripwire: dict[bool, weakref.WeakKeyDictionary[core.Jaxpr, bool]] = {
    False: weakref.WeakKeyDictionary(),
    True: weakref.WeakKeyDictionary(),
}


def _has_tripwire(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is, or holds, a tripwire that is to be taken out."""
    name = eqn.primitive.name
    if name == TRIPWIRE:
        return eqn.params["alarm"].can_wait
    if name == _LEAVE:
        return eqn.params["hooks"].reports_faults
    if name not in _HOISTS_FROM or (name in LOOPS and settings.report_in_loops) or _fixes_layouts(eqn):
        return False
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars):  # such as a mutable array
        return False
    inner = bodies(eqn)[:1] if name == "while" else bodies(eqn)  # the host waits for a `while_loop`'s test anyway
    searched = _holds_tripwire[settings.report_in_loops]
    for body in inner:
        if body.jaxpr not in searched:
            searched[body.jaxpr] = any(map(_has_tripwire, body.jaxpr.eqns))
    return any(searched[body.jaxpr] for body in inner)


def _fixes_layouts(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `jit` that sets the memory layout of an array, which inlining it would lose."""
    return any(layout is not None for name in ("in_layouts", "out_layouts") for layout in eqn.params.get(name, ()))


def _run(body: Body, args: Sequence[Any], program: Placement) -> Hoisted:
    """Evaluate a sub-program without its tripwires, and return their pending calls beside its results."""
    calls: list[PendingCall] = []

    def rule(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        with settings_of(site.eqn):
            outs, found = _hoist_from(site.eqn, args, program)
        calls.extend(found)
        return outs

    interpreter = Interpreter(body.jaxpr, lambda site: rule if not site.parent and _has_tripwire(site.eqn) else None)
    return interpreter(*body.consts, *args), calls


def _hoist_from(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    """Evaluate one equation without its tripwires, and return their pending calls beside its results."""
    name = eqn.primitive.name
    if name == TRIPWIRE:
        count = eqn.params["count"]
        return args[: count + 1], calls_of_tripwire(args[count], args[count + 1 :], program, **eqn.params)
    if name == _LEAVE:  # trace it as it would be lowered, to get at its tripwire
        expanded = jax.make_jaxpr(functools.partial(eqn.primitive.impl, **eqn.params))(*args)
        return _run(Body(*jaxpr_and_consts(expanded), ()), args, program)
    hoisters = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map, "jit": _jit}
    hoisters |= dict.fromkeys(REMAT, _remat)
    if name in hoisters:
        return hoisters[name](eqn, args, program)
    return _run(bodies(eqn)[0], args, program)


def calls_of_tripwire(flag: Any, payload: Sequence[Any], program: Placement, **params: Any) -> list[PendingCall]:
    """The pending call of a tripwire with these operands and parameters, or none if it is left out of the program."""
    alarm = params["alarm"]
    if not jnp.size(flag) or not can_call_host(alarm, program):
        return []
    placement = program.around_here(alarm.together, params["in_loop"])
    if alarm.message is not None and params["levels"]:
        placement = placement._replace(in_while=False)  # a check may fail only in lanes that are discarded
    restore = lambda payload: params["keys"].wrap([summed(x) for x in payload])
    return [pending_call(alarm, flag, list(payload), restore, params["levels"], placement)]


def _jit(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    """A nested `jit` is inlined, as XLA would inline it. Its shardings become constraints."""

    def constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        is_automatic = lambda sharding: isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto
        return [lax.with_sharding_constraint(x, s) if is_automatic(s) else x for x, s in zip(values, shardings)]

    outs, calls = _run(bodies(eqn)[0], constrained(args, eqn.params["in_shardings"]), program)
    return constrained(outs, eqn.params["out_shardings"]), calls


def _remat(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    """A `jax.checkpoint` is inlined too.

    At lowering it is only a barrier, which keeps XLA from reusing the forward pass.
    """
    prevent_cse = eqn.params["prevent_cse"]
    behind = prevent_cse if isinstance(prevent_cse, tuple) else [prevent_cse] * len(args)
    if eqn.params["differentiated"] and any(behind):
        passed = iter(lax.optimization_barrier([x for x, is_behind in zip(args, behind) if is_behind]))
        args = [next(passed) if is_behind else x for x, is_behind in zip(args, behind)]
    return _run(bodies(eqn)[0], args, program)


def _shard_map(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    params, axes = eqn.params, shard_map_axes(eqn)

    def shard(*args: Any) -> Hoisted:
        outs, calls = _run(bodies(eqn)[0], args, program)
        return outs, with_leading_dimensions(calls, len(axes))

    specs = {"in_specs": tuple(params["in_specs"]), "out_specs": (list(params["out_specs"]), jax.P(*axes))}
    mapped = jax.shard_map(shard, mesh=params["mesh"], axis_names=set(axes), check_vma=params["check_vma"], **specs)
    outs, calls = mapped(*args)

    def outside(call: PendingCall) -> PendingCall:
        shard_maps = ((params["mesh"], axes), *call.spec.shard_maps)
        return dataclasses.replace(call, spec=dataclasses.replace(call.spec, shard_maps=shard_maps))

    return outs, [outside(call) for call in calls]


class _TracedBody:
    """The body of a loop or a branch, traced without its tripwires. Calling it returns its results and their calls.

    A call often needs arrays that came in from outside, such as the parameters under a loop over microbatches. Those
    are still at hand afterwards, and returning them would copy them. So they are None in the calls that this returns,
    until `with_outside` puts them back.

    Args:
        body: The sub-program.
        program: Where it runs.
        unchanged: The values of its first inputs, which come from outside and are the same in each iteration.
        is_loop: Whether it is a loop's body.

    Attributes:
        calls: The calls that it returns, with types in place of arrays.
    """

    def __init__(self, body: Body, program: Placement, unchanged: Sequence[Any], is_loop: bool) -> None:
        avals = [var.aval for var in body.jaxpr.invars[len(body.jaxpr.invars) - len(body.operands) :]]

        def run(*args: Any) -> Hoisted:
            outs, calls = _run(body, args, program._replace(in_loop=program.in_loop or is_loop))
            return outs, joined(calls) if is_loop else calls

        closed, shapes = jax.make_jaxpr(run, return_shape=True)(*avals)
        self._body, self._tree = Body(*jaxpr_and_consts(closed), ()), jax.tree.structure(shapes)
        variables = self._body.jaxpr.invars[len(self._body.jaxpr.invars) - len(avals) :]
        outside = {id(var): value for var, value in zip(variables, unchanged)}
        _, calls = self._tree.unflatten(self._body.jaxpr.outvars)
        self._outside = [[outside.get(id(var)) for var in call.kept] for call in calls]
        self.calls = jax.tree.map(lambda var: var.aval, self._without_outside(calls))

    def _without_outside(self, calls: Sequence[PendingCall]) -> list[PendingCall]:
        return [
            dataclasses.replace(call, kept=[x if known is None else None for x, known in zip(call.kept, outside)])
            for call, outside in zip(calls, self._outside)
        ]

    def with_outside(self, i: int, call: PendingCall) -> PendingCall:
        """The `i`th call, with the arrays from outside back in their places."""
        kept = [x if known is None else known for x, known in zip(call.kept, self._outside[i], strict=True)]
        return dataclasses.replace(call, kept=kept)

    def __call__(self, *args: Any) -> Hoisted:
        flat = Interpreter(self._body.jaxpr)(*self._body.consts, *args)
        outs, calls = self._tree.unflatten(flat)
        return outs, self._without_outside(calls)

    def collectors(self, length: int | None) -> list[LoopCollector]:
        """A collector for each call, in a loop of this length."""
        return [
            collector_for(call, functools.partial(self.with_outside, i), length) for i, call in enumerate(self.calls)
        ]


def _cond(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    index, *operands = args
    if platforms := eqn.params.get("branches_platforms"):  # `lax.platform_dependent`: the branch is known already
        taken = next(i for i, names in enumerate(platforms) if names is None or program.platform in names)
        return _run(bodies(eqn)[taken], operands, program)
    branches = [_TracedBody(body, program, operands, is_loop=False) for body in bodies(eqn)]

    def run_branch(taken: _TracedBody) -> tuple[list[Any], list[list[PendingCall]]]:
        outs, calls = taken(*operands)
        # All branches must return the same structure, so the other branches' calls come back as zeros.
        return outs, [calls if branch is taken else jax.tree.map(zeros, branch.calls) for branch in branches]

    outs, calls = lax.switch(index, [functools.partial(run_branch, branch) for branch in branches])
    return outs, [branch.with_outside(i, call) for branch, own in zip(branches, calls) for i, call in enumerate(own)]


def _collected(collectors: Sequence[LoopCollector], states: Sequence[Any], calls: Sequence[PendingCall]) -> list[Any]:
    return [collector.add(state, call) for collector, state, call in zip(collectors, states, calls)]


def _finished(collectors: Sequence[LoopCollector], states: Sequence[Any]) -> list[PendingCall]:
    return [call for collector, state in zip(collectors, states) for call in collector.finish(state)]


def _scan(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    fixed, carried = loop_counts(eqn)
    body = _TracedBody(bodies(eqn)[0], program, args[:fixed], is_loop=True)
    collectors = body.collectors(eqn.params["length"])

    def step(loop: tuple[list[Any], list[Any]], xs: list[Any]) -> Any:
        carry, states = loop
        outs, calls = body(*args[:fixed], *carry, *xs)
        return (outs[:carried], _collected(collectors, states, calls)), outs[carried:]

    start = args[fixed : fixed + carried], [collector.start() for collector in collectors]
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (carry, states), ys = lax.scan(step, start, args[fixed + carried :], **options)
    return [*carry, *ys], _finished(collectors, states)


def _while(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Hoisted:
    tested, first = eqn.params["cond_nconsts"], len(args) - len(eqn.outvars)
    step_body, test_body = bodies(eqn)
    body = _TracedBody(step_body, program._replace(in_while=True), args[tested:first], is_loop=True)
    collectors = body.collectors(None)

    def test(carry: list[Any]) -> Any:
        """Whether to go on: for each lane, if the loop was vmapped."""
        return Interpreter(test_body.jaxpr)(*test_body.consts, *args[:tested], *carry)[0]

    def step(loop: tuple[Any, list[Any], list[Any]]) -> Any:
        going, carry, states = loop
        outs, calls = body(*args[tested:first], *carry)
        carry = masked_update(going, outs, carry)
        return test(carry), carry, _collected(collectors, states, calls)

    start = test(args[first:]), args[first:], [collector.start() for collector in collectors]

    def goes_on(loop: tuple[Any, list[Any], list[Any]]) -> Any:
        """A loop that runs until it converges would never end on NaNs, and so would never report them."""
        going, _, states = loop
        limits = [collector.may_go_on(state) for collector, state in zip(collectors, states)]
        return functools.reduce(operator.and_, limits, jnp.any(going))

    _, carry, states = lax.while_loop(goes_on, step, start)
    return carry, _finished(collectors, states)


def _hoisting(jax_rule: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's lowering rule for a primitive that has sub-programs, extended to take their tripwires out."""

    def rule(ctx: Any, *args: Any, **params: Any) -> Any:
        if lowering.is_exporting(ctx) or not is_accelerator(lowering.platform(ctx)):
            return jax_rule(ctx, *args, **params)
        eqn = lowering.equation(ctx, params)
        if not _has_tripwire(eqn):
            return jax_rule(ctx, *args, **params)
        program = program_placement(ctx)._replace(hoisted=not settings.report_in_loops)
        outs, calls = lowering.emit(ctx, lambda args: _hoist_from(eqn, args, program), lowering.operands(ctx, args))
        for call in calls:
            done = cold_branch.emit(ctx, call, shared=True)
            if call is calls[-1] and any(each.spec.alarm.comes_first for each in calls):
                outs = ordering.after(ctx, done, outs)
        return [out.value for out in outs]

    return rule


@functools.cache
def _wrap_rules() -> None:
    wrap_rules(_HOISTS_FROM, _hoisting)
    wrap_main_function()


def enable() -> None:
    """Wrap JAX's lowering rules, if there is an accelerator.

    Call it when a tripwire, or a checked function, is traced.
    """
    if expects_accelerator():
        _wrap_rules()
