"""What `gradguard run` makes of the faults in a compiled call, once the call has returned.

A NaN passes if the results show that it was thrown away, and if it doesn't last: it must not go on in the state, nor
come again at every step.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import NEEDS_VALUES, Call, Layout, Traced
from ..._checked.discarded.discarding import Choices, Fate
from ..._checked.discarded.screen import Held, tripwires_of
from ..._checked.discarded.streaks import Streak
from ..._delivery.faults import Fault
from ..._jax.arrays import is_array, is_inexact, is_traced
from ..._jax.equations import opened
from ..._jaxpr.finiteness import FINITE, worst
from ..._jaxpr.graph import Graph
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import bodies
from .allowed import Allowed


class CallOfProgram:
    """One call of a jitted function, or of a loop such as `lax.scan`. Nothing is worked out until it is needed."""

    def __init__(self, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._fun, self._args, self._kwargs = fun, args, kwargs

    def taken_apart(self) -> Call:
        """As the arguments are now. NNX objects change in the call."""
        return Call(self._fun, self._args, self._kwargs)

    @cached_property
    def traced(self) -> Traced:
        """JAX has the function's trace in its cache."""
        call = self.taken_apart().noting_changes()
        try:
            return call.keeping(lambda leaf: isinstance(leaf, jax.Array | np.ndarray)).trace()
        except NEEDS_VALUES:  # a NumPy array is a setting, such as a loop's length
            return call.keeping(lambda leaf: isinstance(leaf, jax.Array)).trace()

    @cached_property
    def choices(self) -> Choices:
        return Choices(Graph(self.traced.jaxpr))

    @property
    def identity(self) -> Hashable:
        """The same for calls of one compiled program. Other static arguments give another."""
        return tuple(body.jaxpr for eqn in self.traced.jaxpr.eqns for body in bodies(eqn))

    @cached_property
    def positions(self) -> dict[str, int]:
        """Those of the program's results, by their names."""
        layout = self.traced.layout
        return {layout.name(i): i for i in range(layout.count)} | {each.name: each.output for each in layout.changes}

    def bad_results(self, result: Any, allowed: Allowed) -> list[str]:
        """The names of the arrays that aren't finite, in the result and in the NNX objects among the arguments."""
        layout, call = Layout(), self.taken_apart()
        outs = layout.fill(result)
        named = {layout.name(i): outs[i] for i in range(layout.count)}
        named |= {call.leaf_names[i].removesuffix(".value"): call.leaves[i] for i in call.structure.in_objects}
        return [name for name, x in named.items() if not allowed.covers_output(name) and _is_bad(x)]

    def carries_on(self, arguments: list[str], result: str) -> bool:
        """Whether a result is made from one of some arguments that has its shape, as a state is from the last."""
        if result not in self.positions:
            return False
        graph = self.choices.graph
        slot = graph.outputs[self.positions[result]]
        given = [each for each, name in zip(graph.inputs, self.traced.names) if name in arguments]
        return slot in self.choices.reached_by_a_nan(
            x for x in given if graph.avals[x].shape == graph.avals[slot].shape
        )


class LoweringOfProgram(CallOfProgram):
    """A call of a jitted function's `lower`, whose arguments may be just shapes."""

    @cached_property
    def choices(self) -> Choices:
        jitted: Any = self._fun
        return Choices(Graph(opened(jitted.trace(*self._args, **self._kwargs).jaxpr)[0]))


def _is_bad(array: Any) -> bool:
    if not is_array(array):
        return False
    if not (is_traced([array]) and is_inexact(array)):
        return worst(array) != FINITE
    lanes: list[Any] = []  # under an eager `vmap`, a callback is the way to a tracer's values
    jax.debug.callback(lanes.append, ~jnp.isfinite(array).all())
    return any(lanes)


class _Returned(NamedTuple):
    """Results with a NaN that was discarded, but also returned. `report` is for when they turn out to be state."""

    names: list[str]
    report: Callable[[], None]


