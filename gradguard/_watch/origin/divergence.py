"""Finds the leaves whose steady growth has made the loss rise for good, as when attention logits grow without bound.

The experiment is to replay the latest steps with some leaves *held*: after each step they are scaled back to the size
that they had when the loss was lowest. They still learn, and the batches are the same. So if the loss comes back down,
it is their size that does the harm, and not harder data.

Some healthy runs pass that test too, so there are three more:

- The leaf must sharpen a softmax, or grow faster and faster. A GAN's generator or an agent's values are meant to grow
  at the loss's expense, and do neither.
- The loss must not come down with smaller updates alone, as it does after a schedule's restart.
- Scaling the leaf back must help at once. A high learning rate makes all weights large, and holding any of them just
  calms the run. Queries, keys and temperatures are exempt, since the rest of a model adapts to those.
"""

import bisect
import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import OutOfTime
from ..._report.evidence.origin import ActivationKind, Divergence, LeafGrowth
from ..history.spikes import BASELINE
from ..history.stored import copied
from ..history.summaries import size_of
from ..history.trend import SAMPLE_EVERY, SlowRise
from .activations import MIN_GROWTH, Activations
from .history_replay import HistoryReplay, State
from .instability import TINY_FACTOR, part_way
from .loss_graph import LossGraph
from .subsets import smallest_passing

MAX_STRIDE = 0.6  # the largest share of a leaf's growth in `SAMPLE_EVERY` steps; more is a jump
# A leaf runs away if it has grown `RUNAWAY` times, and `SPEED_UP` times as fast in the second half as in the first.
RUNAWAY, SPEED_UP = 3, 1.2
AT_REST = 1.1  # a leaf's growth has begun once it is this many times its smallest size
CURED = 0.5  # the share of the rise that an experiment must take away
CERTAIN = 4  # the standard errors by which it must lower the loss
NEARLY_ALL = 0.9  # the leaves that are named must do this share of what holding all suspects does
PROBED_BATCHES = 6  # on which a state is tried without training it
MAX_RANKED_LEAVES = 24  # the suspects that are scaled back one at a time
MAX_SEARCHED_LEAVES = 6  # among more, those that aren't needed are not searched for


def divergence(replay: HistoryReplay, rise: SlowRise) -> Divergence | None:
    """The origin of a slow rise. None if no leaf's growth is confirmed as its cause."""
    last = replay.index_of(rise.step)
    first = max(replay.beginning(last), last - 2 * BASELINE)
    if last - first < BASELINE:
        return None
    graph = LossGraph(replay, last, [leaf.get() for leaf in replay.past.snapshots[replay.snapshot_before(last)]])
    activations = Activations(graph)
    suspects = _suspects(rise, graph, activations)
    if not suspects:
        return None

    trials = _HeldReplays(replay, rise, first, last)
    ranked = sorted(suspects[:MAX_RANKED_LEAVES], key=lambda leaf: -trials.gain_at_once([leaf]))
    # Holding a leaf whose growth is healthy raises the loss, and may hide the gain from the others.
    helpful = [leaf for leaf in ranked if trials.gain_at_once([leaf]) > 0]
    exempt = [leaf for leaf in [*ranked, *suspects[MAX_RANKED_LEAVES:]] if activations.sets_sharpness(leaf)]
    groups = [helpful, exempt] if trials.helps_at_once(helpful) else [[i for i in helpful if i in exempt], exempt]
    group = next((group for group in groups if group and trials.is_cured_by_holding(group)), None)
    if group is None or trials.is_cured_by_smaller_updates(graph.parameters):
        return None
    with contextlib.suppress(OutOfTime):  # the whole group is confirmed already
        group = trials.needed(group)

    leaves = sorted(group, key=lambda leaf: _step_of_growth(rise, leaf))
    grown = activations.grown(replay, last, leaves[0], trials.latest, trials.scaled_back(group))
    has_sharpened = grown is not None and grown.kind is not ActivationKind.SATURATING
    if not (has_sharpened or _runs_away(rise, leaves[0])) or not (leaves[0] in exempt or trials.helps_at_once(group)):
        return None
    names = replay.records[last].inputs.state_names
    return Divergence(
        leaves=[_growth(rise, leaf, names[leaf]) for leaf in leaves],
        activation=grown,
        replayed=(replay.records[first].number, rise.step),
        held_level=float(np.median(trials.losses_with_held(frozenset(group)))),
        frames=graph.frames,
    )


