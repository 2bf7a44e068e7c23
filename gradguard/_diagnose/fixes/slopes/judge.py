"""Whether an edit mends a gradient, and breaks nothing at other inputs.

A gradient that an edit changes must be the true slope, and the loss must stay. The report names each exception.
A straight-through estimator has no truth to be compared with. A formula that loses its clip is compared with the
program without that clip. A parameter that is moved off a tie moves the loss a little. And taking out a `stop_gradient`
may leave a small error.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ...._delivery.deadline import check_deadline
from ...._jaxpr.graph import Graph
from ...._jaxpr.interpreter import Choose, no_rule
from ...._jaxpr.sites import SEALED
from ...._replay.replay import expression_of
from ...._replay.run import Run
from ...._replay.sharded import HostArrays, in_parts
from ...._report.evidence.proof import FixVerdict, Judgement, Regression, TruthBasis
from ...._report.evidence.slopes import SlopeChange
from ..excerpt.cut import as_loss, excerpt_of, needs_few_inputs
from ..excerpt.programs import run_of
from ..other_inputs import InputGenerator, InputRegion, NewInputs
from ..output_errors import ROUNDINGS, TOLERANCE, coarsest_eps, tolerance_of
from ..reference import Float64Programs
from ..regressions import counterparts, is_costly, run_at
from ..source.running import EditedCode
from .differences import STEPS, Differences, Slope, affordable, has_many_parameters
from .repair import Repair, SlopeFault

MAX_GROUPS = 6  # of leaves that get a direction of their own, so that a small one can't hide behind a large one
IMPROVEMENT = 10  # a repair divides the error by at least this
SLACK = 3  # times the tolerance, at a random input, which may be badly conditioned
# Taking out a `stop_gradient` adds a term that is exact. So this many times the tolerance may be left for other causes.
OTHER_CAUSES = 5
SAME = 1e-5  # two results are the same within this, since XLA may fuse an edited program in another way
SAME_FORMULA = 1e-4  # for a loss that is computed in another way
LOOSEST = 1 / 16  # bfloat16's tolerance. That of a program with float8 in it would excuse anything
NEAR_ZERO = 1e-2  # of the step's loss. A smaller one, at another input, may be mostly rounding


class Judge:
    """Judges the repairs of one fault. `run` is the step as it is, with its gradient."""

    def __init__(self, run: Run, fault: SlopeFault) -> None:
        self._run, self._fault = run, fault
        self._blamed = [i for i, name in enumerate(fault.subject.leaves) if name in fault.found.leaves]
        self._tolerance, self._wide = min(tolerance_of(run), LOOSEST), Float64Programs()
        self._same_formula = min(max(SAME_FORMULA, ROUNDINGS * coarsest_eps(run)), LOOSEST)
        self._differences = functools.cache(lambda intended: Differences(run, intended))
        self._truth = functools.cache(self._slopes_that_show_the_fault)

    @np.errstate(all="ignore")
    def __call__(self, repair: Repair, after: Run) -> Judgement | None:
        """The verdict on the run with a repair. None if that doesn't mend the gradient at this input."""
        is_surrogate = repair.change is SlopeChange.STRAIGHT_THROUGH
        if after.bad or not self._keeps_the_loss(repair, self._run, after):
            return None
        judgement = self._as_surrogate(after) if is_surrogate else self._as_true_slope(repair, after)
        if (
            judgement
            and not self._passes_on_an_excerpt(repair, after)
            and (regression := self._regression(repair, after))
        ):
            return Judgement(FixVerdict.BREAKS_OTHERS, regression=regression)
        return judgement

    @np.errstate(all="ignore")
    def share_needed(self, probe: Run) -> float | None:
        """How many times the change that `probe` makes would give the true slopes, if any number would."""
        _, slopes = self._truth(no_rule)
        old, new = self._run.gradients, probe.gradients
        missing = np.array([(slope.true - slope.given_by(old)) / slope.size(old) for slope in slopes])
        added = np.array([(slope.given_by(new) - slope.given_by(old)) / slope.size(old) for slope in slopes])
        share = float(added @ missing / (added @ added))  # by least squares
        fits = np.linalg.norm(missing - share * added) < np.linalg.norm(missing) / IMPROVEMENT
        return share if fits else None

    def _slopes_that_show_the_fault(self, intended: Choose) -> tuple[float, list[Slope]]:
        """A step, and the slopes with it for the leaves at fault. There are none if the gradient fits them all."""
        differences, gradients = self._differences(intended), self._run.gradients
        subject = self._fault.subject
        groups = _split(affordable(subject, self._blamed), 2 if has_many_parameters(subject) else MAX_GROUPS)
        for step in STEPS:
            slopes = list(differences.slopes(differences.inputs_of(self._run), groups * 2, step))
            if any(slope.refutes(gradients) for slope in slopes):
                return step, slopes
        return STEPS[0], []

    def _as_surrogate(self, after: Run) -> Judgement | None:
        gradients = after.gradients
        return Judgement(FixVerdict.SURROGATE) if all(gradients[i].any() for i in self._blamed) else None

    def _as_true_slope(self, repair: Repair, after: Run) -> Judgement | None:
        (step, slopes), old, new = self._truth(repair.intended), self._run.gradients, after.gradients
        if not slopes:
            return None
        tolerance = self._tolerance * (OTHER_CAUSES if repair.removes_a_stop else 1)
        allowed = min(tolerance, max(slope.error(old) for slope in slopes) / IMPROVEMENT)
        if not all(slope.error(new) <= allowed and slope.doubt(new) <= self._tolerance for slope in slopes):
            return None
        # Another leaf may be wrong for another reason, or on purpose. But if it changes, it has to be right.
        if others := [i for i in changed_leaves(self._run, after) if i not in self._blamed]:
            differences = self._differences(repair.intended)
            groups = _split(affordable(self._fault.subject, others), 2)
            slopes = [*slopes, *differences.slopes(differences.inputs_of(self._run), groups, step)]
        error = float(np.max([slope.error(new) for slope in slopes]))
        return Judgement(FixVerdict.RIGHT, error, TruthBasis.DIFFERENCES) if error <= tolerance else None

    def _keeps_the_loss(self, repair: Repair, old: Run, new: Run) -> bool:
        assert old.loss is not None and new.loss is not None
        if repair.change is SlopeChange.STRAIGHT_THROUGH:
            return abs(new.loss - old.loss) <= SAME * abs(old.loss)
        share = TOLERANCE if repair.change is SlopeChange.OFF_THE_TIE else self._same_formula
        allowed = share * max(abs(old.loss), NEAR_ZERO * abs(self._run.loss or 0))
        if abs(new.loss - old.loss) <= allowed:
            return True
        # The old loss may be that of a wrong rule, or of an overflow. Where 64 bits overflow too, nothing is known.
        differences = self._differences(repair.intended)
        exact = differences.value(differences.inputs_of(old))
        return not abs(new.loss - exact) > allowed + abs(old.loss - exact) / IMPROVEMENT

    def _keeps_the_dtype(self, after: Run) -> bool:
        return len({run.replay.graph.avals[run.replay.graph.outputs[0]].dtype for run in (self._run, after)}) == 1

    def _passes_on_an_excerpt(self, repair: Repair, after: Run) -> bool:
        """For a large step: whether the operations around the edit show no regression at other inputs."""
        fault = self._fault
        if not self._run.replay.is_large or repair.intended is not no_rule or not self._keeps_the_dtype(after):
            return False
        expressions = {expression for node in fault.nodes if (expression := expression_of(node.site))}
        # JAX runs a derivative rule only as it differentiates, so that has to happen under the edits too.
        with EditedCode(fault.sources, repair.tried_as or repair.edits) as edited:
            excerpt = excerpt_of(fault.subject, fault.subject.traced_again(edited.adopt), expressions)
            if excerpt is None or not excerpt.before.wrt:
                return False
            old, new = as_loss(excerpt.before), as_loss(excerpt.after)
            patched = run_of(new)
        found = dataclasses.replace(fault.found, leaves=old.leaves)
        original = run_of(old)
        judge = Judge(original, SlopeFault(found, old, Graph(old.traced.jaxpr, SEALED), fault.sources))
        # If the edit does nothing there, the excerpt has missed what it is for.
        return (
            not patched.bad
            and bool(changed_leaves(original, patched))
            and not judge._regression(repair, patched, needs_few_inputs(original))
        )

    def _regression(self, repair: Repair, after: Run, few: bool = False) -> Regression | None:
        if not self._keeps_the_dtype(after):
            return Regression.DTYPE
        positions = counterparts(self._run.replay, after.replay)
        for region, arrays in self._other_inputs(repair, list(positions), few):
            check_deadline()
            old, new = run_at(self._run, arrays), run_at(after, {positions[i]: x for i, x in arrays.items()})
            if old is None or new is None or old.bad:
                continue
            if new.bad:
                return Regression.NEW_FAULT
            # An offset gives the value of a point nearby, however steep the function is there. That it is near
            # enough shows in the slope, which must still be that at the tie.
            if repair.change is not SlopeChange.OFF_THE_TIE and not self._keeps_the_loss(repair, old, new):
                return Regression.HEALTHY
            is_by_construction = repair.removes_a_stop or repair.change is SlopeChange.STRAIGHT_THROUGH
            if not is_by_construction and not self._is_right(repair, old, new, region):
                return Regression.OTHER_INPUT
        return None

    def _is_right(self, repair: Repair, old: Run, new: Run, region: InputRegion) -> bool:
        """Whether what a repair changes at another input is the true slope there, as far as differences can tell."""
        if not (changed := changed_leaves(old, new)):
            return True
        differences, (step, _) = self._differences(repair.intended), self._truth(repair.intended)
        (slope,) = differences.slopes(differences.inputs_of(old), [affordable(self._fault.subject, changed)], step)

        def is_refuted(gradients: Sequence[np.ndarray]) -> bool:
            return slope.refutes(gradients, SLACK * self._tolerance)

        if not is_refuted(new.gradients):
            return True
        if not is_refuted(old.gradients):
            return False
        if region is InputRegion.OUTSIDE:  # a rule may clip its slope out there, and did so before
            return True
        wide = self._wide.of(new).outputs  # rounding may spoil a formula that is right
        return wide is not None and not is_refuted(HostArrays(list(wide.values()))[-len(new.gradients) :])

    def _other_inputs(
        self, repair: Repair, positions: Sequence[int], few: bool
    ) -> Iterator[tuple[InputRegion, NewInputs]]:
        replay = self._run.replay
        parameters = [len(replay.constants) + i for i in replay.subject.wrt]
        values, names = {i: replay.values[i] for i in positions}, {i: replay.input_name(i) or "" for i in positions}
        yield from InputGenerator(values, names, self._feeding, parameters).all(few or is_costly(replay))
        if repair.change in (SlopeChange.NO_RULE, SlopeChange.BYPASS):  # a rule is often there for this very point
            yield InputRegion.OUTSIDE, {i: np.broadcast_to(0.0, np.shape(values[i])) for i in parameters}

    @cached_property
    def _feeding(self) -> dict[int, np.ndarray | bool]:
        """The inputs that the guilty operation depends on. For a branch, those that its condition does."""
        graph, nodes = self._fault.graph, self._fault.nodes
        conditions = [node.ins[0] for node in nodes if node.name == "select_n"]
        upstream = graph.upstream(conditions or [slot for node in nodes for slot in node.ins])
        first = len(self._run.replay.constants)
        return {first + i: True for i, slot in enumerate(graph.inputs) if slot in upstream}


def changed_leaves(old: Run, new: Run, share: float = SAME) -> list[int]:
    """The positions of the gradients that differ between two runs, by over this share of their largest entry."""

    def differ(first: Any, second: Any) -> bool:
        largest = [(np.abs(a - b).max(initial=0), np.abs(a).max(initial=0)) for a, b in in_parts(first, second)]
        gap, size = np.max(largest, axis=0)
        return bool(gap > share * size)

    return [i for i, pair in enumerate(zip(old.stored_gradients, new.stored_gradients)) if differ(*pair)]


def _split(leaves: Sequence[int], count: int) -> list[Sequence[int]]:
    return [leaves[start::count] for start in range(min(count, len(leaves)))]
