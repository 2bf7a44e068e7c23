"""What lies behind a fault: an earlier rounding, or a value that has grown."""

from dataclasses import dataclass

from ..kinds import Word
from .place import Place


class RootReason(Word):
    """How an earlier operation made an operand bad."""

    UNDERFLOW = "underflow"
    OVERFLOW = "overflow"
    CANCELLATION = "cancellation"
    ROUNDING = "rounding"
    FUSION = "fusion"


@dataclass(frozen=True, kw_only=True)
class Root:
    """The earlier operation whose rounding made the operand on which the culprit fails."""

    place: Place
    reason: RootReason
