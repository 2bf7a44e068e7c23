"""Which reference a changed step is held to. Mostly it is the failing step's own, but that may have none."""

from collections.abc import Sequence

import numpy as np

from ..._replay.run import Run
from ..._report.evidence import Made
from ..._report.evidence.proof import Judgement, Result
from ..._report.kinds import Phase
from ..nonfinite.culprit import Culprit
from .blind_spots import is_outside_by_rounding, lost_epsilon
from .reference import Reference
from .trials import Attempt

NEGLIGIBLE_LOSS = 1e-4  # a loss below this may be all rounding, so its changes are measured against this instead


class Judge:
    """For one failing run. A call judges the finite run that some attempts have given."""

    def __init__(self, run: Run, reference: Reference) -> None:
        self._run, self.reference = run, reference

    def __call__(self, attempts: Sequence[Attempt], after: Run) -> Judgement:
        reference, culprit = self.reference, attempts[0].culprit
        if self._run.replay.subject.wrt and not after.replay.gradient:
            return Judgement(Result.UNCONFIRMED if reference.has_value else Result.MASKS)
        if (moved := self._change_of_loss(after)) > reference.tolerance:
            is_identity = all(candidate.is_identity for _, candidate in attempts)
            is_right = is_identity and after.replay.gradient and reference.equals(after)
            return Judgement(Result.OTHER_LOSS if is_right else Result.WRONG, moved)
        if lost_epsilon(self._run, culprit.expression):  # only the edited program has it, if any does
            if lost_epsilon(after, culprit.expression):
                return Judgement(Result.UNCONFIRMED)
            return Reference(reference.programs, after).judge(after)

        judgement = reference.judge(after) if reference.has_value else Judgement(Result.MASKS)
        if judgement.result in (Result.MASKS, Result.UNCONFIRMED) and judgement.basis is None:
            judgement = self._without_reference(attempts, after, judgement)
        may_be_surrogate = judgement.result.is_proven and _is_in_rule(self._run, culprit)
        if may_be_surrogate and reference.by_differences(after).result is Result.WRONG:
            return Judgement(Result.NOT_THE_SLOPE)
        return judgement

    def _change_of_loss(self, after: Run) -> float:
        """Relative, and 0 unless the loss was finite. No patch may change that."""
        old, new = self._run.loss, after.loss
        if old is None or new is None or not np.isfinite(old):
            return 0.0
        return abs(new - old) / max(abs(old), NEGLIGIBLE_LOSS)

    def _without_reference(self, attempts: Sequence[Attempt], after: Run, otherwise: Judgement) -> Judgement:
        """For a step that has no value in 64 bits, as it is written.

        `log(1 + exp(1000))` has none, and its stable form is the same function, so that is its own reference.
        """
        guesses = [culprit for culprit, candidate in attempts if not candidate.is_identity]
        own = Reference(self.reference.programs, after)
        if not guesses:
            return own.judge(after) if own.has_value else Judgement(Result.UNCONFIRMED)
        if all(culprit.site and is_outside_by_rounding(self._run, culprit.site) for culprit in guesses):
            judgement = own.by_differences(after)
            return judgement if judgement.result.is_proven else Judgement(Result.UNCONFIRMED)
        if otherwise.result is not Result.MASKS:
            return otherwise
        # The bad value may also only ever be multiplied by 0, as in `p * log(p)` or by a mask.
        reference = own if all(map(is_undefined, guesses)) else self.reference.with_zero_products()
        if reference is None or not reference.has_value:
            return otherwise
        judgement = reference.judge(after)
        return Judgement(Result.NO_VALUE) if judgement.result.is_proven else judgement


def spares_the_value(run: Run, culprit: Culprit) -> bool:
    """Whether only the derivative is spoiled, which is all that `stabilize` can mend."""
    origin = culprit.evidence.origin
    if isinstance(origin, Made) and (origin.phase == Phase.BACKWARD or origin.in_slope or origin.masked_by):
        return True
    return not run.bad_values


def _operands(culprit: Culprit) -> Sequence[complex]:
    origin = culprit.evidence.origin
    return [complex(value) for value in origin.step.values] if isinstance(origin, Made) else []


def is_undefined(culprit: Culprit) -> bool:
    """Whether it is 0 / 0 or inf - inf: a form that has no value, and not one that is out of range."""
    origin = culprit.evidence.origin
    if not isinstance(origin, Made) or origin.overflowed or culprit.evidence.root or origin.infinite_input:
        return False
    operands = _operands(culprit)
    return len(operands) == 2 and bool(np.isnan(origin.value)) and all(x == 0 or np.isinf(x) for x in operands)


def _is_in_rule(run: Run, culprit: Culprit) -> bool:
    """Whether the user's line has no part in the value, and so belongs to a custom derivative."""
    return run.replay.gradient and not any(run.replay.primal_nodes_of(culprit.expression))
