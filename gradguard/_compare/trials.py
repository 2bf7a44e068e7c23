"""Running the candidate again with some steps changed, to see whether its results then agree with the reference's."""

import math
from collections.abc import Sequence
from typing import Any

from .._replay.bounded import Runaway
from .._replay.unrolled import Changes, Unrolled
from .summary import Summary, gap, summarize

# Trials are limited by their work and not by the clock, so that a report is the same on every machine. The unit is one
# entry of a result. This much, for each kind of trial, takes about five seconds.
_WORK = 1 << 30
_WORK_OF_A_STEP = 8192
_LEAST_TRIALS = 6


class ChangedRuns:
    """Trials of a run whose results in `slots` should be the `expected` ones, each to its `allowed` relative gap."""

    def __init__(
        self, run: Unrolled, slots: Sequence[int], expected: Sequence[Summary], allowed: Sequence[float]
    ) -> None:
        self.run, self._goals = run, list(zip(slots, expected, allowed))
        # The result that needs the fewest steps is tried first, and most trials end there.
        self._goals.sort(key=lambda goal: goal[0])
        self.start_over()

    def start_over(self) -> None:
        """Allow as much work again, for another kind of trial."""
        self._work, self._count = 0, 0

    @property
    def are_spent(self) -> bool:
        return self._work > _WORK and self._count >= _LEAST_TRIALS

    def values(self, slots: Sequence[int], changes: Changes) -> list[Any] | None:
        """Some values of the changed run, or None if it would leave the path that was recorded."""
        run = self.run
        for step in run.steps_for(slots, changes):
            self._work += _WORK_OF_A_STEP + sum(math.prod(run.types[slot][0]) for slot in step.outs)
        try:
            return run.evaluate(slots, changes)
        except Runaway:
            return None

    def agree(self, changes: Changes) -> bool:
        self._count += 1
        for goals in filter(None, (self._goals[:1], self._goals[1:])):
            values = self.values([slot for slot, _, _ in goals], changes)
            if values is None:
                return False
            for value, (_, expected, allowed) in zip(values, goals):
                if not gap(summarize(value), expected, finely=True) <= allowed:
                    return False
        return True
