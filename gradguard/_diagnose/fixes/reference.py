"""The truth about a failing step, to compare a fix with. A finite gradient that is wrong is worse than a NaN.

| In 64 bits the step is | The truth is then |
|---|---|
| finite | that run, since the fault is one of rounding or of range |
| finite just beside the point | the limit. If the sides differ, any slope between them is a convention for the kink |
| finite there only in its value | the slope with strong zeros, or else finite differences of the loss |
| not finite even in its value | nothing. A change that gives a number only masks the fault |
"""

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
from ..._repair.strong_zeros import strong_zeros
from ..._replay.float64_room import Float64Room
from ..._replay.float64_run import Float64Run
from ..._replay.meshes import FlatFunction
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._replay.sharded import in_parts
from ..._report.evidence.proof import FixVerdict, Judgement, TruthBasis
from .inner_derivatives import line_for_inner_derivative
from .limit_check import compare_with_limit
from .nearby import NearbyPoints
from .output_errors import OutputErrors, as_reals, flat_outputs, tolerance_of

# A step that is finite in 64 bits may be so by luck: the inputs' own rounding has put it this far from a kink.
ONE_ROUNDING = 1e-7
DIRECTIONS = 3  # for finite differences; an error would have to be at right angles to all of them


Rewrite = Callable[[core.Jaxpr], FlatFunction]


class Float64Programs:
    """The 64-bit runs of one diagnosis. Each program is widened once, at however many inputs it then runs."""

    def __init__(self, *known: Float64Run) -> None:
        self._first = {(id(wide.run.replay.jaxpr), wide.rewrite): wide for wide in known}
        self._room = known[0].room if known else Float64Room()

    def of(self, run: Run, rewrite: Rewrite | None = None) -> Float64Run:
        first = self._first.setdefault((id(run.replay.jaxpr), rewrite), Float64Run(run, rewrite, room=self._room))
        return first if first.run is run else first.on(run)


