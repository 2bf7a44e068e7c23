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
from .summary import error

_WORSE = 10  # the candidate is at fault only if it is this many times further off than the reference


def explain_lost_digits(agreement: Agreement, stages: Stages) -> bool:
    """Add a finding if rounding spoils some result of the candidate alone. Returns whether it does."""
    reference, candidate = agreement.reference, agreement.candidate
    program, results = candidate.program, agreement.with_digits
    errors, allowed = np.zeros(len(candidate.names)), np.full(len(candidate.names), np.inf)
    for i in results:
        errors[i], theirs = agreement.errors[i]
        allowed[i] = max(_WORSE * theirs, least_allowed_error(program))
    if np.any(errors > allowed):
        allowed = np.maximum(allowed, allowed_errors(program, error))
    spoiled = sorted(np.flatnonzero(errors > allowed).tolist(), key=lambda i: -errors[i])
    if not spoiled:
        return False

    def result_gap(i: int) -> ResultGap:
        values = (program.own[i].scalar, candidate.exact[i].scalar) if program.own[i].values.size == 1 else None
        return ResultGap(candidate.names[i], float(errors[i]), values, is_count=not candidate.exact[i].is_float)

    evidence = LosesDigits(
        results=list(map(result_gap, spoiled)),
        reference_error=agreement.errors[spoiled[0]][1],
        culprits=Unlocated.UNFINISHED,
        is_narrower=candidate.rounding > reference.rounding,
    )
    update = stages.add(evidence)
    with stages.attempt(Stage.ROUNDING):
        results = [i for i in results if candidate.exact[i].is_float or i in spoiled]
        switched = SwitchedRounding(program.opened, OwnRounding(), [program.positions[i] for i in results])
        measured = GradientErrors(switched, candidate.rounding)
        measured.allowed = np.array([allowed[i] * candidate.exact[i].is_float for i in results])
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
