"""Checking a derivative along a few random directions, which costs the same however many entries it has.

Three directions move all leaves at once. An error in a leaf that adds little to the slope would not show in those, so
further directions move only such leaves, and then only the entries that add little. If any direction shows a gap
between the two slopes, each leaf is checked by itself, and a bisection finds the entry that adds most to the gap.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._float64.stepwise import always_jit
from .._float64.widen import wide
from .._report.evidence.verify import VerdictCode
from .compare import FIRST_FREE_STREAM, SlopeComparison, SlopePair, worst_of
from .differences import EVALUATIONS, SlopeEstimate
from .directions import StepScale
from .limits import ComparisonLimits
from .result import LeafCheck
from .trees import tree_where

DIRECTIONS = 3  # that move all leaves
SMALLEST_ERROR = 0.01  # directions are added until this much error in any one leaf would show
# For each of these bounds, a direction moves only the entries that add less to the slope, relative to the entry that
# adds most. The first stands for all entries, and the last for none, which ends the loop.
SHARE_BOUNDS = np.array([np.inf, 1e-3, 1e-6, -np.inf])
# A model with more entries than this always has such small ones, and each direction adds a third to the cost.
MAX_SIZE_FOR_SMALL_ENTRIES = 100_000


@always_jit
def _uphill(jacobian: Array, direction: Array) -> Array:
    """The direction with the signs of the first row's slopes, wherever those aren't 0."""
    return jnp.where(jnp.atleast_2d(jacobian)[0] * wide(direction) < 0, -direction, direction)


@always_jit
def _is_below_bound(jacobian: Array, direction: Array, bound: Array) -> Array:
    terms = jnp.nan_to_num(jnp.max(jnp.abs(jnp.atleast_2d(jacobian) * wide(direction)), axis=0))
    return (bound == 0) | (terms < jnp.asarray(SHARE_BOUNDS)[bound] * jnp.max(terms))


@always_jit
def _within(direction: Array, start: Array, end: Array) -> Array:
    positions = jnp.arange(direction.size)
    return jnp.where((start <= positions) & (positions < end), direction, 0)


def harmless_share(limits: ComparisonLimits) -> float:
    """The relative gap between the two slopes that needs no closer look."""
    return limits.slack + 1e-8


def _harmless_gap(comparison: SlopeComparison, slopes: SlopePair) -> Array:
    """The gap that needs no closer look. It is far smaller than the one that a verdict allows."""
    rtol = harmless_share(comparison.problem.limits)
    return 8 * slopes.estimate.uncertainty + rtol * (slopes.terms + jnp.abs(slopes.analytic))


def _excess(comparison: SlopeComparison, slopes: SlopePair) -> Array:
    """For each row, the gap as a multiple of the harmless one."""
    gap = jnp.abs(slopes.analytic - slopes.estimate.slope) + jnp.abs(slopes.estimate.kink)
    return jnp.nan_to_num(jnp.where(gap == 0, 0, gap / _harmless_gap(comparison, slopes)))


def _entries_to_move(comparison: SlopeComparison, bound: Array) -> Array:
    """A mask of the entries below the one of the `SHARE_BOUNDS` at position `bound`."""
    if comparison.jacobian is None or comparison.problem.size > MAX_SIZE_FOR_SMALL_ENTRIES:
        return bound == 0
    return _is_below_bound(comparison.jacobian, comparison.typical_direction(), bound)


def _shares_of_slope(comparison: SlopeComparison) -> Array:
    """How much each leaf adds to the slope along a typical direction."""
    problem = comparison.problem
    if len(problem.shapes) == 1:
        return jnp.full(1, jnp.inf)  # nothing can hide it
    if comparison.jacobian is None:
        alone = lambda leaves: comparison.derivative(comparison.typical_direction(leaves))[1].max()
        return lax.map(alone, jnp.eye(len(problem.shapes), dtype=bool))

    @always_jit
    def by_leaf(jacobian: Array, direction: Array) -> Array:
        terms = jnp.abs(jnp.atleast_2d(jacobian)[0] * wide(direction))
        return jnp.stack([jnp.sum(leaf) for leaf in problem.split_leaves(terms)])

    return by_leaf(comparison.jacobian, comparison.typical_direction())


class _SamplingState(NamedTuple):
    """The carry of the loop over directions. The first four fields describe the next direction."""

    number: Array
    leaves: Array  # a mask of those that it moves
    has_unit_steps: Array
    bound: Array  # a position in `SHARE_BOUNDS`
    suspicion: Array  # the largest so far; above 1, the loop ends and the leaves are checked one by one
    most_suspect: Array  # the number of the direction that gave it
    first_check: LeafCheck  # the verdict along the first direction


def _direction(comparison: SlopeComparison, number: Array, state: _SamplingState) -> Array:
    scale = jnp.where(number == DIRECTIONS - 1, StepScale.LEAF, StepScale.ENTRY)
    scale = jnp.where(state.has_unit_steps, StepScale.UNIT, scale)
    direction = comparison.directions.random(FIRST_FREE_STREAM + number, scale, state.leaves)
    if comparison.jacobian is None:
        return direction
    direction = jnp.where(_entries_to_move(comparison, state.bound), direction, 0)
    # If steps follow the gradient's signs, the terms of the slope add up, and an error in all of them can't cancel.
    return jnp.where((number == 0) | (number >= DIRECTIONS), _uphill(comparison.jacobian, direction), direction)


def _try_directions(comparison: SlopeComparison) -> _SamplingState:
    shares = _shares_of_slope(comparison)

    def step(state: _SamplingState) -> _SamplingState:
        number = state.number
        slopes = comparison.slopes_along(_direction(comparison, number, state))
        check, excess = comparison.judge(slopes), _excess(comparison, slopes)
        # From the third direction on, large steps may leave the domain and small leaves may be lost in noise. So a
        # verdict other than RIGHT then counts only if there is a gap too.
        counts = (number < DIRECTIONS - 1) | (excess > 1)
        suspicion = jnp.where(counts, jnp.minimum(excess, 1e30) + 2.0 * (check.code != VerdictCode.RIGHT), 0).max()

        moves_on = (number >= DIRECTIONS - 1) & (jnp.maximum(suspicion, state.suspicion) <= 1)
        too_small = state.leaves & ~(SMALLEST_ERROR * shares > jnp.min(_harmless_gap(comparison, slopes)))
        # If a direction has shown none of its leaves, their values are nearly 0. They get a last try, with steps of 1.
        showed_none = (number >= DIRECTIONS) & jnp.all(too_small == state.leaves)
        remaining = too_small & ~state.has_unit_steps & (state.bound == 0)
        next_bound = moves_on & ~jnp.any(remaining) & jnp.any(_entries_to_move(comparison, state.bound + 1))
        return _SamplingState(
            number=number + 1,
            leaves=jnp.where(moves_on, remaining | next_bound, state.leaves),
            has_unit_steps=jnp.where(moves_on, showed_none & ~next_bound, state.has_unit_steps),
            bound=state.bound + next_bound,
            suspicion=jnp.maximum(suspicion, state.suspicion),
            most_suspect=jnp.where(suspicion > state.suspicion, number, state.most_suspect),
            first_check=tree_where(number == 0, worst_of(check), state.first_check),
        )

    def goes_on(state: _SamplingState) -> Array:
        return (state.number < DIRECTIONS) | ((state.suspicion <= 1) & jnp.any(state.leaves))

    integer, real = jnp.int32(0), jnp.zeros(())
    blank = LeafCheck(integer, real, integer, real, real, real)
    start = _SamplingState(integer, jnp.ones(len(shares), bool), jnp.bool_(False), integer, real, integer, blank)
    return lax.while_loop(goes_on, step, start)


class _BisectionState(NamedTuple):
    """The entries from `low` up to `high` are left, and `gaps` is what they add to the error and to the kink."""

    steps: Array
    low: Array
    high: Array
    gaps: Array
    of_leaf: SlopePair  # along the whole leaf


def _check_leaf(comparison: SlopeComparison, direction: Array, start: Array, end: Array) -> tuple[LeafCheck, Array]:
    """The verdict on the leaf with the entries from `start` up to `end`, and the number of evaluations."""

    def is_suspect(slopes: SlopePair) -> Array:
        return jnp.any((_excess(comparison, slopes) > 1) | (comparison.judge(slopes).code != VerdictCode.RIGHT))

    def halve(state: _BisectionState) -> _BisectionState:
        # The first step measures the whole leaf. Doing that before the loop would compile the function once more.
        is_first = state.steps == 0
        middle = jnp.where(is_first, state.high, (state.low + state.high) // 2)
        slopes = comparison.slopes_along(_within(direction, state.low, middle))
        of_leaf = tree_where(is_first, slopes, state.of_leaf)
        row = jnp.argmax(_excess(comparison, of_leaf))
        lower = jnp.stack([slopes.analytic - slopes.estimate.slope, slopes.estimate.kink])[:, row]
        upper = state.gaps - lower  # slopes are linear in the direction, so this half needs no run
        is_lower = is_first | ~(jnp.sum(jnp.abs(lower)) < jnp.sum(jnp.abs(upper)))
        low, high, gaps = tree_where(is_lower, (state.low, middle, lower), (middle, state.high, upper))
        return _BisectionState(state.steps + 1, low, high, gaps, of_leaf)

    def goes_on(state: _BisectionState) -> Array:
        return (state.steps == 0) | (is_suspect(state.of_leaf) & (state.high - state.low > 1))

    zero = jnp.zeros_like(comparison.centre)
    blank = SlopePair(zero, zero, zero, zero, SlopeEstimate(zero, zero, zero, zero > 0, zero, zero, zero), jnp.bool_(1))
    found = lax.while_loop(goes_on, halve, _BisectionState(jnp.int32(0), start, end, jnp.zeros(2), blank))
    leaf, suspect = comparison.judge(found.of_leaf), is_suspect(found.of_leaf)
    entry = lax.cond(suspect, comparison.check_entry, lambda _: leaf, found.low)
    leaf, entry = worst_of(leaf), worst_of(entry)
    # A gap that no single entry confirms is not called wrong.
    is_confirmed = (entry.code != VerdictCode.RIGHT) | (leaf.code == VerdictCode.RIGHT) | (end - start == 1)
    leaf = dataclasses.replace(
        leaf, code=jnp.where(leaf.code == VerdictCode.WRONG, jnp.int32(VerdictCode.NOISY), leaf.code)
    )
    return tree_where(is_confirmed, entry, leaf), (found.steps + 2 * suspect) * EVALUATIONS


def check_random_directions(comparison: SlopeComparison, locate: bool) -> tuple[LeafCheck, Array]:
    """A verdict for each leaf, and the number of evaluations.

    Without `locate`, the check of single leaves isn't compiled. If it is needed, 0 evaluations are returned instead.
    """
    state, bounds = _try_directions(comparison), jnp.asarray(comparison.problem.bounds)
    evaluations, is_suspect = 1 + state.number * EVALUATIONS, state.suspicion > 1

    def leaf_by_leaf() -> tuple[LeafCheck, Array]:
        direction = _direction(comparison, state.most_suspect, state)

        def check(leaf: tuple[Array, Array, Array]) -> tuple[LeafCheck, Array]:
            was_moved, start, end = leaf
            passed = lambda: (state.first_check, jnp.int32(0))
            return lax.cond(was_moved, lambda: _check_leaf(comparison, direction, start, end), passed)

        checks, costs = lax.map(check, (state.leaves, bounds[:-1], bounds[1:]))
        return checks, (evaluations + jnp.sum(costs)).astype(jnp.int32)

    def all_alike() -> tuple[LeafCheck, Array]:
        return jax.tree.map(lambda x: jnp.full(len(state.leaves), x), state.first_check), evaluations

    if locate:
        return lax.cond(is_suspect, leaf_by_leaf, all_alike)
    return all_alike()[0], jnp.where(is_suspect, 0, evaluations)
