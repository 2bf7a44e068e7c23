"""The evidence for a NaN or an infinity. `NonFinite` holds all of it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..enums import Phase, TextEnum
from ..finding import Frame
from .checks import GaveUp
from .place import Element, Evidence, Place, Scalar
from .proof import Proof
from .roots import Growth, Root


@dataclass(frozen=True)
class Symptom:
    """Which results of a step aren't finite.

    Attributes:
        value: "NaN", "Inf", or "NaN or Inf" if only the device's flags are known.
        outputs: The names of the bad outputs.
        leaves: The names of the leaves with a bad gradient.
        entries: How many entries of those arrays aren't finite, and how many they have in all.
    """

    value: str
    outputs: Sequence[str] = ()
    leaves: Sequence[str] = ()
    loss: float | None = None
    entries: tuple[int, int] | None = None


class NonFiniteCount(NamedTuple):
    """How many of an array's entries aren't finite, and whether those are just the diagonal of a matrix."""

    bad: int
    size: int
    is_diagonal: bool


class OperandValues(NamedTuple):
    """What an elementwise operation got at one entry. `symbol` is the sign between two operands, if it has one."""

    values: Sequence[Scalar]
    symbol: str | None = None


class InfToNan(NamedTuple):
    """The later operation at which an infinity became NaN. `frame` is None if it is on the line that is blamed."""

    operation: str
    operands: OperandValues
    is_backward: bool
    frame: Frame | None


class PassedArgument(NamedTuple):
    """The part of a library call's argument that feeds the failing entry.

    Attributes:
        name: The user's name for it, if it is one of the program's inputs.
        block: An index for each axis, or None for all of that axis.
        entries: The number of entries in the block. `size` is that of the whole argument.
        is_magnitude: The entries are complex and differ, so `least` and `largest` are of their absolute values.
    """

    name: str | None
    block: tuple[int | None, ...]
    least: Scalar
    largest: Scalar
    entries: int
    size: int
    is_magnitude: bool = False


class InsideCall(NamedTuple):
    """The operation that fails is internal to a library's function, so the user has never seen its operands.

    Attributes:
        arguments: What the user passed. It is empty if that can't be had.
        cause_is_of_step: The cause's text is about that operation, and not about the function, so the message must name
            it.
    """

    arguments: Sequence[PassedArgument]
    cause_is_of_step: bool


class BadIndex(NamedTuple):
    """An index outside an axis of some `size`.

    Attributes:
        value: As the user gave it, if that is known.
        source: The name and the entry of the input that it came from.
        is_computed: It is not a copy of that entry, but was computed from it.
    """

    value: int | None
    size: int
    source: tuple[str, Element] | None = None
    is_computed: bool = False


class Masking(NamedTuple):
    """The operation that keeps a bad entry out of the value, and so sends it a cotangent of 0.

    Attributes:
        frame: Its innermost line, which may be a library's.
        is_where: It chooses by a condition. Otherwise it is a product with a mask, a maximum, a slice or the like.
        callers: The user's call stack there.
    """

    frame: Frame
    operation: str
    is_where: bool
    callers: Sequence[Frame]


class DerivativeMode(TextEnum):
    FORWARD = "forward"
    REVERSE = "reverse"


class Derivative(NamedTuple):
    """The derivative of a line that isn't finite.

    Attributes:
        modes: One for each time that the line is differentiated, outermost first.
        is_finite_in_reverse: It is a first derivative in forward mode, and reverse mode was seen to be finite there.
    """

    modes: Sequence[DerivativeMode]
    is_finite_in_reverse: bool = False

    @property
    def order(self) -> int:
        return len(self.modes)


class KernelMemory(TextEnum):
    """The memory that Pallas doesn't initialise."""

    OUTPUT = "output"
    SCRATCH = "scratch"
    PADDING = "padding"  # the part of a block that is past the end of an input


