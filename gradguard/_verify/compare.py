"""The comparisons themselves. All of this runs on the device, in 64 bits, on one vector that holds every input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.derivative import substituted
from .._program.widen import wide
from .differences import EVALUATIONS, Estimate, estimate
from .problem import Problem, Wide
from .result import Code, LeafCheck

RTOL = 1e-4
SOLVER_RTOL = 5e-3
DIRECTIONS = 3

Array = jax.Array


class Probe(NamedTuple):
    """Both slopes along one direction, with an entry for each row of the Jacobian that is compared."""

    analytic: Array
    undistorted: Array
    terms: Array  # the size of what was summed to give the slope
    estimate: Estimate
    finished: Array  # whether the derivatives' loops ended


def _vector(arrays: Sequence[Any]) -> Array:
    return jnp.concatenate([jnp.ravel(wide(x)) for x in arrays])


def _pick(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def worst(checks: LeafCheck) -> Array:
    """The position of the worst of a batch of comparisons."""
    return jnp.argmax(jnp.where(checks.code == jnp.max(checks.code), jnp.nan_to_num(checks.error, nan=2.0), -1))


class Comparison:
    """A problem at one point. With `every_row` each output is compared; otherwise two random mixtures of them."""

    def __init__(self, problem: Problem, values: Sequence[Any], iterations: Array, every_row: bool, seed: int) -> None:
        self.problem, self.values, self.iterations = problem, values, iterations
        self.seed = seed
        leaves = [wide(values[i]) for i in problem.indices]
        self.x = _vector(leaves)
        self._outputs = jax.jit(self._evaluate)
        outputs = self._outputs(self.x)
        self.has_value = jnp.all(jnp.isfinite(outputs))
        self.rows = None if every_row or problem.out_size == 1 else self._mixtures(outputs)
        self.centre = self._mix(outputs)

        # Steps in proportion to each entry keep its sign, and suit any units. Broad steps see tiny entries too.
        typical = _vector([jnp.full(x.shape, self._typical(x)) for x in leaves])
        size = jnp.where(jnp.isfinite(self.x), jnp.abs(self.x), 0)
        self.own = 2 ** jnp.floor(jnp.log2(jnp.where(size > 0, size, typical)))
        self.broad = jnp.maximum(self.own, 2 ** jnp.floor(jnp.log2(typical)))
        self.slope, gradient = self._analytic(problem.derivative)
        self.undistorted = self._analytic(problem.undistorted)[0] if problem.undistorted else self.slope
        self.signs = self._signs(0) if gradient is None else jnp.where(gradient[0] < 0, -1.0, 1.0)
        self.total = self.slope(self.own * self._signs(1))[1]

    def _evaluate(self, x: Array) -> Array:
        """The outputs at a point. Where a loop runs away they are NaN, so the step is dropped as outside the domain."""
        problem = self.problem
        outs, finished = problem.value(self.iterations, *substituted(self.values, problem.indices, problem.leaves(x)))
        return jnp.where(finished, _vector(outs), jnp.nan)

    @staticmethod
    def _typical(x: Array) -> Array:
        mean = jnp.sum(jnp.where(jnp.isfinite(x), jnp.abs(x), 0)) / max(x.size, 1)
        return jnp.where(mean > 0, mean, 1.0)

    def _signs(self, stream: int) -> Array:
        return jnp.where(self._uniform(stream, self.x.shape) < 0.5, 1.0, -1.0)

    def _uniform(self, stream: int, shape: tuple[int, ...]) -> Array:
        """Numbers from 0 to 1, by the SplitMix64 hash. `jax.random` would take longer to compile than all the rest."""
        start = np.random.default_rng([self.seed, stream]).integers(2**63, dtype=np.uint64)
        z = start + jnp.arange(np.prod(shape), dtype=jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ (z >> shift)) * np.uint64(factor)
        return ((z >> 11).astype(jnp.float64) * 2.0**-53).reshape(shape)

    def _mixtures(self, outputs: Array) -> Array:
        scale = _vector([jnp.full(y.shape, self._typical(y)) for y in self.problem.outputs(outputs)])
        return (self._uniform(4, (2, outputs.size)) - 0.5) / scale

    def _mix(self, outputs: Array) -> Array:
        return outputs if self.rows is None else self.rows @ outputs

    def _analytic(self, derivative: Wide) -> tuple[Callable[[Array], tuple[Array, Array, Array]], Array | None]:
        """A function of a direction and, in reverse mode, the Jacobian.

        The function gives the slopes, the size of their terms, and whether the derivative's loops ended.
        """
        problem = self.problem
        if problem.forward:

            def push(direction: Array) -> tuple[Array, Array, Array]:
                tangents, finished = derivative(self.iterations, *self.values, *problem.leaves(direction))
                tangent = _vector(tangents)
                terms = jnp.abs(tangent) if self.rows is None else jnp.abs(self.rows) @ jnp.abs(tangent)
                return self._mix(tangent), terms, finished

            return jax.jit(push), None

        def pull(i: Array) -> tuple[Array, Array]:
            row = (jnp.arange(problem.out_size) == i).astype(jnp.float64) if self.rows is None else self.rows[i]
            cotangents, finished = derivative(self.iterations, *self.values, *problem.outputs(row))
            return _vector(cotangents), finished

        jacobian, finished = lax.map(pull, jnp.arange(self.centre.size))

        def apply(direction: Array) -> tuple[Array, Array, Array]:
            terms = jnp.where(direction == 0, 0, jacobian * direction)
            return jnp.sum(terms, axis=1), jnp.linalg.norm(terms, axis=1), finished.all()

        return apply, jacobian

    def probe(self, direction: Array) -> Probe:
        along = lambda step: self._mix(self._outputs(self.x + step * direction))
        analytic, terms, finished = self.slope(direction)
        undistorted, _, also_finished = self.undistorted(direction)
        found = estimate(along, self.centre, self.problem.precision)
        return Probe(analytic, undistorted, terms, found, finished & also_finished)

    def judge(self, probe: Probe, index: Any = -1, unit: Any = 1.0) -> LeafCheck:
        """A verdict for each row. The slopes are given for a step of `1 / unit` along the probe's direction."""
        problem, found = self.problem, probe.estimate
        scale = jnp.maximum(probe.terms, jnp.maximum(jnp.abs(probe.analytic), jnp.abs(found.slope)))
        rtol = max(RTOL, problem.slack)
        tolerance = rtol * scale + problem.slack * jnp.nan_to_num(self.total, posinf=0)
        gap, allowed = jnp.abs(probe.analytic - found.slope), tolerance + 4 * found.uncertainty
        resolution = 1e-2 * scale + 1e3 * problem.precision * found.size if problem.limit else 1e-9 * found.size
        settled = found.uncertainty <= tolerance + resolution
        differs = gap > allowed
        outcomes = [
            (~self.has_value | ~probe.finished, Code.NO_VALUE),
            (~jnp.isfinite(probe.analytic), Code.NONFINITE),
            (found.jump, Code.JUMP),
            (jnp.isinf(found.uncertainty), Code.EDGE),
            (jnp.abs(found.kink) > tolerance, Code.KINK),
            (~differs & settled, Code.RIGHT),
            (differs & (jnp.abs(probe.undistorted - found.slope) <= allowed + tolerance), Code.DELIBERATE),
            (~differs | (~settled & (gap < 30 * found.uncertainty)), Code.NOISY),
            (bool(problem.deliberate) and problem.undistorted is None, Code.STOPPED),
            (problem.solver & (gap <= SOLVER_RTOL * jnp.maximum(scale, self.total)), Code.SOLVER),
        ]
        code = jnp.full(gap.shape, int(Code.WRONG), jnp.int32)
        for holds, outcome in reversed(outcomes):
            code = jnp.where(holds, jnp.int32(outcome), code)
        both = jnp.abs(probe.analytic) + jnp.abs(found.slope)
        both = jnp.where(code == Code.RIGHT, jnp.maximum(both, allowed / rtol), both)
        error = jnp.where(gap == 0, 0, gap / both)
        position = jnp.full(gap.shape, index, jnp.int32)
        return LeafCheck(code, error, position, probe.analytic / unit, found.slope / unit, found.uncertainty / unit)

    def _excess(self, probe: Probe) -> Array:
        """Above 1 where the slopes differ by more than can be explained. Far stricter than a verdict."""
        found = probe.estimate
        explained = 8 * found.uncertainty + (self.problem.slack + 1e-8) * (probe.terms + jnp.abs(probe.analytic))
        gap = jnp.abs(probe.analytic - found.slope) + jnp.abs(found.kink)
        return jnp.nan_to_num(jnp.where(gap == 0, 0, gap / explained))

    def element(self, i: Array) -> LeafCheck:
        """Every row's verdict for input `i`, from the better of a ladder at its own scale and one at 1 or above."""
        units = jnp.stack([self.own[i], jnp.maximum(self.broad[i], 1.0)])
        basis = (jnp.arange(self.x.size) == i).astype(jnp.float64)
        both = lax.map(lambda unit: self.judge(self.probe(basis * unit), i, unit), units)
        own, broad = _pick(both, 0), _pick(both, 1)
        agrees = jnp.abs(broad.numeric - own.numeric) <= 4 * own.uncertainty
        better = agrees & (broad.uncertainty < own.uncertainty) & (own.code < Code.KINK)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), broad, own)

    def _narrow(self, direction: Array, bounds: Array) -> tuple[LeafCheck, Array]:
        """One leaf's verdict. If its slopes differ, bisection finds the element that adds most to the gap."""
        positions = jnp.arange(self.x.size)

        def gaps(probe: Probe) -> Array:
            return jnp.stack([probe.analytic - probe.estimate.slope, probe.estimate.kink])

        def halve(state: Any) -> Any:
            count, lo, hi, gap, whole = state
            middle = jnp.where(count == 0, hi, (lo + hi) // 2)
            probe = self.probe(jnp.where((lo <= positions) & (positions < middle), direction, 0))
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
        blank = Probe(zeros, zeros, zeros, Estimate(zeros, zeros, zeros, zeros > 0, zeros), jnp.bool_(True))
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

    def sample(self, narrow: bool) -> tuple[LeafCheck, Array]:
        """A verdict for each leaf, and the number of evaluations. Leaves are looked at singly only on suspicion.

        Without `narrow` that part isn't even compiled, and a suspicion shows as 0 evaluations.
        """
        sizes = 0.5 + self._uniform(5, (DIRECTIONS, self.x.size)) / 2
        directions = sizes * jnp.stack([self.own * self.signs, self.own * self._signs(2), self.broad * self._signs(3)])
        probes = lax.map(self.probe, directions)
        checks, excess = jax.vmap(self.judge)(probes), jax.vmap(self._excess)(probes)
        # Broad steps may leave the domain, so they count only if they show a gap.
        counts = (jnp.arange(DIRECTIONS) < DIRECTIONS - 1)[:, None] | (excess > 1)
        trouble = jnp.where(counts, jnp.minimum(excess, 1e30) + 2.0 * (checks.code != Code.RIGHT), 0).max(axis=1)
        bounds = jnp.asarray(np.stack([self.problem.bounds[:-1], self.problem.bounds[1:]], axis=1))
        spent = 1 + DIRECTIONS * EVALUATIONS

        def each_leaf() -> tuple[LeafCheck, Array]:
            found, costs = lax.map(lambda b: self._narrow(directions[jnp.argmax(trouble)], b), bounds)
            return found, (spent + jnp.sum(costs)).astype(jnp.int32)

        def all_agree() -> tuple[LeafCheck, Array]:
            first = _pick(checks, 0)
            return jax.tree.map(lambda x: jnp.full(len(bounds), x), _pick(first, worst(first))), jnp.int32(spent)

        suspicious = jnp.max(trouble) > 1
        if narrow:
            return lax.cond(suspicious, each_leaf, all_agree)
        return all_agree()[0], jnp.where(suspicious, 0, spent)