class Reference:
    """The truth about one failing run. Its 64-bit runs are made when they are first needed.

    Args:
        sites: The operations that fail in it.
        spares_value: Only a derivative fails, even if that is inside the function, as in a whole train step.
        rewrite: Changes the program before it is widened.
        allows_slope_zero: Where the step's own derivative is singular whatever the parameters are, the convention
            passes as well as the limit.
    """

    def __init__(
        self,
        programs: Float64Programs,
        run: Run,
        sites: Sequence[Site] = (),
        spares_value: bool = False,
        rewrite: Rewrite | None = None,
        allows_slope_zero: bool = False,
    ) -> None:
        self._allows_slope_zero = allows_slope_zero
        self.programs, self._sites, self._spares_value = programs, sites, spares_value
        self._given, self.tolerance = programs.of(run, rewrite), tolerance_of(run)
        self._values = range(len(run.replay.subject.watched))
        self._known_lines: dict[Float64Run, list[NearbyPoints]] = {}

    @cached_property
    def has_value(self) -> bool:
        """Whether the function has a value in 64 bits, here or nearby. True if it can't be run in 64 bits."""
        if self._spares_value or not self._given.is_possible or self._given.is_healthy:
            return True
        return any(nearby.is_finite(self._values) for nearby in self._lines(self._given))

    @property
    def is_at_a_jump(self) -> bool:
        """Whether the value jumps at this point, as where a mask flips. The slopes nearby then say nothing about it."""
        own, nearby = list((self._given.outputs or {}).values()), self._lines(self._given)[0]
        for side, i in itertools.product(nearby.near, self._values if own else ()):
            value = as_reals(own[i])
            if np.any(np.abs(np.asarray(side[i]) - value) > self.tolerance * np.abs(value) + np.sqrt(nearby.step)):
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
            if any(np.abs(part).max(initial=0, where=np.isfinite(part)) > limit for (part,) in in_parts(truth)):
                return True
        return False

    @np.errstate(all="ignore")
    def compare(self, after: Run) -> Judgement:
        """Compare a changed run, which is finite, with the truth. Call it only if the function `has_value`."""
        if not self._given.is_possible:
            return Judgement(FixVerdict.UNCONFIRMED)
        wide = self.with_gradient if after.replay.gradient else self._given
        if not wide.is_possible:
            return Judgement(FixVerdict.UNCONFIRMED)
        measure = OutputErrors(wide.run, after)
        if (moved := measure.change_of_finite_values(measure.values)) > self.tolerance:
            return Judgement(FixVerdict.WRONG, moved)
        if wide.is_healthy:
            return self._by_same_point(wide, measure)
        if not wide.has_room_for_proof:
            return Judgement(FixVerdict.UNCONFIRMED)
        unknown = [i for i in range(len(measure.found)) if i not in self._values or i in measure.spoiled]
        if self._spares_value and (line := line_for_inner_derivative(wide, self._sites)):
            judgement = Judgement(FixVerdict.UNCONFIRMED)
            if line.is_finite(unknown):
                judgement = compare_with_limit(line, measure, self.tolerance, spares_value=True)
            if judgement.result.is_proven or not self._allows_slope_zero:
                return judgement
        for nearby in self._lines_for_gradient(wide):
            if nearby.is_finite(unknown):
                return compare_with_limit(nearby, measure, self.tolerance, self._spares_value)
        return self._by_differences(wide, measure)

    @np.errstate(all="ignore")
    def equals(self, after: Run) -> bool:
        """Whether a changed run with a gradient gives what 64 bits give at this very point."""
        wide = self.with_gradient
        return wide.is_healthy and self._by_same_point(wide, OutputErrors(wide.run, after)).result is FixVerdict.RIGHT

    def free_memory(self) -> None:
        """Forget the runs at nearby points, which take many times the memory of the step's gradient."""
        self._known_lines.clear()

    def with_zero_products(self) -> "Reference | None":
        """The reference in which `0 * inf` and `0 * nan` are 0 in the values too, if that makes them finite."""
        run = self._given.run
        outputs = self.programs.of(run, _STRONG_PRODUCTS).outputs
        if outputs is None or any(worst(outputs[i]) > allowed for i, allowed in run.replay.subject.watched.items()):
            return None
        return Reference(self.programs, run, self._sites, self._spares_value, _STRONG_EVERYWHERE)

    @np.errstate(all="ignore")
    def by_differences(self, after: Run) -> Judgement:
        """Compare a changed run's gradient with finite differences of the loss, which no custom rule has a say in."""
        return self._by_differences(self.with_gradient, OutputErrors(self.with_gradient.run, after))

    @cached_property
    def with_gradient(self) -> Float64Run:
        """The 64-bit run with a gradient, also if the failing run was replayed without one."""
        run = self._given.run
        if run.replay.gradient or not run.replay.subject.wrt:
            return self._given
        run = Run(Replay(run.replay.subject, gradient=True), run.compiled)
        run.drop_tape()
        return self.programs.of(run, self._given.rewrite)

    def _failing_nodes(self, graph: Graph) -> list[Node]:
        paths = {site.path for site in self._sites}
        return [node for node in graph.nodes if node.site.path in paths]

    @cached_property
    def _unaffected(self) -> set[int]:
        """The outputs that the fault doesn't reach. Their rounding errors don't count against a fix.

        Some are nothing but rounding, as Adam's moments for a bias before a normalization are. A loss always counts: an
        overflow that spoils its gradient can leave it finite and wrong, as in `tanh(log(cosh(x)) / 50)`.
        """
        run = self._given.run
        graph = run.replay.graph
        reached = graph.downstream(slot for node in self._failing_nodes(graph) for slot in node.outs)
        if not reached or run.replay.subject.wrt:
            return set()
        watched = enumerate(run.replay.subject.watched)
        return {place for place, i in watched if i not in run.bad and graph.outputs[i] not in reached}

    def _by_same_point(self, wide: Float64Run, measure: OutputErrors) -> Judgement:
        truth = flat_outputs((wide.outputs or {}).values())
        error = measure.error_from(lambda block: block.found if block.output in self._unaffected else block.of(truth))
        if error <= self.tolerance:
            return Judgement(FixVerdict.RIGHT, error, TruthBasis.SAME_POINT)
        nearby = NearbyPoints(wide, self._parameters(wide), step=ONE_ROUNDING)
        if self._spares_value and wide.has_room_for_proof and nearby.is_finite(range(len(truth))):
            judgement = compare_with_limit(nearby, measure, self.tolerance, spares_value=True)
            if judgement.result is FixVerdict.KINK:
                return judgement
        return Judgement(FixVerdict.WRONG, error, TruthBasis.SAME_POINT)

    def _lines_for_gradient(self, wide: Float64Run) -> Iterator[NearbyPoints]:
        """The lines to take a limit along, to be tried in turn.

        What is still singular beside the point is so at every input, as a body's distance to itself is. Strong zeros
        are right for that, so the lines use them. But they can't cancel an undefined slope, as at tied eigenvalues.
        """
        programs = [wide] if any(_ops.of_primitive(site.name).repair for site in self._sites) else self._strong
        moves_data = not self._spares_value and not self._lines(self._given)[0].is_finite(self._values)
        return (self._lines(program)[moves_data] for program in programs)

    @cached_property
    def _strong(self) -> list[Float64Run]:
        """Strong zeros in matrix products cost several times as much and are seldom needed, so they come second.

        Last comes forward mode, whose tangents are computed among the values and can't be told from them.
        """
        rewrites = [_STRONG_ELEMENTWISE, strong_zeros, *([_STRONG_EVERYWHERE] if self._spares_value else [])]
        return [self.programs.of(self.with_gradient.run, each) for each in rewrites]

    def _lines(self, wide: Float64Run) -> list[NearbyPoints]:
        """Two lines through the inputs. On the first only the parameters move, and on the second the data too."""
        if wide not in self._known_lines:
            floats = [i for i, value in enumerate(wide.run.replay.values) if is_inexact(value)]
            self._known_lines[wide] = [
                NearbyPoints(wide, self._parameters(wide)),
                NearbyPoints(wide, floats, moves_zeros=False),
            ]
        return self._known_lines[wide]

    def _parameters(self, wide: Float64Run) -> list[int]:
        """The positions of the inputs that are differentiated.

        A whole train step has none. There they are the inputs that reach the fault and, if only a derivative fails,
        have the shape of a bad output. For a Jacobian, which has another shape, they are all that reach the fault.
        """
        replay, run = wide.run.replay, wide.run
        if replay.subject.wrt:
            return [len(replay.constants) + i for i in replay.subject.wrt]
        graph = replay.graph
        reaching = graph.upstream(slot for node in self._failing_nodes(graph) for slot in node.ins)
        shapes = {np.shape(run.stored_output(i)) for i in run.bad}
        floats = [i for i, slot in enumerate(graph.inputs) if slot in reaching and is_inexact(graph.avals[slot])]
        updated = [i for i in floats if graph.avals[graph.inputs[i]].shape in shapes]
        return updated if updated and self._spares_value else floats

    def _by_differences(self, wide: Float64Run, measure: OutputErrors) -> Judgement:
        subject = wide.run.replay.subject
        if not (subject.wrt and subject.is_loss and wide.run.replay.gradient and wide.outputs):
            return Judgement(FixVerdict.UNCONFIRMED)
        weight = float(np.mean(subject.cotangents[0])) if subject.cotangents else 1.0  # pyright: ignore[reportArgumentType, reportCallIssue]
        parameters, loss = self._parameters(wide), as_reals(next(iter(wide.outputs.values()))).sum()
        gradients = dict(zip(parameters, measure.found[measure.values :]))
        # Only the leaves whose gradient wasn't finite move, so that the healthy ones can't outweigh them.
        spoiled = [i for place, i in enumerate(parameters, measure.values) if place in measure.spoiled] or parameters
        error = bend = 0.0
        for seed in range(DIRECTIONS):
            nearby = NearbyPoints(wide, spoiled, seed=seed, both_signs=True)
            # The slopes outward on the two sides. They cancel unless there is a kink.
            ahead, behind = (weight * (np.asarray(side[0]).sum() - loss) / nearby.step for side in nearby.near)
            # JAX's gradient for a complex input is the conjugate of the direction in which the loss grows.
            terms = (np.asarray(gradients[i]) * as_reals(np.conj(nearby.direction(i))) for i in spoiled)
            sums, norms = zip(*((term.sum(), np.linalg.norm(term)) for term in terms))
            slope = (ahead - behind) / 2
            if not np.isfinite(slope):
                return Judgement(FixVerdict.UNCONFIRMED)
            size = max(abs(slope), math.hypot(*norms), abs(ahead), np.finfo(float).tiny)
            error, bend = max(error, abs(sum(sums) - slope) / size), max(bend, abs(ahead + behind) / size)
        if error > self.tolerance:
            return Judgement(FixVerdict.WRONG, error, TruthBasis.DIFFERENCES)
        return Judgement(FixVerdict.KINK if bend > self.tolerance else FixVerdict.RIGHT, error, TruthBasis.DIFFERENCES)


_STRONG_PRODUCTS = functools.partial(strong_zeros, applies_to=lambda site: site.name == "mul")
_STRONG_EVERYWHERE = functools.partial(strong_zeros, applies_to=lambda site: True)
_STRONG_ELEMENTWISE = functools.partial(
    strong_zeros, applies_to=lambda site: site.transposed and site.name in ELEMENTWISE
)
