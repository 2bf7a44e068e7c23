"""The evidence for gradients that are all zero."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..enums import TextEnum
from .place import Evidence, Place, Range
from .roots import Root


class ZeroReason(TextEnum):
    """Why no gradient gets past an operation. If several paths are blocked, the first reason here is reported."""

    DEAD_RELU = "dead_relu"
    SINGLE = "single"
    SATURATION = "saturation"
    CLIP = "clip"
    CAST = "cast"
    UNDERFLOW = "underflow"
    ZERO_INIT = "zero_init"
    MASK = "mask"
    DROPPED = "dropped"
    BRANCH = "branch"
    RULE = "rule"
    STOP_GRADIENT = "stop_gradient"
    ROUNDING = "rounding"
    ARGMAX = "argmax"
    INTEGER_CAST = "integer_cast"
    COMPARISON = "comparison"
    UNUSED = "unused"
    FLAT = "flat"
    OVERFLOW = "overflow"
    TOLERANCE = "tolerance"
    EVENT = "event"
    PIECEWISE_LINEAR = "piecewise_linear"
    CANCELLATION = "cancellation"
    STATIONARY = "stationary"


@dataclass(frozen=True, kw_only=True)
class SkippedSolve:
    """A solver returned 0 for a right-hand side that is small, but not 0.

    Attributes:
        size: The largest entry of that right-hand side.
        is_adjoint: It is the solve of the backward pass, whose right-hand side is a cotangent.
        scale: With the right-hand side this many times larger, and the solution scaled back, there is a gradient.
        is_settled: A still larger scale gives the same one.
    """

    size: float
    is_adjoint: bool
    scale: float
    is_settled: bool


@dataclass(frozen=True)
class ZeroGradient(Evidence):
    """Some leaves get no gradient, because of the operation at `place`.

    Attributes:
        operand: The range of its operand, if that explains it.
        root: The overflow in the forward pass, if that is the reason.
        solve: The solve that was skipped, if a tolerance is the reason.
    """

    leaves: Sequence[str]
    reason: ZeroReason
    place: Place | None
    operand: Range | None
    root: Root | None = None
    solve: SkippedSolve | None = None
