"""Detects a loss that has slowly left its lowest level, and stays above it. A replay decides whether that is a fault.

Such a rise may take far longer than the history reaches. So a few numbers are kept for the whole run: now and then, the
level of the loss and the size of each leaf.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .spikes import DEVIATIONS, MIN_BASELINE, MIN_RISE, deviation_of

SAMPLE_EVERY = 16  # steps
LASTING = 3  # this many samples in a row must be high
MAX_SAMPLES = 128  # with more, every other one is dropped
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
        self._samples: list[RunSample] = []
        self._spacing = SAMPLE_EVERY  # the steps between two of `_samples`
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
        return SlowRise([*(each for each in self._samples if each.step < step), sample], self._lowest)

    def rewind(self, step: int) -> None:
        """Forget the samples from this step on."""
        self._samples = [sample for sample in self._samples if sample.step < step]
        self._high_samples = 0
        if self._lowest and self._lowest.step >= step:
            self._lowest = None

    def _keep(self, sample: RunSample) -> None:
        if not self._samples or sample.step >= self._samples[-1].step + self._spacing:
            self._samples.append(sample)
        if len(self._samples) > MAX_SAMPLES:
            self._samples, self._spacing = self._samples[::2], 2 * self._spacing
