"""Messages for two programs that should agree."""

import math
from collections.abc import Mapping, Sequence

from ..enums import Kind, Phase, Severity
from ..evidence.compare import (
    CommonFactor,
    Counterpart,
    EditKind,
    FormulasDiffer,
    LosesDigits,
    NotComparable,
    Obstacle,
    OtherStructure,
    Parting,
    ResultGap,
    SourceText,
    TriedEdit,
    ValueGap,
)
from ..evidence.precision import Unlocated
from ..finding import Finding, Frame
from ..phrases import at, listed, named
from ..scalars import number, show
from . import precision
from .dispatch import to_finding
from .place import at_place

_FEW_FLIPS = 0.25
MAX_ROWS = 100  # that are stored
_UNLOCATED = {
    Unlocated.UNFINISHED: ("Not located: the search for the line did not finish.", ""),
    Unlocated.SPREAD: (
        "Not located: the error is spread over many lines, so computing a few of them exactly doesn't remove it.",
        "Use a wider dtype throughout.",
    ),
    Unlocated.COMPILER: (
        "Not located: one operation at a time the candidate is accurate, so the error comes from how jit compiles it.",
        "gg.compare(candidate) names the compiler's pass.",
    ),
}


def _share(gap: float) -> str:
    """A relative gap: "12%", "0.031%", "4e-07"."""
    if gap < 0.95e-4:
        return f"{gap:.1g}" if gap else "0"
    return f"{100 * gap:.0f}%" if gap >= 0.1 else f"{100 * gap:.2g}%"


def _two(own: object, right: object) -> tuple[str, str]:
    """Two numbers, with enough digits to tell them apart."""
    digits = next((n for n in range(4, 17) if all(show(own, k) != show(right, k) for k in (n - 1, n))), 17)
    return show(own, digits), show(right, digits)


def formulas_note(worst: ResultGap, agrees: bool) -> str:
    """The outcome of the comparison in 64 bits, in one line."""
    if agrees:
        why = ", which is within what rounded constants, kernels or cancellation can do" if worst.gap > 1e-9 else ""
        return f"in 64 bits the largest relative gap is {_share(worst.gap)}{why}"
    return f"in 64 bits {gap_in_words(worst)}"


def rounding_note(name: str, candidate_error: float, reference_error: float) -> str:
    """The outcome of the comparison in the programs' own dtypes, for the result that rounding moves most."""
    own, other = (
        _share(error) if math.isfinite(error) else "NaN or inf" for error in (candidate_error, reference_error)
    )
    return f"rounding moves {name} by {own} in the candidate, and by {other} in the reference"


def gap_in_words(result: ResultGap) -> str:
    if result.values:
        own, right = _two(*result.values)
        return f"{result.name} is {own} in the candidate and {right} in the reference"
    if result.is_count:
        return f"{result.name} is another in {_share(result.gap)} of its entries"
    if math.isinf(result.gap):
        return f"{result.name} is NaN or infinite in other entries than in the reference"
    return f"{result.name} is off by {_share(result.gap)}"


def _times(found: CommonFactor) -> str:
    """What a value does, to follow its name: "has the opposite sign", "is 4 times too small"."""
    if found.factor == -1:
        return "has the opposite sign"
    if found.factor == 0:
        return "is zero"
    meaning = f" ({found.meaning})" if found.meaning else ""
    if 0 < found.factor < 1 and (1 / found.factor).is_integer():
        return f"is {1 / found.factor:.7g} times{meaning} too small"
    digits = 7 if abs(found.factor - 1) > 1e-5 else 13
    return f"is {found.factor:.{digits}g} times{meaning} the reference's"


