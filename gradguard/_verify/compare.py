"""The comparisons themselves. All of this runs on the device, in 64 bits, on one vector that holds every input."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._float64.noise import uniform
from .._float64.stepwise import fused
from .._float64.widen import wide
from .._jaxpr.flat import substituted
from .._replay.bounded import BoundedFunction
from .differences import EVALUATIONS, Estimate, estimate
from .directions import Directions, Scale, typical_size
from .problem import Problem
from .result import Code, LeafCheck

RTOL = 1e-4
SOLVER_RTOL = 5e-3
# An implicit derivative is that of the exact solution, and differences are those of the iteration as far as it went.
# For a slow iteration with a tolerance of 1e-6, the two are 1e-4 apart.
IMPLICIT_RTOL = 1e-3
DIRECTIONS = 3
SMALLEST_ERROR = 0.01  # random directions are added until this much error in any one leaf would show
# Then each of these gets a direction that moves only the entries whose share of the slope is below it.
_BANDS = np.array([np.inf, 1e-3, 1e-6, -np.inf])  # relative to the largest share; the first and the last aren't bands
MAX_BANDED = 100_000  # inputs; a larger model always has such entries, and each direction adds a third to its cost
_ON_STAIRS = 0.05  # a derivative this close to the slope of a staircase is not refuted by its flat treads
_RESOLVED = 8  # a slope of this many times its uncertainty is clearly not 0
_FOR_TOTAL, _FOR_ROWS, _FOR_DIRECTIONS = range(3)  # streams of random numbers

Array = jax.Array


class Probe(NamedTuple):
    """Both slopes along one direction, with an entry for each row of the Jacobian that is compared."""

    analytic: Array
    shown: Array  # the same from the user's own gradient, if that is known
    undistorted: Array
    terms: Array  # the size of what was summed to give the slope
    estimate: Estimate
    finished: Array  # whether the derivatives' loops ended


@fused
def _vector(arrays: Sequence[Any]) -> Array:
    return jnp.concatenate([jnp.ravel(wide(x)) for x in arrays])


@fused
def _along(jacobian: Array, direction: Array) -> tuple[Array, Array]:
    """Each row's slope, and the norm of its terms."""
    terms = jnp.where(direction == 0, 0, jnp.atleast_2d(jacobian) * wide(direction))
    return jnp.sum(terms, axis=-1), jnp.linalg.norm(terms, axis=-1)


@fused
def _along_leaves(gradient: Sequence[Array], direction: Array) -> Array:
    flat = jnp.concatenate([jnp.ravel(leaf) for leaf in gradient])
    return _along(flat, direction)[0]


@fused
def _uphill(jacobian: Array, direction: Array) -> Array:
    """The direction with the signs of the first row's slopes, wherever those aren't 0."""
    return jnp.where(jnp.atleast_2d(jacobian)[0] * wide(direction) < 0, -direction, direction)


@fused
def _small_entries(jacobian: Array, direction: Array, band: Array) -> Array:
    """Whether each entry's share of the slope along a direction is below one of the `_BANDS`."""
    terms = jnp.nan_to_num(jnp.max(jnp.abs(jnp.atleast_2d(jacobian) * wide(direction)), axis=0))
    return (band == 0) | (terms < jnp.asarray(_BANDS)[band] * jnp.max(terms))


@fused
def _within(direction: Array, start: Array, end: Array) -> Array:
    positions = jnp.arange(direction.size)
    return jnp.where((start <= positions) & (positions < end), direction, 0)


def _most_of_a_slope(slack: float) -> float:
    """The largest share that rounded constants excuse: 0.5% in float32, and 45% in bfloat16. No wrong sign passes."""
    return min(5 * slack**0.5, 0.5)


def _pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def evaluate(
    problem: Problem, program: BoundedFunction, iterations: Array, values: Sequence[Any], step: Array, direction: Array
) -> tuple[Array, Array]:
    """The outputs after a step, and whether the loops ended. If not they are NaN, as outside the domain."""
    moved = [wide(values[i]) + step * wide(part) for i, part in zip(problem.indices, problem.leaves(direction))]
    outs, finished = program(*substituted(values, problem.indices, moved), iterations=iterations)
    return jnp.where(finished, _vector(outs), jnp.nan), finished


