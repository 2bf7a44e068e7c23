"""The evidence for the root cause of a fault: an earlier rounding, or a value that has grown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..enums import TextEnum
from .place import Element, Place


class RootReason(TextEnum):
    """How an earlier operation made an operand bad."""

    UNDERFLOW = "underflow"
    OVERFLOW = "overflow"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    FUSION = "fusion"


@dataclass(frozen=True, kw_only=True)
class Root:
    """The earlier operation whose rounding made the operand on which a later one fails.

    Attributes:
        value: What it gave at `element`, in `dtype`.
        exact: The same entry when the step is run in 64 bits, unless that is no better.
        operands: What it got, if those are one or two numbers.
        is_inner: It is an operation inside the user's call, and `value` is not that call's result.
        constant: The number in the source that became 0, if that is the underflow.
    """

    place: Place
    reason: RootReason
    element: Element
    value: float
    dtype: str
    exact: float | None = None
    operands: Sequence[float] = ()
    is_inner: bool = False
    constant: float | None = None


class GrowthPace(TextEnum):
    """How a value became large."""

    STEADY = "steady"  # by about the same factor at each step
    QUICKENS = "quickens"
    SLOWS = "slows"  # as a running total does
    JUMPS = "jumps"  # at one step
    INPUT_JUMPS = "input_jumps"  # one slice of what a scan runs over is far larger than those before
    OPERATION_JUMPS = "operation_jumps"  # in a single operation


class SizeAtStep(NamedTuple):
    """A value's largest finite entry, at one iteration or one run of a line."""

    size: float
    step: int


@dataclass(frozen=True, kw_only=True)
class Growth:
    """A value went from one size to another, in the loop or the operation at `place`.

    Attributes:
        is_unrolled: There is no JAX loop. The steps count the times that the value passed that operation.
    """

    pace: GrowthPace
    place: Place
    first: SizeAtStep
    last: SizeAtStep
    is_gradient: bool = False
    is_unrolled: bool = False

    @property
    def steps(self) -> int:
        return abs(self.last.step - self.first.step)

    @property
    def factor(self) -> float:
        """The factor of growth for each step, as a geometric mean."""
        return self.last.size ** (1 / self.steps) / self.first.size ** (1 / self.steps)
