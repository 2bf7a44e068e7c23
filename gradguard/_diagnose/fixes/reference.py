"""The truth about a failing step, to judge a fix by. A finite gradient that is wrong is worse than a NaN.

In 64 bits the step is             The truth is then
finite                             that run: the fault is one of rounding or of range
finite just beside the point       the limit, if both sides agree or there is only one. If they differ it is a
                                   kink, and any slope between them is a convention
finite there only in its value     the singular point is in the data or the structure, as a body's distance to
                                   itself is. Nothing moves it, so its slope counts as 0
not finite even in its value       there is none, and a change that gives one only masks the fault
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import worst
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import ELEMENTWISE, Site
from ..._repair.limit_rule import SHRINKING, Trend
from ..._repair.strong_zeros import strong_zeros
from ..._replay.float64_run import Float64Run
from ..._replay.meshes import FlatFunction
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._report.evidence.proof import Basis, Judgement, Result
from .measure import Block, FlatOutputs, Measure, as_reals, tolerance_of
from .nearby import NearbyPoints

# A step that is finite in 64 bits may be so by luck: the inputs' own rounding has put it this far from a kink.
ONE_ROUNDING = 1e-7
# The slope of `x / (x.std() + 1e-8)` looks like a pole until the step is well below that epsilon.
INSIDE_AN_EPSILON = 1e-12
DIRECTIONS = 3  # for finite differences; an error would have to be at right angles to all of them


Rewrite = Callable[[core.Jaxpr], FlatFunction]


class WidePrograms:
    """The 64-bit runs of one diagnosis. Each program is widened once, at however many inputs it then runs."""

    def __init__(self, *known: Float64Run) -> None:
        self._first = {(id(wide.run.replay.jaxpr), wide.rewrite): wide for wide in known}

    def of(self, run: Run, rewrite: Rewrite | None = None) -> Float64Run:
        first = self._first.setdefault((id(run.replay.jaxpr), rewrite), Float64Run(run, rewrite))
        return first if first.run is run else first.on(run)


class Reference:
    """For one failing run.

    Args:
        sites: The operations that fail in it.
        spares_value: Only a derivative fails, even if that is inside the function, as in a whole train step.
        rewrite: Changes the program before it is widened.
    """

    def __init__(
        self,
        programs: WidePrograms,
        run: Run,
        sites: Sequence[Site] = (),
        spares_value: bool = False,
        rewrite: Rewrite | None = None,
    ) -> None:
        self.programs, self._sites, self._spares_value = programs, sites, spares_value
        self._given, self.tolerance = programs.of(run, rewrite), tolerance_of(run)
        self._values = range(len(run.replay.subject.watched))
        self._known_lines: dict[Float64Run, list[NearbyPoints]] = {}

    @cached_property
    def has_value(self) -> bool:
        """Whether the function has a value in 64 bits, here or nearby. If they can't be run, it may."""
        if self._spares_value or not self._given.is_possible or self._given.is_healthy:
            return True
        return any(nearby.is_finite(self._values) for nearby in self._lines(self._given))

    @property
    def is_at_a_jump(self) -> bool:
        """Whether a finite value is far from those nearby, as where a mask flips. Then so may its slope be."""
        own, nearby = list((self._given.outputs or {}).values()), self._lines(self._given)[0]
        for side, i in itertools.product(nearby.near, self._values if own else ()):
            value = as_reals(own[i])
            if np.any(np.abs(side[i] - value) > self.tolerance * np.abs(value) + np.sqrt(nearby.step)):
                return True
        return False

    @property
    def is_out_of_range(self) -> bool:
        """Whether the true result is too large for its dtype, so that no edit can help.

        A cast can make a value float32, but a gradient has the dtype of its parameter.
        """
        if not self._given.is_healthy:
            return False
        replay = self._given.run.replay
        for i, truth in (self._given.outputs or {}).items():
            limit = float(jnp.finfo(replay.graph.avals[replay.graph.outputs[i]].dtype).max)
            if i < replay.output_count:
                limit = max(limit, float(np.finfo(np.float32).max))
            if np.abs(truth).max(initial=0, where=np.isfinite(truth)) > limit:
                return True
        return False

    def judge(self, after: Run) -> Judgement:
        """Compare a changed run, which is finite, with the truth. Call it only if the function `has_value`."""
        if not self._given.is_possible:
            return Judgement(Result.UNCONFIRMED)
        wide = self.with_gradient if after.replay.gradient else self._given
        if not wide.is_possible:
            return Judgement(Result.UNCONFIRMED)
        with np.errstate(all="ignore"):
            measure = Measure(wide.run, after)
            if (moved := measure.change_of_finite_values()) > self.tolerance:
                return Judgement(Result.WRONG, moved)
            if wide.is_healthy:
                return self._by_same_point(wide, measure)
            return self._by_neighbours(wide, measure)

    def equals(self, after: Run) -> bool:
        """Whether a changed run with a gradient gives what 64 bits give at this very point."""
        wide = self.with_gradient
        with np.errstate(all="ignore"):
            return wide.is_healthy and self._by_same_point(wide, Measure(wide.run, after)).result is Result.RIGHT

    def free_memory(self) -> None:
        """Forget the runs at nearby points, which take many times the memory of the step's gradient."""
        self._known_lines.clear()

    def with_zero_products(self) -> "Reference | None":
        """That of the function in which 0 times inf or NaN is 0 in its values too, if that has a value."""
        run = self._given.run
        outputs = self.programs.of(run, _STRONG_PRODUCTS).outputs
        if outputs is None or any(worst(outputs[i]) > allowed for i, allowed in run.replay.subject.watched.items()):
            return None
        return Reference(self.programs, run, self._sites, self._spares_value, _STRONG_EVERYWHERE)

    def by_differences(self, after: Run) -> Judgement:
        """Compare a gradient with the slope of the loss alone. One that a custom rule makes up is not that."""
        with np.errstate(all="ignore"):
            wide = self.with_gradient
            return self._by_differences(wide, Measure(wide.run, after))

    @cached_property
    def with_gradient(self) -> Float64Run:
        run = self._given.run
        if run.replay.gradient or not run.replay.subject.wrt:
            return self._given
        return self.programs.of(Run(Replay(run.replay.subject, gradient=True), run.compiled), self._given.rewrite)

    def _failing_nodes(self, graph: Graph) -> list[Node]:
        paths = {site.path for site in self._sites}
        return [node for node in graph.nodes if node.site.path in paths]

    @cached_property
    def _bystanders(self) -> set[int]:
        """Those of the function's own outputs that the fault doesn't reach. Their rounding says nothing about a fix.

        Some are nothing but rounding, as Adam's moments for a bias before a normalization are. A loss is never one: an
        overflow that spoils its gradient can leave it finite and wrong, as in `tanh(log(cosh(x)) / 50)`.
        """
        run = self._given.run
        graph = run.replay.graph
        reached = graph.downstream(slot for node in self._failing_nodes(graph) for slot in node.outs)
        if not reached or run.replay.subject.wrt:
            return set()
        watched = enumerate(run.replay.subject.watched)
        return {place for place, i in watched if i not in run.bad and graph.outputs[i] not in reached}

    def _by_same_point(self, wide: Float64Run, measure: Measure) -> Judgement:
        truth = [as_reals(output) for output in (wide.outputs or {}).values()]
        error = measure.error_from(lambda block: block.found if block.output in self._bystanders else block.of(truth))
        if error <= self.tolerance:
            return Judgement(Result.RIGHT, error, Basis.SAME_POINT)
        if self._spares_value:
            nearby = NearbyPoints(wide, self._parameters(wide), step=ONE_ROUNDING)
            if nearby.is_finite(range(len(truth))) and (found := self._by_limit(nearby, measure)).result is Result.KINK:
                return found
        return Judgement(Result.WRONG, error, Basis.SAME_POINT)

    def _by_neighbours(self, wide: Float64Run, measure: Measure) -> Judgement:
        unknown = [i for i, bad in enumerate(measure.were_bad) if i not in self._values or bad.any()]
        for nearby in self._lines_for_gradient(wide):
            if nearby.is_finite(unknown):
                return self._by_limit(nearby, measure)
        return self._by_differences(wide, measure)

    def _lines_for_gradient(self, wide: Float64Run) -> Iterator[NearbyPoints]:
        """Beside the point, what is still singular is structural. A strong zero is right for that, and only for that.

        It doesn't cancel a slope that is undefined, as at a tie of eigenvalues. Those in sums of products cost several
        times as much as the others, and are seldom needed.
        """
        programs = [wide] if any(_ops.of_primitive(site.name).repair for site in self._sites) else self._strong
        moves_data = not self._spares_value and not self._lines(self._given)[0].is_finite(self._values)
        return (self._lines(program)[moves_data] for program in programs)

    @cached_property
    def _strong(self) -> list[Float64Run]:
        return [self.programs.of(self.with_gradient.run, each) for each in (_STRONG_ELEMENTWISE, strong_zeros)]

    def _lines(self, wide: Float64Run) -> list[NearbyPoints]:
        """Through the parameters, and then through the data too."""
        if wide not in self._known_lines:
            floats = [i for i, value in enumerate(wide.run.replay.values) if is_inexact(value)]
            self._known_lines[wide] = [
                NearbyPoints(wide, self._parameters(wide)),
                NearbyPoints(wide, floats, moves_zeros=False),
            ]
        return self._known_lines[wide]

    def _parameters(self, wide: Float64Run) -> list[int]:
        """Where nothing is differentiated, they are the inputs that reach the fault and are like a bad output."""
        replay, run = wide.run.replay, wide.run
        if replay.subject.wrt:
            return [len(replay.constants) + i for i in replay.subject.wrt]
        graph = replay.graph
        reaching = graph.upstream(slot for node in self._failing_nodes(graph) for slot in node.ins)
        shapes = {run.output(i).shape for i in run.bad}
        inputs = [(i, graph.avals[slot]) for i, slot in enumerate(graph.inputs) if slot in reaching]
        return [i for i, aval in inputs if is_inexact(aval) and (aval.shape in shapes or not self._spares_value)]

    def _by_limit(self, nearby: NearbyPoints, measure: Measure) -> Judgement:
        if not self._spares_value and not self._values_have_limit(nearby, measure):
            return Judgement(Result.MASKS, basis=Basis.LIMIT)

        def compare(block: Block) -> tuple[np.ndarray, list[np.ndarray]]:
            near = self._sides(nearby.near, block)
            return near.size, [near.found - near.centre, near.width]

        error, width = measure.errors(compare)
        if max(error, width) <= self.tolerance:
            return Judgement(Result.RIGHT, error, Basis.LIMIT)
        return self._by_trend(nearby, measure)

    def _by_trend(self, nearby: NearbyPoints, measure: Measure) -> Judgement:
        """The sides differ, or the limit isn't reached yet. Further points show which way each entry is going."""

        def compare(block: Block) -> tuple[np.ndarray, list[np.ndarray]]:
            near, far = self._sides(nearby.near, block), self._sides(nearby.far, block)
            is_slope = self._spares_value or block.output not in self._values
            distance = Trend(near.distance, far.distance)
            diverges = is_slope & block.were_bad & distance.grows
            gap = np.where(distance.converges | diverges, 0, near.outside)
            pole = np.where(diverges, near.distance, 0)
            kink = np.where(Trend(near.width, far.width).converges | np.isnan(far.width), 0, near.width)
            return near.size, [gap, pole, kink]

        error, pole, kink = measure.errors(compare)
        if error > self.tolerance:
            if nearby.step > INSIDE_AN_EPSILON and _grows(nearby):
                return self._by_limit(dataclasses.replace(nearby, step=INSIDE_AN_EPSILON), measure)
            return Judgement(Result.WRONG, error, Basis.LIMIT)
        if pole > self.tolerance:
            return Judgement(Result.STEEP, error, Basis.LIMIT)
        return Judgement(Result.KINK if kink > self.tolerance else Result.RIGHT, error, Basis.LIMIT)

    def _sides(self, samples: tuple[FlatOutputs, FlatOutputs], block: Block) -> "_Sides":
        """Of the function's own outputs, what was finite is known better than any limit."""
        sides = _Sides(block.found, *map(block.of, samples))
        return sides.only(block.were_bad) if block.output in self._values else sides

    def _values_have_limit(self, nearby: NearbyPoints, measure: Measure) -> bool:
        """A quotient of two small numbers can be the same on both sides of one line, and another on the next."""
        other = dataclasses.replace(nearby, seed=nearby.seed + 1).at(nearby.step)
        for i in self._values:
            bad = measure.were_bad[i]
            samples = np.stack([nearby.near[0][i][bad], nearby.near[1][i][bad], other[i][bad]])
            low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
            is_small = np.fmax.reduce(np.abs(samples)) < np.sqrt(nearby.step)  # a limit of 0 has no relative error
            if np.any((high - low > self.tolerance * np.maximum(abs(low), abs(high))) & ~is_small):
                return False
        return True

    def _by_differences(self, wide: Float64Run, measure: Measure) -> Judgement:
        subject = wide.run.replay.subject
        if not (subject.wrt and subject.is_loss and wide.run.replay.gradient and wide.outputs):
            return Judgement(Result.UNCONFIRMED)
        weight = float(np.mean(subject.cotangents[0])) if subject.cotangents else 1.0  # pyright: ignore[reportArgumentType, reportCallIssue]
        parameters, loss = self._parameters(wide), as_reals(next(iter(wide.outputs.values()))).sum()
        gradients = dict(zip(parameters, measure.found[measure.values :]))
        spoiled = [i for i, bad in zip(parameters, measure.were_bad[measure.values :]) if bad.any()] or parameters
        error = bend = 0.0
        for seed in range(DIRECTIONS):
            nearby = NearbyPoints(wide, spoiled, seed=seed, both_signs=True)
            ahead, behind = (weight * (side[0].sum() - loss) / nearby.step for side in nearby.near)
            # JAX's gradient for a complex input is the conjugate of the direction in which the loss grows.
            terms = (gradients[i] * as_reals(np.conj(nearby.direction(i))) for i in spoiled)
            sums, norms = zip(*((term.sum(), np.linalg.norm(term)) for term in terms))
            slope = (ahead - behind) / 2
            if not np.isfinite(slope):
                return Judgement(Result.UNCONFIRMED)
            size = max(abs(slope), math.hypot(*norms), abs(ahead), np.finfo(float).tiny)
            error, bend = max(error, abs(sum(sums) - slope) / size), max(bend, abs(ahead + behind) / size)
        if error > self.tolerance:
            return Judgement(Result.WRONG, error, Basis.DIFFERENCES)
        return Judgement(Result.KINK if bend > self.tolerance else Result.RIGHT, error, Basis.DIFFERENCES)


