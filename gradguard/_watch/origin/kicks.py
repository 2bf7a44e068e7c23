"""Batches that kicked the state some steps before the trouble showed.

The run is replayed once. Wherever a step does far more than those before it, it is tried again on other batches. If
they do much less on the very same state, its batch is a suspect, and the replay goes on with one of them in its place.
Suspects are guilty only if the trouble then stays away.
"""

import dataclasses
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._report.evidence.origin import GuiltyBatch
from ..history.spikes import ordinary_limit
from .batch import stand_ins, with_batch_of
from .examples import guilty_examples
from .loss import Loss
from .rerun import Data, Effect, Rerun, State

BASELINE, MIN_BASELINE = 40, 3  # the earlier steps that one is compared with
UNUSUAL = 4  # times the upper quartile of those: enough to try other batches
LEAP = 8  # times what other batches do: healthy ones seldom differ by that much
CONTROLS = 3  # other batches. Their median counts, so one of them may be odd too
MAX_SUSPECTS = 16  # with more, it is the data as a whole that has changed
RESOLUTION = 1e-7  # of float32: a leaf that has moved by less of its size than this has stood still


class Trouble(NamedTuple):
    """What a replay must get rid of.

    Attributes:
        start: The first step to replay.
        suspects_end: From this step on, no batch is replaced: those are the ones in which the trouble shows.
        is_gone: Given a detour, its state before `suspects_end`, and the first of the suspects.
        later_control: A step after the suspects whose batch must do much less than theirs, if there is one to ask.
        is_mild: Healthy runs have such trouble too, so only a plain case counts.
    """

    start: int
    suspects_end: int
    is_gone: Callable[[Rerun, State, "Suspect"], bool]
    later_control: int | None = None
    is_mild: bool = False


class _Usual(NamedTuple):
    """What steps usually do: the change of each leaf, the loss, and how far above that a loss may be."""

    changes: np.ndarray
    loss: float
    margin: float

    @staticmethod
    def of(effects: Sequence[Effect], quantile: float) -> "_Usual":
        changes = np.quantile([effect.changes for effect in effects], quantile, axis=0)
        sizes = np.nan_to_num(effects[-1].reading.sizes, nan=0, posinf=0)
        losses = [effect.reading.loss or 0.0 for effect in effects]
        middle = statistics.median(losses)
        return _Usual(np.maximum(changes, RESOLUTION * sizes), middle, ordinary_limit(losses) - middle)

    def leaps(self, effect: Effect) -> np.ndarray:
        """How many times the usual a step did, for each leaf and then for the loss."""
        done = np.append(effect.changes, [abs((effect.reading.loss or 0.0) - self.loss)])
        usual = np.maximum(np.append(self.changes, [max(self.margin, abs(self.loss))]), 1e-30)
        return np.nan_to_num(done / usual, nan=0)


class Suspect(NamedTuple):
    """A batch that did far more than `ordinary` does. `usual` is what other batches did on the same state."""

    position: int
    ordinary: Data
    usual: _Usual
    leaps: np.ndarray

    @property
    def strength(self) -> float:
        return float(self.leaps.max())


def earlier_batch(rerun: Rerun, trouble: Trouble) -> GuiltyBatch | None:
    suspects, state = _replay_without_suspects(rerun, trouble)
    if not suspects or state is None or not trouble.is_gone(rerun.detour(suspects[0].position), state, suspects[0]):
        return None
    del state
    first, *others = _needed(rerun, trouble, suspects)
    has_equals = sum(suspect.strength * LEAP > first.strength for suspect in suspects) > 1
    if trouble.is_mild and (others or has_equals):
        return None  # what comes several times, as a first reward or another task does, is a part of the data
    if rerun.detour(first.position) is not rerun and _stays_away(rerun, trouble, first, []):
        return None  # the cure was to leave out what the caller did between the steps

    state, signal = rerun.state_before(first.position), int(np.argmax(first.leaps))
    threshold = np.sqrt(first.strength)  # half way between an ordinary batch and this one, on a logarithmic scale

    def does_harm(data: Data) -> bool:
        effect = rerun.effect(first.position, state, data)
        return effect.has_failed or first.usual.leaps(effect)[signal] > threshold

    avoided = [suspect.position for suspect in suspects]
    origin = guilty_examples(rerun, first.position, first.ordinary, does_harm, avoided)
    is_hard = first.leaps[-1] > LEAP  # its own loss is far above those of other batches
    if trouble.is_mild and not (origin.is_corrupt or is_hard):
        return None
    if not origin.is_corrupt and not _leaps_earlier_too(rerun, trouble, first, avoided):
        return None
    names, leaps = rerun.entries[first.position].inputs.state_names, first.leaps[:-1]
    moved = [int(i) for i in np.argsort(-leaps, kind="stable") if leaps[i] > LEAP]
    parameters = set(Loss(rerun, first.position, state).parameters)
    moved.sort(key=lambda i: i not in parameters)  # they say more to a user than an optimizer's moments do
    return dataclasses.replace(
        origin,
        leaves=[names[i] for i in moved],
        leap=float(leaps[moved[0]] if moved else first.strength),
        others=[rerun.entries[other.position].number for other in others],
    )


