"""What `gg.guard` knows once it has skipped too many steps in a row."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..enums import SkipReason
from ..finding import Frame
from .nonfinite import NonFinite
from .place import Evidence

# How the names of an optimizer's arrays begin, as in `grads['w']` or `state.inner[0].nu['w']`.
GRADS, UPDATES, STATE, PARAMS = "grads", "updates", "state.inner", "params"


@dataclass(frozen=True, kw_only=True)
class SkippedSteps(Evidence):
    """The guard has skipped `count` steps in a row. The other fields describe the last of them.

    Attributes:
        leaves: The gradients that aren't finite. If the `reason` is `OVERFLOWED` they all were, and these are the
            optimizer's results that aren't: updates, leaves of its state, and parameters with their update added.
        callers: The user's call stack at the call of `update`, innermost first.
        vmap_index: The index in each enclosing `vmap`, outermost first.
        located: The optimizer's operation that made the NaN or infinity, if a replay has found it.
        located_frames: The call stack of that operation, continued by `callers`.
    """

    count: int
    reason: SkipReason
    leaves: Sequence[str]
    callers: Sequence[Frame]
    vmap_index: Sequence[int]
    located: NonFinite | None = None
    located_frames: Sequence[Frame] = ()
