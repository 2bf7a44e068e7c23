"""What is known without a diagnosis, or after one that didn't finish."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..enums import Kind
from .nonfinite import Symptom
from .place import Element, Evidence


@dataclass(frozen=True)
class Flagged(Evidence):
    """The device raised a flag of this kind for some leaves. `norms` are given for those that passed a bound."""

    kind: Kind
    leaves: Sequence[str] = ()
    norms: Sequence[float] = ()


@dataclass(frozen=True)
class SeenNonFinite(Evidence):
    """A NaN or an infinity that has been seen, but not traced."""

    symptom: Symptom
    shard: Mapping[str, int] = field(default_factory=dict)


class NanInput(NamedTuple):
    """An argument that holds a NaN, which the device can tell without a replay."""

    name: str
    element: Element
    shard: Mapping[str, int]


@dataclass(frozen=True)
class NotLocated(Evidence):
    """What was seen, and the `reason` that no more can be said."""

    seen: Flagged | SeenNonFinite
    reason: str
    nan_input: NanInput | None = None


@dataclass(frozen=True)
class Unfinished(Evidence):
    """A stage of the diagnosis failed, or ran out of time.

    Attributes:
        finite_is_known: If not, a NaN may have been missed.
        was_asked_for: Whether a check that the user wanted is lost, and not only some detail of a finding.
    """

    stage: str
    reason: str
    finite_is_known: bool
    was_asked_for: bool = True
