"""Where a watched run went wrong."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model import Frame
from .nonfinite import NonFinite
from .place import Element, Evidence
from .unlocated import NotLocated


class Oddity(enum.IntEnum):
    """How an entry of an example differs from those of other examples. The later, the more it says."""

    JUST_OUTSIDE = enum.auto()  # an integer past the range of all others, as a label may be
    SIGN = enum.auto()  # all others are positive
    ZEROS = enum.auto()  # the whole example is zero, and no other is
    FAR = enum.auto()
    NOT_FINITE = enum.auto()


class Feature(NamedTuple):
    """The entry of a batch that stands out. `least` and `most` are the range of its like in ordinary examples."""

    name: str
    element: Element
    value: float
    least: float
    most: float
    oddity: Oddity


@dataclass(frozen=True, kw_only=True)
class GuiltyBatch:
    """With an ordinary batch in the place of this one, the trouble didn't come.

    Attributes:
        examples: The guilty rows. It is empty if no few rows account for it.
        is_whole: Those are all of its rows.
        leaves: Those of the state that it moved far more than an ordinary batch does, parameters first.
        leap: How many times as far the first of them moved. None if the batch made its own step fail.
        others: Later steps whose batches had to be replaced as well.
    """

    step: int
    examples: Sequence[int]
    feature: Feature | None
    is_whole: bool = False
    leaves: Sequence[str] = ()
    leap: float | None = None
    others: Sequence[int] = ()

    @property
    def is_corrupt(self) -> bool:
        """Whether its data alone shows that something is wrong with it."""
        return self.feature is not None and self.feature.oddity >= Oddity.FAR


class Course(NamedTuple):
    """One entry of a leaf, before each of some steps.

    Attributes:
        is_alone: It accounts for the fault. If not, the leaf does as a whole, and this entry moved furthest.
        thrown_to: Its value in the failing step, if it leapt there from the end of this course.
    """

    name: str
    element: Element
    steps: Sequence[int]
    values: Sequence[float]
    is_alone: bool
    thrown_to: float | None = None


@dataclass(frozen=True)
class Drift:
    """With these leaves put back to their values at `restored_from`, the failing step is finite."""

    courses: Sequence[Course]
    restored_from: int


@dataclass(frozen=True, kw_only=True)
class Instability:
    """The loss grew step after step, and didn't with the updates scaled by `factor`.

    Attributes:
        step: The last at which it was ordinary.
        losses: At that step, and the highest finite one. None if the step returns no loss.
        replayed: The first and the last step that were run with smaller updates.
        leaves: The parameters that grew, the worst first.
    """

    step: int
    losses: tuple[float, float] | None
    factor: float
    replayed: tuple[int, int]
    leaves: Sequence[str]


@dataclass(frozen=True)
class UnknownOrigin:
    """Nothing was confirmed in the steps from `since` on. Or else the search stopped, for this `reason`.

    Attributes:
        last_ordinary: If the loss had blown up before the failing step, the last step at which it hadn't.
    """

    since: int | None = None
    reason: str = ""
    last_ordinary: int | None = None


Origin = GuiltyBatch | Drift | Instability | UnknownOrigin


class Spike(NamedTuple):
    """A loss that jumped to `peak` from around `usual`, and stayed near `level` for some `steps`."""

    usual: float
    peak: float
    level: float
    steps: int
    frames: Sequence[Frame]


class Disagreement(enum.Enum):
    """How a rerun differed."""

    NO_FAULT = enum.auto()  # the trouble didn't come again
    OTHER_NUMBERS = enum.auto()  # the step was run twice on the same arguments, with two results
    NOT_REPEATED = enum.auto()  # the trouble didn't come again, but the rerun was not exactly the step of the run


class Recovery(enum.Enum):
    """What came of `recover=True`."""

    DONE = enum.auto()
    NO_CURE = enum.auto()  # leaving a batch out is none for this origin
    NO_ORIGIN = enum.auto()
    OUT_OF_TRIES = enum.auto()
    STATE_REPLACED = enum.auto()  # the caller has passed another state since
    SPOILED_ARGUMENT = enum.auto()  # another argument has gone bad since, and stayed so
    LOOP_REACTED = enum.auto()  # it has read the damaged run's values, and changed a number that it passes
    PYTHON = enum.auto()  # the step's Python code might have done otherwise without the batch
    NOT_KEPT = enum.auto()  # a later step's arguments
    UNLIKE_RUN = enum.auto()  # a replay gives other numbers than the run did
    RUN_ENDED = enum.auto()  # nobody is left to get the rewound state


@dataclass(frozen=True, kw_only=True)
class RunFault(Evidence):
    """A step of a watched run that failed, or at which a spike began.

    Attributes:
        is_logged: The step isn't jitted as a whole, so its operations were replayed without its Python code.
    """

    step: int
    symptom: NonFinite | NotLocated | Spike
    origin: Origin
    disagreement: Disagreement | None = None
    recovery: Recovery | None = None
    is_logged: bool = False
