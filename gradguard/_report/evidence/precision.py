"""Gradients that are right as formulas, and spoiled by rounding."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..finding import Frame
from .place import Element, Evidence, Place, Scalar
from .proof import Proof


class Mechanism(enum.Enum):
    """How digits are lost. The values are stored in reports."""

    CANCELLATION = "cancellation"  # nearly equal terms are subtracted, which leaves their rounding
    ABSORPTION = "absorption"  # a term is small beside the sum that it is added to
    CAST = "cast"
    UNDERFLOW = "underflow"
    OVERFLOW = "overflow"
    CONDITIONING = "conditioning"  # what follows is very sensitive to an ordinary rounding


class Unlocated(enum.Enum):
    """Why no line is named."""

    UNFINISHED = enum.auto()
    SPREAD = enum.auto()  # no few lines make the error
    COMPILER = enum.auto()  # one operation at a time, the gradient is accurate


class WorstLeaf(NamedTuple):
    """A leaf's relative `error` in norm and, if known, the entry that is furthest off, with its two values.

    If `is_of_entry`, the leaf is accurate in norm, and the error is that entry's.
    """

    name: str
    error: float
    element: Element = ()
    own: Scalar | None = None
    exact: Scalar | None = None
    is_of_entry: bool = False


class GuiltyLine(NamedTuple):
    """A line, and its `share` of the squared error."""

    frame: Frame
    share: float


@dataclass(frozen=True, kw_only=True)
class Culprits:
    """The fewest lines whose rounding spoils a gradient, the worst first. The other fields describe that first line.

    Attributes:
        place: Where its digits are lost. If `is_at_the_sum`, that is a sum which cancels, perhaps on a later line.
        error_without: The worst leaf's error if these lines don't round.
        rounds: The operation whose rounding starts the loss.
        constant: A factor of that operation as it was written and as its dtype holds it, if the two differ.
        format: The name of the format that it rounds to.
        rounding: The relative error of one rounding in that format.
        factor: How many times larger a sum's terms are than its result, or a sum than the term that it absorbs.
            For conditioning, how many roundings the operation's own result is off by, if that is the cause.
        in_derivative: Whether the digits are lost in computing the gradient, and not the loss.
        is_in_a_rule: Whether the line is itself a part of a custom derivative rule.
        is_in_jax: Whether all of it happens inside the one function of JAX's that the line calls.
        feeds_a_solve: Whether the rounded value is a matrix product that goes on into a linear solve.
    """

    place: Place
    lines: Sequence[GuiltyLine]
    error_without: float
    mechanism: Mechanism
    format: str
    rounding: float
    rounds: Place
    constant: tuple[float, float] | None
    is_at_the_sum: bool
    factor: float | None
    in_derivative: bool
    is_in_a_rule: bool
    is_in_jax: bool
    feeds_a_solve: bool


class BackwardSolve(NamedTuple):
    """The ODE solver at `place` solves backwards for its gradient. Its own rounding spoils that, and not the loss."""

    place: Place


@dataclass(frozen=True, kw_only=True)
class Inaccurate(Evidence):
    """Rounding spoils the gradient of some leaves.

    Attributes:
        simulated: The format in words, if the rounding is only that of a simulation.
    """

    leaves: Sequence[str]
    worst: WorstLeaf
    culprits: Culprits | BackwardSolve | Unlocated
    proof: Proof | None = None
    only_without_jit: bool = False
    simulated: str | None = None
