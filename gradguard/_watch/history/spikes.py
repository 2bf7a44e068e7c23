"""Detects a jump of the loss that lasts, or a slow climb. A replay then decides whether such a rise is a fault."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

BASELINE, MIN_BASELINE = 32, 12  # how many earlier losses a new one is compared with
FOLLOWING, MIN_FOLLOWING = 12, 4  # how many steps must show that a jump lasts; the fewest, if the run ends first
DEVIATIONS = 6  # how far above the median a jump is, as in OLMo, MaxText and Levanter
MIN_RISE = 0.1  # relative to the loss, for one that is so smooth that six deviations are nothing
MAD_TO_DEVIATION = 1.4826  # from the median absolute deviation to the standard one, for normal noise
REFRESH = 4  # steps between two updates of the limit
# A rise is severe if the loss settles at `SEVERE` times its highest earlier level, or peaks at `SEVERE_PEAK` times
# that. Opponents, rewards and restarted schedules move a healthy loss too, but not that far.
SEVERE, SEVERE_PEAK = 10, 1000


class LossRise(NamedTuple):
    """A loss that jumped at `step`, and was still high at `last`.

    Attributes:
        usual: Its median before the jump.
        level: Its median after the jump.
        limit: The highest loss that counted as ordinary.
        is_severe: Whether it is, or has been on the way, far worse than ever before.
        is_gradual: Whether it has climbed from `usual` with no jump. `step` is then `last`.
    """

    step: int
    last: int
    usual: float
    level: float
    limit: float
    is_severe: bool
    is_gradual: bool = False


def deviation_of(losses: Sequence[float]) -> float:
    """An estimate of their standard deviation that a few outliers don't move."""
    middle = statistics.median(losses)
    return MAD_TO_DEVIATION * statistics.median([abs(loss - middle) for loss in losses])


def ordinary_limit(losses: Sequence[float]) -> float:
    """The highest loss that is ordinary among these. A few outliers in them don't move it."""
    middle = statistics.median(losses)
    return middle + max(DEVIATIONS * deviation_of(losses), MIN_RISE * abs(middle))


class SpikeDetector:
    """Is given each step's loss in order, and returns a `LossRise` once a jump has lasted.

    Args:
        memory: How many steps `rewind` can go back.
        first_step: The number of the run's first step.
    """

    def __init__(self, memory: int, first_step: int) -> None:
        self._losses: deque[tuple[int, float]] = deque(maxlen=memory + BASELINE + FOLLOWING)
        self._limit, self._age = math.inf, 0
        self._usual = self._highest = self._first = 0.0
        self._since_jump: int | None = None  # the number of losses after one that passed the limit
        self._lowest, self._first_step, self._next_climb = math.inf, first_step, first_step + MIN_BASELINE

    def add(self, step: int, loss: float) -> LossRise | None:
        if not self._losses:
            self._first, self._highest = abs(loss), max(self._highest, abs(loss))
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

    def climb(self) -> LossRise | None:
        """A loss that is well above its lowest level, however slowly it got there. Ask after each `add`.

        A healthy loss may do that for a long time, so each one that is returned doubles the wait for the next.
        """
        if len(self._losses) < MIN_FOLLOWING:
            return None
        step, level = self._losses[-1][0], statistics.median(loss for _, loss in self._latest(MIN_FOLLOWING))
        self._lowest = min(self._lowest, level)
        limit = self._lowest + MIN_RISE * abs(self._lowest)
        if level <= limit or step < self._next_climb:
            return None
        self._next_climb = 2 * step - self._first_step
        return LossRise(step, step, self._lowest, level, limit, is_severe=False, is_gradual=True)

    def unfinished(self) -> LossRise | None:
        """The rise that is being followed, if it has lasted so far. It is returned only once."""
        if self._since_jump is None or self._since_jump < MIN_FOLLOWING:
            return None
        since = self._latest(self._since_jump + 1)
        after = [loss for _, loss in since[1:]]
        level = min(statistics.median(after), statistics.median(after[len(after) // 2 :]))
        if level <= self._limit:
            return None
        # A noisy step may have passed the limit just before the real jump.
        step = next(step for step, loss in since if loss > (self._limit + level) / 2)
        stays_far_higher = level > SEVERE * self._highest and not self.began_at_zero
        is_severe = stays_far_higher or max(after) > SEVERE_PEAK * self._highest
        rise = LossRise(step, since[-1][0], self._usual, level, self._limit, is_severe)
        self._start_over()
        return rise

    def rewind(self, step: int) -> None:
        """Forget the loss of this step, and all later ones."""
        while self._losses and self._losses[-1][0] >= step:
            self._losses.pop()
        self._start_over()

    def forget(self) -> None:
        """Forget all losses. After a report, or with another state, they say nothing about the next ones."""
        self._losses.clear()
        self._start_over()

    @property
    def began_at_zero(self) -> bool:
        """Whether the first loss was about 0, as a penalty for leaving a reference policy is. It can then only rise."""
        return SEVERE_PEAK * self._first < self._usual

    @property
    def baseline(self) -> list[float]:
        """The latest losses, with which the next one is compared."""
        return [loss for _, loss in self._latest(BASELINE)]

    def _latest(self, count: int) -> list[tuple[int, float]]:
        return [self._losses[i] for i in range(-min(count, len(self._losses)), 0)]

    def _start_over(self) -> None:
        """Stop following a jump, and compute the limit from the latest losses."""
        self._since_jump, self._age, self._limit = None, 0, math.inf
        losses = self.baseline
        if len(losses) >= MIN_BASELINE:
            self._usual, self._limit = statistics.median(losses), ordinary_limit(losses)
            self._highest = max(self._highest, abs(self._usual))
