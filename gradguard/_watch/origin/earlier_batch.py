"""Finds a batch that damaged the state some steps before the run failed or its loss rose.

The run is replayed once. Wherever a step changes the state or the loss far more than those before it, it is tried again
on other batches, the *controls*. If they do much less on the very same state, its batch is an *outlier*, and the replay
goes on with a control in its place. Outliers are guilty only if the run is then healthy.
"""

import dataclasses
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._report.evidence.origin import GuiltyBatch
from ..history.spikes import ordinary_limit
from .batch import substitutes, with_batch_of
from .examples import guilty_examples
from .history_replay import Data, HistoryReplay, State, StepEffect
from .loss_graph import LossGraph

BASELINE, MIN_BASELINE = 40, 3  # how many earlier steps a step is compared with
UNUSUAL = 4  # a step that does this many times their upper quartile is tried on the controls
OUTLIER_RATIO = 8  # an outlier does this many times what controls do; healthy batches seldom differ so much
CONTROLS = 3  # their median counts, so one of them may be odd too
MAX_OUTLIERS = 16  # with more, it is the data as a whole that has changed
RESOLUTION = 1e-7  # that of float32; a leaf that has moved by less than this share of its size has stood still


class BatchSearch(NamedTuple):
    """Where to look for outliers, and how to tell that replacing them has helped.

    Attributes:
        start: The first step to replay.
        search_end: From this step on no batch is replaced, since these steps show whether the run is cured.
        is_cured: Is given a diverged replay, its state before `search_end`, and the first outlier.
        later_control: A later step whose batch must also do much less than an outlier. Otherwise the data has just
            changed for good.
        is_mild: Whether healthy runs have such a symptom too, so that only a clear case counts.
    """

    start: int
    search_end: int
    is_cured: Callable[[HistoryReplay, State, "OutlierBatch"], bool]
    later_control: int | None = None
    is_mild: bool = False


class _UsualEffect(NamedTuple):
    """What steps usually do: how far each leaf moves, the loss, and how far above that an ordinary loss may be."""

    changes: np.ndarray
    loss: float
    margin: float

    @staticmethod
    def of(effects: Sequence[StepEffect], quantile: float) -> "_UsualEffect":
        changes = np.quantile([effect.changes for effect in effects], quantile, axis=0)
        sizes = np.nan_to_num(effects[-1].summary.sizes, nan=0, posinf=0)
        losses = [effect.summary.loss or 0.0 for effect in effects]
        middle = statistics.median(losses)
        return _UsualEffect(np.maximum(changes, RESOLUTION * sizes), middle, ordinary_limit(losses) - middle)

    def ratios(self, effect: StepEffect) -> np.ndarray:
        """What a step did, divided by what is usual: for each leaf's change, and then for the loss."""
        done = np.append(effect.changes, [abs((effect.summary.loss or 0.0) - self.loss)])
        usual = np.maximum(np.append(self.changes, [max(self.margin, abs(self.loss))]), 1e-30)
        return np.nan_to_num(done / usual, nan=0)


class OutlierBatch(NamedTuple):
    """The batch of the step at `position`, which did far more than the controls did on the same state.

    Attributes:
        ordinary: The step's data with the control that replaces it.
        usual: What the controls did.
        ratios: The batch's `usual.ratios`.
    """

    position: int
    ordinary: Data
    usual: _UsualEffect
    ratios: np.ndarray

    @property
    def strength(self) -> float:
        return float(self.ratios.max())


def earlier_batch(replay: HistoryReplay, search: BatchSearch) -> GuiltyBatch | None:
    """The first guilty batch among those that `search` covers, with its guilty examples."""
    outliers, state = _replay_without_outliers(replay, search)
    if not outliers or not search.is_cured(replay.diverging_at(outliers[0].position), state, outliers[0]):
        return None
    del state
    first, *others = _needed(replay, search, outliers)
    has_equals = sum(outlier.strength * OUTLIER_RATIO > first.strength for outlier in outliers) > 1
    if search.is_mild and (others or has_equals):
        return None  # what comes several times, such as a rare reward or another task, is a part of the data
    if replay.diverging_at(first.position) is not replay and _is_cured_without(replay, search, first, []):
        return None  # just leaving out the caller's edits is a cure, so the batch is not shown to matter

    # An example does harm if it moves what the whole batch moved most unusually: one of the leaves, or the loss.
    state, signal = replay.state_before(first.position), int(np.argmax(first.ratios))
    threshold = np.sqrt(first.strength)  # half way between an ordinary batch and this one, on a logarithmic scale

    def does_harm(data: Data) -> bool:
        effect = replay.effect(first.position, state, data)
        return effect.has_failed or first.usual.ratios(effect)[signal] > threshold

    avoided = [outlier.position for outlier in outliers]
    origin = guilty_examples(replay, first.position, first.ordinary, does_harm, avoided)
    is_hard = first.ratios[-1] > OUTLIER_RATIO  # its own loss is far above those of other batches
    if search.is_mild and not (origin.is_corrupt or is_hard):
        return None
    if not origin.is_corrupt and not _stands_out_earlier_too(replay, search, first, avoided):
        return None
    names, ratios = replay.records[first.position].inputs.state_names, first.ratios[:-1]
    moved = [int(i) for i in np.argsort(-ratios, kind="stable") if ratios[i] > OUTLIER_RATIO]
    parameters = set(LossGraph(replay, first.position, state).parameters)
    moved.sort(key=lambda i: i not in parameters)  # they say more to a user than an optimizer's moments do
    return dataclasses.replace(
        origin,
        leaves=[names[i] for i in moved],
        move_ratio=float(ratios[moved[0]] if moved else first.strength),
        others=[replay.records[other.position].number for other in others],
    )