def _ranges(indices: Sequence[int]) -> str:
    """Sorted indices as "0, 2 and 5 to 9"."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return listed([str(first) if first == last else f"{first} to {last}" for first, last in runs], most=5)


def _value(value: ValueGap, parting: Parting) -> str:
    here = parting.place.frames[0]
    where = (
        "on this line" if not value.frame or precision.is_same_line(value.frame, here) else f"at {value.frame.place}"
    )
    own, right = _two(value.own, value.right)
    words = f"A value {where} is {own}{at(value.element)}, where the reference has {right}."
    if value.factor:
        return f"{words} All of it {_times(value.factor)}."
    if value.offset is not None:
        return f"{words} Every entry is off by {show(value.offset)}."
    if value.rows:
        axis, rows = value.rows
        return f"{words} It differs only at {'index' if len(rows) == 1 else 'indices'} {_ranges(rows)} of axis {axis}."
    return words


def _edited(edit: TriedEdit, operation: str) -> str:
    """An edit, to follow "With"."""
    it = named(operation)
    match edit.kind:
        case EditKind.CONSTANT:
            new, old = (f"{x:.9g}" for x in (edit.new, edit.old))
            return f"the constant {new} in place of {old} in {it}"
        case EditKind.DROP:
            return f"{it} left out" if operation.isascii() and len(operation) <= 2 else f"a step of {it} left out"
        case EditKind.LINE:
            return "this line left out"
        case EditKind.OPERATOR:
            return f"`{edit.new}` in place of the operator in {it}" if len(operation) > 2 else f"`{edit.new}` for {it}"
        case EditKind.ORDER:
            return f"the operands of {it if len(operation) <= 2 else f'a step inside {it}'} exchanged"
        case EditKind.AXIS:
            return f"two equally long axes exchanged in an operand of {it}"
        case EditKind.CONJUGATE:
            return f"the complex conjugate of the {edit.new} operand of {it}"
        case EditKind.STOP:
            return f"`lax.stop_gradient` around the {edit.new} operand of {it}"
        case EditKind.SHIFT:
            return f"the result of {it} {'larger' if edit.new == 1 else 'smaller'} by 1"
        case EditKind.OVER_SHARDS:
            return f"the result of {it} summed over the shards, as by `lax.psum`"
        case EditKind.VARIABLE:
            assert isinstance(edit.new, Frame)
            expression = edit.new.source[slice(*edit.new.span)] if edit.new.span and edit.new.source else "its value"
            return f"the result of `{expression}` at {edit.new.place} in place of an operand of {it}"
        case EditKind.FACTOR:
            if edit.new == 0:
                return f"no gradient through {it}, or to one of its operands, as under `lax.stop_gradient`"
            return f"the result of {it} multiplied by {edit.new:.7g}"


def _parting(parting: Parting, found: FormulasDiffer, finding: Finding) -> list[str]:
    """The sentences about the place. This also sets the finding's fix."""
    agree = f"{listed(parting.tested_on)} agrees" if len(parting.tested_on) == 1 else "the results agree"
    if len(parting.tested_on) > 1:
        agree = f"{listed(parting.tested_on)} agree"
    words = [_value(parting.value, parting)] if parting.value else []
    if parting.is_random:
        if parting.repeats_draws:
            words.append("The candidate draws the same numbers more than once, where the reference draws new ones.")
        else:
            words.append("The two don't draw with the same keys, shapes and dtypes.")
        if found.agree_with_draws_held is not None:
            outcome = "they agree" if found.agree_with_draws_held else "they still differ: see the next finding"
            words.append(f"With every draw of both programs held at one number, {outcome}.")
        finding.fix = "Derive the keys as the reference does, or compare with the randomness switched off."
    elif parting.edit:
        edited = _edited(parting.edit, parting.place.operation)
        if call := parting.edit.call:
            edited += f", but only in the call at {call.place}"
        if parting.cures > 1:
            words.append(f"An edit of any one of the first {parting.cures} suspects will do, so none is singled out.")
        else:
            words.append(f"A replay confirms this {'call' if call else 'line'}.")
        finding.fix = f"With {edited}, {agree} in 64 bits."
    elif parting.is_substituted:
        words.append(f"With the reference's value put in there, {agree}.")
        if parting.suspects:
            words.append("So the fault lies before that value, but no one line is singled out.")
        else:
            words.append("All that this line starts from has a twin in the reference.")
            finding.fix = "Make this line compute what the reference's line does."
    else:
        words.append("No trial confirmed a line. Those shown are the first whose values the other program lacks.")
    return words


@to_finding.register
def formulas_differ(found: FormulasDiffer) -> Finding:
    worst, parting = found.results[0], found.parting
    finding = Finding(Kind.DIFFERS, "", title="The programs differ", leaves=[result.name for result in found.results])
    finding.details = {"gap": number(worst.gap), "confirmed": bool(parting and not parting.suspects)}
    symptom = f"In 64 bits, {gap_in_words(worst)}."
    if found.only_gradients:
        finding.title = "The programs differ only in their gradients"
    if len(found.results) > 1:
        symptom += (
            f" {len(found.results) - 1} more {'result differs' if len(found.results) == 2 else 'results differ'}."
        )
    if found.factor:
        symptom += f" {'Each' if len(found.results) > 1 else 'It'} {_times(found.factor)}."
    if found.is_invisible:
        finding.severity, finding.title = Severity.WARNING, "The formulas differ, by less than float32 can show here"
    if found.is_only_in_64_bits:
        finding.severity, finding.title = Severity.WARNING, "The programs agree in their own dtypes, but not in 64 bits"
        symptom += " One of them relies on its dtype, as a threshold from `finfo` or rounding by a large constant does."

    if parting is None:
        finding.cause, finding.details["located"] = f"{symptom} No line was found.", False
    else:
        at_place(parting.place, finding)
        finding.phase = Phase.BACKWARD if parting.is_backward else Phase.FORWARD
        finding.cause = " ".join([symptom, *_parting(parting, found, finding)])
        if found.is_only_in_64_bits:
            finding.fix = ""  # an edit for 64 bits may break the program in its own dtypes
        finding.details |= stored_counterpart(parting.counterpart, found.sources)
        if parting.suspects:
            finding.details["suspects"] = [frame.to_dict() for frame in parting.suspects]
        if parting.is_random:
            finding.title = "The programs draw other random numbers"
    finding.details |= _stored_pattern(found)
    return finding


