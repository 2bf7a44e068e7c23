"""Messages for NaN and inf."""

from typing import Any

import numpy as np

from ..evidence import (
    CameIn,
    Conversion,
    Made,
    NonFinite,
    Operands,
    PathStep,
    Proof,
    SeenNonFinite,
    Spread,
    Standing,
    Symptom,
)
from ..kinds import Kind, Phase, Severity
from ..model import Finding, number, show
from ..phrases import at, listed, named, starting_with
from .place import at_place

_TITLE_PREFIXES = {
    Standing.FIRST: "",
    Standing.BEHIND_ANOTHER: "Behind that, a second fault: ",
    Standing.REPAIRED: "Repaired: ",
    Standing.NOT_REPAIRABLE: "Not repairable: ",
}


def seen(found: SeenNonFinite) -> Finding:
    symptom = found.symptom
    finding = Finding(Kind.NONFINITE, "", title=_title(symptom), leaves=list(symptom.leaves or symptom.outputs))
    if found.shard:
        finding.details["shard"] = dict(found.shard)
    return finding


def located(found: NonFinite) -> Finding:
    origin, symptom = found.origin, found.symptom
    if isinstance(origin, Made):
        finding = _made(origin)
    elif isinstance(origin, CameIn):
        finding = _came_in(origin)
    else:
        finding = Finding(Kind.NONFINITE, "The function returns a non-finite constant.", phase=Phase.FORWARD)

    finding.title = _TITLE_PREFIXES[found.standing] + _title(symptom)
    finding.leaves = list(symptom.leaves or symptom.outputs)
    if found.standing is Standing.REPAIRED:
        finding.severity = Severity.WARNING
    else:
        finding.fix = _fix(found)

    if found.may_be_inherited:
        finding.details["inherited"] = True
    if found.was_given:
        finding.details["given"] = True
    finding.details["path"] = [_path_row(step) for step in found.path]
    if proof := found.proof:
        finding.details["proof"] = {"change": proof.change, "same_loss": proof.same_loss, "finite": proof.is_finite}
    return finding


def location_line(finding: Finding) -> str:
    """The line that is logged as soon as a fault is located, while its fix is still being looked for."""
    return f"gradguard: it is at {finding.frames[0].place}. {finding.cause} Looking for a fix."


def _title(symptom: Symptom) -> str:
    counts = ""
    if symptom.entries and symptom.entries[1] > 1:
        counts = " ({} of {} entries)".format(*symptom.entries)
    if symptom.outputs and symptom.leaves:
        return f"{symptom.value} in {listed(symptom.outputs)}, and in the gradient of {listed(symptom.leaves)}"
    if symptom.outputs:
        return f"{symptom.value} in {listed(symptom.outputs)}{counts}"
    if not symptom.leaves:
        return symptom.value
    title = f"{symptom.value} in the gradient of {listed(symptom.leaves)}{counts}"
    if symptom.loss is not None:
        title += f". The loss is finite: {show(symptom.loss)}"
    return title


def _made(made: Made) -> Finding:
    sentences = [_what_happened(made)]
    if made.overflowed:
        sentences.append(f"{made.cause} {made.overflowed}.")
    else:
        sentences.append(f"{made.cause}.")
    if made.conversion:
        sentences.append(_conversion(made.conversion))
    if made.stopped_solver:
        sentences.append(f"That NaN stopped a loop in {made.stopped_solver}, which then had no result to give.")
    if made.masked_by:
        sentences.append(
            f"The where at {made.masked_by.place} keeps it out of the value, but not out of the gradient: "
            "it sends back a 0, and 0 times inf or NaN is NaN."
        )

    finding = Finding(Kind.NONFINITE, "", phase=made.phase, arrays=list(made.arrays))
    if made.infinite_input:
        finding.input, element = made.infinite_input
        sentences.append(f"The infinity came in with {finding.input}{at(element)}.")
    finding.cause = " ".join(sentences)

    operands = made.operands.values if made.operands else made.largest_operands or made.step.values
    finding.details = {
        "element": list(made.element),
        "value": number(made.value),
        "operands": [number(operand) for operand in operands],
        "primitive": made.primitive,
    }
    if made.masked_by:
        finding.details["masked_by"] = made.masked_by.to_dict()
    return at_place(made.place, finding)


