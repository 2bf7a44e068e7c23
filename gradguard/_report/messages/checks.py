"""Messages for the user's own checks, and for safe primitives that had to clamp."""

from typing import Any

from ..enums import Kind, Phase, Severity
from ..evidence.checks import Clamped, FailedCheck, GaveUp
from ..finding import Finding
from ..phrases import at, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import at_place
from .roots import BACKWARD_SOLVE, OTHER_ADJOINT


@to_finding.register
def failed_check(found: FailedCheck) -> Finding:
    shown: list[str] = []
    stored: dict[str, Any] = {}
    for label, value in found.values.items():
        if value.ndim == 0:
            shown.append(f"{label} = {show(value)}")
            stored[label] = number(value)
        else:
            shown.append(f"{label} from {' to '.join(map(show, value))}")
            stored[label] = [number(end) for end in value]

    cause = f"The condition is false{at(found.element)}"
    if shown:
        cause += f", where {', '.join(shown)}"
    finding = Finding(
        Kind.CHECK,
        f"{cause}.",
        title=f"Check failed: {found.message}",
        phase=Phase.FORWARD,
        details={"message": found.message, "element": list(found.element), "values": stored},
    )
    if found.lacks_iteration:
        finding.fix = "Wrap the function around this loop in gg.checked to get the iteration too."
    return at_place(found.place, finding)


def title_of_error(found: GaveUp) -> str:
    """A library's message may go on for paragraphs. Its first sentence says what happened."""
    first, _, _ = found.message.partition(". ")
    return f"{starting_with(found.place.operation)} failed: {first.removesuffix('.')}"


@to_finding.register
def gave_up(found: GaveUp) -> Finding:
    _, _, advice = found.message.partition(". ")
    finding = Finding(
        Kind.CHECK,
        "No NaN or infinity was found in what it got from your code, so the library's own message stands.",
        advice,
        title=title_of_error(found),
        phase=Phase.BACKWARD if found.in_derivative else Phase.FORWARD,
        details={"library_error": found.message},
    )
    if found.in_backward_solve:
        finding.cause, finding.fix = BACKWARD_SOLVE, OTHER_ADJOINT
    return at_place(found.place, finding)


@to_finding.register
def clamped(found: Clamped) -> Finding:
    entries = "entry was" if found.count == 1 else "entries were"
    finding = Finding(
        Kind.CLAMPED,
        f"{found.function} got {show(found.value)}{at(found.element)}, and clamped it. It needs {found.needs}; "
        f"{found.count} {entries} further outside than rounding explains.",
        "Find why the input leaves the domain: the result is finite, but it gets no gradient there.",
        severity=Severity.WARNING,
        title=f"{found.function} clamped its input",
        phase=Phase.FORWARD,
        details={"element": list(found.element), "operands": [number(found.value)]},
    )
    return at_place(found.place, finding)
