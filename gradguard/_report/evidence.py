"""What a diagnosis has established, as typed data. `messages/` turns each of these into a `Finding`.

A diagnosis composes no sentence. For `jnp.sqrt(x)` at 0 it hands over, roughly:

    NonFinite(Symptom("Inf", leaves=["x"]), Made(Place("jnp.sqrt", frames), Phase.BACKWARD, "sqrt", ...))

Sentences that belong to one operation, such as why a logarithm fails, come from its entry in `_ops`, and pass through
here as text. Nothing in this module refers to a jaxpr, so evidence can be copied and pickled with its report.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .kinds import Kind, Phase, Word
from .model import Frame

Scalar = float | complex | np.generic
Element = tuple[int, ...]  # the index of one entry of an array
Range = tuple[float, float]  # the least and the largest entry


@dataclass(frozen=True)
class Place:
    """Where something happened.

    Attributes:
        operation: As the user wrote it, such as "jnp.sqrt" or "/". It is only ever shown, and decides nothing.
        frames: The user's call stack, innermost first.
        iterations: The index in each enclosing loop, outermost first. `lanes` has the same for vmaps.
        shard: The position along each mesh axis.
        after_parameter: In a model with many parameters, the one that was used last.
    """

    operation: str
    frames: Sequence[Frame]
    iterations: Sequence[int] = ()
    lanes: Sequence[int] = ()
    shard: Mapping[str, int] = field(default_factory=dict)
    after_parameter: str | None = None


# NaN and inf


@dataclass(frozen=True)
class Symptom:
    """What the results of a step show.

    Attributes:
        value: "NaN", "Inf", or "NaN or Inf" if only the device's flags are known.
        outputs: The names of those that aren't finite. `leaves` has the same for gradients.
        entries: How many entries of those arrays aren't finite, and how many they have in all.
    """

    value: str
    outputs: Sequence[str] = ()
    leaves: Sequence[str] = ()
    loss: float | None = None
    entries: tuple[int, int] | None = None


class Spread(NamedTuple):
    """How many of an array's entries aren't finite, and whether those are just the diagonal of a matrix."""

    bad: int
    size: int
    is_diagonal: bool


class Operands(NamedTuple):
    """What an elementwise operation got at one entry. `symbol` is the sign between two operands, if it has one."""

    values: Sequence[Scalar]
    symbol: str | None = None


class Conversion(NamedTuple):
    """The later operation at which an infinity became NaN. `frame` is None if that is on the culprit's own line."""

    operation: str
    operands: Operands
    is_backward: bool
    frame: Frame | None


@dataclass(frozen=True, kw_only=True)
class Made:
    """An operation made the value.

    Attributes:
        cause: Why, as a sentence without its full stop.
        overflowed: The dtype that was too small, if that is the cause.
        in_slope: The operation's own result is fine, and its derivative is not.
        operands: What it got at `element`, if it is elementwise. `spread` then describes its result.
        largest_operands: Otherwise, the largest magnitude in each operand. They are told only if `tell_largest`.
        step: The elementary operation that gave `value`. In a slope, that is a part of the derivative's formula.
        stopped_solver: The call whose loop ended early because it tested this NaN.
        masked_by: The `where` that keeps the value out of the loss.
        infinite_input: The name and entry of the argument that brought in the infinity, if this turned one into NaN.
        arrays: The whole operands, if they are small.
    """

    place: Place
    phase: Phase
    primitive: str
    cause: str
    element: Element
    value: Scalar
    step: Operands
    overflowed: str | None = None
    in_slope: bool = False
    operands: Operands | None = None
    spread: Spread | None = None
    largest_operands: Sequence[Scalar] = ()
    tell_largest: bool = False
    conversion: Conversion | None = None
    stopped_solver: str | None = None
    masked_by: Frame | None = None
    infinite_input: tuple[str, Element] | None = None
    arrays: Sequence[np.ndarray] = ()


