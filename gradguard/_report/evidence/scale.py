"""Vanishing and exploding gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..kinds import Kind
from ..model import Frame
from .place import Evidence, Place, Range, Scalar


@dataclass(frozen=True, kw_only=True)
class Trend(Evidence):
    """A gradient grows or shrinks geometrically: by `rate` at each of `length` stages, and by `total` over all.

    The stages are the steps of a scan if `in_scan`, and otherwise layers. `place` is the operation that does the most.
    """

    kind: Kind
    place: Place
    leaves: Sequence[str]
    rate: float
    total: float
    length: int
    in_scan: bool = False
    scan: Frame | None = None


@dataclass(frozen=True)
class Saturated(Evidence):
    """A squashing function got operands so far out that it passes on only `slope` of the gradient."""

    place: Place
    leaves: Sequence[str]
    operand: Range
    slope: float


@dataclass(frozen=True, kw_only=True)
class LargeGradient(Evidence):
    """Of some large gradients, `largest` has this `norm` for entries of about `typical`. `place` gives it `gain`."""

    place: Place
    leaves: Sequence[str]
    largest: str
    norm: float
    typical: float
    gain: float


@dataclass(frozen=True)
class Float16Underflow(Evidence):
    """A gradient's entries are of about the size `typical`, which float16 can't hold."""

    place: Place
    leaves: Sequence[str]
    typical: float


@dataclass(frozen=True)
class Float16Overflow(Evidence):
    """A value, or else its gradient, is too large for float16."""

    place: Place
    leaves: Sequence[str]
    in_gradient: bool


@dataclass(frozen=True)
class Cancelled(Evidence):
    """The gradients of some leaves are what is left of much larger terms.

    Attributes:
        elements: For a leaf in which only some entries cancel, the first of those.
        gradient: That of the first leaf, at its first such entry. `terms` is the size of what cancels there.
    """

    leaves: Sequence[str]
    elements: Mapping[str, list[list[int]]]
    gradient: Scalar
    terms: Scalar
