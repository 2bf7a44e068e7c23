"""Watching a run's loss for a rise that lasts. Only a replay can tell whether such a rise is a fault."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

BASELINE, MIN_BASELINE = 32, 12  # the steps that a loss is compared with
FOLLOWING, MIN_FOLLOWING = 12, 4  # the steps after a jump that show whether it lasts; the fewest, when a run ends
DEVIATIONS = 6  # as in OLMo, MaxText and Levanter
MIN_RISE = 0.1  # of the loss itself, for a loss that is so smooth that six deviations are nothing
MAD_TO_DEVIATION = 1.4826  # for normal noise
REFRESH = 4  # steps between two updates of the limit
# Games, rewards and restarted schedules move a healthy loss, but not this many times past all that it has been.
SEVERE, SEVERE_PEAK = 10, 1000  # for where it stays, and for one step


class Rise(NamedTuple):
    """A loss that jumped at `step`, and was still high at `last`.

    Attributes:
        usual: Its median before, and `level` that after. Up to `limit` it counts as ordinary.
        is_severe: It is now far worse than it ever was before, or has been on the way.
    """

    step: int
    last: int
    usual: float
    level: float
    limit: float
    is_severe: bool


def ordinary_limit(losses: Sequence[float]) -> float:
    """The highest loss that is like these. A few outliers among them don't move it."""
    middle = statistics.median(losses)
    deviation = MAD_TO_DEVIATION * statistics.median(abs(loss - middle) for loss in losses)
    return middle + max(DEVIATIONS * deviation, MIN_RISE * abs(middle))


class Spikes:
    """Is given each step's loss, in order.

    Args:
        memory: The number of steps that it can be rewound by.
    """

    def __init__(self, memory: int) -> None:
        self._losses: deque[tuple[int, float]] = deque(maxlen=memory + BASELINE + FOLLOWING)
        self._limit, self._age = math.inf, 0
        self._usual = self._highest = 0.0
        self._since_jump: int | None = None  # the number of losses after one that passed the limit

    def add(self, step: int, loss: float) -> Rise | None:
        if not self._losses:
            self._highest = max(self._highest, abs(loss))
        self._losses.append((step, loss))
        if self._since_jump is not None:
            self._since_jump += 1
            if self._since_jump < FOLLOWING:
                return None
            rise = self.unfinished()
            self._start_over()
            return rise
        if loss > self._limit:
            self._since_jump = 0
        elif (age := self._age + 1) < REFRESH:
            self._age = age
        else:
            self._start_over()
        return None

    def unfinished(self) -> Rise | None:
        """The rise that is being followed, if it has lasted so far. It is given only once."""
        if self._since_jump is None or self._since_jump < MIN_FOLLOWING:
            return None
        since = self._latest(self._since_jump + 1)
        after = [loss for _, loss in since[1:]]
        level = min(statistics.median(after), statistics.median(after[len(after) // 2 :]))
        if level <= self._limit:
            return None
        # A noisy step may have passed the limit just before the real jump.
        step = next(step for step, loss in since if loss > (self._limit + level) / 2)
        is_severe = level > SEVERE * self._highest or max(after) > SEVERE_PEAK * self._highest
        rise = Rise(step, since[-1][0], self._usual, level, self._limit, is_severe)
        self._start_over()
        return rise

    def rewind(self, step: int) -> None:
        """Forget the loss of this step, and all later ones."""
        while self._losses and self._losses[-1][0] >= step:
            self._losses.pop()
        self._start_over()

    def forget(self) -> None:
        """After a report, or from another state, the losses so far are no measure of the next ones."""
        self._losses.clear()
        self._start_over()

    def _latest(self, count: int) -> list[tuple[int, float]]:
        return [self._losses[i] for i in range(-min(count, len(self._losses)), 0)]

    def _start_over(self) -> None:
        self._since_jump, self._age, self._limit = None, 0, math.inf
        losses = [loss for _, loss in self._latest(BASELINE)]
        if len(losses) >= MIN_BASELINE:
            self._usual, self._limit = statistics.median(losses), ordinary_limit(losses)
            self._highest = max(self._highest, abs(self._usual))
