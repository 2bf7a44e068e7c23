"""How far the outputs of a changed step are from what they should be.

Each array is judged by itself, so that none hides behind a larger one. So are the entries that were not finite, so
that one wrong row doesn't hide among a million right ones.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._program.graph import is_inexact
from ..._replay.run import Run
from .nearby import Arrays, as_reals

# A gradient that is this many roundings smaller than the others is noise, as that of an attention key's bias is.
NOISE = 1000
MAX_FLOOR = 0.1  # in 16 bits, that many roundings would excuse anything
PROBE = 256  # entries that are enough to tell which input an output is the update of


def outputs_of(run: Run) -> Arrays:
    return [as_reals(run.output(i)) for i in run.allowed]


def coarsest_rounding(run: Run) -> float:
    dtypes = {aval.dtype for aval in run.replay.graph.avals if is_inexact(aval)}
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=0.0)


def _rms(x: np.ndarray) -> float:
    largest = np.abs(x).max(initial=0)
    return float(largest * np.sqrt(np.mean(np.square(x / largest)))) if 0 < largest < np.inf else float(largest)


class Measure:
    """For one changed run.

    Attributes:
        found: Its outputs.
        were_bad: For each, the entries that weren't finite before the change.
    """

    def __init__(self, before: Run, after: Run) -> None:
        self.found, self.before = outputs_of(after), outputs_of(before)
        self.were_bad = [~np.isfinite(output) for output in self.before]
        self.values = len(after.replay.subject.watched)
        self.rounding = coarsest_rounding(before)
        self._starts = [0.0 if after.replay.subject.wrt else _updated_input(after, x) for x in self.found]

    def error(self, gaps: Sequence[np.ndarray], sizes: Sequence[np.ndarray]) -> float:
        """The largest relative error, from each entry's distance to the truth, and the size of the truth there."""
        sizes = [np.nan_to_num(size - start, posinf=0, neginf=0) for size, start in zip(sizes, self._starts)]
        share = min(NOISE * self.rounding, MAX_FLOOR)
        gradient_floor = share * max(map(_rms, sizes[self.values :]), default=0.0)
        worst = 0.0
        for i, (gap, size) in enumerate(zip(gaps, sizes)):
            floor = gradient_floor if i >= self.values else 0.0
            if np.ndim(self._starts[i]):  # an update is rounded as it is added
                gap = np.maximum(np.abs(gap) - 2 * self.rounding * np.abs(self.found[i]), 0)
            floor = max(floor, share * _rms(size), float(np.finfo(np.float32).tiny))
            for entries in (slice(None), self.were_bad[i]):
                worst = max(worst, _rms(np.nan_to_num(gap[entries], nan=np.inf)) / max(_rms(size[entries]), floor))
        return worst

    def gaps_to(self, truth: Arrays) -> Arrays:
        """Equal infinities are no distance apart."""
        return [np.where(x == y, 0, x - y) for x, y in zip(self.found, truth)]

    def change_of_finite_values(self) -> float:
        """How much the change has moved those of the function's own outputs that were finite."""
        kept = [np.where(bad, new, old) for bad, new, old in zip(self.were_bad, self.found, self.before)]
        return self.error(self.gaps_to(kept)[: self.values], kept[: self.values])


def _updated_input(run: Run, output: np.ndarray) -> Any:
    """The input that an output of a whole train step is a small update of, or else 0.

    Beside the parameters themselves, a gradient that is wholly wrong would look like a small error.
    """
    start, least = 0.0, _rms(np.nan_to_num(output[:PROBE]))
    for value in run.replay.values:
        if is_inexact(value) and np.size(value) == output.size > 0 and not np.iscomplexobj(value):
            candidate = np.ravel(value)
            distance = _rms(output[:PROBE] - candidate[:PROBE].astype(np.float64))
            if distance < least / 2:
                start, least = candidate, distance
    return start if np.ndim(start) == 0 else as_reals(start)  # pyright: ignore[reportArgumentType]