def _since_lowest(rise: SlowRise, leaf: int) -> tuple[list[int], np.ndarray]:
    """The steps of the samples from the lowest loss on, and a leaf's size at each."""
    samples = [rise.lowest, *(sample for sample in rise.samples if sample.step > rise.lowest.step)]
    return [sample.step for sample in samples], np.array([sample.sizes[leaf] for sample in samples], float)


def _suspects(rise: SlowRise, graph: LossGraph, activations: Activations) -> list[int]:
    """The parameters whose size has changed gradually since the loss was lowest, the greatest change first."""
    changes = {}
    for leaf in graph.parameters:
        steps, sizes = _since_lowest(rise, leaf)
        if not (np.isfinite(sizes).all() and sizes[0] and sizes[-1]):
            continue
        change = math.log(sizes[-1] / sizes[0])
        strides = SAMPLE_EVERY * np.abs(np.diff(sizes)) / np.diff(steps)
        is_gradual = strides.max() <= MAX_STRIDE * abs(sizes[-1] - sizes[0])
        if not is_gradual or abs(change) < math.log(MIN_GROWTH):
            continue
        kinds = activations.kinds(leaf)
        sharpens_softmax = change > 0 and not kinds.isdisjoint((ActivationKind.ATTENTION, ActivationKind.SOFTMAX))
        if sharpens_softmax or ActivationKind.TEMPERATURE in kinds or _runs_away(rise, leaf):
            changes[leaf] = abs(change)
    return sorted(changes, key=lambda leaf: -changes[leaf])


def _runs_away(rise: SlowRise, leaf: int) -> bool:
    steps, sizes = _since_lowest(rise, leaf)
    half_way = np.interp((steps[0] + steps[-1]) / 2, steps, sizes)
    return bool(sizes[-1] > RUNAWAY * sizes[0] and sizes[-1] - half_way > SPEED_UP * (half_way - sizes[0]))


def _step_of_growth(rise: SlowRise, leaf: int) -> int:
    """The first sample since the lowest loss at which a suspect's size had changed by `MIN_GROWTH`."""
    steps, sizes = _since_lowest(rise, leaf)
    return steps[np.argmax((sizes >= MIN_GROWTH * sizes[0]) | (MIN_GROWTH * sizes <= sizes[0]))]


def _growth(rise: SlowRise, leaf: int, name: str) -> LeafGrowth:
    """A leaf's sizes from when it began to grow, or to shrink. That may be long before the loss was lowest."""
    steps, sizes = [each.step for each in rise.samples], np.array([each.sizes[leaf] for each in rise.samples], float)
    held = float(rise.lowest.sizes[leaf])
    is_at_rest = sizes <= AT_REST * sizes.min() if sizes[-1] > held else AT_REST * sizes >= sizes.max()
    start = int(np.flatnonzero(is_at_rest[:-1]).max(initial=0))
    return LeafGrowth(name, steps[start:], sizes[start:].tolist(), held)


@jax.jit
def _with_size(leaf: jax.Array, size: float) -> jax.Array:
    return (leaf * (size / jnp.maximum(size_of(leaf), np.finfo(np.float32).tiny))).astype(leaf.dtype)


