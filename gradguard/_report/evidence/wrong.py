"""Derivatives that disagree with finite differences, and what is to blame."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..finding import Frame
from .place import Evidence, Place, Scalar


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


class MistakePattern(NamedTuple):
    """A mistake that explains a rule's result: that is `factor` times the true one, or two arguments are `swapped`."""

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
    pattern: MistakePattern | None
    is_installed: bool = False  # the rule is in a library that the user's code calls


@dataclass(frozen=True)
class WrongValue:
    """A `function` returns `plain`, but under differentiation `by_rule`. `rule` is its JVP or backward rule."""

    place: Place
    function: str
    rule: Frame
    plain: Scalar
    by_rule: Scalar


@dataclass(frozen=True)
class WrongSolve:
    """A right derivative goes into a solve, and a wrong one comes out. `rule` is set if the user wrote one for it."""

    place: Place
    rule: Frame | None


@dataclass(frozen=True)
class Unconverged:
    """A solve has stopped with this `residual`, and its implicit derivative assumes a residual of 0."""

    place: Place
    residual: float


@dataclass(frozen=True)
class UnequalShards:
    """`out_specs` calls a result replicated, but an entry is `first` on the first shard and `other` on another."""

    place: Place
    first: Scalar
    other: Scalar


class Decision(enum.Enum):
    """The ways in which a program decides something by a value. A gradient treats the outcome as constant."""

    BRANCH = enum.auto()  # `where`, `cond`
    MASK = enum.auto()  # a comparison that is used as a number
    INDEX = enum.auto()  # from `argmax` or `searchsorted`
    STEP = enum.auto()  # `sign`, `floor`
    KINK = enum.auto()  # `maximum`, `abs`, `relu`


class InputOffset(NamedTuple):
    """With `step` added to one entry of a leaf, JAX's gradient for that entry is `slope`."""

    leaf: str
    element: Sequence[int]
    step: float
    slope: float


@dataclass(frozen=True)
class Tie:
    """A decision is exactly where it switches, and the gradient gets a slope that the function doesn't have.

    Attributes:
        partner: For a kink, the one that cancels it.
        is_narrow: Whether it is not exactly at that point, but inside a narrow threshold.
        workaround: For a tie inside a library, a change of the input with which the gradient is right.
    """

    place: Place
    decision: Decision
    partner: Place | None = None
    is_narrow: bool = False
    workaround: InputOffset | None = None


@dataclass(frozen=True)
class DroppedIndex:
    """A read is out of bounds on an axis of `size`. `index` is None if it lies before the start."""

    place: Place
    index: int | None
    size: int


WrongOperation = WrongRule | WrongValue | WrongSolve | Unconverged | UnequalShards | Tie | DroppedIndex


@dataclass(frozen=True)
class WrongGradient(Evidence):
    """The gradient of some leaves is wrong.

    Attributes:
        worst: The name and the slopes of the worst leaf. None if only the culprit, tested by itself, is wrong.
        has_rules: Whether the gradient passes through a custom rule of the user's.
        changes_value: Whether all that is known is that the loss has another value while it is differentiated.
    """

    leaves: Sequence[str]
    culprit: WrongOperation | None
    worst: tuple[str, Slopes] | None
    has_rules: bool = False
    changes_value: bool = False


@dataclass(frozen=True)
class NotConfirmed(Evidence):
    """Finite differences could neither confirm nor refute the gradient of some leaves. `place` is the kink's."""

    leaves: Sequence[str]
    verdict: str
    reason: str
    place: Place | None = None
    did_not_run: bool = False  # the function has no value in 64 bits, so nothing at all was compared
