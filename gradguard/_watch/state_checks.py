"""Checks of a run's state for faults that fail no step: an infinite moment that comes in, and replicas that part."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np

from .._report.evidence.origin import InfiniteMoments, PartedReplicas
from .history.step_history import StepRecord
from .origin.history_replay import HistoryReplay
from .origin.stacked import leaves_meant_to_be_equal
from .origin.unsound import infinite_moments

Replaying = Callable[[], AbstractContextManager[HistoryReplay]]


class StateChecks:
    """The checks of one run, whose first step has the number `first_step`."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self._compared: list[int] | None = None  # if set, only these leaves' replicas are reported
        self._last_equal: int | None = None

    def faults(self, record: StepRecord, replaying: Replaying) -> Iterator[InfiniteMoments | PartedReplicas]:
        """What is wrong after a finite step. Only the first step and those with `replicas` need to be passed."""
        found = None
        if record.number == self.first_step and np.isinf(record.summary.sizes).any():
            with _without_raising(), replaying() as replay:
                found = infinite_moments(replay, replay.index_of(record.number))
        yield from filter(None, [found, self._parted_replicas(record, replaying)])

    def _parted_replicas(self, record: StepRecord, replaying: Replaying) -> PartedReplicas | None:
        """They are reported once in a run."""
        sketches, record.replicas = record.replicas, None
        if sketches is None:
            return None
        gaps = sketches.gaps()
        if gaps and sketches.is_stacked and self._compared is None:
            self._compared = []
            with _without_raising(), replaying() as replay:
                self._compared = leaves_meant_to_be_equal(replay)
        parted = [i for i in gaps if self._compared is None or i in self._compared]
        if not parted:
            self._last_equal = record.number
            return None
        self._compared = []
        return PartedReplicas(
            step=record.number,
            last_equal=self._last_equal,
            leaves=[record.inputs.state_names[i] for i in parted],
            gap=gaps[parted[0]],
            is_declared=not sketches.is_stacked,
        )


@contextlib.contextmanager
def _without_raising() -> Iterator[None]:
    """The run may be healthy, so it must not be stopped by a step that can't be traced again."""
    try:
        yield
    except Exception as error:
        from .._diagnose.stages import note_failure

        note_failure(error)