@dataclass(frozen=True, kw_only=True)
class CameIn:
    """The value was in an argument. `first_use` is the first of the user's operations that computes with it."""

    name: str
    is_parameter: bool
    element: Element
    value: Scalar
    spread: Spread
    shard: Mapping[str, int]
    first_use: Place | None
    masked_by: Frame | None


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


@dataclass(frozen=True, kw_only=True)
class Proof:
    """A change that was replayed, and helped.

    Attributes:
        change: The function to use, such as "gg.safe_sqrt".
        wraps_loss: It goes around the whole loss, and doesn't replace an operation.
        inside: If the user's call holds more than the operation that it replaces, that operation's name.
        is_finite: Whether everything became finite. If not, this fault is gone and another one shows.
        with_gradient: Whether the replay included the gradient.
        same_loss: None if the step has no loss.
        loss: What the loss became.
        is_differentiated: Whether that number is a loss, and not just a function's result.
    """

    change: str
    wraps_loss: bool = False
    inside: str | None = None
    is_finite: bool
    with_gradient: bool
    same_loss: bool | None
    loss: float | None
    is_differentiated: bool


class Standing(enum.Enum):
    """How a fault relates to the others in its report."""

    FIRST = enum.auto()
    BEHIND_ANOTHER = enum.auto()  # it shows once an earlier one is fixed
    REPAIRED = enum.auto()  # by `stabilize`
    NOT_REPAIRABLE = enum.auto()


@dataclass(frozen=True)
class NonFinite:
    """A NaN or an infinity, traced to its origin.

    Attributes:
        advice: What the operation's entry recommends.
        has_remedy: Whether the entry also has a remedy, which is offered only with a `proof`.
        proof_was_tried: Whether the search for a fix has ended.
        was_given: The value was passed in or written down, and not computed.
        may_be_inherited: It came in with state that an earlier failing step may have left behind.
    """

    symptom: Symptom
    origin: Made | CameIn | ReturnedConstant
    path: Sequence[PathStep] = ()
    advice: str = ""
    has_remedy: bool = False
    proof: Proof | None = None
    proof_was_tried: bool = False
    was_given: bool = False
    may_be_inherited: bool = False
    standing: Standing = Standing.FIRST


# Zero, vanishing and exploding gradients


class ZeroReason(Word):
    """Why no gradient gets past an operation. Where several paths are cut, the earliest reason here is told."""

    DEAD_RELU = "dead_relu"
    SINGLE = "single"
    SATURATION = "saturation"
    CLIP = "clip"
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


@dataclass(frozen=True)
class ZeroGradient:
    """Some leaves get no gradient, because of the operation at `place`, whose operand had this range."""

    leaves: Sequence[str]
    reason: ZeroReason
    place: Place | None
    operand: Range | None


@dataclass(frozen=True, kw_only=True)
class Trend:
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
class Saturated:
    """A squashing function got operands so far out that it passes on only `slope` of the gradient."""

    place: Place
    leaves: Sequence[str]
    operand: Range
    slope: float


@dataclass(frozen=True, kw_only=True)
class LargeGradient:
    """Of some large gradients, `largest` has this `norm` for entries of about `typical`. `place` gives it `gain`."""

    place: Place
    leaves: Sequence[str]
    largest: str
    norm: float
    typical: float
    gain: float


@dataclass(frozen=True)
class Float16Underflow:
    """A gradient's entries are of about the size `typical`, which float16 can't hold."""

    place: Place
    leaves: Sequence[str]
    typical: float


@dataclass(frozen=True)
class Float16Overflow:
    """A value, or else its gradient, is too large for float16."""

    place: Place
    leaves: Sequence[str]
    in_gradient: bool


@dataclass(frozen=True)
class Cancelled:
    """The gradients of some leaves are what is left of much larger terms.

    Attributes:
        elements: For a leaf in which only some entries cancel, the first of those.
        gradient: That of the first leaf, at its first such entry. `terms` is the size of what cancels there.
    """

    leaves: Sequence[str]
    elements: Mapping[str, list[list[int]]]
    gradient: Scalar
    terms: Scalar


