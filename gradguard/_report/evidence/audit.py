"""What the detectors of `gg.audit` find."""

from collections.abc import Sequence
from dataclasses import dataclass

from .place import Evidence, Place


@dataclass(frozen=True)
class AccidentalBroadcast(Evidence):
    """Arrays of shapes (size,) and (size, 1) are broadcast to a square."""

    place: Place
    size: int


@dataclass(frozen=True)
class DoubleSoftmax(Evidence):
    """The softmax at `place` goes into a `consumer` that expects logits."""

    place: Place
    consumer: Place


@dataclass(frozen=True)
class KeyReusedInLoop(Evidence):
    """A random draw gets the same key in every iteration of a `loop`, which is "scan" or "while"."""

    place: Place
    loop: str


@dataclass(frozen=True)
class KeyUsedTwice(Evidence):
    place: Place
    first_use: Place


@dataclass(frozen=True)
class HiddenNan(Evidence):
    """A `nan_to_num` replaces a NaN or an infinity that depends on the parameters."""

    place: Place


@dataclass(frozen=True)
class LeakBetweenExamples(Evidence):
    """Changing one example moved the outputs of the others by up to `change`."""

    place: Place | None
    change: float
    normalises_over_batch: bool


@dataclass(frozen=True)
class LeakFromFuture(Evidence):
    """Changing the inputs from position `time` on moved earlier outputs by up to `change`."""

    place: Place | None
    change: float
    time: int


@dataclass(frozen=True)
class UnexpectedFirstLoss(Evidence):
    loss: float
    classes: int


@dataclass(frozen=True)
class UnexpectedLogitGradient(Evidence):
    """The gradient at the logits has this `norm`, where a mean cross-entropy gives the `expected` one."""

    norm: float
    expected: float


@dataclass(frozen=True)
class RandomEvaluation(Evidence):
    largest_difference: float


@dataclass(frozen=True)
class GradientCarriedOver(Evidence):
    """Two steps on the same inputs gave gradients whose sizes have this `ratio`."""

    ratio: float
    leaves: Sequence[str]


@dataclass(frozen=True)
class BatchNotFitted(Evidence):
    """Training on one batch `reached` a loss above the `goal`. For a classifier, both are cross-entropies."""

    steps: int
    learning_rate: float
    reached: float
    goal: float
    is_classifier: bool


@dataclass(frozen=True)
class StepNotConjugated(Evidence):
    """From the `first` loss, the user's step `reached` one that is worse than with its updates `conjugated`."""

    steps: int
    first: float
    reached: float
    conjugated: float


@dataclass(frozen=True)
class DetectorCrashed(Evidence):
    name: str
    error_type: str
    message: str


@dataclass(frozen=True)
class DetectorFailed(Evidence):
    """A user's detector returned its `cause` as text."""

    name: str
    cause: str
