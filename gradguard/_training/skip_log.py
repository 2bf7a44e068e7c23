"""The guard's log lines: one for its first skip, and one more whenever the share of skipped steps has doubled."""

import functools
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._program.entries import first_failure
from .._runtime import delivery, output
from .._runtime.alarm import Alarm, Levels
from .._runtime.placement import Placement
from .._runtime.transport import Receive
from .skip_report import REASONS

RECENT_SKIPS = 10  # a share is that of the steps which hold the last so many
LEAST_SHARE = 0.01


class Counts(NamedTuple):
    """Those of a guard's state after a skipped step."""

    steps: Any
    skipped: Any
    reason: Any


class SkipLog:
    """Is told of each skipped step of one guard."""

    def __init__(self) -> None:
        self._recent: deque[Counts] = deque(maxlen=RECENT_SKIPS + 1)
        self._next_share: float | None = None  # until the first line

    def add(self, counts: Counts, repeats: int) -> None:
        """`repeats` is above 1 for a loop that tells only of its first skip, and of how many there were."""
        if self._recent and counts.steps <= self._recent[-1].steps:  # the optimizer has started another run
            self._recent.clear()
            self._next_share = None
        self._recent.append(counts)
        since = f"since {REASONS[counts.reason]}"
        if self._next_share is None:
            self._next_share = LEAST_SHARE
            more = f", and {repeats - 1:,} more in the same loop" if repeats > 1 else ""
            line = (
                f"skipped step {counts.steps - 1:,}, {since}{more}. It will say so again if the share of skips grows."
            )
            return output.log_line(f"gradguard: the guard {line}")
        earlier = next((each for each in reversed(self._recent) if counts.skipped - each.skipped >= RECENT_SKIPS), None)
        if earlier is None:
            return None
        skipped, steps = counts.skipped - earlier.skipped, counts.steps - earlier.steps
        if skipped / steps >= self._next_share:
            self._next_share = min(2 * skipped / steps, (1 + skipped / steps) / 2 + LEAST_SHARE)
            output.log_line(
                f"gradguard: the guard skipped {skipped:,} of the last {steps:,} steps, and {counts.skipped:,} of "
                f"{counts.steps:,} in all. The last was skipped {since}."
            )
        return None


@functools.lru_cache(maxsize=256)
def log_for(origin: Hashable) -> SkipLog:
    """One for all guards from one line, since `optax.inject_hyperparams` makes a guard anew in each step."""
    return SkipLog()


class SkipLogAlarm(Alarm):
    """Its payload is `Counts`."""

    together = True

    def __init__(self, log: SkipLog) -> None:
        self._log = log

    def left_out(self, reason: str) -> None:
        """The guard's other tripwire has said that."""

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        def add(data: Any, repeats: int) -> None:
            self._log.add(Counts(*map(int, data())), repeats)

        if placement.compiled:
            delivery.records.start()
        later = lambda data, repeats: delivery.records.offer(lambda: add(data, repeats))
        return first_failure(flag, payload, levels)[1], later if placement.compiled else add