# Wrong derivatives


class Slopes(NamedTuple):
    """JAX's derivative and finite differences, at an entry or along a random direction."""

    analytic: Scalar
    numeric: Scalar
    error: Scalar
    element: Sequence[int]


class Mistake(enum.Enum):
    """Common mistakes in a derivative rule."""

    SWAPPED = enum.auto()
    MISSING = enum.auto()
    SIGN = enum.auto()
    FACTOR = enum.auto()
    TRANSPOSED_RESULT = enum.auto()
    JACOBIAN_NOT_TRANSPOSED = enum.auto()


class Pattern(NamedTuple):
    """A mistake that fits, with the `factor` that is too much, or the names of the `swapped` arguments."""

    mistake: Mistake
    factor: float = 1.0
    swapped: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class WrongRule:
    """The custom derivative of `function`, defined at `rule`, is wrong for some of its `arguments`."""

    place: Place
    function: str
    rule: Frame
    arguments: Sequence[str]
    slopes: Slopes
    pattern: Pattern | None


@dataclass(frozen=True)
class WrongSolve:
    """A right derivative goes into a solve, and a wrong one comes out. `rule` is set if the user wrote one for it."""

    place: Place
    rule: Frame | None


@dataclass(frozen=True)
class WrongGradient:
    """The gradient of some leaves is wrong. `worst` is the worst leaf, unless only the culprit could be tested."""

    leaves: Sequence[str]
    culprit: WrongRule | WrongSolve | None
    worst: tuple[str, Slopes] | None


@dataclass(frozen=True)
class NotConfirmed:
    """Finite differences could neither confirm nor refute the gradient of some leaves."""

    leaves: Sequence[str]
    verdict: str
    reason: str


# Checks


@dataclass(frozen=True)
class FailedCheck:
    """A `gg.check` failed.

    Attributes:
        values: What the user asked to see: each value's entry at `element`, or else its least and largest.
        lacks_iteration: It was in a loop with no checked function around it, which would have counted.
    """

    place: Place
    message: str
    element: Element
    values: Mapping[str, np.ndarray]
    lacks_iteration: bool = False


@dataclass(frozen=True, kw_only=True)
class Clamped:
    """A safe primitive got `count` entries from well outside its domain, the first of which is `value`."""

    place: Place
    function: str
    needs: str
    element: Element
    value: Scalar
    count: int


# What is known without a diagnosis, or after one that didn't finish


@dataclass(frozen=True)
class Flagged:
    """The device raised a flag of this kind for some leaves. `norms` are given for those that passed a bound."""

    kind: Kind
    leaves: Sequence[str] = ()
    norms: Sequence[float] = ()


@dataclass(frozen=True)
class SeenNonFinite:
    """A NaN or an infinity that has been seen, but not traced."""

    symptom: Symptom
    shard: Mapping[str, int] = field(default_factory=dict)


class NanInput(NamedTuple):
    """An argument that holds a NaN, which the device can tell without a replay."""

    name: str
    element: Element
    shard: Mapping[str, int]


@dataclass(frozen=True)
class NotLocated:
    """What was seen, and the `reason` that no more can be said."""

    seen: Flagged | SeenNonFinite
    reason: str
    nan_input: NanInput | None = None


@dataclass(frozen=True)
class Unfinished:
    """A stage of the diagnosis failed, or ran out of time. Unless `finite_is_known`, a NaN may have been missed."""

    stage: str
    reason: str
    finite_is_known: bool


Evidence = (
    NonFinite
    | ZeroGradient
    | Trend
    | Saturated
    | LargeGradient
    | Float16Underflow
    | Float16Overflow
    | Cancelled
    | WrongGradient
    | NotConfirmed
    | FailedCheck
    | Clamped
    | Flagged
    | SeenNonFinite
    | NotLocated
    | Unfinished
)
