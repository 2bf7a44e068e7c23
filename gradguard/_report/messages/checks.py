"""Messages for the user's own checks, and for safe primitives that had to clamp."""

from typing import Any

from ..evidence import Clamped, FailedCheck
from ..kinds import Kind, Phase, Severity
from ..model import Finding, number, show
from ..phrases import at
from .place import at_place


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
