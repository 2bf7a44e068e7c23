"""Calls to the host, taken out of the loops, branches and nested functions of a program for an accelerator.

Where a tripwire stands, the device waits for the host: in a `scan`, once in every iteration. So as a sub-program is
lowered, its tripwires are taken out, and what they would have sent comes back as further results:

    for x in xs:                            count, kept = 0, zeros
        y = f(x)                            for x in xs:
        if bad(y): call_host(x)     ->          y = f(x)
                                                kept = where(count > 0, kept, x)
                                                count += bad(y)
                                            if count > 0: call_host(kept, count)

The last line then joins the step's other calls, in `cold_branch`. This happens after all transformations, so it changes
no derivative, and a diagnosis never sees it.

A primitive can't reach the loop around it. So JAX's lowering rules for control flow are wrapped, the first time that a
tripwire is traced for an accelerator. Equations that hold no tripwire go straight to JAX's own rule.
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
from ..._jax.equations import opened
from ..._jax.meshes import shard_map_axes, summed
from ..._jax.placement import Placement, expects_accelerator, is_accelerator, program_placement
from ..._jaxpr.interpreter import Interpreter, masked_update
from ..._jaxpr.rewrite.local import TRIPWIRE
from ..._jaxpr.rewrite.paired import zeros
from ..._jaxpr.sites import CALLS, CONTROL, GATES, LOOPS, REMAT, Body, Site, bodies, loop_counts
from ..._settings import settings
from ..alarm import Pending, can_call_host, pending_call, with_leading_dimensions
from . import cold_branch, ordering
from .collect import Collector, collector_for, joined

Opened = tuple[list[Any], list[Pending]]  # a sub-program's results, and the calls that it would have made

_OPENABLE = CALLS | CONTROL
_LEAVE = GATES[1]  # where `checked` isn't differentiated, this gate becomes a tripwire as it is lowered

# For each value of `report_in_loops`: the jaxprs that have been searched, and whether they hold a tripwire.
_searched: dict[bool, weakref.WeakKeyDictionary[core.Jaxpr, bool]] = {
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
    if name not in _OPENABLE or (name in LOOPS and settings.report_in_loops) or _fixes_layouts(eqn):
        return False
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars):  # such as a mutable array
        return False
    inner = bodies(eqn)[:1] if name == "while" else bodies(eqn)  # the host waits for a `while_loop`'s test anyway
    searched = _searched[settings.report_in_loops]
    for body in inner:
        if body.jaxpr not in searched:
            searched[body.jaxpr] = any(map(_has_tripwire, body.jaxpr.eqns))
    return any(searched[body.jaxpr] for body in inner)


def _fixes_layouts(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `jit` that sets the memory layout of an array, which inlining it would lose."""
    return any(layout is not None for name in ("in_layouts", "out_layouts") for layout in eqn.params.get(name, ()))