def stored_counterpart(counterpart: Counterpart, sources: Mapping[str, SourceText]) -> dict[str, object]:
    """The details that say where the reference does the same job."""
    details: dict[str, object] = {
        "reference_frames": [frame.to_dict() for frame in counterpart.frames],
        "sources": {side: text._asdict() for side, text in sources.items()},
    }
    if counterpart.module:
        details["reference_module"] = counterpart.module
    return details


def _stored_pattern(found: FormulasDiffer) -> dict[str, object]:
    value = found.parting.value if found.parting else None
    details: dict[str, object] = {}
    if value:
        details |= {"element": list(value.element), "value": number(value.own), "reference_value": number(value.right)}
        if value.rows:
            details |= {"pattern": "rows", "axis": value.rows[0], "rows": list(value.rows[1][:MAX_ROWS])}
        if value.offset is not None:
            details |= {"pattern": "offset", "offset": number(value.offset)}
    if factor := found.factor or (value and value.factor):
        details |= {"pattern": "factor", "factor": number(factor.factor)}
    if found.parting and found.parting.is_random:
        details["pattern"] = "random"
    return details


@to_finding.register
def other_structure(found: OtherStructure) -> Finding:
    words = [
        f"Only the {side} has {listed(names)}."
        for side, names in (("reference", found.only_reference), ("candidate", found.only_candidate))
        if names
    ]
    for name, (right, own) in list(found.shapes.items())[:3]:
        words.append(f"{name} has shape {own} in the candidate and {right} in the reference.")
    for name, (right, own) in list(found.plain.items())[:3]:
        words.append(f"{name} is {own!r:.80} in the candidate and {right!r:.80} in the reference.")
    is_structure = bool(found.only_reference or found.only_candidate)
    return Finding(
        Kind.DIFFERS,
        " ".join(words),
        "Return the same structure and shapes from both. Results are paired by their place in the pytree.",
        title="The programs give results of another form",
        leaves=[*found.only_reference, *found.only_candidate, *found.shapes, *found.plain],
        details={"pattern": "shape" if found.shapes and not is_structure else "structure", "located": False},
    )


@to_finding.register
def not_comparable(found: NotComparable) -> Finding:
    cause, fix = {
        Obstacle.NAN: (
            f"Both programs give NaN in {listed(found.results)}, also in 64 bits. Those entries show nothing.",
            "gg.explain finds the NaN. Or compare at other arguments.",
        ),
        Obstacle.SENSITIVE: (
            f"In 64 bits the gap in {listed(found.results)} is over 1%, but rounding alone can make such a gap here, "
            "through chaos, cancellation, or a constant that only one program has and that was rounded before.",
            "Compare over fewer steps or at other arguments, and pass such constants as arguments.",
        ),
        Obstacle.OUT_OF_RANGE: (
            f"The formulas agree in 64 bits, but in their own dtypes both give NaN or inf in {listed(found.results)}.",
            "gg.explain finds the line. Or compare at other arguments.",
        ),
        Obstacle.NO_RESULT: ("Neither program returns an array.", "Return what is to be compared."),
    }[found.obstacle]
    return Finding(Kind.UNVERIFIED, cause, fix, title="The programs could not be compared", leaves=list(found.results))


@to_finding.register
def loses_digits(found: LosesDigits) -> Finding:
    worst, culprits = found.results[0], found.culprits
    finding = Finding(Kind.INACCURATE, "", title="The formulas agree, but the candidate loses digits")
    finding.leaves, finding.details["error"] = [result.name for result in found.results], number(worst.gap)
    off = f"{_share(worst.gap)} off" if math.isfinite(worst.gap) else "NaN or infinite where it shouldn't be"
    if worst.is_count:
        off = f"wrong in {_share(worst.gap)} of its entries"
    theirs = (
        f"The reference's error is {_share(found.reference_error)}"
        if found.reference_error
        else "The reference is exact"
    )
    symptom = f"In the candidate's own dtypes {worst.name} is {off}. {theirs}, and in 64 bits they agree."
    if found.is_narrower and all(
        result.is_count and (result.values or result.gap < _FEW_FLIPS) for result in found.results
    ):
        finding.severity = Severity.WARNING  # a narrower dtype turns some near ties the other way
    if isinstance(culprits, Unlocated):
        reason, finding.fix = _UNLOCATED[culprits]
        finding.cause, finding.details["located"] = f"{symptom} {reason}", False
        if culprits is Unlocated.SPREAD and found.is_narrower:  # that is the price of the dtype, and no line's fault
            finding.severity = Severity.WARNING
        return finding
    at_place(culprits.place, finding)
    finding.phase = Phase.BACKWARD if culprits.in_derivative else Phase.FORWARD
    finding.cause = precision.cause_of(culprits, worst.gap, symptom, "the worst result")
    finding.fix = precision.advice_for(culprits)
    finding.details |= precision.details_of(culprits, worst.gap) | {"confirmed": True}
    return finding
