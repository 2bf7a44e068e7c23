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
    PIECEWISE_LINEAR = "piecewise_linear"
    ARGMAX = "argmax"
    INTEGER_CAST = "integer_cast"
    COMPARISON = "comparison"
    UNUSED = "unused"
    FLAT = "flat"
    OVERFLOW = "overflow"
    TOLERANCE = "tolerance"
    EVENT = "event"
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
class NarrowCast:
    """A gradient is cast to `dtype`, whose smallest positive number is `smallest`.

    Attributes:
        typical: The size of the gradient's entries before that, if it was measured.
    """

    dtype: str
    smallest: float
    typical: float | None


@dataclass(frozen=True)
class ZeroGradient(Evidence):
    """Some leaves get no gradient, because of the operation at `place`.

    Attributes:
        operand: The range of its operand, if that explains it. For a condition, that of the value which it compares.
        root: The overflow in the forward pass, if that is the reason.
        solve: The solve that was skipped, if a tolerance is the reason.
        step: The operation's name, if it is only one step inside the function that the user's line calls.
        bound: The bound of a clip, if all entries are beyond the same one.
        selects: The mask is a condition, as of a `where`, and not a factor.
        cast: The dtype that can't hold the gradient, if a cast is the reason.
        differentiated: The operation is in a function that the loss itself differentiates.
        has_no_curvature: The loss takes that function's second derivative, which is 0 everywhere.
        twin: For unused leaves, the name of another input that has the same values as one of them, and is used.
        is_partial: The leaves do get a gradient, but not from the term of the loss that this operation is in.
        is_confirmed: Whether the reason was measured. If not, only the place was.
    """

    leaves: Sequence[str]
    reason: ZeroReason
    place: Place | None
    operand: Range | None
    root: Root | None = None
    solve: SkippedSolve | None = None
    step: str | None = None
    bound: float | None = None
    selects: bool = False
    cast: NarrowCast | None = None
    differentiated: bool = False
    has_no_curvature: bool = False
    twin: str | None = None
    is_partial: bool = False
    is_confirmed: bool = True
