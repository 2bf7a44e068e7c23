"""Finds leaves that have a gradient and have never moved, and warns of them.

The recorded updates can't show that. They may all fall between the steps that update a leaf, and one that isn't zero
may be lost when it is added. So it is the parameters that are compared between records, by their checksums.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ..._delivery import output
from ..._report import Report
from ..._report.evidence.monitor import MIN_SHARE, FrozenLeaves, TooSmallUpdate
from ..._report.messages import describe
from ..records import Record
from .record_keys import LeafInfo

PATIENCE_STEPS = 100  # a leaf that is updated this rarely, or more often, gets no warning
MISSED_MOVES = 2  # how often a leaf must have had a gradient in one record, and not have moved by the next
WARM_UP_GROWTH = 1.25  # an update ratio that rises by this factor may be part of a warm-up


@dataclass
class LeafHistory:
    """What the records of one run have shown of a leaf."""

    dtype: np.dtype
    first_step: int
    last_step: int
    checksum: int
    has_moved: bool = False
    had_gradient: bool = False  # in the last record
    missed_moves: int = 0
    due_step: int = 0  # the earliest step for a warning
    largest_ratio: float = 0.0
    ratio_at_last_rise: float = 0.0

    @property
    def has_too_small_updates(self) -> bool:
        return 0 < self.largest_ratio < float(jnp.finfo(self.dtype).eps) / 2

    def note_standstill(self, step: int, others_moved: bool) -> bool:
        """Count a missed move since the last record, unless a standstill was normal. Returns whether it was one."""
        # If all leaves stand still, a schedule is at 0 or steps are skipped. But in 16 bits all may lose their updates.
        is_suspect = others_moved or (self.has_too_small_updates and self.dtype.itemsize <= 2)
        if not (self.had_gradient and is_suspect):
            return False
        if not self.missed_moves:
            self.due_step = max(self.due_step, step + PATIENCE_STEPS)
        self.missed_moves += 1
        return True

    def note_update(self, step: int, share: float, ratio: float) -> None:
        """Take in a record's update ratio, and the leaf's share of its global gradient norm."""
        # Some gradients are only rounding errors, as that of a bias in front of a normalization is. Losing their
        # updates does no harm.
        self.had_gradient = share > (MIN_SHARE if ratio else 0)
        self.largest_ratio = max(self.largest_ratio, ratio)
        if ratio > WARM_UP_GROWTH * self.ratio_at_last_rise:
            # The updates may yet become large enough. Wait until the run is twice as long, to see if they rise again.
            self.ratio_at_last_rise = ratio
            self.due_step = max(self.due_step, 2 * step - self.first_step + 1)


class FrozenDetector:
    """Warns at most twice: once of all leaves whose updates are too small for their dtype, and once of all others."""

    def __init__(self) -> None:
        self._histories: dict[str, LeafHistory] = {}
        self._has_applied = np.True_  # for each `MultiSteps` inside, whether it has been seen to apply a gradient
        self._skipped = 0
        self._warned: set[bool] = set()

    def note_accumulators(self, applied: np.ndarray) -> None:
        """Take in which of the `MultiSteps` inside have applied their gradient in a step."""
        is_known = self._has_applied.shape == applied.shape
        self._has_applied = applied | self._has_applied if is_known else applied

    def observe(
        self, record: Record, leaves: list[LeafInfo], dtypes: list[np.dtype | None], checksums: list[int]
    ) -> None:
        """Take in a record, and each parameter's dtype and checksum. The dtype is None if it wasn't passed."""
        if not self._has_applied.all():
            return
        step, total, skipped = record["step"], record["grad_norm"], record.get("skipped", 0)
        may_have_skipped = record["any_nonfinite"] or skipped != self._skipped
        self._skipped = skipped
        still, others_moved = {}, False
        for leaf, dtype, checksum in zip(leaves, dtypes, checksums):
            if dtype is None:
                continue
            history = self._histories.get(leaf.name)
            if history is None or step < history.last_step:  # the optimizer has started a run
                history = self._histories[leaf.name] = LeafHistory(dtype, step, step, checksum)
            if checksum != history.checksum:
                history.has_moved = others_moved = True
            if may_have_skipped:  # that puts off the turn of a leaf that is updated only now and then
                history.due_step += step - history.last_step
            history.last_step, history.checksum = step, checksum
            if not history.has_moved:
                still[leaf.name] = history

        due = set()
        for name, history in still.items():
            has_missed_a_move = history.note_standstill(step, others_moved)
            history.note_update(step, record[f"grad_norm/{name}"] / (total or 1), record[f"update_ratio/{name}"])
            if has_missed_a_move and history.missed_moves >= MISSED_MOVES and step >= history.due_step:
                due.add(history.has_too_small_updates)
        for are_too_small in sorted(due - self._warned):
            self._warn(still, are_too_small, step)

    def _warn(self, still: dict[str, LeafHistory], are_too_small: bool, step: int) -> None:
        frozen = {
            name: history
            for name, history in still.items()
            if history.missed_moves >= MISSED_MOVES and history.has_too_small_updates == are_too_small
        }
        self._warned.add(are_too_small)
        first = next(iter(frozen.values()))
        too_small = TooSmallUpdate(first.largest_ratio, first.dtype.name) if are_too_small else None
        output.warn(Report([describe(FrozenLeaves(list(frozen), first.first_step, step, too_small))]))
