"""Finds that complex parameters are stepped uphill in their imaginary parts, since a conjugate is missing or doubled.

For a complex leaf, JAX's gradient is the conjugate of the direction in which the loss grows. So `w - rate * grad` is
right in its real part only. Conjugating an update comes to the same as conjugating the gradient that it was made from,
with momentum and Adam too. So the cure can be tried without knowing the optimizer.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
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
PROBED = 8  # steps after the first, whose own update may be 0 because of a warm-up or a layer of zeros
JUDGED = 8  # the losses of about this many last steps are averaged
CLEARLY = 0.05  # of the loss. In a healthy run that has converged, a replay may be a little better by chance.
NUDGE = 0.01  # of a leaf's largest entry
REAL_SHARE = 0.05  # of what the imaginary parts add to the loss; if the real parts add more, the run means to climb


def missing_conjugate(replay: HistoryReplay, index: int) -> MissingConjugate | None:
    """The evidence, if the steps up to the one at `index` lower the loss only with conjugated updates."""
    first = replay.beginning(index)
    saved = replay.past.snapshots[replay.snapshot_before(first)]
    if replay.records[index].summary.loss is None or not any(is_complex(leaf.type[1]) for leaf in saved):
        return None
    state = replay.state_before(first)
    graph = LossGraph(replay, first, state)
    complex_leaves = [i for i in graph.parameters if jnp.iscomplexobj(state[i])]
    probed = range(min(first + 1, index), min(first + PROBED, (first + index + 1) // 2) + 1)  # before any overflow
    if not complex_leaves or not (uphill := _uphill_in_imaginary_part(replay, probed, complex_leaves)):
        return None

    diverged = replay.diverging_at(first)
    judged = range(max(index - JUDGED, (first + index) // 2), index + 1)

    @functools.cache
    def last_loss(conjugated: tuple[int, ...], factor: float) -> float:
        def changed(leaf: int, old: jax.Array, new: jax.Array) -> jax.Array:
            return part_way(old, old + jnp.conj(new - old) if leaf in conjugated else new, factor)

        summaries = diverged.with_changed_updates(first, index, graph.parameters, changed)
        return math.inf if summaries is None else fmean(each.loss or 0.0 for each in summaries[-len(judged) :])

    before = fmean(replay.effect(i, state).summary.loss or 0.0 for i in judged)
    # Small updates do little either way, so they are tried only for a run that has blown up.
    has_blown_up = last_loss((), 1.0) > before + GROWTH * abs(before)
    for factor in FACTORS if has_blown_up else FACTORS[:1]:
        # One noisy step may hide that a leaf goes uphill, so all are tried too.
        losses = {each: last_loss(each, factor) for each in dict.fromkeys([tuple(uphill), tuple(complex_leaves)])}
        leaves, after = min(losses.items(), key=lambda item: item[1])
        if after < before and after + CLEARLY * abs(after) < last_loss((), factor):
            return MissingConjugate(
                leaves=[replay.records[first].inputs.state_names[i] for i in leaves],
                frames=graph.update_frames(leaves[0]),
                replayed=(replay.records[first].number, replay.records[index].number),
                losses=(before, after),
                factor=factor,
            )
    return None


def _uphill_in_imaginary_part(replay: HistoryReplay, steps: range, leaves: Sequence[int]) -> list[int]:
    """The leaves whose updates raise the loss by their imaginary parts, and not by their real parts.

    With momentum a healthy update goes uphill now and then, so only what holds at each of the `steps` counts.
    """
    total, is_ascent = np.zeros(len(leaves)), True
    for index in steps:
        old = replay.state_before(index)
        new, _ = replay.attempt(index, old)
        nudges = {i: _nudge(old[i], new[i]) for i in leaves}
        rises = np.array([_rise(replay, index, old, {i: nudges[i] - nudges[i].real}) for i in leaves])
        if not np.any(rises > 0):
            return []
        total += rises
        real_parts = {i: nudges[i].real for i in itertools.compress(leaves, rises > 0)}
        is_ascent = is_ascent and _rise(replay, index, old, real_parts) > REAL_SHARE * rises[rises > 0].sum()
    return [] if is_ascent else list(itertools.compress(leaves, total > 0))


def _rise(replay: HistoryReplay, index: int, state: State, moves: Mapping[int, jax.Array]) -> float:
    """How much higher a step's loss is with some leaves moved, than with them moved the opposite way."""

    def loss(sign: int) -> float:
        moved = [leaf + sign * moves[i] if i in moves else leaf for i, leaf in enumerate(state)]
        return replay.effect(index, moved).summary.loss or 0.0

    return loss(1) - loss(-1)


@jax.jit
def _nudge(old: jax.Array, new: jax.Array) -> jax.Array:
    """An update at a size that the loss can resolve, and at which it is still nearly linear."""
    update = new - old
    size, step = (jnp.max(jnp.abs(x), initial=0) for x in (old, update))
    return update * jnp.where(step > 0, NUDGE * jnp.maximum(size, step) / step, 0)