_STRONG_PRODUCTS = functools.partial(strong_zeros, applies_to=lambda site: site.name == "mul")
_STRONG_EVERYWHERE = functools.partial(strong_zeros, applies_to=lambda site: True)
_STRONG_ELEMENTWISE = functools.partial(
    strong_zeros, applies_to=lambda site: site.transposed and site.name in ELEMENTWISE
)


def _grows(nearby: NearbyPoints) -> bool:
    """Whether some output gets much larger as the point is neared."""
    norms = zip(map(np.linalg.norm, nearby.near[0]), map(np.linalg.norm, nearby.far[0]))
    return any(far < SHRINKING * near for near, far in norms)


class _Sides:
    """One output on the two sides of the point, beside what a changed run `found`. One side may stand for both."""

    def __init__(self, found: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        first, second = (np.where(np.isfinite(side) | (side == found), side, np.nan) for side in (first, second))
        infinite = np.isinf(found) & ((first == found) | (second == found))  # and allowed to be
        self.found, self.low, self.high = (
            np.where(infinite, 0, x) for x in (found, np.fmin(first, second), np.fmax(first, second))
        )

    def only(self, entries: np.ndarray) -> "_Sides":
        """The other entries count as right."""
        return _Sides(self.found, np.where(entries, self.low, self.found), np.where(entries, self.high, self.found))

    @property
    def centre(self) -> np.ndarray:
        return (self.low + self.high) / 2

    @cached_property
    def width(self) -> np.ndarray:
        return self.high - self.low

    @property
    def size(self) -> np.ndarray:
        return np.where(np.abs(self.low) > np.abs(self.high), self.low, self.high)

    @property
    def outside(self) -> np.ndarray:
        """How far each entry is from lying between the sides."""
        return np.abs(self.found - np.clip(self.found, self.low, self.high))

    @cached_property
    def distance(self) -> np.ndarray:
        """To the side that is further from it."""
        return np.maximum(np.abs(self.low - self.found), np.abs(self.high - self.found))
