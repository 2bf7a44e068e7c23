"""Messages for what the device saw by itself, and for a diagnosis that didn't get further."""

from ..enums import Kind, Severity
from ..evidence.unlocated import Flagged, NotLocated, Unfinished
from ..finding import Finding
from ..phrases import at, listed
from ..scalars import number, show
from . import nonfinite
from .dispatch import to_finding

_BOUNDS = {Kind.VANISHING: "below min_norm", Kind.EXPLODING: "above max_norm"}


@to_finding.register
def flagged(found: Flagged) -> Finding:
    finding = Finding(found.kind, "", leaves=list(found.leaves))
    if found.kind == Kind.CHECK:
        finding.title = "A check failed"
    elif found.kind == Kind.WRONG:
        finding.title = "The gradient disagrees with finite differences"
    else:
        finding.title = f"{found.kind.capitalize()} gradient for {listed(found.leaves)}"
    if found.kind in _BOUNDS:
        finding.severity = Severity.WARNING
        finding.cause = f"The gradient of {found.leaves[0]} has norm {show(found.norms[0])}, {_BOUNDS[found.kind]}."
        finding.details["norms"] = {name: number(norm) for name, norm in zip(found.leaves, found.norms)}
    return finding


@to_finding.register
def not_located(found: NotLocated) -> Finding:
    finding = flagged(found.seen) if isinstance(found.seen, Flagged) else nonfinite.seen(found.seen)
    finding.cause = f"Not located: {found.reason}"
    finding.details["located"] = False
    if found.nan_input:
        name, element, shard = found.nan_input
        finding.input = name
        finding.cause = f"{name} came in with NaN{at(element)}. {finding.cause}"
        finding.details["element"] = list(element)
        if shard:
            finding.details["shard"] = dict(shard)
    return finding


@to_finding.register
def unfinished(found: Unfinished) -> Finding:
    title = "The diagnosis is incomplete"
    if found.stage:
        title += f": it stopped while {found.stage}"
    lost = "Not all was checked" if found.finite_is_known else "It is not known whether the numbers are finite"
    # A check that didn't run must not pass for `report.ok`.
    severity = Severity.ERROR if found.was_asked_for or not found.finite_is_known else Severity.WARNING
    cause = f"{lost}: {found.reason}"
    return Finding(Kind.UNVERIFIED, cause, severity=severity, title=title, details={"stage": str(found.stage)})