def _replay_without_outliers(replay: HistoryReplay, search: BatchSearch) -> tuple[list[OutlierBatch], State]:
    """The outliers, and the state before `search_end` once they are replaced. With too many, there are none."""
    outliers: list[OutlierBatch] = []
    recent: deque[StepEffect] = deque(maxlen=BASELINE)
    state, usual = replay.state_before(search.start), None
    for i in range(search.start, search.search_end):
        new, effect = replay.attempt(i, state)
        if len(recent) >= MIN_BASELINE and (len(recent) < BASELINE or i % 4 == 0):  # it changes slowly
            usual = _UsualEffect.of(recent, 0.75)
        is_unusual = usual is None or usual.ratios(effect).max() > UNUSUAL
        avoided = [outlier.position for outlier in outliers]
        if is_unusual and (outlier := _as_outlier(replay, search, i, state, effect, usual, avoided)):
            replay = replay if outliers else replay.diverging_at(i)
            outliers.append(outlier)
            new, effect = replay.attempt(i, state, outlier.ordinary)
        if len(outliers) > MAX_OUTLIERS:
            return [], state
        if not effect.has_failed:
            recent.append(effect)
        state = replay.edited(i + 1, new)
    return outliers, state


def _as_outlier(
    replay: HistoryReplay,
    search: BatchSearch,
    index: int,
    state: State,
    effect: StepEffect,
    before: _UsualEffect | None,
    avoided: Sequence[int],
) -> OutlierBatch | None:
    """The batch at `index`, if its `effect` is far beyond that of controls. `before` is what earlier steps did."""

    def on_batch_of(other: int) -> tuple[Data, StepEffect]:
        data = with_batch_of(replay.records[index], replay.records[other])
        return data, replay.effect(index, state, data)

    others = substitutes(replay.records, index, avoided)
    controls = [(data, done) for data, done in map(on_batch_of, others[:CONTROLS]) if not done.has_failed]
    if not controls:
        return None
    usual = _UsualEffect.of([done for _, done in controls], 0.5)
    if before:  # a leaf that only some batches move, such as an expert's, may have stood still in all controls
        usual = _UsualEffect(np.maximum(usual.changes, before.changes), usual.loss, max(usual.margin, before.margin))
    ratios = usual.ratios(effect)
    if ratios.max() <= OUTLIER_RATIO:
        return None
    signal = np.argmax(ratios)
    if search.later_control in others:
        _, later = on_batch_of(search.later_control)
        if usual.ratios(later)[signal] * OUTLIER_RATIO > ratios[signal]:
            return None
    ordinary, _ = min(controls, key=lambda control: usual.ratios(control[1])[signal])
    return OutlierBatch(index, ordinary, usual, ratios)


def _stands_out_earlier_too(
    replay: HistoryReplay, search: BatchSearch, outlier: OutlierBatch, avoided: Sequence[int]
) -> bool:
    """Whether the batch is an outlier on earlier states too.

    At the edge of stability an ordinary batch may tip a run over, but on an earlier state it does nothing much.
    """
    start, position = replay.beginning(outlier.position), outlier.position

    def stands_out_at(earlier: int) -> bool:
        state = replay.state_before(earlier)
        effect = replay.effect(position, state)
        return effect.has_failed or _as_outlier(replay, search, position, state, effect, None, avoided) is not None

    return stands_out_at(max(position - BASELINE, start)) and stands_out_at((start + position) // 2)


def _is_cured_without(
    replay: HistoryReplay, search: BatchSearch, first: OutlierBatch, replaced: Sequence[OutlierBatch]
) -> bool:
    """Whether the run is healthy when it diverges at the `first` outlier, and these batches are `replaced`."""
    ordinary = {outlier.position: outlier.ordinary for outlier in replaced}
    state, diverged = replay.state_before(first.position), replay.diverging_at(first.position)
    for i in range(first.position, search.search_end):
        state = diverged.advance(i, state, ordinary.get(i))
    return search.is_cured(diverged, state, first)


def _needed(replay: HistoryReplay, search: BatchSearch, outliers: list[OutlierBatch]) -> list[OutlierBatch]:
    """The outliers that have to be replaced for the run to be healthy. Real data has harmless ones too."""
    is_enough = lambda some: _is_cured_without(replay, search, some[0], some)
    weakest_first = sorted(outliers, key=lambda outlier: outlier.strength)
    if len(outliers) == 1 or is_enough(weakest_first[-1:]):
        return weakest_first[-1:]
    for doubted in weakest_first:
        rest = [outlier for outlier in outliers if outlier is not doubted]
        if rest and is_enough(rest):
            outliers = rest
    return outliers
