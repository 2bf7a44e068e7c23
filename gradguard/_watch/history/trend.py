"""Detects a loss that has slowly left its lowest level, and stays above it. A replay decides whether that is a fault.

Such a rise may take far longer than the history reaches. So a few numbers are kept for the whole run: now and then, the
level of the loss and the size of each leaf.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .spikes import DEVIATIONS, MIN_BASELINE, MIN_RISE, deviation_of

SAMPLE_EVERY = 16  # steps
LASTING = 3  # this many samples in a row must be high
RECENT_SAMPLES, EARLIER_SAMPLES = 64, 128  # all of the latest are kept, and evenly spaced ones of the whole run
# A healthy loss may stay high for good, as on harder data. So a rise gets another look only once it has lasted 1.5
# times as long, or is twice as high. After this many looks, its level counts as the new lowest.
MAX_LOOKS = 5


class RunSample(NamedTuple):
    """The median loss of the steps up to `step`, and the largest magnitude in each leaf of the state after it."""

    step: int
    level: float
    sizes: np.ndarray


class SlowRise(NamedTuple):
    """A loss that has risen since the sample `lowest`. `samples` cover the whole run, and end with the latest."""

    samples: Sequence[RunSample]
    lowest: RunSample

    @property
    def step(self) -> int:
        return self.samples[-1].step

    @property
    def height(self) -> float:
        return self.samples[-1].level - self.lowest.level


class LossTrend:
    """Is given a sample of the run every `SAMPLE_EVERY` steps, and returns a `SlowRise` when one is worth a look."""

    def __init__(self) -> None:
        self._recent: deque[RunSample] = deque(maxlen=RECENT_SAMPLES)
        self._spaced: list[RunSample] = []
        self._spacing = SAMPLE_EVERY
        self._lowest: RunSample | None = None
        self._highest = -math.inf
        self._high_samples = 0
        self._looks: list[RunSample] = []  # the samples at which a rise from `_lowest` was returned

    def add(self, step: int, losses: Sequence[float], sizes: np.ndarray) -> SlowRise | None:
        """`losses` are those of the latest steps."""
        if len(losses) < MIN_BASELINE:
            return None
        sample = RunSample(step, statistics.median(losses), sizes)
        self._keep(sample)
        self._highest = max(self._highest, sample.level)
        if self._lowest is None or sample.level < self._lowest.level or len(self._looks) == MAX_LOOKS:
            self._lowest, self._high_samples, self._looks = sample, 0, []
            return None
        # A negative loss has no natural zero, so its rise is compared with how far it had fallen.
        lowest = self._lowest.level
        scale = lowest if lowest > 0 else self._highest - lowest
        height = sample.level - lowest
        is_high = height > MIN_RISE * scale and height > DEVIATIONS * deviation_of(losses) / math.sqrt(len(losses))
        self._high_samples = self._high_samples + 1 if is_high else 0
        last = self._looks[-1] if self._looks else self._lowest
        is_longer = step - self._lowest.step >= 1.5 * (last.step - self._lowest.step)
        if self._high_samples < LASTING or not (is_longer or height >= 2 * (last.level - lowest)):
            return None
        self._looks.append(sample)
        earlier = [each for each in self._spaced if each.step < self._recent[0].step]
        return SlowRise([*earlier, *self._recent], self._lowest)

    def rewind(self, step: int) -> None:
        """Forget the samples from this step on."""
        for samples in (self._recent, self._spaced):
            while samples and samples[-1].step >= step:
                samples.pop()
        self._high_samples = 0
        if self._lowest and self._lowest.step >= step:
            self._lowest = None

    def _keep(self, sample: RunSample) -> None:
        self._recent.append(sample)
        if not self._spaced or sample.step >= self._spaced[-1].step + self._spacing:
            self._spaced.append(sample)
        if len(self._spaced) > EARLIER_SAMPLES:
            self._spaced, self._spacing = self._spaced[::2], 2 * self._spacing
