"""Derivatives that disagree with finite differences, and what is to blame."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..finding import Frame
from .place import Evidence, Place, Scalar


class Slopes(NamedTuple):
    """JAX's derivative and finite differences, at an entry or along a random direction.

    If the array `is_complex`, `element` starts with 0 for a step in the real part, or 1 for the imaginary part.
    """

    analytic: Scalar
    numeric: Scalar
    error: Scalar
    element: Sequence[int]
    is_complex: bool = False


class Mistake(enum.Enum):
    """Common mistakes in a derivative rule."""

    SWAPPED = enum.auto()
    MISSING = enum.auto()
    SIGN = enum.auto()
    FACTOR = enum.auto()
    TRANSPOSED_RESULT = enum.auto()
    JACOBIAN_NOT_TRANSPOSED = enum.auto()
    CONJUGATED_RESULT = enum.auto()  # `conj(rule(cotangent))` is right
    CONJUGATED_COTANGENT = enum.auto()  # `rule(conj(cotangent))` is right
    CONJUGATED_JACOBIAN = enum.auto()  # `conj(rule(conj(cotangent)))` is right


class MistakePattern(NamedTuple):
    """A mistake that explains a rule's result: that is `factor` times the true one, or two arguments are `swapped`."""

    mistake: Mistake
    factor: float = 1.0
    swapped: Sequence[str] = ()


@dataclass(frozen=True)
class WrongOperation:
    """The base of each class that says what is to blame.

    Attributes:
        inner_derivatives: How many derivatives the loss itself takes around the operation, as for a force.
    """

    place: Place
    inner_derivatives: int = field(default=0, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class WrongRule(WrongOperation):
    """The custom derivative of `function`, defined at `rule`, is wrong for some of its `arguments`."""

    function: str
    rule: Frame
    arguments: Sequence[str]
    slopes: Slopes
    pattern: MistakePattern | None
    is_installed: bool = False  # the rule is in a library that the user's code calls
    definitions: Sequence[Frame] = ()  # of the rule and the function, without those that are JAX's own
    is_at_zero: bool = False  # the argument is exactly 0 at the entry of `slopes`
    only_copies: bool = False  # the function has no formula to get wrong, so its rule is a choice


@dataclass(frozen=True)
class WrongValue(WrongOperation):
    """A `function` returns `plain`, but under differentiation `by_rule`. `rule` is its JVP or backward rule."""

    function: str
    rule: Frame
    plain: Scalar
    by_rule: Scalar
    is_installed: bool = False  # these two are as for `WrongRule`
    definitions: Sequence[Frame] = ()
    forward: Frame | None = None  # the fwd rule of a `custom_vjp`, which is what returns the value


@dataclass(frozen=True)
class WrongSolve(WrongOperation):
    """A solve's derivative differs from the change of its result. If `only_reverse`, its forward mode is right."""

    only_reverse: bool = False


@dataclass(frozen=True)
class WrongPrimitive(WrongOperation):
    """The derivative of a primitive or a custom call differs from the change of its result.

    Attributes:
        rule: Its derivative rule, unless that is JAX's own.
        is_installed: Whether that rule is in a library.
        only_reverse: Whether its forward mode is right.
    """

    name: str
    rule: Frame | None
    is_installed: bool = False
    only_reverse: bool = False


@dataclass(frozen=True)
class WrongAdjoint(WrongOperation):
    """An ODE's gradient comes from solving it again backwards in time, and that gives a wrong one."""


@dataclass(frozen=True)
class JumpingValue(WrongOperation):
    """The first operation whose result jumps at this point, though the loss doesn't. It may not be the only cause."""


class Cut(enum.Enum):
    """The ways in which a value can change with the leaves, and yet have no derivative."""

    STOP_GRADIENT = enum.auto()
    SPARSE = enum.auto()  # a conversion to a sparse matrix leaves out the entries that are 0
    DISCRETE = enum.auto()  # it is an integer or a boolean


@dataclass(frozen=True)
class CutDerivative(WrongOperation):
    """The gradient lacks the slope of one value.

    Attributes:
        is_certain: If not, other such values may be to blame instead.
        is_meant: Whether it is a `stop_gradient` with no sign of being an accident.
    """

    cut: Cut
    is_certain: bool = True
    is_meant: bool = False


@dataclass(frozen=True)
class Unconverged(WrongOperation):
    """A solve has stopped with this `residual`, and its implicit derivative assumes a residual of 0."""

    residual: float


@dataclass(frozen=True)
class UnequalShards(WrongOperation):
    """`out_specs` calls a result replicated, but an entry is `first` on the first shard and `other` on another."""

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
class Tie(WrongOperation):
    """A decision is exactly where it switches, and the gradient gets a slope that the function doesn't have.

    Attributes:
        partner: For a kink, the one that cancels it.
        is_narrow: Whether it is not exactly at that point, but inside a narrow threshold.
        is_floor: Whether it is the derivative of a `maximum`, `minimum` or `clip` that holds its operand at the bound.
        workaround: For a tie inside a library, a change of the input with which the gradient is right.
    """

    decision: Decision
    partner: Place | None = None
    is_narrow: bool = False
    workaround: InputOffset | None = None
    is_floor: bool = False


@dataclass(frozen=True)
class DroppedIndex(WrongOperation):
    """A read is out of bounds on an axis of `size`. `index` is None if it lies before the start."""

    index: int | None
    size: int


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
