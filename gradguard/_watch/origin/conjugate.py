"""Finds that complex parameters are stepped uphill in their imaginary parts, since a conjugate is missing or doubled.

For a complex leaf, JAX's gradient is the conjugate of the direction in which the loss grows. So `w - rate * grad` is
right in its real part only. Conjugating an update comes to the same as conjugating the gradient that it was made from,
with momentum and Adam too. So the cure can be tried without knowing the optimizer.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from statistics import fmean

import jax
import jax.numpy as jnp
import numpy as np

from ..._report.evidence.origin import MissingConjugate
from ..history.stored import is_complex
from .history_replay import HistoryReplay, State
from .instability import GROWTH, part_way
from .loss_graph import LossGraph

FACTORS = (1.0, 0.1, 0.01)  # of the updates: the learning rate may be too high as well
# The updates of so many steps must go uphill, in a run that has blown up and in any other. With momentum, a healthy
# one does that now and then.
PROBED_IF_BLOWN_UP, PROBED = 2, 8
JUDGED = 8  # the losses of about this many last steps are averaged
CLEARLY = 0.05  # a smaller share of a loss, or of its fall, may be chance
NUDGE = 0.01  # of a leaf's largest entry


def missing_conjugate(replay: HistoryReplay, index: int) -> MissingConjugate | None:
    """The evidence, if the steps up to the one at `index` lower the loss only with conjugated updates."""
    first = replay.beginning(index)
    saved = replay.past.snapshots[replay.snapshot_before(first)]
    if replay.records[index].summary.loss is None or not any(is_complex(leaf.type[1]) for leaf in saved):
        return None
    state = replay.state_before(first)
    graph = LossGraph(replay, first, state)
    complex_leaves = tuple(i for i in graph.parameters if jnp.iscomplexobj(state[i]))
    # A warm-up or a layer of zeros may leave the very first update 0, and the last ones may overflow.
    middle = (first + index + 1) // 2
    probed = range(min(first + 1, index), middle + 1)
    if not (uphill := _uphill_in_imaginary_part(replay, probed[:PROBED_IF_BLOWN_UP], complex_leaves)):
        return None

    diverged = replay.diverging_at(first)
    judged = range(max(index - JUDGED, middle), index + 1)

    @functools.cache
    def last_loss(conjugated: tuple[int, ...], factor: float) -> float:
        def changed(leaf: int, old: jax.Array, new: jax.Array) -> jax.Array:
            return part_way(old, old + jnp.conj(new - old) if leaf in conjugated else new, factor)

        summaries = diverged.with_changed_updates(first, index, graph.parameters, changed)
        return math.inf if summaries is None else fmean(each.loss or 0.0 for each in summaries[-len(judged) :])

    before = fmean(replay.effect(i, state).summary.loss or 0.0 for i in judged)
    has_blown_up = last_loss((), 1.0) > before + GROWTH * abs(before)
    if not has_blown_up and not _uphill_in_imaginary_part(replay, probed[:PROBED], complex_leaves):
        return None
    # Small updates do little either way, so they are tried only for a run that has blown up.
    for factor in FACTORS if has_blown_up else FACTORS[:1]:
        # A noisy step may hide that a leaf goes uphill, so all are tried too.
        leaves = min(uphill, complex_leaves, key=functools.partial(last_loss, factor=factor))
        after = last_loss(leaves, factor=factor)
        if not (after < before and after + CLEARLY * abs(after) < last_loss((), factor)):
            continue
        if last_loss((), -factor) < after - CLEARLY * (before - after):
            return None  # the real parts go uphill as well, as in a run that maximises
        return MissingConjugate(
            leaves=[replay.records[first].inputs.state_names[i] for i in leaves],
            frames=graph.update_frames(leaves[0]),
            replayed=(replay.records[first].number, replay.records[index].number),
            losses=(before, after),
            factor=factor,
        )
    return None


def _uphill_in_imaginary_part(replay: HistoryReplay, steps: range, leaves: Sequence[int]) -> tuple[int, ...]:
    """The leaves whose updates raise the loss by their imaginary parts. There are none unless some do at every step."""
    total = np.zeros(len(leaves))
    for index in steps:
        old = replay.state_before(index)
        new, _ = replay.attempt(index, old)
        rises = np.array([_rise(replay, index, old, i, _imaginary_nudge(old[i], new[i])) for i in leaves])
        if not np.any(rises > 0):
            return ()
        total += rises
    return tuple(itertools.compress(leaves, total > 0))


def _rise(replay: HistoryReplay, index: int, state: State, leaf: int, move: jax.Array) -> float:
    """How much higher a step's loss is with a leaf moved, than with it moved the opposite way."""

    def loss(value: jax.Array) -> float:
        return replay.effect(index, [*state[:leaf], value, *state[leaf + 1 :]]).summary.loss or 0.0

    return loss(state[leaf] + move) - loss(state[leaf] - move)


@jax.jit
def _imaginary_nudge(old: jax.Array, new: jax.Array) -> jax.Array:
    """An update's imaginary part, at a size that the loss can resolve, and at which it is still nearly linear."""
    update = new - old
    size, step = (jnp.max(jnp.abs(x), initial=0) for x in (old, update))
    return (update - update.real) * jnp.where(step > 0, NUDGE * jnp.maximum(size, step) / step, 0)