def _run(body: Body, args: Sequence[Any], program: Placement) -> Opened:
    """Evaluate a sub-program without its tripwires."""
    calls: list[Pending] = []

    def rule(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        with site.eqn.ctx.manager:
            outs, found = _open(site.eqn, args, program)
        calls.extend(found)
        return outs

    interpreter = Interpreter(body.jaxpr, lambda site: rule if not site.parent and _has_tripwire(site.eqn) else None)
    return interpreter(*body.consts, *args), calls


def _open(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    name = eqn.primitive.name
    if name == TRIPWIRE:
        count = eqn.params["count"]
        return args[: count + 1], calls_of_tripwire(args[count], args[count + 1 :], program, **eqn.params)
    if name == _LEAVE:
        expanded = jax.make_jaxpr(functools.partial(eqn.primitive.impl, **eqn.params))(*args)
        return _run(Body(*opened(expanded), ()), args, program)
    openers = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map, "jit": _jit}
    if name in REMAT:
        return _remat(eqn, args, program)
    if name in openers:
        return openers[name](eqn, args, program)
    return _run(bodies(eqn)[0], args, program)


def calls_of_tripwire(flag: Any, payload: Sequence[Any], program: Placement, **params: Any) -> list[Pending]:
    """The call that a tripwire with these operands and parameters may make, if there is any."""
    alarm = params["alarm"]
    if not jnp.size(flag) or not can_call_host(alarm, program):
        return []
    placement = program.around_here(alarm.together, params["in_loop"])
    if alarm.message is not None and params["levels"]:
        placement = placement._replace(in_while=False)  # a check may fail only in lanes that are discarded
    restore = lambda payload: params["keys"].wrap([summed(x) for x in payload])
    return [pending_call(alarm, flag, list(payload), restore, params["levels"], placement)]


def _jit(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    """A nested `jit` is inlined, as XLA would inline it. Its shardings become constraints."""

    def constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        is_automatic = lambda sharding: isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto
        return [lax.with_sharding_constraint(x, s) if is_automatic(s) else x for x, s in zip(values, shardings)]

    outs, calls = _run(bodies(eqn)[0], constrained(args, eqn.params["in_shardings"]), program)
    return constrained(outs, eqn.params["out_shardings"]), calls


def _remat(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    """All that is left of a `checkpoint` by now is the barrier which keeps XLA from reusing the forward pass."""
    prevent_cse = eqn.params["prevent_cse"]
    behind = prevent_cse if isinstance(prevent_cse, tuple) else [prevent_cse] * len(args)
    if eqn.params["differentiated"] and any(behind):
        passed = iter(lax.optimization_barrier([x for x, is_behind in zip(args, behind) if is_behind]))
        args = [next(passed) if is_behind else x for x, is_behind in zip(args, behind)]
    return _run(bodies(eqn)[0], args, program)


def _shard_map(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    params, axes = eqn.params, shard_map_axes(eqn)

    def shard(*args: Any) -> Opened:
        outs, calls = _run(bodies(eqn)[0], args, program)
        return outs, with_leading_dimensions(calls, len(axes))

    specs = {"in_specs": tuple(params["in_specs"]), "out_specs": (list(params["out_specs"]), jax.P(*axes))}
    mapped = jax.shard_map(shard, mesh=params["mesh"], axis_names=set(axes), check_vma=params["check_vma"], **specs)
    outs, calls = mapped(*args)

    def outside(call: Pending) -> Pending:
        shard_maps = ((params["mesh"], axes), *call.route.shard_maps)
        return dataclasses.replace(call, route=dataclasses.replace(call.route, shard_maps=shard_maps))

    return outs, [outside(call) for call in calls]


class _Traced:
    """The body of a loop or a branch, traced without its tripwires.

    A call often needs arrays that came in from outside, such as the parameters under a loop over microbatches. Those
    are still at hand afterwards, and carrying them would copy them. So they are None among the results.

    Args:
        body: The sub-program.
        program: Where it runs.
        unchanged: The values of its first inputs, which are the same outside.
        is_loop: Whether it is run again and again.

    Attributes:
        calls: The calls that it gives, with types in place of arrays.
    """

    def __init__(self, body: Body, program: Placement, unchanged: Sequence[Any], is_loop: bool) -> None:
        avals = [var.aval for var in body.jaxpr.invars[len(body.jaxpr.invars) - len(body.operands) :]]

        def run(*args: Any) -> Opened:
            outs, calls = _run(body, args, program._replace(in_loop=program.in_loop or is_loop))
            return outs, joined(calls) if is_loop else calls

        closed, shapes = jax.make_jaxpr(run, return_shape=True)(*avals)
        self._body, self._tree = Body(*opened(closed), ()), jax.tree.structure(shapes)
        variables = self._body.jaxpr.invars[len(self._body.jaxpr.invars) - len(avals) :]
        outside = {id(var): value for var, value in zip(variables, unchanged)}
        _, calls = self._tree.unflatten(self._body.jaxpr.outvars)
        self._outside = [[outside.get(id(var)) for var in call.kept] for call in calls]
        self.calls = jax.tree.map(lambda var: var.aval, self._without_outside(calls))

    def _without_outside(self, calls: Sequence[Pending]) -> list[Pending]:
        return [
            dataclasses.replace(call, kept=[x if known is None else None for x, known in zip(call.kept, outside)])
            for call, outside in zip(calls, self._outside)
        ]

    def with_outside(self, i: int, call: Pending) -> Pending:
        """The `i`th call, with the arrays from outside back in their places."""
        kept = [x if known is None else known for x, known in zip(call.kept, self._outside[i], strict=True)]
        return dataclasses.replace(call, kept=kept)

    def __call__(self, *args: Any) -> Opened:
        flat = Interpreter(self._body.jaxpr, lambda site: None)(*self._body.consts, *args)
        outs, calls = self._tree.unflatten(flat)
        return outs, self._without_outside(calls)

    def collectors(self, length: int | None) -> list[Collector]:
        """What gathers each call over the iterations of a loop of this length."""
        fill = lambda i: functools.partial(self.with_outside, i)
        return [collector_for(call, fill(i), length) for i, call in enumerate(self.calls)]


def _cond(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    index, *operands = args
    if platforms := eqn.params.get("branches_platforms"):
        taken = next(i for i, names in enumerate(platforms) if names is None or program.platform in names)
        return _run(bodies(eqn)[taken], operands, program)
    branches = [_Traced(body, program, operands, is_loop=False) for body in bodies(eqn)]

    def run_branch(taken: _Traced) -> tuple[list[Any], list[list[Pending]]]:
        outs, calls = taken(*operands)
        return outs, [calls if branch is taken else jax.tree.map(zeros, branch.calls) for branch in branches]

    outs, calls = lax.switch(index, [functools.partial(run_branch, branch) for branch in branches])
    return outs, [branch.with_outside(i, call) for branch, own in zip(branches, calls) for i, call in enumerate(own)]


def _collected(collectors: Sequence[Collector], states: Sequence[Any], calls: Sequence[Pending]) -> list[Any]:
    return [collector.add(state, call) for collector, state, call in zip(collectors, states, calls)]


def _finished(collectors: Sequence[Collector], states: Sequence[Any]) -> list[Pending]:
    return [call for collector, state in zip(collectors, states) for call in collector.finish(state)]


def _scan(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    fixed, carried = loop_counts(eqn)
    body = _Traced(bodies(eqn)[0], program, args[:fixed], is_loop=True)
    collectors = body.collectors(eqn.params["length"])

    def step(loop: tuple[list[Any], list[Any]], xs: list[Any]) -> Any:
        carry, states = loop
        outs, calls = body(*args[:fixed], *carry, *xs)
        return (outs[:carried], _collected(collectors, states, calls)), outs[carried:]

    start = args[fixed : fixed + carried], [collector.start() for collector in collectors]
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (carry, states), ys = lax.scan(step, start, args[fixed + carried :], **options)
    return [*carry, *ys], _finished(collectors, states)


def _while(eqn: core.JaxprEqn, args: list[Any], program: Placement) -> Opened:
    tested, first = eqn.params["cond_nconsts"], len(args) - len(eqn.outvars)
    step_body, test_body = bodies(eqn)
    body = _Traced(step_body, program._replace(in_while=True), args[tested:first], is_loop=True)
    collectors = body.collectors(None)

    def test(carry: list[Any]) -> Any:
        """Whether to go on: for each lane, if the loop was vmapped."""
        return Interpreter(test_body.jaxpr, lambda site: None)(*test_body.consts, *args[:tested], *carry)[0]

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
        outs, calls = lowering.emit(ctx, lambda args: _open(eqn, args, program), lowering.operands(ctx, args))
        for call in calls:
            done = cold_branch.emit(ctx, call, shared=True)
            if call is calls[-1] and any(each.route.alarm.comes_first for each in calls):
                outs = ordering.after(ctx, done, outs)
        return [out.value for out in outs]

    return rule


@functools.cache
def _wrap_rules() -> None:
    lowering.wrap_rules(_OPENABLE, _hoisting)


def get_ready() -> None:
    """Call this when a tripwire, or something that will become one, is traced."""
    if expects_accelerator():
        _wrap_rules()
