"""Gradients that are all zero."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..kinds import Word
from .place import Place, Range


class ZeroReason(Word):
    """Why no gradient gets past an operation. Where several paths are cut, the earliest reason here is told."""

    DEAD_RELU = "dead_relu"
    SINGLE = "single"
    SATURATION = "saturation"
    CLIP = "clip"
    UNDERFLOW = "underflow"
    ZERO_INIT = "zero_init"
    MASK = "mask"
    DROPPED = "dropped"
    BRANCH = "branch"
    RULE = "rule"
    STOP_GRADIENT = "stop_gradient"
    ROUNDING = "rounding"
    ARGMAX = "argmax"
    INTEGER_CAST = "integer_cast"
    COMPARISON = "comparison"
    UNUSED = "unused"
    FLAT = "flat"


@dataclass(frozen=True)
class ZeroGradient:
    """Some leaves get no gradient, because of the operation at `place`, whose operand had this range."""

    leaves: Sequence[str]
    reason: ZeroReason
    place: Place | None
    operand: Range | None
