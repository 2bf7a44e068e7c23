"""What `gg.watch` has established about where a run began to go wrong."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..finding import Frame
from .nonfinite import NonFinite
from .place import Element, Evidence
from .unlocated import NotLocated


class Oddity(enum.IntEnum):
    """How an entry of an example differs from those of other examples. Later members are stronger signs of bad data."""

    JUST_OUTSIDE = enum.auto()  # an integer past the range of all others, as a label may be
    SIGN = enum.auto()  # it is zero or negative, and all others are positive
    ZEROS = enum.auto()  # the whole example is zero, and no other is
    FAR = enum.auto()
    NOT_FINITE = enum.auto()


class OddEntry(NamedTuple):
    """The entry of a batch that stands out. `least` and `most` are the range that it has in ordinary examples."""

    name: str
    element: Element
    value: float
    least: float
    most: float
    oddity: Oddity


@dataclass(frozen=True, kw_only=True)
class GuiltyBatch:
    """A batch without which the run is healthy: it was replayed with an ordinary batch in its place.

    Attributes:
        examples: The guilty rows. Empty if the harm wasn't narrowed down to a few.
        is_whole: Whether those are all of its rows.
        leaves: The leaves of the state that it moved far more than an ordinary batch does, parameters first.
        move_ratio: How many times as far the first of them moved. None if the batch made its own step fail.
        others: Later steps whose batches had to be replaced as well.
    """

    step: int
    examples: Sequence[int]
    odd_entry: OddEntry | None
    is_whole: bool = False
    leaves: Sequence[str] = ()
    move_ratio: float | None = None
    others: Sequence[int] = ()

    @property
    def is_corrupt(self) -> bool:
        """Whether its data alone shows that something is wrong with it."""
        return self.odd_entry is not None and self.odd_entry.oddity >= Oddity.FAR


class Trajectory(NamedTuple):
    """The values that one entry of a leaf had before each of some steps.

    Attributes:
        is_alone: Whether this entry accounts for the fault. If not, the whole leaf does, and this entry moved furthest.
        thrown_to: Its value in the failing step, if it jumped there from the end of the trajectory.
    """

    name: str
    element: Element
    steps: Sequence[int]
    values: Sequence[float]
    is_alone: bool
    thrown_to: float | None = None


@dataclass(frozen=True)
class Drift:
    """Leaves that moved gradually. With their values from the step `restored_from`, the failing step is finite."""

    trajectories: Sequence[Trajectory]
    restored_from: int


class LeafGrowth(NamedTuple):
    """The largest magnitude in a leaf after each of some steps. `held` is what it was when the loss was lowest."""

    name: str
    steps: Sequence[int]
    sizes: Sequence[float]
    held: float


class ActivationKind(enum.StrEnum):
    """What a value is used for in the step's program, which decides how to keep it from growing."""

    ATTENTION = enum.auto()  # a product of two activations, whose softmax weights a third
    TEMPERATURE = enum.auto()  # logits that a scalar or a vector multiplies or divides
    SOFTMAX = enum.auto()  # any other input of a softmax, such as a model's output or a router's
    SATURATING = enum.auto()  # the input of a tanh or a sigmoid


class GrownActivation(NamedTuple):
    """A value that reaches `size` in the latest step, and `held` with the leaves that grew scaled back."""

    kind: ActivationKind
    frames: Sequence[Frame]
    size: float
    held: float


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """Leaves whose size changed steadily. With them held at an earlier size, the loss comes back down.

    Attributes:
        leaves: The one that began first comes first.
        activation: The first value that this leaf has made large, if any.
        replayed: The first and the last step that were run with the leaves held.
        held_level: The median loss at the end of that replay.
        frames: The line that computes the loss.
    """

    leaves: Sequence[LeafGrowth]
    activation: GrownActivation | None
    replayed: tuple[int, int]
    held_level: float
    frames: Sequence[Frame]


