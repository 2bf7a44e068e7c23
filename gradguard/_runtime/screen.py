"""Holding back the faults that a program deals with itself, for checks that the user didn't ask for.

A loss scaler overflows now and then, and a sampler steps outside its domain. Both test for that and carry on, so one
failing step means nothing. But a scaler that skips every step is training nothing. So a `Screen` keeps the first fault
of a *streak*, forgets it at the next healthy step, and lets it through if the streak goes on.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jax.extend import core

from .._program import lowering
from .._program.graph import Graph
from .._program.local import TRIPWIRE
from .._program.nan_tests import Handling, NanTests
from .._program.observe import loop_depth
from .._report import Finding, Report
from .._report.evidence import Made, NonFinite
from .._report.evidence.roots import RootReason
from .._report.messages import evidence_of
from .._report.messages.nonfinite import add_streak
from .alarm import Alarm, Levels
from .faults import Fault, IsKnown
from .placement import Placement
from .transport import Receive

# A scaler that starts at 2**32, and halves its scale at each overflow, has found its level well before this many steps.
LONG_STREAK = 50

Hold = Callable[[Fault], Fault | None]  # gives the fault to deal with now, if any. It runs inside a callback


@dataclasses.dataclass
class Streak:
    """The failing steps of one gradient since its last healthy one.

    Attributes:
        deliver: Hands a fault to the channel that `first` came by.
        discarded: The steps of earlier streaks, which healthy ones have ended.
        bad_loss: The first step whose loss failed, since its `aux` was last clean. A step that is skipped can still
            have put a NaN into running statistics.
        clean_steps: The healthy steps since then, less those whose `aux` has a NaN.
        has_lingered: Whether there has been any of those.
        longest: Of the streaks that have ended. The healthy step may have been that of another run, with new parameters.
    """

    first: Fault | None = None
    last: Fault | None = None
    length: int = 0
    handling: Handling = Handling.NONE
    deliver: Callable[[Fault], None] | None = None
    was_ever_healthy: bool = False
    is_reported: bool = False
    discarded: int = 0
    bad_loss: Fault | None = None
    clean_steps: int = 0
    has_lingered: bool = False
    longest: "Streak | None" = None

    def end(self) -> None:
        """A step was healthy."""
        is_longest = self.length > (self.longest.length if self.longest else 1)
        if is_longest and not self.is_reported and self.handling < Handling.DISCARDED_LATER:
            self.longest = dataclasses.replace(self, longest=None)
        self.discarded += 0 if self.is_reported else self.length
        self.first, self.last, self.length, self.was_ever_healthy, self.is_reported = None, None, 0, True, False

    def note_bad_loss(self, fault: Fault) -> None:
        if self.bad_loss is None or self.clean_steps > 0:
            self.bad_loss, self.clean_steps, self.has_lingered = fault, 0, False

    def note_healthy(self, steps: int) -> None:
        self.clean_steps += steps
        self.end()

    def note_bad_aux(self, steps: int) -> None:
        self.clean_steps, self.has_lingered = self.clean_steps - steps, True

    def clear(self) -> None:
        vars(self).update(vars(Streak()))

    def add(self, fault: Fault, handling: Handling, deliver: Callable[[Fault], None]) -> Fault | None:
        if self.is_reported:
            return fault
        if self.first is None:
            self.first, self.handling, self.deliver = fault, handling, deliver
        self.last, self.length = fault, self.length + fault.repeats
        # A loop that reports only when it ends doesn't say whether its failing iterations were in a row. Many are
        # to be expected where they are discarded.
        is_telling = handling is Handling.TESTED or (handling is Handling.DISCARDED and fault.repeats == 1)
        if self.length < LONG_STREAK or not is_telling:
            return None
        self.is_reported = True
        return _Lasting(self.first, self.length, may_be_scaling=False)

    def releaser(self) -> Callable[[], None]:
        """A function that reports the present streak, even after healthy steps have ended it."""
        first, deliver = self.first, self.deliver

        def release() -> None:
            if first and deliver and not self.is_reported:
                self.clear()
                self.is_reported = True
                deliver(first)

        return release

    def settle(self) -> None:
        """The program is over, so no healthy step will come."""
        first, last, length, was_ever_healthy = self.first, self.last, self.length, self.was_ever_healthy
        if (old := self.longest) and old.first and old.last and old.deliver and old.last.bad_state():
            self.longest, self.discarded = None, self.discarded - old.length
            old.deliver(old.first)
        if self.bad_loss and self.has_lingered and self.clean_steps <= 0 and self.deliver and not self.is_reported:
            self.is_reported = True
            return self.deliver(_Lasting(self.bad_loss, 1, may_be_scaling=False))
        if first is None or last is None or self.deliver is None or self.is_reported:
            return
        has_spread = self.handling is Handling.DISCARDED and bool(last.bad_state())  # so it wasn't discarded after all
        if self.handling is Handling.TESTED or has_spread or not was_ever_healthy:
            self.is_reported = True
            may_be_scaling = self.handling is not Handling.TESTED and not has_spread and length < LONG_STREAK
            self.deliver(_Lasting(first, length, may_be_scaling))
        else:
            self.end()


class _Lasting(Fault):
    """The first fault of a streak. If it `may_be_scaling`, an overflow is only a scaler that was still coming down."""

    def __init__(self, first: Fault, length: int, may_be_scaling: bool) -> None:
        self._first, self._length, self._may_be_scaling = first, length, may_be_scaling
        self.line, self.size = first.line, first.size

    def explain(self, is_known: IsKnown) -> Report:
        report = self._first.explain(is_known)
        if not report.findings or (self._may_be_scaling and _is_overflow(report.findings[0])):
            return Report()
        add_streak(report.findings[0], self._length)
        return report

    def identity(self, finding: Finding) -> Hashable:
        return self._first.identity(finding)

    def signature(self) -> Hashable:
        return self._first.signature()


def _is_overflow(finding: Finding) -> bool:
    found = evidence_of(finding)
    if not isinstance(found, NonFinite):
        return False
    is_made = isinstance(found.origin, Made) and found.origin.overflowed is not None
    return is_made or (found.root is not None and found.root.reason is RootReason.OVERFLOW)


class Screen:
    """Stands between one checked function and its channel.

    Args:
        streak: It is shared by all wrappers that one line makes of a function.
        on_fault: Is told of each failing step, and whether that is held.
        is_allowed: Whether the call that is under way may fail.

    Attributes:
        outside: What the Python code around the present call may do about a NaN, which no jaxpr shows.
    """

    def __init__(self, streak: Streak, on_fault: Callable[[bool], None], is_allowed: Callable[[], bool]) -> None:
        self.is_allowed = is_allowed
        self.streak, self.outside, self.on_fault = streak, Handling.NONE, on_fault

    def screens(self, alarm: Alarm) -> bool:
        return getattr(alarm, "screen", None) is self

    def holder(self, alarm: Alarm, deliver: Callable[[Fault], None], placement: Placement, is_of_value: bool) -> Hold:
        """Called as an alarm is lowered, or as it fires in eager code."""
        handling = self.outside
        if placement.compiled:
            # A step that is skipped for its gradient takes its loss with it, but not the other way round.
            handling = max(
                handling, _handling_in_program(self.screens if is_of_value else lambda other: other is alarm)
            )

        def hold(fault: Fault) -> Fault | None:
            if self.is_allowed():
                return None
            if is_of_value and handling:
                self.streak.note_bad_loss(fault)
            return self.hold(fault, handling, deliver)

        return hold

    def hold(self, fault: Fault, handling: Handling, deliver: Callable[[Fault], None]) -> Fault | None:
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
