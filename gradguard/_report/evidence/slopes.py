"""A proven edit for a gradient that is zero or wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..enums import TextEnum
from .place import Evidence
from .proof import Proof
from .wrong import WrongGradient
from .zero import ZeroGradient


class SlopeChange(TextEnum):
    """What an edit does. Reports store the text as the proof's `change`."""

    VALUE = "rule's value"
    SWAP = "swap"
    SIGN = "sign"
    FACTOR = "factor"
    TRANSPOSE = "transpose"
    CONJUGATE = "conjugate"
    NO_RULE = "no custom rule"
    STRAIGHT_THROUGH = "straight-through estimator"
    NO_STOP_GRADIENT = "no stop_gradient"
    NO_CLIP = "no clip"
    CAST = "float32"
    ONE_SIDE = "one side of the tie"
    SERIES = "series"
    WEIGHTED_SUM = "weighted sum"
    BYPASS = "gg.bypass"
    OFF_THE_TIE = "off the tie"


@dataclass(frozen=True, kw_only=True)
class SlopeProof(Proof):
    """A proof whose change is named by a `SlopeChange`.

    Attributes:
        other_leaves: Those that had no finding, and whose gradient changes too.
        is_whole: If not, the edit adds a term that the gradient lacked, and a small error is left.
    """

    other_leaves: Sequence[str] = ()
    is_whole: bool = True


@dataclass(frozen=True)
class Repaired(Evidence):
    """A diagnosis, and the proof of an edit for it."""

    found: WrongGradient | ZeroGradient
    proof: SlopeProof

    @property
    def changed_leaves(self) -> set[str]:
        return {*self.found.leaves, *self.proof.other_leaves}