class Results:
    """Judges the calls of one compiled function.

    Attributes:
        has_gradient: Whether a checked gradient has been traced into it.
    """

    def __init__(self, own: Streak, allowed: Allowed) -> None:
        self.has_gradient, self._allowed = False, allowed
        self._own = own  # for the NaNs in its results that no gradient's check has seen
        self.forget()

    def forget(self) -> None:
        self._failing: set[Streak] = set()
        self._was_ever_healthy = False
        self._fates: dict[Hashable, Fate] = {}
        self._returned: _Returned | None = None

    def bad_arguments(self, call: CallOfProgram) -> list[str]:
        """Before a call: those that aren't finite, if the last call has returned a NaN that they may come from."""
        if self._returned is None:
            return []
        arguments = call.taken_apart()
        return [name for name, leaf in zip(arguments.leaf_names, arguments.leaves) if _is_bad(leaf)]

    def judge(
        self, call: CallOfProgram, result: Any, failed: dict[Streak, Held], own: Held | None, bad_arguments: list[str]
    ) -> None:
        """After a call: report the faults in it, or let them pass.

        Args:
            failed: Those of its gradients.
            own: Set if it has returned a NaN, and that is checked.
        """
        earlier, self._returned = self._returned, None
        for streak in self._failing.difference(failed):
            streak.note_healthy()
        self._failing = set(failed)
        if not (own or failed or bad_arguments):
            self._was_ever_healthy = True
            return self._own.note_healthy()

        bad = call.bad_results(result, self._allowed)
        if earlier and any(call.carries_on(bad_arguments, name) for name in earlier.names if name in bad):
            return earlier.report()
        for streak, held in failed.items():
            if not streak.is_reported:
                self._settle(streak, held, bad, self._fate_of_gradient(call, streak, bad))
        if own and not failed:
            self._own.add(own.fault, own.deliver, limit=None)
            self._settle(self._own, own, bad, self._fate_of_result(call, own.fault, bad))
        return None

    def _settle(self, streak: Streak, held: Held, bad: list[str], fate: Fate) -> None:
        if fate is Fate.KEPT or (fate is Fate.ONLY_HIDDEN and held.counts_all_steps and streak.has_failed_again):
            return streak.report(held.fault, held.deliver)
        streak.was_ever_healthy |= self._was_ever_healthy
        if bad:
            self._returned = _Returned(bad, lambda: streak.report(held.fault, held.deliver))
        return streak.note_discarded(rows_count=held.counts_all_steps and fate is not Fate.DISCARDED_AFTER_A_LOOP)

    def _fate_of_gradient(self, call: CallOfProgram, streak: Streak, bad: list[str]) -> Fate:
        if (key := (call.identity, streak, *bad)) not in self._fates:
            tripwires = tripwires_of(streak, call.choices)
            values, gradients = [], []
            for node in tripwires:
                (values if node.site.eqn.params["alarm"].is_of_value else gradients).extend(node.outs[:-1])
            depth = max((loop_depth(node.site) for node in tripwires), default=0)
            self._fates[key] = call.choices.fate(_positions(call, bad), values, gradients, depth)
        return self._fates[key]

    def _fate_of_result(self, call: CallOfProgram, fault: Fault, bad: list[str]) -> Fate:
        """A sampler returns its rejected proposal, for the record. That comes from a NaN which it has thrown away."""
        if (key := (call.identity, *bad)) in self._fates:
            return self._fates[key]
        choices, fate = call.choices, Fate.KEPT
        if choices.has_any():
            findings = fault.explain(is_known=lambda finding: True).findings  # for a known fault, no fix is looked for
            line = findings[0].frames[:1] if findings else []
            guilty = [node for node in choices.graph.nodes if line and not node.link and node.site.frames[:1] == line]
            fate = choices.fate(_positions(call, bad), [slot for node in guilty for slot in node.outs])
            # One call of a loop holds many steps, which needn't all have failed.
            if fate is Fate.DISCARDED and any(loop_depth(node.site) for node in guilty):
                fate = Fate.DISCARDED_AFTER_A_LOOP
        self._fates[key] = fate
        return fate


def _positions(call: CallOfProgram, bad: list[str]) -> set[int]:
    return {call.positions[name] for name in bad if name in call.positions}
