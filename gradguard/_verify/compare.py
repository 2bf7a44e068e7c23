"""JAX's derivative against finite differences, along one direction or for one entry.

All of this runs on the device, in 64 bits. A direction is one vector with the entries of all leaves, and the results
have an entry for each row of the Jacobian that is compared.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._float64.noise import uniform
from .._float64.stepwise import always_jit
from .._float64.widen import wide
from .._jaxpr.flat import substituted
from .._replay.bounded import BoundedFunction
from .._report.evidence.verify import VerdictCode
from .differences import SlopeEstimate, estimate_slope
from .directions import Directions, StepScale, typical_size
from .problem import DerivativeProblem
from .result import LeafCheck
from .trees import tree_index, tree_where

RTOL = 1e-4
SOLVER_RTOL = 5e-3
RESOLUTION = 1e-9  # a slope that is known to within this share of the function's size is known well enough
# An implicit derivative is that of the exact solution, and differences are those of the iteration as far as it went.
# For a slow iteration with a tolerance of 1e-6, the two are 1e-4 apart.
IMPLICIT_RTOL = 1e-3
# Rounding can make a function a staircase, on which the finest differences are 0. They don't refute a derivative that
# is this close to the staircase's overall slope.
_ON_STAIRS = 0.05
_RESOLVED = 8  # a slope of this many times its uncertainty is clearly not 0
TYPICAL_STREAM, _ROWS_STREAM, FIRST_FREE_STREAM = range(3)  # of random numbers

_Derivative = Callable[[Array], tuple[Array, Array, Array]]  # from a direction to `analytic`, `terms` and `finished`


class SlopePair(NamedTuple):
    """JAX's slope along one direction, and the estimate from finite differences."""

    analytic: Array
    shown: Array  # the same slope from the user's actual gradient, if that is known
    undistorted: Array  # the same without `stop_gradient` and other deliberate changes
    terms: Array  # the size of the terms that were summed to give the slope, which may have cancelled
    estimate: SlopeEstimate
    finished: Array  # whether the derivatives' loops ended


@always_jit
def _vector(arrays: Sequence[Any]) -> Array:
    return jnp.concatenate([jnp.ravel(wide(x)) for x in arrays])


@always_jit
def _along(jacobian: Array, direction: Array) -> tuple[Array, Array]:
    """Each row's slope, and the norm of its terms. A NaN in an entry that doesn't move is left out."""
    terms = jnp.where(direction == 0, 0, jnp.atleast_2d(jacobian) * wide(direction))
    return jnp.sum(terms, axis=-1), jnp.linalg.norm(terms, axis=-1)


@always_jit
def _along_leaves(gradient: Sequence[Array], direction: Array) -> Array:
    return _along(jnp.concatenate([jnp.ravel(leaf) for leaf in gradient]), direction)[0]


