"""The order in which origins are tried. Each is given only if a replay without it was seen to be healthy."""

import statistics

import numpy as np

from ..._delivery.deadline import begin_stage
from ..._diagnose.stages import Stage
from ..._report.evidence.origin import Disagreement, Drift, Instability, Origin, UnknownOrigin
from ..history.spikes import Rise
from ..history.stored import copied
from .drift import drift
from .failing_batch import FailingBatch
from .instability import HEADROOM, LEAD, instability
from .kicks import BASELINE, Suspect, Trouble, earlier_batch
from .loss import Loss
from .rerun import Data, Rerun, State

ROUNDING = 1e-2  # a step that is compiled anew may differ by this much, in 16 bits


def disagreement(rerun: Rerun, index: int, state: State) -> Disagreement | None:
    """How reruns of the failing step differ from the run, or from each other."""
    first, second = (rerun.effect(index, state) for _ in range(2))
    if not first.has_failed or not second.has_failed:
        return Disagreement.NO_FAULT if _repeats_the_run(rerun, index) else Disagreement.NOT_REPEATED
    if not differ_by_rounding(first.reading.values, second.reading.values):
        return Disagreement.OTHER_NUMBERS
    return None


def differ_by_rounding(first: np.ndarray, second: np.ndarray) -> bool:
    """A GPU's scatters add in a varying order, so even a healthy one doesn't repeat the last bits of a step.

    That order also decides whether an overflow ends as an infinity or as NaN, and what is left of a sum that cancels.
    """
    is_finite = np.isfinite(first)
    if (is_finite != np.isfinite(second)).any():
        return False
    typical = np.median(np.abs(first[is_finite])) if is_finite.any() else 0
    return np.allclose(first[is_finite], second[is_finite], ROUNDING, ROUNDING**2 * typical)


def _repeats_the_run(rerun: Rerun, index: int) -> bool:
    """Whether a rerun of a step is sure to be the very computation of the run, on the very same bits."""
    start = max(i for i in rerun.past.snapshots if i <= index)
    data = [leaf for entry in rerun.entries[start : index + 1] for leaf in entry.data]
    if rerun.stepper.has_compiled_anew or rerun.past.refills_buffers or not all(x.is_surely_unchanged for x in data):
        return False
    return start == index or np.array_equal(
        rerun.reading_again(index - 1).values, rerun.entries[index - 1].reading.values, equal_nan=True
    )


def origin_of_failure(rerun: Rerun, index: int, failing: State) -> Origin:
    """For the step at `index`, which isn't finite on the state `failing`."""

    def is_gone(detour: Rerun, state: State, first: Suspect) -> bool:
        # A run that is only one step further from overflowing is not cured.
        loss = detour.effect(index, state, _in_its_place(rerun, index, first)).reading.loss
        high = first.usual.loss + HEADROOM * max(first.usual.margin, abs(first.usual.loss))
        return not detour.effect(index, state).has_failed and (loss is None or loss <= high)

    start = rerun.beginning(index)
    begin_stage(Stage.BATCHES)
    own_batch = FailingBatch(rerun, index, failing)
    found = (
        own_batch.if_it_always_fails()
        or earlier_batch(rerun, Trouble(start, index, is_gone))
        or own_batch.if_it_is_corrupt()
    )
    return found or _origin_in_the_state(rerun, index, failing) or UnknownOrigin(rerun.entries[start].number)


def _origin_in_the_state(rerun: Rerun, index: int, failing: State) -> Drift | Instability | None:
    """Smaller updates also put off a drift, and an unstable run also carries leaves off. What came first decides."""
    begin_stage(Stage.DRIFT)
    drifted = drift(rerun, index, failing)
    begin_stage(Stage.INSTABILITY)
    unstable = instability(rerun, index, Loss(rerun, index, failing).parameters)
    if drifted is None or unstable is None:
        return drifted or unstable
    return drifted if drifted.courses[0].steps[0] < unstable.step else unstable


def _in_its_place(rerun: Rerun, index: int, suspect: Suspect) -> Data | None:
    """The ordinary batch that stood in for a suspect, if the step at `index` can take it."""
    return suspect.ordinary if rerun.entries[index].is_like(rerun.entries[suspect.position]) else None


def origin_of_rise(rerun: Rerun, jump: int, last: int, rise: Rise) -> Origin | None:
    """For a loss that jumped at the index `jump`. None if there is no sign that the run has come to harm.

    A healthy loss rises too: with new data, a restarted schedule, an opponent that learns. So it takes a guilty batch,
    or else a loss that is far worse than ever and a state that is to blame for that.
    """
    shown_from = last - (last - jump) // 2 + 1

    def is_gone(detour: Rerun, state: State, first: Suspect) -> bool:
        losses, state = [], copied(state)
        for i in range(shown_from, last + 1):
            state, measured = detour.step(i, detour.edited(i, state))
            losses.append(rerun.reading(measured).loss or 0.0)
        return statistics.median(losses) <= min(rise.limit, (rise.usual + rise.level) / 2)

    start = rerun.beginning(last)
    if jump < start:
        return None
    begin_stage(Stage.BATCHES)
    # Looking further back is for the few rises that are sure to be worth it.
    first = start if rise.is_severe else max(start, jump - BASELINE)
    if found := earlier_batch(
        rerun, Trouble(first, shown_from, is_gone, later_control=last, is_mild=not rise.is_severe)
    ):
        return found
    if not rise.is_severe:
        return None

    # What isn't trained stays as it is: a counter that a schedule reads, or a target network that has been renewed.
    calm = max(jump - LEAD, start)
    before, after = rerun.state_before(calm), rerun.state_before(last)
    is_trained = rerun.effect(calm, before).changes > 0
    undamaged = [old if moves else new for old, new, moves in zip(before, after, is_trained)]
    losses = [rerun.effect(i, undamaged).reading.loss or 0.0 for i in range(jump, last + 1)]
    if not max(losses) < (rise.usual + rise.level) / HEADROOM:  # the new batches are hard for the old state too
        return None
    begin_stage(Stage.INSTABILITY)
    return instability(rerun, last, Loss(rerun, last, after).parameters) or UnknownOrigin(rerun.entries[start].number)
