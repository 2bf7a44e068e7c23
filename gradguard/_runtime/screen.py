"""Holding back the faults that a program deals with itself, for checks that the user didn't ask for.

A loss scaler overflows now and then, and a sampler steps outside its domain. Both test for that and carry on, so one
failing step means nothing. But a scaler that skips every step is training nothing. So a `Screen` keeps the first fault
of a *streak*, forgets it at the next healthy step, and lets it through if the streak goes on.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jax.extend import core

from .._program import lowering
from .._program.graph import Graph
from .._program.local import TRIPWIRE
from .._program.nan_tests import Handling, NanTests
from .._program.observe import loop_depth
from .alarm import Alarm, Levels
from .faults import Fault
from .placement import Placement
from .streaks import Deliver, Streak
from .transport import Receive

Hold = Callable[[Fault], Fault | None]  # gives the fault to deal with now, if any. It runs inside a callback


class Screen:
    """Stands between one checked function and its channel.

    Args:
        streak: It is shared by all wrappers that one line makes of a function.
        on_fault: Is told of each failing step, and whether that is held.
        now: Gives what the callers of a failing step may do about it, or None if they have allowed it to fail.

    Attributes:
        outside: What the Python code around the present call may do about a NaN, which no jaxpr shows.
    """

    def __init__(self, streak: Streak, on_fault: Callable[[bool], None], now: Callable[[], Handling | None]) -> None:
        self.now = now
        self.streak, self.outside, self.on_fault = streak, Handling.NONE, on_fault

    def screens(self, alarm: Alarm) -> bool:
        return getattr(alarm, "screen", None) is self

    def holder(self, alarm: Alarm, deliver: Deliver, placement: Placement, is_of_value: bool) -> Hold:
        """Called as an alarm is lowered, or as it fires in eager code."""
        handling = self.outside
        if placement.compiled:
            # A step that is skipped for its gradient takes its loss with it, but not the other way round.
            handling = max(
                handling, _handling_in_program(self.screens if is_of_value else lambda other: other is alarm)
            )

        def hold(fault: Fault) -> Fault | None:
            if (by_callers := self.now()) is None:
                return None
            if is_of_value and handling:
                self.streak.note_bad_loss(fault, deliver)
            return self.hold(fault, max(handling, by_callers), deliver)

        return hold

    def hold(self, fault: Fault, handling: Handling, deliver: Deliver) -> Fault | None:
        passed = fault if handling is Handling.NONE else self.streak.add(fault, handling, deliver)
        self.on_fault(passed is None)
        return passed


class Heartbeat(Alarm):
    """Tells a screen's streak of some steps. It is left out of a program whose faults aren't held."""

    together = True

    def __init__(self, screen: Screen, note: Callable[[int], None]) -> None:
        self._screen, self._note = screen, note

    def is_needed(self) -> bool:
        return bool(self._screen.outside or _handling_in_program(self._screen.screens))

    def left_out(self, reason: str) -> None:
        pass

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        return (), lambda data, repeats: self._note(repeats)


_programs: weakref.WeakKeyDictionary[core.Jaxpr, list[tuple[Alarm, Handling]]] = weakref.WeakKeyDictionary()


def _handling_in_program(is_chosen: Callable[[Alarm], bool]) -> Handling:
    """What the program that is being lowered does about a NaN in the values that pass some of its tripwires."""
    jaxpr = lowering.whole_program()
    if jaxpr is None:
        return Handling.NONE
    if jaxpr not in _programs:
        graph = Graph(jaxpr)
        tests, tripwires = NanTests(graph), [node for node in graph.nodes if node.name == TRIPWIRE]
        _programs[jaxpr] = [
            (node.site.eqn.params["alarm"], tests.handling(node.outs[:-1], loop_depth(node.site))) for node in tripwires
        ]
    return max((handling for alarm, handling in _programs[jaxpr] if is_chosen(alarm)), default=Handling.NONE)
