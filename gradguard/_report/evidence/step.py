"""What `gg.audit_step` finds."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ..finding import Frame
from .place import Evidence, Place


@dataclass(frozen=True)
class StepNotFinite(Evidence):
    """The step's loss or new parameters have a NaN or an infinity, so nothing else can be checked."""


class WhereCopiesPart(enum.Enum):
    NO_SUM = enum.auto()  # each device hands over its own gradient
    PARTIAL_SUM = enum.auto()  # the gradient is summed over devices, and still differs between some
    OWN_NORM = enum.auto()  # an equal gradient is scaled by a number that each device sums for itself
    AFTER_SUM = enum.auto()  # an equal gradient or update meets another value that differs
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class ParametersPart(Evidence):
    """After some `steps`, the devices' copies of the first of the `leaves` are a relative `gap` apart."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
    gap: float
    steps: int
    where: WhereCopiesPart


@dataclass(frozen=True)
class StateParts(Evidence):
    """The same for leaves that aren't trained, such as batch statistics."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
    gap: float
    steps: int


@dataclass(frozen=True)
class LossOfOneDevice(Evidence):
    """A loss is declared replicated, and the devices' copies are a relative `gap` apart."""

    frames: Sequence[Frame]
    loss: str
    gap: float


@dataclass(frozen=True)
class NormOfOneShard(Evidence):
    """An update depends on a sum over the gradient that is between `least` and `most`, by device."""

    frames: Sequence[Frame]
    least: float
    most: float


class GroupEffect(enum.Enum):
    """What is computed for each group of examples by itself."""

    COUNT = enum.auto()  # a mean over a count that differs between groups
    GRADIENT = enum.auto()  # a function of the group's gradient, such as its norm
    STATISTIC = enum.auto()


@dataclass(frozen=True)
class SplitMatters(Evidence):
    """With the examples shuffled between the `groups`, the loss and the gradient move by these relative gaps.

    Attributes:
        groups: "devices", "microbatches", or both.
        counts: For a `COUNT`, that of each group.
    """

    place: Place
    effect: GroupEffect
    loss_gap: float
    gradient_gap: float
    groups: Sequence[str]
    counts: Sequence[float] = ()


class FactorMeaning(enum.Enum):
    """What else a factor, or its inverse, is."""

    DEVICES = enum.auto()
    MESH_AXIS = enum.auto()
    MICROBATCHES = enum.auto()
    LOSS_SCALE = enum.auto()
    SIGN = enum.auto()


class SlopeCause(enum.Enum):
    CHANGED = enum.auto()  # the step has the right gradient, and then scales it
    RULE = enum.auto()  # with one custom derivative, the loss has just the step's gradient
    SUMMED_TWICE = enum.auto()  # a sum over devices gets a gradient that is already summed
    TRANSPOSED_SUM = enum.auto()  # the backward pass of a sum over devices adds up equal cotangents
    OVERWRITTEN = enum.auto()  # the gradient is taken several times, and not all results are used
    UNTRIED_RULE = enum.auto()  # the gradient comes through a custom derivative, and no other line touches it
    OTHER_PARAMETERS = enum.auto()  # the gradient doesn't depend on the parameters that the loss reads
    OTHER_LOSS = enum.auto()  # the loss that is differentiated is not the one that is returned
    OTHER_LEAF = enum.auto()  # the gradient is the slope of another leaf
    UNKNOWN = enum.auto()


@dataclass(frozen=True, kw_only=True)
class WrongSlope(Evidence):
    """The optimizer doesn't get the slope of the `loss` for some `leaves`.

    Attributes:
        suspects: The lines that the gradient passes through, the likeliest first. Empty if one is confirmed.
        gap: For the first leaf, the distance between the two over the norm of the slope.
        factor: The gradient over the slope, if it is a multiple of that.
        includes_a_rate: The optimizer is the user's own, and its learning rate may allow for a factor.
    """

    frames: Sequence[Frame]
    suspects: Sequence[Frame]
    leaves: Sequence[str]
    loss: str
    gap: float
    factor: float | None
    meaning: FactorMeaning | None
    cause: SlopeCause
    others_are_right: bool
    includes_a_rate: bool


@dataclass(frozen=True)
class GradientKept(Evidence):
    """Each step adds its gradient to these `leaves` of the state, and updates with the sum."""

    frames: Sequence[Frame]
    leaves: Sequence[str]


@dataclass(frozen=True)
class SumOverSteps(Evidence):
    """The gradients of several steps on one batch add up to `factor` times a `leaf`'s slope, and aren't divided."""

    frames: Sequence[Frame]
    leaf: str
    factor: float


@dataclass(frozen=True)
class GradientOfZero(Evidence):
    """An optimizer gets zeros for some `leaves` that the loss has a slope for. A custom derivative may be the cause."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
    is_by_a_rule: bool


@dataclass(frozen=True)
class StepsUphill(Evidence):
    """The right gradient moves these `leaves` in the direction in which the loss rises."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
    is_all: bool


class Repetition(enum.Enum):
    """What gets the same random numbers."""

    DEVICES = enum.auto()
    MICROBATCHES = enum.auto()
    ITERATIONS = enum.auto()  # of a loop in which each depends on the last, as layers do
    VMAP = enum.auto()
    LINES = enum.auto()
    STEPS = enum.auto()
    SOME_STEPS = enum.auto()  # the step before had the same key, and the next has another
    NEXT_STEP = enum.auto()  # another draw of the next step has this one's key
    STEPS_OF_CONSTANT = enum.auto()  # as `STEPS`, but the numbers aren't applied to the batch entry by entry


@dataclass(frozen=True)
class SameDraws(Evidence):
    """A `draw` gives the same numbers `count` times. The `frames` are where a new key is needed.

    Attributes:
        axes: For `DEVICES`, the mesh axes along which the numbers are equal.
        leaves: For steps, the arguments that the key comes from.
    """

    frames: Sequence[Frame]
    draw: Place
    repetition: Repetition
    count: int
    axes: Sequence[str] = ()
    leaves: Sequence[str] = ()


class Standstill(enum.Enum):
    """Why a leaf doesn't move."""

    DISCONNECTED = enum.auto()  # its new value isn't computed from any gradient
    ZERO_UPDATE = enum.auto()
    NOTHING_MOVES = enum.auto()  # no other parameter does either
    ROUNDED = enum.auto()  # in 64 bits it would


@dataclass(frozen=True)
class LeavesNeverMove(Evidence):
    """Some `leaves` are unchanged after `steps`. The first has this `dtype`, and a gradient of this `norm`."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
    norm: float
    steps: int
    reason: Standstill
    dtype: str


@dataclass(frozen=True)
class MomentsDiscarded(Evidence):
    """An optimizer computes new values for these `leaves` of its state, and the step returns the old ones."""

    frames: Sequence[Frame]
    leaves: Sequence[str]
