"""Gradients that are right, and yet say nothing of what a real step will do."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from .place import Element, Evidence, Place


@dataclass(frozen=True, kw_only=True)
class Chaos(Evidence):
    """In the loop at `place`, a change of the leaves grows exponentially while the state stays bounded.

    Attributes:
        rate: The factor by which it grows in each of the loop's `length` steps.
        horizon: The number of steps in which a change of the share `step` grows to the whole.
        promised: How much the gradient says that the loss changes, when each entry moves uphill by the share `step`.
        real: How much it does change, in the direction where that is more.
    """

    place: Place
    leaves: Sequence[str]
    rate: float
    length: int
    horizon: int
    step: float
    promised: float
    real: float


class Switch(enum.Enum):
    """What a decision that moves with the leaves stands for."""

    TIME = enum.auto()  # the time step of an impact or a gate
    ACCEPTANCE = enum.auto()  # which proposal a rejection sampler or a Metropolis chain takes
    THRESHOLD = enum.auto()  # on which side each sample lies, as for a digital payoff
    EDGE = enum.auto()  # on which side each point of a grid lies, as in a renderer or a level set
    BIN = enum.auto()  # which bin or whole number each value falls to


@dataclass(frozen=True, kw_only=True)
class MovingSwitch(Evidence):
    """The switch at `place` moves with the leaves, and the loss jumps whenever it passes a time step, sample or cell.

    Attributes:
        probed: The leaves that `gradient` and `slope` are for.
        element: The entry that was moved, by `step` to each side. If it is None, every entry was moved uphill by the
            share `step` of its size.
    """

    place: Place
    switch: Switch
    leaves: Sequence[str]
    probed: Sequence[str]
    element: Element | None
    step: float
    gradient: float
    slope: float
