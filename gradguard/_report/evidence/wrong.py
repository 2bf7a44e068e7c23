"""Wrong derivatives."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model import Frame
from .place import Place, Scalar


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
