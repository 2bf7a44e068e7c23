"""What `gg.sweep` adds to the diagnosis of a single point."""

from dataclasses import dataclass

from ..finding import Finding
from .place import Evidence


@dataclass(frozen=True)
class FoundAtPoints(Evidence):
    """The `finding` for one `example` of `count` points.

    `total` is the size of the sweep. It is None if the points are only of one class, and may have different causes.
    """

    finding: Finding
    example: str
    count: int
    total: int | None = None


@dataclass(frozen=True)
class PointNotExplained(Evidence):
    """A point was not finite in the sweep, and its diagnosis found no NaN or infinity."""

    is_diagnosis_complete: bool
