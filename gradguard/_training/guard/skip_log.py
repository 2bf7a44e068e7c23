"""The guard's log lines: one for its first skip, and one with their share whenever the skips have doubled.

The guard's state alone says when a line is due. So the host hears of few steps, and needn't tell runs apart.
"""

from typing import Any, NamedTuple

from ..._delivery import channel, output
from ..._delivery.faults import Receive
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._jaxpr.entries import first_failure
from .skip_report import REASONS

SECOND_LINE_AT = 8  # skips


class Counts(NamedTuple):
    """Those of a guard's state after a skipped step."""

    steps: Any
    skipped: Any
    reason: Any

    @property
    def is_due(self) -> Any:
        is_power_of_two = self.skipped & (self.skipped - 1) == 0
        return (self.skipped == 1) | (is_power_of_two & (self.skipped >= SECOND_LINE_AT))


class SkipLog:
    """That of one guard."""

    def __init__(self) -> None:
        self._last = Counts(0, 0, 0)

    def add(self, counts: Counts, lane: list[int], repeats: int) -> None:
        """`repeats` is above 1 for a loop that tells only of the first line that is due in it, and of their number."""
        last = self._last
        is_behind_another_lane = lane and counts.skipped <= last.skipped and counts.steps >= last.steps
        if counts == last or is_behind_another_lane:  # inside `MultiSteps`, a guard takes a step several times
            return
        self._last, since = counts, f"since {REASONS[counts.reason]}"
        if counts.skipped == 1:
            line = f"skipped step {counts.steps - 1:,}, {since}. It will say so again as the skips add up."
        else:
            share = f"{counts.skipped:,} of {counts.steps:,} steps ({counts.skipped / counts.steps:.1%})"
            line = f"has skipped {share}, the last {since}."
        if repeats > 1:
            at_least = max(counts.skipped, SECOND_LINE_AT // 2) << (repeats - 1)
            line += "" if lane else f" By the end of that loop it had skipped at least {at_least:,}."
        output.log_line(f"gradguard: {f'in vmap lane {lane}, ' if lane else ''}the guard {line}")


class SkipLogAlarm(Alarm):
    """Its payload is `Counts`."""

    together = comes_first = True  # it shares its conditional with the tripwires that read the old state

    def __init__(self, log: SkipLog) -> None:
        self._log = log

    def left_out(self, reason: str) -> None:
        """The guard's other tripwire has said that."""

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def add(data: Any, repeats: int) -> None:
            lane, counts = data()
            self._log.add(Counts(*map(int, counts)), [int(i) for i in lane], repeats)

        def later(data: Any, repeats: int) -> None:
            channel.records.offer(lambda: add(data, repeats))

        if placement.compiled:
            channel.records.start()
        return first_failure(flag, payload, levels), later if placement.compiled else add
