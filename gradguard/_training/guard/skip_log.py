"""The guard's log lines: one for its first skip, and one with the share of skipped steps at 8, 16, 32... skips.

The guard's state alone says when a line is due. So the host is called in few steps, and needn't tell runs apart.
"""

from typing import Any, NamedTuple

from ..._delivery import output, waiting
from ..._delivery.faults import Receive
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._jaxpr.entries import first_failure
from .skip_alarm import REASONS

SECOND_LINE_AT = 8  # skips


class SkipCounts(NamedTuple):
    """The counts in a guard's state after a skipped step."""

    steps: Any
    skipped: Any
    reason: Any

    @property
    def is_due(self) -> Any:
        is_power_of_two = self.skipped & (self.skipped - 1) == 0
        return (self.skipped == 1) | (is_power_of_two & (self.skipped >= SECOND_LINE_AT))


class SkipLog:
    """Writes the lines of one guard."""

    def __init__(self) -> None:
        self._last = SkipCounts(0, 0, 0)

    def add(self, counts: SkipCounts, vmap_index: list[int], repeats: int) -> None:
        """Log a line, unless it says nothing new.

        On an accelerator, a loop sends only the first line that is due in it. `repeats` is how many were due.
        """
        last = self._last
        is_behind_another = vmap_index and counts.skipped <= last.skipped and counts.steps >= last.steps
        if counts == last or is_behind_another:  # inside `MultiSteps`, a guard takes a step several times
            return
        self._last, since = counts, f"since {REASONS[counts.reason]}"
        if counts.skipped == 1:
            line = f"skipped step {counts.steps - 1:,}, {since}. It will say so again as the skips add up."
        else:
            share = f"{counts.skipped:,} of {counts.steps:,} steps ({counts.skipped / counts.steps:.1%})"
            line = f"has skipped {share}, the last {since}."
        if repeats > 1:
            at_least = max(counts.skipped, SECOND_LINE_AT // 2) << (repeats - 1)
            line += "" if vmap_index else f" By the end of that loop it had skipped at least {at_least:,}."
        output.log_line(f"gradguard: {f'in vmap lane {vmap_index}, ' if vmap_index else ''}the guard {line}")


class SkipLogAlarm(Alarm):
    """Sends `SkipCounts` to a `SkipLog`."""

    together = comes_first = True  # it shares its conditional with the tripwires that read the old state

    def __init__(self, log: SkipLog) -> None:
        self._log = log

    def left_out(self, reason: str) -> None:
        """Don't warn that the program can't call Python, since `SkipAlarm` has done so."""

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def add(data: Any, repeats: int) -> None:
            vmap_index, counts = data()
            self._log.add(SkipCounts(*map(int, counts)), [int(i) for i in vmap_index], repeats)

        def later(data: Any, repeats: int) -> None:
            waiting.records.offer(lambda: add(data, repeats))

        if placement.compiled:
            waiting.records.start()
        return first_failure(flag, payload, levels), later if placement.compiled else add