def outputs_after_step(
    problem: DerivativeProblem, program: BoundedFunction, iterations: Array, values: Sequence[Any]
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """A function from a step size and a direction to all outputs as one vector, and whether the loops ended.

    If they didn't, the outputs are NaN, as they are outside the function's domain.
    """

    @always_jit
    def outputs(iterations: Array, values: list[Any], step: Array, direction: Array) -> tuple[Array, Array]:
        pairs = zip(problem.leaves_of(values), problem.split_leaves(direction))
        moved = [wide(leaf) + step * wide(part) for leaf, part in pairs]
        outs, finished = program(*substituted(values, problem.indices, moved), iterations=iterations)
        return jnp.where(finished, _vector(outs), jnp.nan), finished

    return functools.partial(outputs, iterations, list(values))


def worst_of(checks: LeafCheck) -> LeafCheck:
    """Among many comparisons, the one with the worst code, and among those the largest error."""
    flat = jax.tree.map(jnp.ravel, checks)
    errors = jnp.where(flat.code == jnp.max(flat.code), jnp.nan_to_num(flat.error, nan=2.0), -1)
    return tree_index(flat, jnp.argmax(errors))


class SlopeComparison:
    """A problem at the point `values`.

    Args:
        actual: The gradient of a loss as the user gets it, to show in place of the 64-bit one. It may be empty.
        every_row: Compare the slope of each output. Otherwise only those of two random combinations of the outputs.

    Attributes:
        centre: What is compared, at the point itself.
        jacobian: Its Jacobian, in reverse mode. In forward mode it is None.
    """

    def __init__(
        self,
        problem: DerivativeProblem,
        values: Sequence[Any],
        actual: Sequence[Any],
        iterations: Array,
        seed: int,
        every_row: bool,
    ) -> None:
        self.problem, self._values, self._actual, self._iterations = problem, values, actual, iterations
        self.directions = Directions.of(problem.leaves_of(values), seed)
        self._outputs = outputs_after_step(problem, problem.value, iterations, values)
        outputs, _ = self._outputs(jnp.zeros(()), self.directions.zero())
        self._has_value = jnp.all(jnp.isfinite(outputs))
        self._weights = None
        if not every_row and problem.out_size > 1:
            sizes = _vector([jnp.full(y.shape, typical_size(y)) for y in problem.split_outputs(outputs)])
            self._weights = (uniform(seed, _ROWS_STREAM, (2, outputs.size)) - 0.5) / sizes
        self.centre = self._combined(outputs)

        self.derivative, self.jacobian = self._linearized(problem.derivative)
        self._undistorted = self._linearized(problem.undistorted)[0] if problem.undistorted else self.derivative
        self._gradient_size = self.derivative(self.typical_direction())[1]

    def typical_direction(self, leaves: Array | None = None) -> Array:
        """A fixed random direction that moves each entry in proportion to its size. `leaves` is a mask."""
        return self.directions.random(TYPICAL_STREAM, StepScale.ENTRY, leaves)

    def _combined(self, outputs: Array) -> Array:
        return outputs if self._weights is None else self._weights @ outputs

    def _linearized(self, program: BoundedFunction) -> tuple[_Derivative, Array | None]:
        """A JVP or VJP as a function of a direction and, for a VJP, the Jacobian."""
        problem, weights = self.problem, self._weights
        run = functools.partial(program, *self._values, iterations=self._iterations)

        def push_forward(direction: Array) -> tuple[Array, Array, Array]:
            tangents, finished = run(*problem.split_leaves(direction))
            tangent = _vector(tangents)
            terms = jnp.abs(tangent) if weights is None else jnp.abs(weights) @ jnp.abs(tangent)
            return self._combined(tangent), terms, finished

        def pull_back(i: Array) -> tuple[Array, Array]:
            row = (jnp.arange(problem.out_size) == i).astype(jnp.float64) if weights is None else weights[i]
            cotangents, finished = run(*problem.split_outputs(row))
            return _vector(cotangents), finished

        if problem.forward:
            return jax.jit(push_forward), None
        if self.centre.size == 1:  # stacking a single row would copy it
            jacobian, finished = pull_back(jnp.int32(0))
        else:
            jacobian, finished = lax.map(pull_back, jnp.arange(self.centre.size))
        return (lambda direction: (*_along(jacobian, direction), finished.all())), jacobian

    def slopes_along(self, direction: Array) -> SlopePair:
        after_step = lambda step: self._combined(self._outputs(step, direction)[0])
        analytic, terms, finished = self.derivative(direction)
        undistorted, _, also_finished = self._undistorted(direction)
        estimate = estimate_slope(after_step, self.centre, self.problem.limits.precision)
        shown = _along_leaves(self._actual, direction) if self._actual else analytic
        return SlopePair(analytic, shown, undistorted, terms, estimate, finished & also_finished)

    def judge(self, slopes: SlopePair, index: Any = -1, unit: Any = 1.0) -> LeafCheck:
        """A verdict for each row. If the direction moved only the entry at `index`, by `unit`, give those too."""
        problem, limits, found = self.problem, self.problem.limits, slopes.estimate
        scale = jnp.maximum(slopes.terms, jnp.maximum(jnp.abs(slopes.analytic), jnp.abs(found.slope)))
        rtol = max(RTOL, limits.slack)
        tolerance = rtol * scale + self._gap_from_rounded_constants(found)
        gap, allowed = jnp.abs(slopes.analytic - found.slope), tolerance + 4 * found.uncertainty
        differs, undistorted_gap = gap > allowed, jnp.abs(slopes.undistorted - found.slope)
        # Agreement means little if the differences are too uncertain to show an error.
        resolution = RESOLUTION * found.size
        if limits.narrow_primitive:
            resolution = 1e-2 * scale + 1e3 * limits.precision * found.size
        settled = found.uncertainty <= tolerance + resolution

        # The first condition that holds decides. If none does, the derivative is wrong.
        outcomes = [
            (~self._has_value | ~slopes.finished, VerdictCode.NO_VALUE),
            (~jnp.isfinite(slopes.analytic), VerdictCode.NONFINITE),
            (found.jump, VerdictCode.JUMP),
            (jnp.isinf(found.uncertainty), VerdictCode.EDGE),
            (jnp.abs(found.kink) > tolerance, VerdictCode.KINK),
            (~differs & settled, VerdictCode.RIGHT),
            (limits.is_implicit & settled & (gap <= IMPLICIT_RTOL * scale), VerdictCode.RIGHT),
            (
                problem.undistorted is not None and differs & (undistorted_gap <= allowed + tolerance),
                VerdictCode.DELIBERATE,
            ),
            (~differs | (~settled & (gap < 30 * found.uncertainty)), VerdictCode.NOISY),
            (jnp.abs(slopes.analytic - found.coarse) < _ON_STAIRS * jnp.abs(found.coarse), VerdictCode.NOISY),
            # A loss that is exactly 0 at every step may be a difference of equal numbers, which hides so small a slope.
            ((found.size == 0) & (gap < 100 * limits.precision), VerdictCode.NOISY),
            (bool(problem.deliberate) and problem.undistorted is None, VerdictCode.STOPPED),
            (limits.has_solver & (gap <= SOLVER_RTOL * jnp.maximum(scale, self._gradient_size)), VerdictCode.SOLVER),
            # An adaptive solver's error varies with its steps. The finest differences follow that; the gradient won't.
            (limits.has_solver & (gap <= 2 * found.wander), VerdictCode.SOLVER),
        ]
        code = jnp.full(gap.shape, int(VerdictCode.WRONG), jnp.int32)
        for holds, outcome in reversed(outcomes):
            code = jnp.where(holds, jnp.int32(outcome), code)

        # Two slopes that are both too small to resolve agree, and must not show a large relative error.
        both = jnp.abs(slopes.analytic) + jnp.abs(found.slope)
        both = jnp.where(code == VerdictCode.RIGHT, jnp.maximum(both, allowed / rtol), both)
        error = jnp.where(gap == 0, 0, gap / both)
        position = jnp.full(gap.shape, index, jnp.int32)
        return LeafCheck(code, error, position, slopes.shown / unit, found.slope / unit, found.uncertainty / unit)

    def _gap_from_rounded_constants(self, found: SlopeEstimate) -> Array:
        """The gap that they may cause. It grows with the whole gradient, since a slope may be a sum that cancels.

        That must not excuse any error in a small leaf. So of a slope that is clearly not 0 it is at most a share: 0.5%
        in float32, and 45% in bfloat16, with which a wrong sign still fails.
        """
        slack = self.problem.limits.slack
        of_gradient = slack * jnp.nan_to_num(self._gradient_size, posinf=0)
        of_slope = min(5 * slack**0.5, 0.5) * jnp.abs(found.slope)
        is_resolved = jnp.abs(found.slope) > _RESOLVED * found.uncertainty
        return jnp.where(is_resolved, jnp.minimum(of_gradient, of_slope), of_gradient)

    def check_entry(self, i: Array) -> LeafCheck:
        """Every row's verdict for entry `i`. Steps in proportion to the entry are tried, and steps of at least 1."""

        def at_scale(scale: Array) -> LeafCheck:
            direction = self.directions.axis(i, scale)
            return self.judge(self.slopes_along(direction), i, wide(direction[i]))

        both = lax.map(at_scale, jnp.array([StepScale.ENTRY, StepScale.UNIT]))
        small, large = tree_index(both, 0), tree_index(both, 1)
        agree = jnp.abs(large.numeric - small.numeric) <= 4 * small.uncertainty
        is_sharper = agree & (large.uncertainty < small.uncertainty) & (small.code < VerdictCode.KINK)
        settles_it = (small.code == VerdictCode.NOISY) & (large.code == VerdictCode.RIGHT)
        return tree_where(is_sharper | settles_it, large, small)