def _what_happened(made: Made) -> str:
    """The first sentence of the cause: what the operation got, and what it gave."""
    subject, got = starting_with(made.place.operation), _got(made)
    if made.in_slope:
        if got:
            return f"{subject} {got}."
        if made.step.symbol:
            return f"{subject} has {_formula(made.step)} in its derivative{at(made.element)}."
        return f"{subject} has no finite derivative here."

    if made.phase == Phase.BACKWARD:
        subject = f"In a derivative, {named(made.place.operation)}"
    gave = f"gave {show(made.value)}"
    if not made.operands:  # otherwise the entry has just been named
        gave += at(made.element)
    if got:
        return f"{subject} {got} and {gave}."
    return f"{subject} {gave}."


def _got(made: Made) -> str:
    if made.operands:
        return f"got {_formula(made.operands)}{at(made.element)}{_spread(made.spread)}"
    if not made.tell_largest:
        return ""
    largest = np.asarray(made.largest_operands).max()
    if np.isinf(largest):
        return "got an infinity"
    return f"got entries as large as {show(largest)}"


def _formula(operands: Operands) -> str:
    return f" {operands.symbol or 'and'} ".join(show(value) for value in operands.values)


def _spread(spread: Spread | None) -> str:
    if spread is None or spread.size == 1:
        return ""
    if spread.is_diagonal:
        return f" ({spread.bad} of {spread.size} entries, the diagonal)"
    return f" ({spread.bad} of {spread.size} entries)"


def _conversion(conversion: Conversion) -> str:
    what = _formula(conversion.operands) if conversion.operands.symbol else "it"
    where = named(conversion.operation)
    if conversion.is_backward:
        where = f"the backward pass of {where}"
    if conversion.frame:
        where += f" at {conversion.frame.place}"
    return f"Then {what} became NaN in {where}."


def _came_in(came: CameIn) -> Finding:
    cause = f"{came.name} came in with {show(came.value)}{at(came.element)}{_spread(came.spread)}."
    details: dict[str, Any] = {"element": list(came.element), "value": number(came.value)}
    if came.shard:
        details["shard"] = dict(came.shard)
    if came.masked_by:
        cause += f" The where at {came.masked_by.place} keeps it out of the value, but not out of the gradient."
        details["masked_by"] = came.masked_by.to_dict()
    finding = Finding(Kind.NONFINITE, cause, phase=Phase.FORWARD, input=came.name, details=details)
    return at_place(came.first_use, finding)


def _fix(found: NonFinite) -> str:
    advice = _advice(found)
    if found.proof:
        offer = _offer(found.proof, follows_advice=bool(advice))
        return f"{advice} {offer} Replayed with it: {_outcome(found.proof)}.".strip()
    if found.proof_was_tried:
        return advice or found.advice or "Keep the operands away from this point."
    return advice


def _advice(found: NonFinite) -> str:
    origin = found.origin
    if isinstance(origin, CameIn):
        if origin.is_parameter:
            return "An earlier update spoiled this parameter. Check the whole step with gg.checked, or use gg.guard."
        return (
            "Find where this value comes from. If it marks missing data, replace it before any arithmetic, and mask "
            "after."
        )
    if not isinstance(origin, Made):
        return ""
    if origin.infinite_input:
        return f"If it isn't meant as a bound or a mask, remove it from {origin.infinite_input[0]}. {found.advice}"
    if origin.in_slope and found.has_remedy:
        return ""  # the operand is inside the domain, so the remedy is the whole cure
    return found.advice


def _offer(proof: Proof, follows_advice: bool) -> str:
    if proof.wraps_loss:
        return f"{'Or wrap' if follows_advice else 'Wrap'} the loss in {proof.change}."
    where = f"for the {proof.inside} inside this call" if proof.inside else "here"
    if follows_advice:
        return f"If such operands are to be expected, use {proof.change} {where}."
    return f"Use {proof.change} {where}."


def _outcome(proof: Proof) -> str:
    if not proof.is_finite:
        return "this fault is gone, and the next one shows"
    if proof.same_loss is None:
        return "finite gradient" if proof.with_gradient else "finite output"
    if proof.same_loss:
        outcome = "same loss"
    else:
        outcome = f"the {'loss' if proof.is_differentiated else 'result'} becomes {show(proof.loss)}"
    if proof.with_gradient:
        outcome += ", finite gradient"
    return outcome


def _path_row(step: PathStep) -> dict[str, Any]:
    return {
        **step.frame.to_dict(),
        "phase": step.phase,
        "iterations": list(step.iterations),
        "element": list(step.element),
        "value": number(step.value),
    }
