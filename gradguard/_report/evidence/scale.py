"""The evidence for vanishing and exploding gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..enums import Kind
from ..finding import Frame
from .place import Evidence, Place, Range, Scalar
from .zero import NarrowCast


@dataclass(frozen=True, kw_only=True)
class GradientTrend(Evidence):
    """A gradient grows or shrinks geometrically, along a scan or through layers.

    Attributes:
        place: The operation that contributes the most.
        rate: The factor for each of the `length` iterations or layers. `total` is that over all of them.
        scan: The line of the scan, if `in_scan` and it is known.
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
    """A function such as `tanh` got operands so far from 0 that it passes back only `slope` times the gradient."""

    place: Place
    leaves: Sequence[str]
    operand: Range
    slope: float


@dataclass(frozen=True, kw_only=True)
class LargeGradient(Evidence):
    """Some leaves have a very large gradient.

    Attributes:
        place: The operation that amplifies it the most, by the factor `gain`.
        largest: The name of the worst leaf. Its gradient has this `norm`, and its own entries are of the size
            `typical`.
        solves_backward: That operation is an ODE solve, whose adjoint solves from the end time back to the start.
    """

    place: Place
    leaves: Sequence[str]
    largest: str
    norm: float
    typical: float
    gain: float
    solves_backward: bool = False


@dataclass(frozen=True)
class Float16Underflow(Evidence):
    """A gradient's entries are of about the size `typical`, which float16 can't hold."""

    place: Place
    leaves: Sequence[str]
    typical: float


@dataclass(frozen=True)
class Float16Overflow(Evidence):
    """A value or, if `in_gradient`, its gradient is too large for float16."""

    place: Place
    leaves: Sequence[str]
    in_gradient: bool


@dataclass(frozen=True)
class Flushed(Evidence):
    """A cast to 8 bits or fewer rounds this `share` of a gradient's entries to 0, but not all."""

    place: Place
    leaves: Sequence[str]
    cast: NarrowCast
    share: float


@dataclass(frozen=True)
class Cancelled(Evidence):
    """The gradients of some leaves are only the rounding error of much larger terms that cancel.

    Attributes:
        elements: For each leaf in which only some entries cancel, the indices of the first few.
        gradient: That of the first leaf, at its first such entry. `terms` is the size of what cancels there.
        place: The operation in which a change of the first leaf cancels if `is_located`, or else the first to use it.
    """

    leaves: Sequence[str]
    elements: Mapping[str, list[list[int]]]
    gradient: Scalar
    terms: Scalar
    place: Place | None = None
    is_located: bool = False