class _HeldReplays:
    """Experiments on the steps from `first` to `last`. Each is judged by the losses of the last `BASELINE` of them.

    Attributes:
        latest: The state before the step at `last`.
    """

    def __init__(self, replay: HistoryReplay, rise: SlowRise, first: int, last: int) -> None:
        self._rise, self._first, self._last = rise, first, last
        self._replay = replay.diverging_at(first)
        self.latest = replay.state_before(last)
        self._losses_at_once: dict[frozenset[int], float] = {}
        self._held_losses: dict[frozenset[int], np.ndarray] = {}
        if self._replay is replay:
            judged = replay.records[last + 1 - BASELINE : last + 1]
            self._held_losses[frozenset()] = np.array([record.summary.loss for record in judged])

    @cached_property
    def _earlier(self) -> State:
        return self._replay.state_before(self._first)

    def _held(self, leaf: int, value: Any) -> Any:
        return _with_size(value, float(self._rise.lowest.sizes[leaf]))

    def scaled_back(self, leaves: Collection[int]) -> State:
        return [self._held(i, leaf) if i in leaves else leaf for i, leaf in enumerate(self.latest)]

    def gain_at_once(self, leaves: Sequence[int]) -> float:
        """How much lower the latest state's loss is with these leaves scaled back, and no training."""
        for key in {frozenset(), frozenset(leaves)}.difference(self._losses_at_once):
            state, probed = self.scaled_back(key), range(self._last + 1 - PROBED_BATCHES, self._last + 1)
            self._losses_at_once[key] = fmean(self._replay.effect(i, state).summary.loss or 0.0 for i in probed)
        return self._losses_at_once[frozenset()] - self._losses_at_once[frozenset(leaves)]

    def helps_at_once(self, leaves: Sequence[int]) -> bool:
        return self.gain_at_once(leaves) > CURED * self._rise.height

    def _losses(self, state: State, leaves: Sequence[int], changed: Callable[[int, Any, Any], Any]) -> np.ndarray:
        """The judged losses of a replay from `state`. They are NaN if a step fails."""
        summaries = self._replay.with_changed_updates(self._first, self._last, leaves, changed, copied(state))
        return np.array([each.loss for each in summaries[-BASELINE:]] if summaries else [math.nan] * BASELINE)

    def losses_with_held(self, leaves: frozenset[int]) -> np.ndarray:
        if leaves not in self._held_losses:
            held = lambda leaf, old, new: self._held(leaf, new)
            self._held_losses[leaves] = self._losses(self._earlier, sorted(leaves), held)
        return self._held_losses[leaves]

    def _gain(self, losses: np.ndarray) -> float:
        """How far these losses are below those with nothing held, on the same batches. 0 if that may be chance."""
        gains = self.losses_with_held(frozenset()) - losses
        gain = float(np.median(gains))
        return gain if gain > CERTAIN * np.std(gains) / math.sqrt(len(gains)) else 0

    def _gain_by_holding(self, leaves: Sequence[int]) -> float:
        return self._gain(self.losses_with_held(frozenset(leaves)))

    def is_cured_by_holding(self, leaves: Sequence[int]) -> bool:
        return self._gain_by_holding(leaves) > CURED * self._rise.height

    def is_cured_by_smaller_updates(self, parameters: Sequence[int]) -> bool:
        """Whether the latest state recovers by itself once the updates are small, as after a schedule's restart."""
        smaller = lambda leaf, old, new: part_way(old, new, TINY_FACTOR)
        return self._gain(self._losses(self.latest, parameters, smaller)) > CURED * self._rise.height

    def needed(self, leaves: list[int]) -> list[int]:
        """A few of the `leaves` that lower the loss nearly as much as all of them. Earlier ones are preferred."""
        least = max(NEARLY_ALL * self._gain_by_holding(leaves), CURED * self._rise.height)
        is_enough = lambda some: self._gain_by_holding(some) >= least
        count = bisect.bisect_left(range(len(leaves)), True, lo=1, key=lambda count: is_enough(leaves[:count]))
        if count > MAX_SEARCHED_LEAVES:
            return leaves[:count]
        found = smallest_passing(leaves[:count], is_enough, count) or leaves
        return [leaf for leaf in leaves if leaf in found]
