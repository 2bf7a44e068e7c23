"""Whether a changed step's outputs are the limit of the original's, at a point where those aren't finite.

The limit is taken by the rule in `_repair/limit_rule.py`.
"""

import dataclasses
from functools import cached_property

import numpy as np

from ..._repair.limit_rule import SHRINKING, DistanceTrend
from ..._report.evidence.proof import FixVerdict, Judgement, TruthBasis
from .nearby import NearbyPoints
from .output_errors import FlatOutputs, OutputBlock, OutputErrors, ShardedReals

# The slope of `x / (x.std() + 1e-8)` looks like a pole until the step is well below that epsilon.
INSIDE_AN_EPSILON = 1e-12
KINK_LINES = 6  # further lines through a point at which several kinks may meet


def compare_with_limit(nearby: NearbyPoints, measure: OutputErrors, tolerance: float, spares_value: bool) -> Judgement:
    """Compare the outputs of a changed step, which `measure` holds, with the original's at points `nearby`.

    Args:
        spares_value: Only a derivative fails. So an output that isn't finite is a slope, or is made from one.
    """
    if not spares_value and not _values_have_limit(nearby, measure, tolerance):
        return Judgement(FixVerdict.MASKS, basis=TruthBasis.LIMIT)

    def sides(samples: tuple[FlatOutputs, FlatOutputs], block: OutputBlock) -> _BothSides:
        first, second = map(block.of, samples)
        if block.output < measure.values:  # a value that was finite is known better than any limit, and counts as right
            first, second = (np.where(block.were_bad, side, block.found) for side in (first, second))
        return _BothSides(block.found, first, second)

    def as_the_limit_of(points: NearbyPoints) -> Judgement | None:
        def by_nearest(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
            near = sides(points.near, block)
            return near.size, [near.found - (near.low + near.high) / 2, near.width]

        error, width = measure.errors(by_nearest)
        return Judgement(FixVerdict.RIGHT, error, TruthBasis.LIMIT) if max(error, width) <= tolerance else None

    if is_right := as_the_limit_of(nearby):
        return is_right

    # The sides differ, or the limit isn't reached yet. The further points show which way each entry is going.
    def diverges(block: OutputBlock, near: _BothSides, far: _BothSides) -> np.ndarray:
        is_slope = spares_value or block.output >= measure.values
        return is_slope & block.were_bad & DistanceTrend(near.distance, far.distance).grows

    def by_trend(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
        near, far = sides(nearby.near, block), sides(nearby.far, block)
        is_pole = diverges(block, near, far)
        sides_meet = DistanceTrend(near.width, far.width).converges | np.isnan(far.width)
        gap = np.where(DistanceTrend(near.distance, far.distance).converges | is_pole, 0, near.outside)
        poles = [np.where(flags, near.distance, 0) for flags in (is_pole, is_pole & (block.found == 0))]
        return near.size, [gap, *poles, np.where(sides_meet, 0, near.width)]

    # Two samples can't tell a pole from a slope that rises quickly to a finite limit, like that of x * exp(-1e4 * x).
    # Closer to the point, such a slope has stopped changing. Beside a pole, even a logarithm's, it never does.
    closer = dataclasses.replace(nearby, step=INSIDE_AN_EPSILON)

    def by_closer(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
        near, far, nearer, farther = (sides(x, block) for x in (nearby.near, nearby.far, closer.near, closer.far))
        settles = DistanceTrend(abs(nearer.size - farther.size), abs(near.size - far.size)).converges
        has_limit = diverges(block, near, far) & settles
        return np.where(has_limit, nearer.size, near.size), [np.where(has_limit, nearer.outside, 0)]

    error, pole, flattened, kink = measure.errors(by_trend)
    can_go_closer = nearby.step > closer.step
    if error > tolerance:
        if can_go_closer and _is_smaller_further_out(nearby):
            return compare_with_limit(closer, measure, tolerance, spares_value)
        if spares_value and can_go_closer and _is_among_the_slopes(nearby, measure, tolerance):
            return Judgement(FixVerdict.KINK, 0.0, TruthBasis.LIMIT)
        return Judgement(FixVerdict.WRONG, error, TruthBasis.LIMIT)
    if pole > tolerance:
        if can_go_closer and (closer_error := measure.errors(by_closer)[0]) > tolerance:
            return Judgement(FixVerdict.WRONG, closer_error, TruthBasis.LIMIT)
        # Among a million entries, one may lie so near a pole that the line meets it. From closer up, it doesn't.
        # But a slope of 0 isn't confirmed from there, where a formula that cancels looks flat.
        is_right = as_the_limit_of(closer) if can_go_closer and flattened <= tolerance else None
        return is_right or Judgement(FixVerdict.STEEP, error, TruthBasis.LIMIT)
    return Judgement(FixVerdict.KINK if kink > tolerance else FixVerdict.RIGHT, error, TruthBasis.LIMIT)


def _is_among_the_slopes(nearby: NearbyPoints, measure: OutputErrors, tolerance: float) -> bool:
    """Whether each slope lies between the least and the largest that the function has in any direction from here.

    On a plateau of a monotonic spline, each interval is at a kink of its own. The two sides of one line then show only
    two of the many ways to leave the point. They may even agree, and the usual convention needn't lie between them.
    """
    low, high = (_entrywise(extreme, *nearby.near) for extreme in (np.fmin, np.fmax))

    def compare(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
        extremes = _BothSides(block.found, block.of(low), block.of(high))
        # A few lines seldom reach the very extremes, and the convention is often one of them.
        return extremes.size, [np.fmax(extremes.outside - extremes.width / 4, 0), extremes.width]

    for line in range(1, KINK_LINES + 1):
        for side in dataclasses.replace(nearby, seed=nearby.seed + line, both_signs=True).near:
            low, high = _entrywise(np.fmin, low, side), _entrywise(np.fmax, high, side)
        error, width = measure.errors(compare)
        if error <= tolerance:
            return True
        if line > 1 and width <= tolerance:  # it is smooth here
            break
    return False


def _entrywise(function: np.ufunc, first: FlatOutputs, second: FlatOutputs) -> FlatOutputs:
    return [a.holding(function(a, b)) if isinstance(a, ShardedReals) else function(a, b) for a, b in zip(first, second)]


def _values_have_limit(nearby: NearbyPoints, measure: OutputErrors, tolerance: float) -> bool:
    """Whether the function's non-finite values tend to the same limit from different directions.

    One line through the point isn't enough: on any one line, `x[0] / x[1]` is the same on both sides of 0.
    """
    other = dataclasses.replace(nearby, seed=nearby.seed + 1).at(nearby.step)
    for i in range(measure.values):
        bad = ~np.isfinite(np.asarray(measure.before[i]))
        samples = np.stack([np.asarray(side[i])[bad] for side in (*nearby.near, other)])
        low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
        size = np.maximum(np.abs(low), np.abs(high))
        goes_to_zero = size < np.sqrt(nearby.step)  # a limit of 0 has no relative error
        if np.any((high - low > tolerance * size) & ~goes_to_zero):
            return False
    return True


def _is_smaller_further_out(nearby: NearbyPoints) -> bool:
    """Whether some output shrinks with the distance from the point, as it does beside a pole."""
    norms = zip(map(np.linalg.norm, nearby.near[0]), map(np.linalg.norm, nearby.far[0]))
    return any(far < SHRINKING * near for near, far in norms)


class _BothSides:
    """Entries of an output on the two sides of the point, beside what a changed run `found` there.

    Where only one side is finite, it stands for both.

    Attributes:
        low, high: The lesser and the greater of the two sides.
        size: The one of larger magnitude, which errors are relative to.
    """

    def __init__(self, found: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        first, second = (np.where(np.isfinite(side) | (side == found), side, np.nan) for side in (first, second))
        is_same_infinity = np.isinf(found) & ((first == found) | (second == found))
        self.found, self.low, self.high = (
            np.where(is_same_infinity, 0, x) for x in (found, np.fmin(first, second), np.fmax(first, second))
        )
        self.width = self.high - self.low
        self.size = np.where(np.abs(self.low) > np.abs(self.high), self.low, self.high)

    @property
    def outside(self) -> np.ndarray:
        """How far `found` is from lying between the sides."""
        return np.abs(self.found - np.clip(self.found, self.low, self.high))

    @cached_property
    def distance(self) -> np.ndarray:
        """How far `found` is from the side that is further from it."""
        return np.maximum(np.abs(self.low - self.found), np.abs(self.high - self.found))
