"""Judging a patch by an excerpt. Only a pass counts: whatever else the excerpt shows, the whole step decides.

The inputs of an excerpt are drawn freely, also where the rest of the step could never make them. So it may refute a
patch that is right.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...._jaxpr.finiteness import INF, worst
from ...._replay.float64_run import Float64Run
from ...._replay.run import Run
from ...._report.evidence.nonfinite import MadeByOperation
from ...._report.evidence.proof import FixVerdict, Judgement, TruthBasis
from ...nonfinite.culprit import Culprit
from ..evaluate import change_of_loss, evaluate_trial, spares_the_value, try_to_locate
from ..hidden_rounding import lost_epsilon
from ..output_errors import OutputErrors, tolerance_of
from ..reference import Float64Programs, Reference
from ..regressions import TriedPatch, check_for_regressions
from ..trials import FixAttempt
from .cut import StepExcerpt, excerpt_of, needs_few_inputs
from .failing_rows import on_failing_rows
from .kinks import has_steady_cotangents
from .programs import run_of


class ExcerptTrial:
    """An excerpt that fails without a patch, and is finite with it."""

    def __init__(
        self, before: Run, after: Run, culprit: Culprit, attempts: Sequence[FixAttempt], excerpt: StepExcerpt
    ) -> None:
        self._excerpt = excerpt
        self._before, self._after, self._culprit = before, after, culprit
        self._attempts = [FixAttempt(culprit, candidate) for _, candidate in attempts]
        self._programs = Float64Programs()

    @staticmethod
    def of(run: Run, after: Run, attempts: Sequence[FixAttempt]) -> "ExcerptTrial | None":
        """The excerpt for `after`, the finite run that some attempts have made of `run`, if there is a useful one."""
        old, new = run.replay.subject, after.replay.subject
        if not after.replay.is_large or new is old:
            return None
        expressions = {each for culprit, _ in attempts if (each := culprit.expression)}
        if (excerpt := excerpt_of(old, new, expressions)) is None:
            return None
        old, new = excerpt.before, excerpt.after
        patched = run_of(new)
        if patched.bad_values:  # an infinity that the rest of the step copes with, such as that of a mask, is no fault
            watched = {i: min(worst(patched.stored_output(i)), INF) for i in new.watched}
            old, new = (dataclasses.replace(each, watched=watched) for each in (old, new))
            patched = run_of(new)
        failing = run_of(old)
        if patched.bad or not failing.bad:
            return None
        failing, patched = on_failing_rows(failing, patched, _guilty_rows(attempts[0].culprit))
        culprit = try_to_locate(failing)
        if culprit is None or culprit.expression not in expressions:
            return None
        return ExcerptTrial(failing, patched, culprit, attempts, excerpt)

    def at_the_failing_input(self, wide: Float64Run, after: Run) -> Judgement | None:
        """A proof for the step, if the excerpt gives one.

        Args:
            wide: The failing step.
            after: The patched one.
        """
        run = wide.run
        # A step that is finite in 64 bits needs just one such run, which also shows overflows that leave no NaN.
        if wide.is_healthy or lost_epsilon(self._before, self._culprit.expression):
            return None
        if run.replay.subject.wrt and not after.replay.gradient:
            return None
        # An infinite slope that meets a cotangent of 0 can have any limit, so a convention for that proves nothing.
        judgement = self._judgement
        if judgement.result not in (FixVerdict.RIGHT, FixVerdict.KINK) or not self.stands_for(judgement):
            return None
        if judgement.basis is TruthBasis.SAME_POINT and wide.is_possible:
            return None
        return judgement._replace(is_of_excerpt=True) if _keeps_what_was_finite(run, after) else None

    def stands_for(self, judgement: Judgement) -> bool:
        """Whether the excerpt shows the same at the failing input as a step that is judged so."""
        own = self._judgement.result
        if own is FixVerdict.KINK:  # the step is smooth even so if it masks the kink, or never moves its operand
            return judgement.result in (own, FixVerdict.RIGHT) and self._has_steady_cotangents
        return own is judgement.result

    @cached_property
    def _judgement(self) -> Judgement:
        culprit = self._culprit
        sites, spares_value = [culprit.site] if culprit.site else [], spares_the_value(self._before, culprit)
        reference = Reference(self._programs, self._before, sites, spares_value)
        return evaluate_trial(self._before, reference, self._attempts, self._after)

    @cached_property
    def _has_steady_cotangents(self) -> bool:
        return has_steady_cotangents(self._excerpt)

    def at_other_inputs(self, judgement: Judgement) -> Judgement:
        """The first regression, or else `judgement`."""
        patch = TriedPatch.of(self._attempts)
        return check_for_regressions(
            self._before, self._after, patch, judgement, self._programs, needs_few_inputs(self._before)
        )


def _guilty_rows(culprit: Culprit) -> dict[int, int]:
    """The failing entry's position along each axis of its array, by that axis's length."""
    origin = culprit.evidence.origin
    if culprit.site is None or not isinstance(origin, MadeByOperation):
        return {}
    shape = getattr(culprit.site.eqn.outvars[0].aval, "shape", ())
    return {length: i for length, i in zip(shape, origin.element) if i < length}


def _keeps_what_was_finite(run: Run, after: Run) -> bool:
    """Whether the whole step's outputs and gradients are as before, wherever they were finite."""
    measure = OutputErrors(run, after)
    with np.errstate(all="ignore"):
        moved = max(change_of_loss(run, after), measure.change_of_finite_values(len(measure.before)))
    return moved <= tolerance_of(run)
