"""Whether the batch of the failing step is itself to blame.

That the step is finite on another batch proves little: the state may have been damaged long before, in a place that
only this batch reads. So the batch must also fail on the state that the run began with, or be plainly corrupt.
"""

from ..._report.evidence.origin import GuiltyBatch, Oddity
from .batch import substitutes, with_batch_of
from .examples import guilty_examples
from .history_replay import Data, HistoryReplay, State

TRIES = 4  # batches that are tried as an ordinary one, since the neighbours of a corrupt batch may be corrupt too


class FailingBatch:
    """Tests of the batch of the step at `index`, which fails on `state`."""

    def __init__(self, replay: HistoryReplay, index: int, state: State) -> None:
        self._replay, self._index, self._state = replay, index, state
        own = replay.records[index]
        others = (with_batch_of(own, replay.records[i]) for i in substitutes(replay.records, index)[:TRIES])
        self._ordinary = next((data for data in others if not self._fails(data)), None)

    def _fails(self, data: Data | None, state: State | None = None) -> bool:
        return self._replay.effect(self._index, state or self._state, data).has_failed

    def if_it_always_fails(self) -> GuiltyBatch | None:
        """Blame the batch if it fails on the run's first state too, where an ordinary batch doesn't."""
        first = self._replay.past.first_state
        if self._ordinary is None or first is None:
            return None
        state = [leaf.get() for leaf in first]
        if not self._fails(None, state) or self._fails(self._ordinary, state):
            return None
        return guilty_examples(self._replay, self._index, self._ordinary, self._fails)

    def if_it_is_corrupt(self) -> GuiltyBatch | None:
        """Blame the batch if one of its entries clearly stands out."""
        if self._ordinary is None:
            return None
        origin = guilty_examples(self._replay, self._index, self._ordinary, self._fails)
        return origin if origin.odd_entry and origin.odd_entry.oddity > Oddity.JUST_OUTSIDE else None