class UnsetMemory(NamedTuple):
    """A kernel's NaN is gone once some `memory` is initialised.

    Attributes:
        unwritten: How many entries of the output are never written. The other fields are set only if some are.
        ranges: The start and the end of those entries along each axis of the output, which has this `shape`.
    """

    memory: KernelMemory
    unwritten: int = 0
    ranges: Sequence[tuple[int, int]] = ()
    shape: tuple[int, ...] = ()
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MadeByOperation:
    """An operation made the NaN or the infinity `value`, at the index `element` of its result.

    Attributes:
        cause: Why, as a sentence without its full stop.
        step: The operands of the equation that gave `value`. If `in_slope`, that is a part of the derivative's formula.
        overflowed: The dtype that was too small, if that is the cause.
        in_slope: The operation's own result is fine, and its derivative is not.
        operands: What it got at `element`, if it is elementwise. `spread` then counts the bad entries of its result.
        largest_operands: Otherwise, the largest magnitude in each operand. The message has them only if `tell_largest`.
        stopped_solver: The call whose loop ended early because its condition met this NaN.
        mask: What keeps the value out of the loss.
        derivative: Which derivative fails, if it is one that does.
        infinite_input: The name and entry of the argument that brought in the infinity, if this turned one into NaN.
        arrays: The whole operands, if they are small.
        inside_call: What the user passed, if the operation is internal to the function that they called.
        bad_index: The index that was out of bounds, if that is the cause.
        unset_memory: The memory that a kernel got the NaN from, if that is the cause.
    """

    place: Place
    phase: Phase
    primitive: str
    cause: str
    element: Element
    value: Scalar
    step: OperandValues
    overflowed: str | None = None
    in_slope: bool = False
    operands: OperandValues | None = None
    spread: NonFiniteCount | None = None
    largest_operands: Sequence[Scalar] = ()
    tell_largest: bool = False
    conversion: InfToNan | None = None
    stopped_solver: str | None = None
    mask: Masking | None = None
    derivative: Derivative | None = None
    infinite_input: tuple[str, Element] | None = None
    arrays: Sequence[np.ndarray] = ()
    inside_call: InsideCall | None = None
    bad_index: BadIndex | None = None
    unset_memory: UnsetMemory | None = None

    @property
    def masked_by(self) -> Frame | None:
        return self.mask.frame if self.mask else None


@dataclass(frozen=True, kw_only=True)
class CameFromInput:
    """The value was in an argument. `first_use` is the first of the user's operations that computes with it."""

    name: str
    is_parameter: bool
    element: Element
    value: Scalar
    spread: NonFiniteCount
    shard: Mapping[str, int]
    first_use: Place | None
    mask: Masking | None


@dataclass(frozen=True)
class ReturnedConstant:
    """The function returns a non-finite constant, which no operation has touched."""


class PathStep(NamedTuple):
    """A line that the value passed on its way to the output."""

    frame: Frame
    phase: Phase
    iterations: Sequence[int]
    element: Element
    value: Scalar


class Standing(enum.Enum):
    """How a fault relates to the others in its report."""

    FIRST = enum.auto()
    BEHIND_ANOTHER = enum.auto()  # it shows once an earlier one is fixed
    REPAIRED = enum.auto()  # by `stabilize`
    NOT_REPAIRABLE = enum.auto()


@dataclass(frozen=True)
class NonFinite(Evidence):
    """A NaN or an infinity, traced to its origin.

    Attributes:
        advice: What the registry recommends for the operation.
        has_remedy: Whether the registry also has a replacement for it. That is offered only with a `proof`.
        proof_was_tried: Whether the search for a fix has ended.
        was_given: The value was passed in or is a constant, and was not computed.
        may_be_inherited: It came in with state that an earlier failing step may have left behind.
        root: The root cause: the earlier operation that made the failing one's operand bad.
        growth: How the value that overflowed came to be so large.
        is_healthy_in_64_bits: The step was seen to be finite in 64 bits.
        is_healthy_unfused: It was seen to be finite when run one operation at a time.
        in_backward_solve: It is in an adjoint's solve from the end time to the start, and the forward solve is finite.
        gave_up: The solver that was handed the value, and so had no answer. The value need not reach any output.
    """

    symptom: Symptom
    origin: MadeByOperation | CameFromInput | ReturnedConstant
    path: Sequence[PathStep] = ()
    advice: str = ""
    has_remedy: bool = False
    proof: Proof | None = None
    proof_was_tried: bool = False
    was_given: bool = False
    may_be_inherited: bool = False
    standing: Standing = Standing.FIRST
    root: Root | None = None
    growth: Growth | None = None
    is_healthy_in_64_bits: bool = False
    is_healthy_unfused: bool = False
    in_backward_solve: bool = False
    gave_up: GaveUp | None = None