def worst(checks: LeafCheck) -> Array:
    """The position of the worst of a batch of comparisons."""
    return jnp.argmax(jnp.where(checks.code == jnp.max(checks.code), jnp.nan_to_num(checks.error, nan=2.0), -1))


class _Sampling(NamedTuple):
    """The state of the loop over directions. `suspect` is the number of the one with the most `trouble`."""

    number: jax.Array
    leaves: jax.Array  # those that the next direction moves
    is_last: jax.Array
    band: jax.Array  # the position in `_BANDS`
    trouble: jax.Array
    suspect: jax.Array
    first: LeafCheck


class Comparison:
    """A problem at one point. With `every_row` each output is compared; otherwise two random mixtures of them.

    Args:
        own: The gradient of a loss as the user gets it, to show in place of the 64-bit one. It may be empty.
    """

    def __init__(
        self, problem: Problem, values: Sequence[Any], iterations: Array, every_row: bool, seed: int, own: Sequence[Any]
    ) -> None:
        self.problem, self.values, self.iterations = problem, values, iterations
        self.seed, self._own = seed, own
        self.directions = Directions.of([values[i] for i in problem.indices], seed)
        run = fused(functools.partial(evaluate, problem, problem.value))
        self._outputs = lambda step, direction: run(iterations, list(values), step, direction)[0]
        outputs = self._outputs(jnp.zeros(()), self.directions.none())
        self.has_value = jnp.all(jnp.isfinite(outputs))
        self.rows = None if every_row or problem.out_size == 1 else self._mixtures(outputs)
        self.centre = self._mix(outputs)

        self.slope, self._jacobian = self._analytic(problem.derivative)
        self.undistorted = self._analytic(problem.undistorted)[0] if problem.undistorted else self.slope
        self.total = self.slope(self.directions.random(_FOR_TOTAL, Scale.OWN))[1]

    def _mixtures(self, outputs: Array) -> Array:
        scale = _vector([jnp.full(y.shape, typical_size(y)) for y in self.problem.outputs(outputs)])
        return (uniform(self.seed, _FOR_ROWS, (2, outputs.size)) - 0.5) / scale

    def _mix(self, outputs: Array) -> Array:
        return outputs if self.rows is None else self.rows @ outputs

    def _analytic(
        self, derivative: BoundedFunction
    ) -> tuple[Callable[[Array], tuple[Array, Array, Array]], Array | None]:
        """A function of a direction and, in reverse mode, the Jacobian.

        The function gives the slopes, the size of their terms, and whether the derivative's loops ended.
        """
        problem = self.problem
        if problem.forward:

            def push(direction: Array) -> tuple[Array, Array, Array]:
                tangents, finished = derivative(*self.values, *problem.leaves(direction), iterations=self.iterations)
                tangent = _vector(tangents)
                terms = jnp.abs(tangent) if self.rows is None else jnp.abs(self.rows) @ jnp.abs(tangent)
                return self._mix(tangent), terms, finished

            return jax.jit(push), None

        def pull(i: Array) -> tuple[Array, Array]:
            row = (jnp.arange(problem.out_size) == i).astype(jnp.float64) if self.rows is None else self.rows[i]
            cotangents, finished = derivative(*self.values, *problem.outputs(row), iterations=self.iterations)
            return _vector(cotangents), finished

        if self.centre.size == 1:  # stacking a single row would copy it
            jacobian, finished = pull(jnp.int32(0))
        else:
            jacobian, finished = lax.map(pull, jnp.arange(self.centre.size))

        def apply(direction: Array) -> tuple[Array, Array, Array]:
            return *_along(jacobian, direction), finished.all()

        return apply, jacobian

    def probe(self, direction: Array) -> Probe:
        along = lambda step: self._mix(self._outputs(step, direction))
        analytic, terms, finished = self.slope(direction)
        undistorted, _, also_finished = self.undistorted(direction)
        found = estimate(along, self.centre, self.problem.precision)
        shown = _along_leaves(self._own, direction) if self._own else analytic
        return Probe(analytic, shown, undistorted, terms, found, finished & also_finished)

    def judge(self, probe: Probe, index: Any = -1, unit: Any = 1.0) -> LeafCheck:
        """A verdict for each row. The slopes are given for a step of `1 / unit` along the probe's direction."""
        problem, found = self.problem, probe.estimate
        scale = jnp.maximum(probe.terms, jnp.maximum(jnp.abs(probe.analytic), jnp.abs(found.slope)))
        rtol = max(RTOL, problem.slack)
        tolerance = rtol * scale + self._of_rounded_constants(found)
        gap, allowed = jnp.abs(probe.analytic - found.slope), tolerance + 4 * found.uncertainty
        resolution = 1e-2 * scale + 1e3 * problem.precision * found.size if problem.limit else 1e-9 * found.size
        settled = found.uncertainty <= tolerance + resolution
        differs, honest_gap = gap > allowed, jnp.abs(probe.undistorted - found.slope)
        outcomes = [
            (~self.has_value | ~probe.finished, Code.NO_VALUE),
            (~jnp.isfinite(probe.analytic), Code.NONFINITE),
            (found.jump, Code.JUMP),
            (jnp.isinf(found.uncertainty), Code.EDGE),
            (jnp.abs(found.kink) > tolerance, Code.KINK),
            (~differs & settled, Code.RIGHT),
            (problem.is_implicit & settled & (gap <= IMPLICIT_RTOL * scale), Code.RIGHT),
            (problem.undistorted is not None and differs & (honest_gap <= allowed + tolerance), Code.DELIBERATE),
            (~differs | (~settled & (gap < 30 * found.uncertainty)), Code.NOISY),
            (jnp.abs(probe.analytic - found.coarse) < _ON_STAIRS * jnp.abs(found.coarse), Code.NOISY),
            # A loss that is exactly 0 at every step may be a difference of equal numbers, which hides so small a slope.
            ((found.size == 0) & (gap < 100 * problem.precision), Code.NOISY),
            (bool(problem.deliberate) and problem.undistorted is None, Code.STOPPED),
            (problem.solver & (gap <= SOLVER_RTOL * jnp.maximum(scale, self.total)), Code.SOLVER),
            # An adaptive solver's error wiggles with its steps. The finest differences follow that; the gradient won't.
            (problem.solver & (gap <= 2 * found.wander), Code.SOLVER),
        ]
        code = jnp.full(gap.shape, int(Code.WRONG), jnp.int32)
        for holds, outcome in reversed(outcomes):
            code = jnp.where(holds, jnp.int32(outcome), code)
        both = jnp.abs(probe.analytic) + jnp.abs(found.slope)
        both = jnp.where(code == Code.RIGHT, jnp.maximum(both, allowed / rtol), both)
        error = jnp.where(gap == 0, 0, gap / both)
        position = jnp.full(gap.shape, index, jnp.int32)
        return LeafCheck(code, error, position, probe.shown / unit, found.slope / unit, found.uncertainty / unit)

    def _of_rounded_constants(self, found: Estimate) -> Array:
        """The gap that they may cause. It follows the whole gradient, since a slope may be what is left of large terms.

        But a small leaf must not hide behind that, so it is at most a share of any slope that is clearly not 0.
        """
        slack = self.problem.slack
        of_whole = slack * jnp.nan_to_num(self.total, posinf=0)
        is_resolved = jnp.abs(found.slope) > _RESOLVED * found.uncertainty
        return jnp.where(is_resolved, jnp.minimum(of_whole, _most_of_a_slope(slack) * jnp.abs(found.slope)), of_whole)

    def _explained(self, probe: Probe) -> Array:
        """The gap that needs no closer look. It is far stricter than a verdict."""
        return 8 * probe.estimate.uncertainty + (self.problem.slack + 1e-8) * (probe.terms + jnp.abs(probe.analytic))

    def _excess(self, probe: Probe) -> Array:
        """Above 1 where the slopes differ by more than can be explained."""
        gap = jnp.abs(probe.analytic - probe.estimate.slope) + jnp.abs(probe.estimate.kink)
        return jnp.nan_to_num(jnp.where(gap == 0, 0, gap / self._explained(probe)))

    def element(self, i: Array) -> LeafCheck:
        """Every row's verdict for input `i`, from the better of a ladder at its own scale and one at 1 or above."""

        def at_scale(scale: Array) -> LeafCheck:
            direction = self.directions.axis(i, scale)
            return self.judge(self.probe(direction), i, wide(direction[i]))

        both = lax.map(at_scale, jnp.array([Scale.OWN, Scale.UNIT]))
        own, broad = _pick(both, 0), _pick(both, 1)
        agrees = jnp.abs(broad.numeric - own.numeric) <= 4 * own.uncertainty
        better = agrees & (broad.uncertainty < own.uncertainty) & (own.code < Code.KINK)
        better |= (own.code == Code.NOISY) & (broad.code == Code.RIGHT)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), broad, own)

    def _narrow(self, direction: Array, bounds: Array) -> tuple[LeafCheck, Array]:
        """One leaf's verdict. If its slopes differ, bisection finds the element that adds most to the gap."""

        def gaps(probe: Probe) -> Array:
            return jnp.stack([probe.analytic - probe.estimate.slope, probe.estimate.kink])

        def halve(state: Any) -> Any:
            count, lo, hi, gap, whole = state
            middle = jnp.where(count == 0, hi, (lo + hi) // 2)
            probe = self.probe(_within(direction, lo, middle))
            whole = jax.tree.map(lambda new, old: jnp.where(count == 0, new, old), probe, whole)
            row = jnp.argmax(self._excess(whole))
            part = gaps(probe)[:, row]
            left = (count == 0) | ~(jnp.sum(jnp.abs(part)) < jnp.sum(jnp.abs(gap - part)))
            return (
                count + 1,
                jnp.where(left, lo, middle),
                jnp.where(left, middle, hi),
                jnp.where(left, part, gap - part),
                whole,
            )

        def suspect(probe: Probe) -> Array:
            return jnp.any((self._excess(probe) > 1) | (self.judge(probe).code != Code.RIGHT))

        zeros = jnp.zeros_like(self.centre)
        blank = Probe(
            zeros, zeros, zeros, zeros, Estimate(zeros, zeros, zeros, zeros > 0, zeros, zeros, zeros), jnp.bool_(True)
        )
        going = lambda state: (state[0] == 0) | (suspect(state[4]) & (state[2] - state[1] > 1))
        count, lo, _, _, whole = lax.while_loop(going, halve, (jnp.int32(0), bounds[0], bounds[1], jnp.zeros(2), blank))
        leaf = self.judge(whole)
        element = lax.cond(suspect(whole), self.element, lambda _: leaf, lo)
        leaf, element = _pick(leaf, worst(leaf)), _pick(element, worst(element))
        # A gap that no element confirms is not called wrong.
        confirmed = (element.code != Code.RIGHT) | (leaf.code == Code.RIGHT) | (bounds[1] - bounds[0] == 1)
        leaf = LeafCheck(**{**vars(leaf), "code": jnp.where(leaf.code == Code.WRONG, jnp.int32(Code.NOISY), leaf.code)})
        check = jax.tree.map(lambda a, b: jnp.where(confirmed, a, b), element, leaf)
        return check, (count + 2 * suspect(whole)) * EVALUATIONS

    def _direction(self, number: Array, leaves: Array, is_last: Array, band: Array) -> Array:
        """Those of the sampling. Steps that follow the gradient's signs add up, so that an error can't average out."""
        is_broad, is_late = number == DIRECTIONS - 1, number >= DIRECTIONS
        scale = jnp.where(is_last, Scale.UNIT, jnp.where(is_broad, Scale.BROAD, Scale.OWN))
        direction = self.directions.random(_FOR_DIRECTIONS + number, scale, leaves)
        if self._jacobian is None:
            return direction
        direction = jnp.where(self._in_band(band), direction, 0)
        return jnp.where((number == 0) | is_late, _uphill(self._jacobian, direction), direction)

    def _in_band(self, band: Array) -> Array:
        """Which entries the direction for one of the `_BANDS` moves."""
        if self._jacobian is None or self.problem.size > MAX_BANDED:
            return band == 0
        return _small_entries(self._jacobian, self.directions.random(_FOR_TOTAL, Scale.OWN), band)

    def _shares(self) -> Array:
        """For each leaf, how much it adds to the slope along a direction at its own scale."""
        if len(self.problem.shapes) == 1:
            return jnp.full(1, jnp.inf)  # nothing can hide it
        if self._jacobian is None:
            alone = lambda leaves: self.slope(self.directions.random(_FOR_TOTAL, Scale.OWN, leaves))[1].max()
            return lax.map(alone, jnp.eye(len(self.problem.shapes), dtype=bool))

        @fused
        def by_leaf(jacobian: Array, direction: Array) -> Array:
            terms = jnp.abs(jnp.atleast_2d(jacobian)[0] * wide(direction))
            return jnp.stack([jnp.sum(leaf) for leaf in self.problem.leaves(terms)])

        return by_leaf(self._jacobian, self.directions.random(_FOR_TOTAL, Scale.OWN))

    def _sampled(self) -> _Sampling:
        """Three directions move all leaves. Each later one moves only those that were too small to show so far.

        When that shows no more of them, a last one takes steps of size 1, for leaves whose values are all but 0.
        After the leaves come the entries that are too small to show, whichever leaf they are in.
        """
        shares = self._shares()

        def step(state: _Sampling) -> _Sampling:
            number = state.number
            probe = self.probe(self._direction(number, state.leaves, state.is_last, state.band))
            check, excess = self.judge(probe), self._excess(probe)
            # Broad steps may leave the domain, and small leaves may be lost in noise, so those count only for a gap.
            counts = (number < DIRECTIONS - 1) | (excess > 1)
            trouble = jnp.where(counts, jnp.minimum(excess, 1e30) + 2.0 * (check.code != Code.RIGHT), 0).max()

            hidden = state.leaves & ~(SMALLEST_ERROR * shares > jnp.min(self._explained(probe)))
            is_stuck = (number >= DIRECTIONS) & jnp.all(hidden == state.leaves)
            moves_on = (number >= DIRECTIONS - 1) & (jnp.maximum(trouble, state.trouble) <= 1)
            left = hidden & ~state.is_last & (state.band == 0)
            next_band = moves_on & ~jnp.any(left) & jnp.any(self._in_band(state.band + 1))
            return _Sampling(
                number=number + 1,
                leaves=jnp.where(moves_on, left | next_band, state.leaves),
                is_last=jnp.where(moves_on, is_stuck & ~next_band, state.is_last),
                band=state.band + next_band,
                trouble=jnp.maximum(trouble, state.trouble),
                suspect=jnp.where(trouble > state.trouble, number, state.suspect),
                first=jax.tree.map(
                    lambda new, old: jnp.where(number == 0, new, old), _pick(check, worst(check)), state.first
                ),
            )

        def goes_on(state: _Sampling) -> Array:
            return (state.number < DIRECTIONS) | ((state.trouble <= 1) & jnp.any(state.leaves))

        whole, real = jnp.int32(0), jnp.zeros(())
        blank = LeafCheck(whole, real, whole, real, real, real)
        return lax.while_loop(
            goes_on, step, _Sampling(whole, jnp.ones(len(shares), bool), jnp.bool_(False), whole, real, whole, blank)
        )

    def sample(self, narrow: bool) -> tuple[LeafCheck, Array]:
        """A verdict for each leaf, and the number of evaluations. Leaves are looked at singly only on suspicion.

        Without `narrow` that part isn't even compiled, and a suspicion shows as 0 evaluations.
        """
        end = self._sampled()
        bounds = jnp.asarray(np.stack([self.problem.bounds[:-1], self.problem.bounds[1:]], axis=1))
        spent = 1 + end.number * EVALUATIONS

        def each_leaf() -> tuple[LeafCheck, Array]:
            direction = self._direction(end.suspect, end.leaves, end.is_last, end.band)

            def check(leaf: tuple[Array, Array]) -> tuple[LeafCheck, Array]:
                span, is_suspect = leaf
                return lax.cond(is_suspect, lambda: self._narrow(direction, span), lambda: (end.first, jnp.int32(0)))

            found, costs = lax.map(check, (bounds, end.leaves))
            return found, (spent + jnp.sum(costs)).astype(jnp.int32)

        def all_agree() -> tuple[LeafCheck, Array]:
            return jax.tree.map(lambda x: jnp.full(len(bounds), x), end.first), spent

        suspicious = end.trouble > 1
        if narrow:
            return lax.cond(suspicious, each_leaf, all_agree)
        return all_agree()[0], jnp.where(suspicious, 0, spent)