def _replay_without_suspects(rerun: Rerun, trouble: Trouble) -> tuple[list[Suspect], State | None]:
    """The suspects, and the state that the run gets to without them, if it gets that far."""
    suspects: list[Suspect] = []
    recent: deque[Effect] = deque(maxlen=BASELINE)
    state, usual = rerun.state_before(trouble.start), None
    for i in range(trouble.start, trouble.suspects_end):
        new, effect = rerun.attempt(i, state)
        if len(recent) >= MIN_BASELINE and (len(recent) < BASELINE or i % 4 == 0):  # it changes slowly
            usual = _Usual.of(recent, 0.75)
        is_unusual = usual is None or usual.leaps(effect).max() > UNUSUAL
        avoided = [suspect.position for suspect in suspects]
        if is_unusual and (suspect := _suspect(rerun, trouble, i, state, effect, usual, avoided)):
            rerun = rerun if suspects else rerun.detour(i)
            suspects.append(suspect)
            new, effect = rerun.attempt(i, state, suspect.ordinary)
        if len(suspects) > MAX_SUSPECTS:
            return suspects, None
        if not effect.has_failed:
            recent.append(effect)
        state = rerun.edited(i + 1, new)
    return suspects, state


def _suspect(
    rerun: Rerun,
    trouble: Trouble,
    index: int,
    state: State,
    effect: Effect,
    before: _Usual | None,
    avoided: Sequence[int],
) -> Suspect | None:
    def on_batch_of(other: int) -> tuple[Data, Effect]:
        data = with_batch_of(rerun.entries[index], rerun.entries[other])
        return data, rerun.effect(index, state, data)

    others = stand_ins(rerun.entries, index, avoided)
    controls = [(data, done) for data, done in map(on_batch_of, others[:CONTROLS]) if not done.has_failed]
    if not controls:
        return None
    usual = _Usual.of([done for _, done in controls], 0.5)
    if before:  # a leaf that only some batches move, such as an expert's, may have stood still in all controls
        usual = usual._replace(
            changes=np.maximum(usual.changes, before.changes), margin=max(usual.margin, before.margin)
        )
    leaps = usual.leaps(effect)
    if leaps.max() <= LEAP:
        return None
    signal = np.argmax(leaps)
    if (
        trouble.later_control in others
        and usual.leaps(on_batch_of(trouble.later_control)[1])[signal] * LEAP > leaps[signal]
    ):
        return None
    ordinary, _ = min(controls, key=lambda control: usual.leaps(control[1])[signal])
    return Suspect(index, ordinary, usual, leaps)


def _leaps_earlier_too(rerun: Rerun, trouble: Trouble, suspect: Suspect, avoided: Sequence[int]) -> bool:
    """On the edge of stability, an ordinary batch may tip a run over. On an earlier state it does nothing much."""
    start, position = rerun.beginning(suspect.position), suspect.position

    def leaps_at(earlier: int) -> bool:
        state = rerun.state_before(earlier)
        effect = rerun.effect(position, state)
        return effect.has_failed or _suspect(rerun, trouble, position, state, effect, None, avoided) is not None

    return leaps_at(max(position - BASELINE, start)) and leaps_at((start + position) // 2)


def _stays_away(rerun: Rerun, trouble: Trouble, first: Suspect, replaced: Sequence[Suspect]) -> bool:
    """Whether the trouble does, on a detour from the `first` suspect on."""
    ordinary = {suspect.position: suspect.ordinary for suspect in replaced}
    state, detour = rerun.state_before(first.position), rerun.detour(first.position)
    for i in range(first.position, trouble.suspects_end):
        state = detour.edited(i + 1, detour.step(i, state, ordinary.get(i))[0])
    return trouble.is_gone(detour, state, first)


def _needed(rerun: Rerun, trouble: Trouble, suspects: list[Suspect]) -> list[Suspect]:
    """Those that have to be replaced for the trouble to stay away. Real data has harmless outliers too."""
    is_enough = lambda some: _stays_away(rerun, trouble, some[0], some)
    weakest_first = sorted(suspects, key=lambda suspect: suspect.strength)
    if len(suspects) == 1 or is_enough(weakest_first[-1:]):
        return weakest_first[-1:]
    for doubted in weakest_first:
        rest = [suspect for suspect in suspects if suspect is not doubted]
        if rest and is_enough(rest):
            suspects = rest
    return suspects
