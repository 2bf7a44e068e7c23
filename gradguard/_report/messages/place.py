"""The fields of a finding that say where it is."""

from ..evidence import Place
from ..model import Finding


def at_place(place: Place | None, finding: Finding) -> Finding:
    """`finding`, with the fields of `place` filled in."""
    if place is None:
        return finding
    finding.operation = place.operation
    finding.frames = list(place.frames)
    finding.iterations = list(place.iterations)
    finding.batch_index = list(place.lanes)
    if place.shard:
        finding.details["shard"] = dict(place.shard)
    if place.after_parameter:
        finding.details["layer"] = f"after {place.after_parameter}"
    return finding
