"""What `gg.monitor` sees over several records."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ..enums import Kind
from .place import Evidence

RECORDS_IN_A_ROW = 3  # that must show a problem before the monitor warns of it
MAX_UPDATE_RATIO = 0.1
MAX_GROWTH = 100.0
MIN_SHARE = 1e-4


class LeafProblem(enum.Enum):
    NO_GRADIENT = enum.auto()
    LARGE_UPDATES = enum.auto()  # the update's norm is over `MAX_UPDATE_RATIO` times the parameter's
    GROWN = enum.auto()  # the gradient's norm is over `MAX_GROWTH` times what it was at the start
    FADED = enum.auto()  # the leaf's share of the global gradient norm is under `MIN_SHARE` times that at the start

    @property
    def kind(self) -> Kind:
        return {LeafProblem.NO_GRADIENT: Kind.ZERO, LeafProblem.FADED: Kind.VANISHING}.get(self, Kind.EXPLODING)


@dataclass(frozen=True)
class GrownParameters:
    """The norms of some parameters are at least `factor` times what they were at step `since`."""

    leaves: Sequence[str]
    factor: float
    since: int


@dataclass(frozen=True)
class LastingProblem(Evidence):
    """Some leaves have had the same problem in `RECORDS_IN_A_ROW` records, the last of which is that of `step`."""

    problem: LeafProblem
    leaves: Sequence[str]
    step: int
    grown: GrownParameters | None = None


@dataclass(frozen=True)
class TooSmallUpdate:
    """A leaf's recorded updates were at most `ratio` times its norm, which is under the precision of its dtype."""

    ratio: float
    dtype: str


@dataclass(frozen=True)
class FrozenLeaves(Evidence):
    """Some leaves have had a gradient, and the same bits in all records from step `since` to `step`.

    Either the updates of all of them are too small to be added, and `too_small` describes those of the first leaf, or
    it is None, and other leaves have moved.
    """

    leaves: Sequence[str]
    since: int
    step: int
    too_small: TooSmallUpdate | None
