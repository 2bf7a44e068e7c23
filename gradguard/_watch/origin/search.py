"""Tries the kinds of origin in turn. One is returned only if a replay without it was seen to be healthy."""

import statistics

import numpy as np

from ..._delivery.deadline import begin_stage
from ..._diagnose.stages import Stage
from ..._report.evidence.origin import Disagreement, Drift, Instability, Origin, UnknownOrigin
from ..history.spikes import LossRise
from ..history.stored import copied
from ..history.summaries import agree_up_to_rounding
from .conjugate import missing_conjugate
from .drift import drift
from .earlier_batch import BASELINE, BatchSearch, OutlierBatch, earlier_batch
from .failing_batch import FailingBatch
from .history_replay import HistoryReplay, State
from .instability import HEADROOM, LEAD, instability
from .loss_graph import LossGraph
from .unsound import unsound_state


def disagreement(replay: HistoryReplay, index: int, state: State) -> Disagreement | None:
    """Run the failing step twice more, and say how that differs from the run, or the first time from the second."""
    first, second = (replay.effect(index, state) for _ in range(2))
    if not first.has_failed or not second.has_failed:
        return Disagreement.NO_FAULT if _repeats_the_run(replay, index) else Disagreement.NOT_REPEATED
    if not agree_up_to_rounding(first.summary.values, second.summary.values):
        return Disagreement.OTHER_NUMBERS
    return None


def _repeats_the_run(replay: HistoryReplay, index: int) -> bool:
    """Whether a replay of a step is sure to use the run's own executable, on exactly the same bits."""
    start = replay.snapshot_before(index)
    data = [leaf for record in replay.records[start : index + 1] for leaf in record.data]
    if replay.runner.has_compiled_anew or replay.past.refills_buffers or not all(x.is_surely_unchanged for x in data):
        return False
    return start == index or np.array_equal(
        replay.replayed_summary(index - 1).values, replay.records[index - 1].summary.values, equal_nan=True
    )


def origin_of_failure(replay: HistoryReplay, index: int, failing: State) -> Origin:
    """The origin for the step at `index`, whose results aren't finite when it gets the state `failing`."""

    def is_cured(diverged: HistoryReplay, state: State, first: OutlierBatch) -> bool:
        # The loss must be ordinary too. A run that is just one step further from overflowing is not cured.
        fits = replay.records[index].is_like(replay.records[first.position])
        loss = diverged.effect(index, state, first.ordinary if fits else None).summary.loss
        high = first.usual.loss + HEADROOM * max(first.usual.margin, abs(first.usual.loss))
        return not diverged.effect(index, state).has_failed and (loss is None or loss <= high)

    start = replay.beginning(index)
    begin_stage(Stage.BATCHES)
    if found := unsound_state(replay, index, failing) or missing_conjugate(replay, index):
        return found
    own_batch = FailingBatch(replay, index, failing)
    found = (
        own_batch.if_it_always_fails()
        or earlier_batch(replay, BatchSearch(start, index, is_cured))
        or own_batch.if_it_is_corrupt()
    )
    return found or _origin_in_the_state(replay, index, failing) or UnknownOrigin(replay.records[start].number)


def _origin_in_the_state(replay: HistoryReplay, index: int, failing: State) -> Drift | Instability | None:
    """A drift or an instability. If both are confirmed, the one that began first.

    Each can look like the other: smaller updates also put off a drift, and an unstable run also carries leaves off.
    """
    begin_stage(Stage.DRIFT)
    drifted = drift(replay, index, failing)
    begin_stage(Stage.INSTABILITY)
    unstable = instability(replay, index, LossGraph(replay, index, failing).parameters)
    if drifted is None or unstable is None:
        return drifted or unstable
    return drifted if drifted.trajectories[0].steps[0] < unstable.step else unstable


def origin_of_rise(replay: HistoryReplay, jump: int, last: int, rise: LossRise) -> Origin | None:
    """The origin for a loss that jumped at the index `jump`. None if there is no sign that the run has come to harm.

    A healthy loss rises too: with new data, a restarted schedule, or an opponent that learns. So a rise is reported
    only if a conjugate is missing or a batch is guilty, or else if the loss is far worse than ever and the state is to
    blame for that.
    """
    shown_from = last - (last - jump) // 2 + 1

    def is_cured(diverged: HistoryReplay, state: State, first: OutlierBatch) -> bool:
        losses, state = [], copied(state)
        for i in range(shown_from, last + 1):
            state, measured = diverged.step(i, diverged.edited(i, state))
            losses.append(replay.summary(measured).loss or 0.0)
        return statistics.median(losses) <= min(rise.limit, (rise.usual + rise.level) / 2)

    start = replay.beginning(last)
    begin_stage(Stage.BATCHES)
    if found := missing_conjugate(replay, last):
        return found
    if jump < start or rise.is_gradual:
        return None
    # The whole history is searched only for a severe rise, which is rare and worth the time.
    first = start if rise.is_severe else max(start, jump - BASELINE)
    search = BatchSearch(first, shown_from, is_cured, later_control=last, is_mild=not rise.is_severe)
    if found := earlier_batch(replay, search):
        return found
    if not rise.is_severe:
        return None

    # See whether the state from before the rise does better on the later batches. Leaves that aren't trained keep their
    # later values, such as a counter that a schedule reads, or a target network that has been renewed.
    calm = max(jump - LEAD, start)
    before, after = replay.state_before(calm), replay.state_before(last)
    is_trained = replay.effect(calm, before).changes > 0
    undamaged = [old if moves else new for old, new, moves in zip(before, after, is_trained)]
    losses = [replay.effect(i, undamaged).summary.loss or 0.0 for i in range(jump, last + 1)]
    if not max(losses) < (rise.usual + rise.level) / HEADROOM:  # the new batches are hard for the old state too
        return None
    begin_stage(Stage.INSTABILITY)
    parameters = LossGraph(replay, last, after).parameters
    return instability(replay, last, parameters) or UnknownOrigin(replay.records[start].number)