@dataclass(frozen=True, kw_only=True)
class Instability:
    """The loss grew step after step, and didn't with the updates scaled by `factor`.

    Attributes:
        step: The last step at which the loss was ordinary.
        losses: The loss at that step, and the highest finite one. None if the step returns no loss.
        replayed: The first and the last step that were run with smaller updates.
        leaves: The parameters that grew, the worst first.
    """

    step: int
    losses: tuple[float, float] | None
    factor: float
    replayed: tuple[int, int]
    leaves: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class MissingConjugate:
    """The updates of some complex `leaves` go uphill in their imaginary parts. Conjugated, they make the loss fall.

    Attributes:
        frames: The line that updates the first of them.
        replayed: The first and the last step that were run with conjugated updates.
        losses: The mean loss on the last few batches, before and after those steps.
        factor: By which the updates had to be scaled as well, or 1.
    """

    leaves: Sequence[str]
    frames: Sequence[Frame]
    replayed: tuple[int, int]
    losses: tuple[float, float]
    factor: float


class UnsoundLeaf(NamedTuple):
    """A leaf with `unsound` entries that are not finite, or shouldn't be negative. One of them is `value`."""

    name: str
    unsound: int
    size: int
    element: Element
    value: float


@dataclass(frozen=True)
class UnsoundState:
    """Leaves that were unsound when they came in at `step`. With those entries mended, the failing step is finite."""

    step: int
    leaves: Sequence[UnsoundLeaf]


@dataclass(frozen=True)
class UnknownOrigin:
    """No origin was confirmed in the steps from `since` on, or else the search stopped, for this `reason`.

    Attributes:
        last_ordinary: If the loss had blown up before the failing step, the last step at which it hadn't.
    """

    since: int | None = None
    reason: str = ""
    last_ordinary: int | None = None


Origin = GuiltyBatch | Drift | Divergence | Instability | MissingConjugate | UnsoundState | UnknownOrigin


class LossSpike(NamedTuple):
    """A loss that jumped to `peak` from around `usual`, and stayed near `level` for some `steps`."""

    usual: float
    peak: float
    level: float
    steps: int
    frames: Sequence[Frame]


class LossClimb(NamedTuple):
    """A loss that was `lowest` around the step `since`, and has slowly risen to `level`."""

    since: int
    lowest: float
    level: float


class Disagreement(enum.Enum):
    """How a replay of the failing step differed from the run."""

    NO_FAULT = enum.auto()  # the replay was finite
    OTHER_NUMBERS = enum.auto()  # the step was run twice on the same arguments, with two results
    NOT_REPEATED = enum.auto()  # the replay was finite, but may not be exactly what the run computed


class Recovery(enum.Enum):
    """What came of `recover=True`."""

    DONE = enum.auto()
    NO_CURE = enum.auto()  # the origin is not a batch, so leaving one out wouldn't help
    NO_ORIGIN = enum.auto()
    OUT_OF_TRIES = enum.auto()
    STATE_REPLACED = enum.auto()  # the caller has passed another state since
    SPOILED_ARGUMENT = enum.auto()  # another argument has gone bad since, and stayed so
    LOOP_REACTED = enum.auto()  # the loop has read the damaged run's values, and changed a number that it passes
    PYTHON = enum.auto()  # the step's Python code might have done otherwise without the batch
    NOT_KEPT = enum.auto()  # a later step's arguments were too large to keep
    UNLIKE_RUN = enum.auto()  # a replay gives other numbers than the run did
    RUN_ENDED = enum.auto()  # no further call will come, to which the rewound state could be passed


@dataclass(frozen=True, kw_only=True)
class RunFault(Evidence):
    """A step of a watched run that failed, at which a spike began, or by which the loss had climbed.

    Attributes:
        is_logged: The step isn't jitted as a whole, so its operations were replayed without its Python code.
    """

    step: int
    symptom: NonFinite | NotLocated | LossSpike | LossClimb
    origin: Origin
    disagreement: Disagreement | None = None
    recovery: Recovery | None = None
    is_logged: bool = False


@dataclass(frozen=True, kw_only=True)
class PartedReplicas(Evidence):
    """Leaves of the state whose copies on several devices differ after `step`.

    Attributes:
        last_equal: The step of the comparison before, if there was one.
        gap: About how far the first leaf's copies are apart, relative to its norm.
        is_declared: Whether their sharding says that they are replicated. If not, they came in equal under `pmap`.
    """

    step: int
    last_equal: int | None
    leaves: Sequence[str]
    gap: float
    is_declared: bool


@dataclass(frozen=True)
class InfiniteMoments(Evidence):
    """An optimizer's moments that came in at a run's first `step` with +inf under a root. No step has failed."""

    step: int
    leaves: Sequence[UnsoundLeaf]
