"""Whether a trial is right at the failing input. This picks the reference, since the failing step may have none."""

from collections.abc import Sequence

import numpy as np

from ..._replay.run import Run
from ..._report.enums import Phase
from ..._report.evidence.nonfinite import MadeByOperation
from ..._report.evidence.proof import FixVerdict, Judgement
from ..nonfinite.culprit import Culprit, locate
from ..nonfinite.reproduce import NotReproduced
from .hidden_rounding import is_outside_by_rounding, lost_epsilon
from .reference import Reference
from .trials import FixAttempt

NEGLIGIBLE_LOSS = 1e-4  # a loss below this may be all rounding, so its changes are measured against this instead


def evaluate_trial(run: Run, reference: Reference, attempts: Sequence[FixAttempt], after: Run) -> Judgement:
    """Tell whether `after`, the finite run that some attempts have made of the failing `run`, is right."""
    culprit = attempts[0].culprit
    if run.replay.subject.wrt and not after.replay.gradient:
        return Judgement(FixVerdict.UNCONFIRMED if reference.has_value else FixVerdict.MASKS)
    if (moved := change_of_loss(run, after)) > reference.tolerance:
        is_identity = all(candidate.is_identity for _, candidate in attempts)
        is_right = is_identity and after.replay.gradient and reference.equals(after)
        return Judgement(FixVerdict.OTHER_LOSS if is_right else FixVerdict.WRONG, moved)
    if lost_epsilon(run, culprit.expression):  # the reference lacks the epsilon too, but the edited program may have it
        if lost_epsilon(after, culprit.expression):
            return Judgement(FixVerdict.UNCONFIRMED)
        return Reference(reference.programs, after).compare(after)

    judgement = reference.compare(after) if reference.has_value else Judgement(FixVerdict.MASKS)
    if judgement.result in (FixVerdict.MASKS, FixVerdict.UNCONFIRMED) and judgement.basis is None:
        judgement = _by_another_reference(run, reference, attempts, after, judgement)
    may_be_surrogate = judgement.result.is_proven and _is_in_custom_rule(run, culprit)
    if may_be_surrogate and reference.by_differences(after).result is FixVerdict.WRONG:
        return Judgement(FixVerdict.NOT_THE_SLOPE)
    return judgement


def change_of_loss(run: Run, after: Run) -> float:
    """The relative change of a loss that was finite, which no patch may move. For any other loss it is 0."""
    if run.loss is None or after.loss is None or not np.isfinite(run.loss):
        return 0.0
    return abs(after.loss - run.loss) / max(abs(run.loss), NEGLIGIBLE_LOSS)


def _by_another_reference(
    run: Run, reference: Reference, attempts: Sequence[FixAttempt], after: Run, otherwise: Judgement
) -> Judgement:
    """For a step that, as it is written, has no value in 64 bits either."""
    # `log(1 + exp(1000))` has none. But its stable form is the same function, and so is its own reference.
    own = Reference(reference.programs, after)
    guesses = [culprit for culprit, candidate in attempts if not candidate.is_identity]
    if not guesses:
        return own.compare(after) if own.has_value else Judgement(FixVerdict.UNCONFIRMED)
    if all(culprit.site and is_outside_by_rounding(run, culprit.site) for culprit in guesses):
        judgement = own.by_differences(after)
        return judgement if judgement.result.is_proven else Judgement(FixVerdict.UNCONFIRMED)
    if otherwise.result is not FixVerdict.MASKS:
        return otherwise
    # The bad value may also only ever be multiplied by 0, as in `p * log(p)` or by a mask.
    other = own if all(map(is_undefined, guesses)) else reference.with_zero_products()
    if other is None or not other.has_value:
        return otherwise
    judgement = other.compare(after)
    return Judgement(FixVerdict.NO_VALUE) if judgement.result.is_proven else judgement


def try_to_locate(run: Run) -> Culprit | None:
    try:
        return locate(run)
    except NotReproduced:
        return None


def spares_the_value(run: Run, culprit: Culprit) -> bool:
    """Whether only the derivative is spoiled, which is all that `stabilize` can repair."""
    origin = culprit.evidence.origin
    if isinstance(origin, MadeByOperation) and (origin.phase == Phase.BACKWARD or origin.in_slope or origin.masked_by):
        return True
    return not run.bad_values


def is_undefined(culprit: Culprit) -> bool:
    """Whether the failing operation is like 0 / 0 or inf - inf, and didn't get there by an overflow or by rounding."""
    origin = culprit.evidence.origin
    if not isinstance(origin, MadeByOperation) or origin.overflowed or culprit.evidence.root or origin.infinite_input:
        return False
    operands = [complex(value) for value in origin.step.values]
    return len(operands) == 2 and bool(np.isnan(origin.value)) and all(x == 0 or np.isinf(x) for x in operands)


def _is_in_custom_rule(run: Run, culprit: Culprit) -> bool:
    """Whether the user's line has no part in the value, and so belongs to a custom derivative."""
    return run.replay.gradient and not any(run.replay.primal_nodes_of(culprit.expression))
