"""Two programs with one formula: whether rounding spoils the candidate and not the reference, and on which line."""

import dataclasses

import numpy as np

from .._diagnose.precision.arithmetic import OwnRounding
from .._diagnose.precision.blame import MAX_LINES, culprits_of, worst_among
from .._diagnose.precision.errors import GradientErrors
from .._diagnose.precision.mechanism import how_digits_are_lost
from .._diagnose.precision.search import Ranking, by_line, fewest_lines
from .._diagnose.stages import Stage, Stages
from .._replay.switched import SwitchedRounding
from .._report.evidence.compare import LosesDigits, ResultGap
from .._report.evidence.precision import Unlocated
from .agreement import Agreement
from .rounding import allowed_errors, least_allowed_error

_WORSE = 10  # the candidate is at fault only if it is this many times further off than the reference


def explain_lost_digits(agreement: Agreement, stages: Stages) -> bool:
    """Add a finding if rounding spoils some result of the candidate alone. Returns whether it does."""
    reference, candidate = agreement.reference, agreement.candidate
    program, errors = candidate.program, candidate.errors
    results = [i for i in agreement.with_digits if candidate.exact[i].is_float]
    allowed = np.full(len(errors), np.inf)
    for i in results:
        allowed[i] = max(_WORSE * reference.errors[agreement.theirs[i]], least_allowed_error(program))
    if np.any(errors > allowed):
        allowed = np.maximum(allowed, allowed_errors(program))
    spoiled = sorted(np.flatnonzero(errors > allowed).tolist(), key=lambda i: -errors[i])
    if not spoiled:
        return False

    def result_gap(i: int) -> ResultGap:
        values = (program.own[i].scalar, candidate.exact[i].scalar) if program.own[i].values.size == 1 else None
        return ResultGap(candidate.names[i], float(errors[i]), values)

    evidence = LosesDigits(
        results=list(map(result_gap, spoiled)),
        reference_error=float(reference.errors[agreement.theirs[spoiled[0]]]),
        culprits=Unlocated.UNFINISHED,
        is_narrower=candidate.rounding > reference.rounding,
    )
    update = stages.add(evidence)
    with stages.attempt(Stage.ROUNDING):
        switched = SwitchedRounding(program.opened, OwnRounding(), [program.positions[i] for i in results])
        measured = GradientErrors(switched, candidate.rounding)
        measured.allowed = allowed[results]
        with_all = measured.with_only(switched.sites)
        ranking = Ranking(by_line(switched.sites), worst_among(measured, with_all > measured.allowed))
        if measured.are_healthy(with_all):
            update(dataclasses.replace(evidence, culprits=Unlocated.COMPILER))
        elif cure := fewest_lines(measured, ranking, MAX_LINES):
            how = how_digits_are_lost(switched, cure.lines[0], ranking.measure)
            culprits = culprits_of(measured, ranking, cure, how)
            culprits = dataclasses.replace(culprits, in_derivative=(how.cancels or how.rounds).transposed)
            update(dataclasses.replace(evidence, culprits=culprits))
        else:
            update(dataclasses.replace(evidence, culprits=Unlocated.SPREAD))
    return True
