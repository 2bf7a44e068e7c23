"""A quick way to see that a gradient's formula is right, for a loss whose 64-bit gradient is already known.

It tries the kinds of direction that `sampling.py` does, but NumPy takes the steps, and only the loss is compiled. It
allows no larger gap than that file does, and excuses nothing. Whatever isn't clearly right is left to the full check.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jax.arrays import is_inexact
from .._jax.config import enable_x64
from .._jaxpr.finiteness import to_host
from .._jaxpr.sites import STEPS as STEP_FUNCTIONS, Site, all_sites
from .._report.evidence.verify import VerdictCode
from .compare import RESOLUTION, RTOL, outputs_after_step
from .differences import STEPS, slope_from_values
from .formula import StackedChecks
from .problem import DerivativeProblem
from .result import LeafCheck
from .sampling import MAX_SIZE_FOR_SMALL_ENTRIES, SHARE_BOUNDS, SMALLEST_ERROR, harmless_share

# At these steps, neither curvature nor rounding hides the slope of most losses.
_FINE_STEPS = STEPS[[9, 11]]


class _Agreement(NamedTuple):
    """Two slopes along one direction, and the gap between them that would have passed."""

    analytic: float
    numeric: float
    allowed: float


class _Unclear(Exception):
    """The slopes along some direction don't clearly agree."""


@np.errstate(all="ignore")
def clear_formula(problem: DerivativeProblem, exact: Sequence[Any]) -> StackedChecks | None:
    """The verdicts if the `exact` gradients from 64 bits clearly are the loss's slope, and else None."""
    if problem.limits.narrow_primitive:
        return None
    iterations = problem.iterations
    with enable_x64(True):
        line = _Differences(problem, iterations, _joined(exact))
        try:
            first = _try_directions(problem, line)
        except _Unclear:
            return None
    error = abs(first.analytic - first.numeric) / (abs(first.analytic) + abs(first.numeric) or 1)
    fields = np.int32(VerdictCode.RIGHT), error, np.int32(-1), first.analytic, first.numeric, first.allowed
    by_leaf: list[Any] = [np.full(len(problem.shapes), field) for field in fields]
    return StackedChecks(LeafCheck(*by_leaf), np.int32(line.evaluations), entries=None)


def _joined(leaves: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(to_host(leaf)) for leaf in leaves], dtype=np.float64)


def _makes_stairs(site: Site) -> bool:
    if site.name == "convert_element_type":
        return is_inexact(site.eqn.invars[0].aval) and not is_inexact(site.eqn.outvars[0].aval)
    return site.name in STEP_FUNCTIONS or (site.name == "rem" and is_inexact(site.eqn.outvars[0].aval))


class _Differences:
    """Compares a gradient with finite differences of the loss. Use it with 64-bit types switched on."""

    def __init__(self, problem: DerivativeProblem, iterations: Any, gradient: np.ndarray) -> None:
        self.gradient, self.evaluations, self._limits = gradient, 0, problem.limits
        # A fine step stays on one stair of a quantiser, and only coarse ones show the slope that it hides.
        self._fine_steps = () if any(map(_makes_stairs, all_sites(problem.value.jaxpr))) else _FINE_STEPS
        self._outputs: Any = outputs_after_step(problem, problem.value, iterations, problem.values)
        self._centre = self._losses([0.0], np.zeros_like(gradient))[0]

    def _losses(self, steps: Sequence[float] | np.ndarray, direction: Any) -> np.ndarray:
        self.evaluations += len(steps)
        return np.array([self._outputs(np.asarray(step), direction)[0] for step in steps])

    def agreement(self, direction: np.ndarray) -> _Agreement:
        """Raises _Unclear unless the two agree along a direction."""
        terms = self.gradient * direction
        analytic, size = terms.sum(), np.linalg.norm(terms)
        allowed = harmless_share(self._limits) * (size + abs(analytic))
        for step in self._fine_steps:
            both_ways = np.array([step, -step])
            slopes = (self._losses(both_ways, direction) - self._centre)[:, 0] / both_ways
            # A loss whose rounding hides the slope must not pass because it didn't change.
            rounding = self._limits.precision * abs(self._centre[0]) / step
            if np.abs(slopes - analytic).sum() + rounding <= allowed < math.inf:
                return _Agreement(analytic, slopes.mean(), allowed)

        values = self._losses(np.concatenate([STEPS, -STEPS]), direction)
        found = slope_from_values(values, self._centre, self._limits.precision, np)
        slope, uncertainty = float(found.slope[0]), float(found.uncertainty[0])
        is_settled = uncertainty <= RTOL * max(size, abs(analytic)) + RESOLUTION * found.size[0]
        agrees = abs(slope - analytic) <= allowed + 4 * uncertainty < math.inf
        if not (agrees and is_settled and np.isfinite(self._centre[0])) or found.kink[0] or found.jump[0]:
            raise _Unclear
        return _Agreement(analytic, slope, allowed + 8 * uncertainty)


def _try_directions(problem: DerivativeProblem, line: _Differences) -> _Agreement:
    """Move all entries, then the leaves that add little to the slope, and then such entries. Gives the first result."""
    random, starts, counts = np.random.default_rng(0), problem.bounds[:-1], np.diff(problem.bounds)
    sizes = np.nan_to_num(np.abs(_joined(problem.leaves_of(problem.values))), posinf=0)
    typical = np.add.reduceat(sizes, starts) / counts
    typical = np.repeat(np.where(typical > 0, typical, 1), counts)
    sizes = np.where(sizes > 0, sizes, typical)
    uphill = np.where(line.gradient == 0, random.choice([-1, 1], sizes.size), np.sign(line.gradient))

    def along(steps: np.ndarray, signs: np.ndarray | None = None) -> _Agreement:
        signs = random.choice([-1, 1], steps.size) if signs is None else signs
        return line.agreement(signs * steps * random.uniform(0.5, 1, steps.size))

    first = along(sizes, uphill)
    along(sizes)
    allowed = along(np.maximum(sizes, typical)).allowed

    terms = np.abs(line.gradient) * sizes / 2
    shows_above = SMALLEST_ERROR * np.add.reduceat(terms, starts)  # the gap that such an error would make, by leaf
    hidden = shows_above <= allowed
    while hidden.any():
        moved = np.repeat(hidden, counts)
        still_hidden = hidden & (shows_above <= along(sizes * moved, uphill).allowed)
        if np.array_equal(still_hidden, hidden):  # their values are nearly 0, so they get a last try with steps of 1
            along(np.maximum(np.maximum(sizes, typical), 1) * moved, uphill)
            break
        hidden = still_hidden

    if problem.size <= MAX_SIZE_FOR_SMALL_ENTRIES:
        for bound in SHARE_BOUNDS[1:-1]:
            if (is_small := terms < bound * terms.max()).any():
                along(sizes * is_small, uphill)
    return first
