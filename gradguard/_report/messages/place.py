"""The fields and the words of a finding that say where it is."""

from ..evidence.place import Place
from ..finding import Finding
from ..phrases import named, starting_with


def as_subject(place: Place) -> str:
    """The operation at the start of a sentence. What holds for one step of a library's function may not for all."""
    return f"A step inside {named(place.operation)}" if place.library_frames else starting_with(place.operation)


def at_place(place: Place | None, finding: Finding) -> Finding:
    """Copy `place` into the fields of `finding`, and return that finding."""
    if place is None:
        return finding
    finding.operation = place.operation
    finding.frames = list(place.frames)
    finding.iterations = list(place.iterations)
    finding.batch_index = list(place.lanes)
    if place.library_frames:
        finding.details["library_frames"] = [frame.to_dict() for frame in place.library_frames]
    if place.shard:
        finding.details["shard"] = dict(place.shard)
    if layer := place.layer:
        finding.details["layer"] = f"after {layer.path}" if layer.is_parameter else f"in {layer.path}"
    return finding
