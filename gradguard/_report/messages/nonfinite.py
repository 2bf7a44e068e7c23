"""Messages for NaN and inf."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..enums import Kind, Phase, Severity
from ..evidence.checks import GaveUp
from ..evidence.nonfinite import (
    BadIndex,
    CameFromInput,
    Derivative,
    DerivativeMode,
    InfToNan,
    InsideCall,
    MadeByOperation,
    Masking,
    NonFinite,
    NonFiniteCount,
    OperandValues,
    PassedArgument,
    PathStep,
    Standing,
    Symptom,
    UnsetMemory,
)
from ..evidence.unlocated import SeenNonFinite
from ..finding import Finding
from ..phrases import at, listed, named, starting_with
from ..scalars import number, show
from .checks import title_of_error
from .dispatch import to_finding
from .fix import add_fix
from .place import at_place
from .roots import add_root

MAX_ARGUMENTS = 3  # a sentence with more can't be read

_ORDINALS = {2: "second", 3: "third", 4: "fourth"}

_TITLE_PREFIXES = {
    Standing.FIRST: "",
    Standing.BEHIND_ANOTHER: "Behind that, another fault: ",
    Standing.REPAIRED: "Repaired: ",
    Standing.NOT_REPAIRABLE: "Not repairable: ",
}


@to_finding.register
def seen(found: SeenNonFinite) -> Finding:
    symptom = found.symptom
    finding = Finding(Kind.NONFINITE, "", title=_title(symptom), leaves=list(symptom.leaves or symptom.outputs))
    if found.shard:
        finding.details["shard"] = dict(found.shard)
    return finding


@to_finding.register
def located(found: NonFinite) -> Finding:
    origin, symptom = found.origin, found.symptom
    if isinstance(origin, MadeByOperation):
        finding = _made(origin)
    elif isinstance(origin, CameFromInput):
        finding = _came_in(origin)
    else:
        finding = Finding(Kind.NONFINITE, "The function returns a non-finite constant.", phase=Phase.FORWARD)

    finding.title = _TITLE_PREFIXES[found.standing] + _title(symptom)
    finding.leaves = list(symptom.leaves or symptom.outputs)
    if found.gave_up:
        _add_giving_up(finding, found.gave_up)
    if found.standing is Standing.REPAIRED:
        finding.severity = Severity.WARNING
    else:
        add_fix(finding, found)
    add_root(finding, found)

    if found.may_be_inherited:
        finding.details["inherited"] = True
    if found.was_given:
        finding.details["given"] = True
    finding.details["path"] = [_path_row(step) for step in found.path]
    return finding


def _add_giving_up(finding: Finding, gave_up: GaveUp) -> None:
    call = named(gave_up.place.operation)
    if gave_up.in_derivative:
        call = f"the derivative of {call}"
    if gave_up.place.frames:
        call += f" at {gave_up.place.frames[0].place}"
    finding.cause += f" That went into {call}, which then gave up."
    if gave_up.message:  # the step has no results
        finding.title, finding.leaves = title_of_error(gave_up), []
        finding.details["library_error"] = gave_up.message


def add_failing_steps(finding: Finding, steps: int) -> None:
    """Say how many steps in a row failed, for a fault that was held back because the program seemed to handle it."""
    if steps > 1:
        finding.cause += f" This is the first of {steps} failing steps in a row, so the program doesn't get over it."
        finding.details["streak"] = steps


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


def _made(made: MadeByOperation) -> Finding:
    sentences = [_what_happened(made), f"{made.cause} {made.overflowed}." if made.overflowed else f"{made.cause}."]
    if made.bad_index and made.bad_index.source:
        name, element = made.bad_index.source
        verb = "was computed from" if made.bad_index.is_computed else "came from"
        sentences.append(f"The index {verb} {name}{at(element)}.")
    if made.conversion:
        sentences.append(_conversion(made.conversion))
    if made.stopped_solver:
        sentences.append(f"That NaN stopped a loop in {made.stopped_solver}, which then had no result to give.")
    if made.mask:
        sentences.append(_masking(made.mask))
    if made.derivative:
        sentences += _derivative(made, made.derivative)
    if made.unset_memory:
        sentences.append("Run again with a number in that memory, the kernel gives no NaN there.")

    finding = Finding(Kind.NONFINITE, "", phase=made.phase, arrays=list(made.arrays))
    if made.infinite_input:
        finding.input, element = made.infinite_input
        sentences.append(f"The infinity came in with {finding.input}{at(element)}.")
    if made.bad_index and made.bad_index.source:
        finding.input = made.bad_index.source[0]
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
    if derivative := made.derivative:
        finding.details["derivative"] = {"order": derivative.order, "modes": list(derivative.modes)}
        if derivative.is_finite_in_reverse:
            finding.details["derivative"]["finite_in_reverse"] = True
    if made.unset_memory:
        finding.details["unset_memory"] = made.unset_memory.memory
    return at_place(made.place, finding)


def _masking(mask: Masking) -> str:
    subject = "The where" if mask.is_where else starting_with(mask.operation)
    return (
        f"{subject} at {mask.frame.place} keeps it out of the value, but not out of the gradient: "
        "it sends back a 0, and 0 times inf or NaN is NaN."
    )


def _derivative(made: MadeByOperation, derivative: Derivative) -> list[str]:
    """Which derivative fails. Nothing is said of an ordinary gradient."""
    if derivative.order > 1:
        ordinal = _ORDINALS.get(derivative.order, f"{derivative.order}th")
        return [f"The program takes a {ordinal} derivative of this line, in {' over '.join(derivative.modes)} mode."]
    if derivative.modes[0] is DerivativeMode.REVERSE:
        return []
    product = made.conversion.operands if made.conversion else made.step
    has_zero_tangent = 0 in product.values if product.symbol == "*" else list(product.values) == [0, 0]
    sentences = ["It is the first derivative that fails, in forward mode."]
    if has_zero_tangent:
        sentences.append("The operand's tangent is 0 here, and 0 times an infinite slope is NaN.")
    if derivative.is_finite_in_reverse:
        sentences.append("In reverse mode the derivative through this operation is finite.")
    return sentences


def _what_happened(made: MadeByOperation) -> str:
    """The first sentence of the cause: what the operation got, and what it gave."""
    if made.bad_index:
        return _out_of_bounds(made, made.bad_index)
    if made.unset_memory:
        return _from_kernel(made, made.unset_memory)
    if made.inside_call:
        return _inside_call(made, made.inside_call)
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


def _out_of_bounds(made: MadeByOperation, index: BadIndex) -> str:
    which = "an index" if index.value is None else f"the index {index.value}"
    subject = starting_with(made.place.operation)
    return f"{subject} got {which} for an axis of size {index.size}, which led to {show(made.value)}."


def _from_kernel(made: MadeByOperation, unset: UnsetMemory) -> str:
    subject = "In a derivative, the Pallas kernel" if made.phase == Phase.BACKWARD else "The Pallas kernel"
    if not unset.unwritten:
        return f"{subject} gave {show(made.value)}{at(made.element)}."
    slices = [":" if end - start == size else f"{start}:{end}" for (start, end), size in zip(unset.ranges, unset.shape)]
    grid = f" The grid is {unset.grid}, and the output has shape {unset.shape} in blocks of {unset.block}."
    return (
        f"{subject} left {show(made.value)} in {unset.unwritten} of its output's entries, within "
        f"[{', '.join(slices)}].{grid if unset.grid else ''}"
    )


def _inside_call(made: MadeByOperation, call: InsideCall) -> str:
    """What the user passed and then, if the cause needs it, the operation inside the call that failed."""
    subject = starting_with(made.place.operation)
    in_derivative = made.in_slope or made.phase == Phase.BACKWARD
    # If the failing entry depends on many arrays, such as all of a model's, the library's own line says more.
    if not call.arguments or (made.place.library_frames and len(call.arguments) > MAX_ARGUMENTS):
        opening = f"{subject} has no finite derivative here" if in_derivative else f"{subject} made {show(made.value)}"
    else:
        opening = f"{subject} got {_arguments(call.arguments, made.spread)}"
        if not call.cause_is_of_step and not in_derivative:
            opening += f", which led to {show(made.value)}"
    if not call.cause_is_of_step:
        return f"{opening}."

    step = f"`{made.primitive}`"
    # Show the internal operands only after the arguments, so that they aren't taken for those. An overflow needs none.
    if made.operands and call.arguments and not made.overflowed:
        step = _formula(made.operands) if made.operands.symbol else f"{step} of {_formula(made.operands)}"
    if made.in_slope:
        return f"{opening}. Inside the call, the derivative of {step} fails."
    where = "Inside the call's derivative" if in_derivative else "Inside the call"
    return f"{opening}. {where}, {step} gave {show(made.value)}."


def _arguments(arguments: Sequence[PassedArgument], spread: NonFiniteCount | None) -> str:
    if len(arguments) == 1:
        (argument,) = arguments
        if spread and argument.entries == 1 and spread.size == argument.size:
            return _argument(argument) + _spread(spread)
        if spread and spread.is_diagonal and spread.size > 1:
            return f"{_argument(argument)}, and likewise along the whole diagonal"
        return _argument(argument)

    # Their order in the call isn't known, so the wording implies none.
    parts = []
    for argument in sorted(arguments, key=lambda argument: argument.name is None)[:MAX_ARGUMENTS]:
        parts.append(_argument(argument, unnamed="another argument" if parts else "one argument"))
    if len(arguments) > MAX_ARGUMENTS:
        return f"{', '.join(parts)}, and more"
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"


def _argument(argument: PassedArgument, unnamed: str = "") -> str:
    """Such as "0.0 at [1]", "all zeros at [2, :]", "-inf in all of [1, :]" or "entries from 1.0 to 2.0 in x"."""
    block = ""
    if argument.entries < argument.size:
        block = f"[{', '.join(':' if index is None else str(index) for index in argument.block)}]"
    name = argument.name or unnamed
    where = f" in {name}" if name else ""
    if block:
        where += f" at {block}"

    least, largest = show(argument.least), show(argument.largest)
    if argument.entries == 1:
        return least + where
    if argument.is_magnitude:
        return f"entries of magnitude {least} to {largest}{where}"
    if argument.least != argument.largest:
        return (f"entries near {least}" if least == largest else f"entries from {least} to {largest}") + where
    if argument.least == 0:
        return f"all zeros{where}"
    if name:
        return f"{least} in all of {name} at {block}" if block else f"{least} in all of {name}"
    if block:
        return f"{least} in all of {block}"
    return f"{least} in every entry"


def _got(made: MadeByOperation) -> str:
    if made.operands:
        return f"got {_formula(made.operands)}{at(made.element)}{_spread(made.spread)}"
    if not made.tell_largest:
        return ""
    largest = np.asarray(made.largest_operands).max()
    if np.isinf(largest):
        return "got an infinity"
    return f"got entries as large as {show(largest)}"


def _formula(operands: OperandValues) -> str:
    return f" {operands.symbol or 'and'} ".join(show(value) for value in operands.values)


def _spread(spread: NonFiniteCount | None) -> str:
    if spread is None or spread.size == 1:
        return ""
    if spread.is_diagonal:
        return f" ({spread.bad} of {spread.size} entries, the diagonal)"
    return f" ({spread.bad} of {spread.size} entries)"


def _conversion(conversion: InfToNan) -> str:
    what = _formula(conversion.operands) if conversion.operands.symbol else "it"
    where = named(conversion.operation)
    if conversion.is_backward:
        where = f"the backward pass of {where}"
    if conversion.frame:
        where += f" at {conversion.frame.place}"
    return f"Then {what} became NaN in {where}."


def _came_in(came: CameFromInput) -> Finding:
    cause = f"{came.name} came in with {show(came.value)}{at(came.element)}{_spread(came.spread)}."
    details: dict[str, Any] = {"element": list(came.element), "value": number(came.value)}
    if came.shard:
        details["shard"] = dict(came.shard)
    if came.mask:
        cause += f" {_masking(came.mask)}"
        details["masked_by"] = came.mask.frame.to_dict()
    finding = Finding(Kind.NONFINITE, cause, phase=Phase.FORWARD, input=came.name, details=details)
    return at_place(came.first_use, finding)


def _path_row(step: PathStep) -> dict[str, Any]:
    return {
        **step.frame.to_dict(),
        "phase": step.phase,
        "iterations": list(step.iterations),
        "element": list(step.element),
        "value": number(step.value),
    }
