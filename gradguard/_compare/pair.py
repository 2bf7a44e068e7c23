"""Comparing two programs: first their formulas, in 64 bits, and if those agree, their rounding."""

import dataclasses
import linecache
import math
from collections.abc import Callable, Sequence

from .._diagnose.stages import Stage, Stages
from .._report import Frame, Outcome, OutcomeStatus
from .._report.evidence.compare import FormulasDiffer, NotComparable, Obstacle, SourceText
from .._report.messages.compare import formulas_note, rounding_note
from .agreement import Agreement
from .locate import PartingSearch
from .lost_digits import explain_lost_digits
from .side import LiveSide

FORMULAS, ROUNDING = "same formula", "same digits"  # the names of the two checks
_CONTEXT = 12  # lines of source on each side of a line that is shown


def compare_programs(measure: Callable[[], Agreement | None], stages: Stages) -> None:
    """Add what a comparison finds to a report, and the outcomes of its two checks."""
    checks = {name: Outcome(name, OutcomeStatus.SKIPPED, "it was not reached") for name in (FORMULAS, ROUNDING)}
    stages.report.checks += checks.values()
    stages.finite_is_known = True
    agreement = None
    with stages.attempt(Stage.FORMULAS):
        agreement = measure()
    if agreement:
        _judge(agreement, checks, stages)


def _judge(agreement: Agreement, checks: dict[str, Outcome], stages: Stages) -> None:
    def conclude(name: str, passed: bool, note: str) -> None:
        checks[name].status, checks[name].note = OutcomeStatus.PASSED if passed else OutcomeStatus.FAILED, note

    if structure := agreement.structure():
        stages.add(structure)
        conclude(FORMULAS, False, "the results have other shapes or parts")
    if agreement.differing:
        conclude(FORMULAS, False, formulas_note(agreement.describe(agreement.differing)[0], agrees=False))
        _explain_difference(agreement, stages)
        if not agreement.is_invisible:
            checks[ROUNDING].note = "the formulas differ"
            return
    elif obstacle := _obstacle(agreement):
        if not structure:
            stages.add(obstacle)
            checks[FORMULAS].note = checks[ROUNDING].note = "the results can't be compared"
        return
    elif not structure:
        worst = max(agreement.describe(agreement.with_digits), key=lambda each: each.gap)
        conclude(FORMULAS, True, formulas_note(worst, agrees=True))

    if not agreement.theirs:
        return
    with stages.attempt(Stage.OWN_DTYPES):
        is_spoiled = explain_lost_digits(agreement, stages)
        worst = max(agreement.with_digits, key=lambda i: (sum(agreement.errors[i]), agreement.errors[i]))
        name, (own, other) = agreement.candidate.names[worst], agreement.errors[worst]
        conclude(ROUNDING, not is_spoiled, rounding_note(name, own, other))
        if not is_spoiled and math.isinf(own):  # the reference is no better, so there are no digits to compare
            checks[ROUNDING].status = OutcomeStatus.SKIPPED
            stages.add(NotComparable(Obstacle.OUT_OF_RANGE, [name]))


def _obstacle(agreement: Agreement) -> NotComparable | None:
    """Why results that show no gap prove nothing, if they don't."""
    candidate = agreement.candidate
    if not agreement.theirs:
        return NotComparable(Obstacle.NO_RESULT)
    if nans := [candidate.names[i] for i in agreement.theirs if candidate.exact[i].has_nan]:
        return NotComparable(Obstacle.NAN, nans)
    if undecided := agreement.undecided:
        return NotComparable(Obstacle.SENSITIVE, [candidate.names[i] for i in undecided])
    return None


def _explain_difference(agreement: Agreement, stages: Stages) -> None:
    program = agreement.candidate.program
    evidence = FormulasDiffer(
        results=agreement.describe(agreement.differing),
        only_gradients=all(map(program.is_gradient, agreement.differing)),
        is_invisible=agreement.is_invisible,
    )
    update = stages.add(evidence)
    with stages.attempt(Stage.OWN_DTYPES):
        update(evidence := dataclasses.replace(evidence, is_only_in_64_bits=agreement.is_only_in_64_bits))
    with stages.attempt(Stage.PARTING):
        search = PartingSearch(agreement)
        parting = search.find()
        sources = sources_around(parting.counterpart.frames, parting.place.frames) if parting else {}
        update(evidence := dataclasses.replace(evidence, factor=search.factor, parting=parting, sources=sources))
        if chart := search.chart():
            stages.report.charts.append(chart)
        if parting and parting.is_random and (held := _with_draws_held(agreement)):
            update(dataclasses.replace(evidence, agree_with_draws_held=not held.differing))
            if held.differing:
                _explain_difference(held, stages)


def _with_draws_held(agreement: Agreement) -> Agreement | None:
    """The comparison if every random draw gives one number, which shows whether anything else differs."""
    sides = agreement.reference, agreement.candidate
    programs = [side.program.with_draws_held() for side in sides if isinstance(side, LiveSide)]
    if len(programs) < 2 or not programs[0] or not programs[1]:
        return None
    held = Agreement(LiveSide(programs[0]), LiveSide(programs[1]))
    return None if _obstacle(held) else held


def sources_around(reference: Sequence[Frame], candidate: Sequence[Frame]) -> dict[str, SourceText]:
    """The source around the innermost frame of each side, to show side by side."""
    stacks = {"reference": reference, "candidate": candidate}
    return {side: text for side, frames in stacks.items() if (text := _source_around(frames))}


def _source_around(frames: Sequence[Frame]) -> SourceText | None:
    """The lines around the innermost frame, if its file still has that line. A stored reference's may have changed."""
    if not frames or not frames[0].source:
        return None
    file, line = frames[0].file, frames[0].line
    lines = [text.rstrip() for text in linecache.getlines(file)]
    if lines[line - 1 : line] != [frames[0].source]:
        return SourceText(file, line, [frames[0].source])
    first = max(line - _CONTEXT, 1)
    return SourceText(file, first, lines[first - 1 : line + _CONTEXT])
