"""Messages of `gg.sweep`."""

import dataclasses

from ..evidence.nonfinite import Symptom
from ..evidence.sweep import FoundAtPoints, PointNotExplained
from ..evidence.unlocated import NotLocated, SeenNonFinite
from ..finding import Finding
from .dispatch import to_finding


@to_finding.register
def found_at_points(found: FoundAtPoints) -> Finding:
    where = found.example if found.total is None else f"{found.count} of {found.total} points, such as {found.example}"
    details = found.finding.details | {"points": found.count, "example": found.example}
    return dataclasses.replace(found.finding, title=f"At {where}: {found.finding.title}", details=details)


@to_finding.register
def point_not_explained(found: PointNotExplained) -> Finding:
    reason = "the point is finite when it is evaluated by itself."
    if not found.is_diagnosis_complete:
        reason = "the diagnosis is incomplete."
    return to_finding(NotLocated(SeenNonFinite(Symptom("NaN or Inf")), reason))
