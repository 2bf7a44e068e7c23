"""Finds a leaf of the state that moved, a little at each step, to where the step fails: a scale that creeps below 0.

A leaf is suspected if the failing step is finite with that leaf *put back* to its value in an earlier snapshot. Then
the entry to blame is looked for, and its trajectory must turn out to be gradual.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import to_host
from ..._report.evidence.origin import Drift, Trajectory
from ..history.stored import placed_like
from .earlier_batch import OUTLIER_RATIO
from .history_replay import HistoryReplay, State
from .instability import last_ordinary_step
from .subsets import all_guilty, smallest_passing

MIN_STEPS = 5  # a move in fewer steps is a jump, and no drift
MAX_STRIDE = 0.25  # the largest share of the whole move that one step may make
LAST_STEPS = 3  # near a singularity the gradient is huge, so the last few steps may throw an entry far past it
MAX_LEAVES, MAX_ENTRIES = 6, 4  # the most leaves to blame, and the most entries in each
MAX_SEARCHED_SIZE = 1 << 20  # the entries of a larger leaf aren't searched, since each try copies it
# A run that has only just crossed a limit is cured by putting back almost anything. So a drift must also make the
# earlier state fail by itself, at the latest when it is extended by this many times its length.
ENTRY_REACH, LEAF_REACH = 3, 2
SWEPT_RATIO = 1000  # see `_is_swept_along`


class _DriftingEntry(NamedTuple):
    """One entry of a leaf. `is_alone` is false if the leaf moved as a whole, and this entry just moved furthest."""

    leaf: int
    element: tuple[int, ...]
    is_alone: bool


def drift(replay: HistoryReplay, index: int, failing: State) -> Drift | None:
    """The drift that made the step at `index` fail on the state `failing`, if there is one."""
    start = replay.beginning(index)
    # The latest snapshot is tried first. Going back to the start of a run proves less, since almost any leaf that is
    # put back that far may be a cure.
    for earlier in sorted((i for i in replay.past.snapshots if start <= i <= index - MIN_STEPS), reverse=True):
        before = [leaf.get() for leaf in replay.past.snapshots[earlier]]
        if leaves := _curing_leaves(replay, index, failing, before):
            break
    else:
        return None

    healthy = _put_back(failing, before, leaves) if replay.effect(index, before).has_failed else before
    found = (_guilty_entry(replay, index, failing, before, healthy, leaves, leaf) for leaf in leaves)
    if not (entries := [entry for entry in found if entry]):
        return None
    state, values = replay.state_before(start), []
    for i in range(start, index + 1):
        values.append([_value(state[entry.leaf], entry.element) for entry in entries])
        if i < index:
            state = replay.advance(i, state)
    del state  # later replays need the memory
    steps = [record.number for record in replay.records[start : index + 1]]
    names, ranked = replay.records[index].inputs.state_names, []
    last_ordinary = last_ordinary_step(replay, index)
    for entry, column in zip(entries, map(list, zip(*values))):
        trajectory = Trajectory(names[entry.leaf], entry.element, steps, column, entry.is_alone)
        trajectory = _from_its_start(trajectory, replay, entry.leaf)
        if _is_swept_along(trajectory, last_ordinary):
            continue
        if not _is_gradual(trajectory):
            trajectory = _until_thrown(trajectory)
            if trajectory is None or not _is_thrown_only_from_there(replay, trajectory, entry.leaf, before[entry.leaf]):
                continue
        was, now = column[earlier - start], column[-1]
        ranked.append((abs(now - was) / (abs(now) + abs(was) or 1), trajectory))
    if not ranked:
        return None
    ranked.sort(key=lambda pair: -pair[0])
    return Drift([trajectory for _, trajectory in ranked], replay.records[earlier].number)


def _put_back(failing: State, before: State, leaves: Sequence[int]) -> State:
    return [before[i] if i in leaves else leaf for i, leaf in enumerate(failing)]


def _curing_leaves(replay: HistoryReplay, index: int, failing: State, before: State) -> list[int]:
    floats = [i for i, leaf in enumerate(failing) if is_inexact(leaf) and leaf.size]
    cures = lambda leaves: not replay.effect(index, _put_back(failing, before, leaves)).has_failed
    return all_guilty(floats, cures, MAX_LEAVES)[0]


def _guilty_entry(
    replay: HistoryReplay, index: int, failing: State, before: State, healthy: State, leaves: list[int], leaf: int
) -> _DriftingEntry | None:
    """The entry of `leaf` that has to be put back or, if many do, the one that has moved furthest.

    None if the leaf's drift by itself does no harm to `healthy`, which is an undrifted state on which the step is
    finite.
    """
    now, was = to_host(failing[leaf]), to_host(before[leaf])
    with np.errstate(invalid="ignore"):
        order = np.argsort(-np.nan_to_num(np.abs(now - was)).ravel(), kind="stable")[:MAX_SEARCHED_SIZE].tolist()
    # Other leaves are put back too, if this one is no cure by itself.
    is_enough = not replay.effect(index, _put_back(failing, before, [leaf])).has_failed
    base = failing if is_enough else _put_back(failing, before, leaves)

    def fails(state: State, entries: np.ndarray) -> bool:
        return replay.effect(index, [*state[:leaf], placed_like(entries, failing[leaf]), *state[leaf + 1 :]]).has_failed

    def cures(chosen: list[int]) -> bool:
        entries = np.array(now)
        entries.flat[chosen] = was.flat[chosen]
        return not fails(base, entries)

    def is_enough_by_itself(chosen: Any, reach: int) -> bool:
        arrived, further = np.array(was), np.array(was)
        arrived.flat[chosen] = now.flat[chosen]
        with np.errstate(invalid="ignore", over="ignore"):
            further.flat[chosen] += reach * np.nan_to_num(now.flat[chosen] - was.flat[chosen])
        return fails(healthy, arrived) or fails(healthy, further)

    found = smallest_passing(order, cures, MAX_ENTRIES) if 1 < now.size <= MAX_SEARCHED_SIZE else order[:1]
    element = lambda flat: tuple(map(int, np.unravel_index(flat, now.shape)))
    if found and is_enough_by_itself(found, ENTRY_REACH):
        return _DriftingEntry(leaf, element(min(found, key=order.index)), is_alone=True)
    if is_enough_by_itself(slice(None), LEAF_REACH):
        return _DriftingEntry(leaf, element(order[0]), is_alone=False)
    return None


def _value(leaf: Any, element: tuple[int, ...]) -> float:
    is_on_one_device = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) == 1
    value = to_host(leaf[element]) if is_on_one_device and leaf.size > MAX_SEARCHED_SIZE else to_host(leaf)[element]
    return float(abs(value) if np.iscomplexobj(value) else value)


def _from_its_start(trajectory: Trajectory, replay: HistoryReplay, leaf: int) -> Trajectory:
    """Cut a trajectory so that it starts where it was furthest from its end. That may be the run's first state."""
    steps, values = list(trajectory.steps), list(trajectory.values)
    if replay.past.first_state is not None and replay.past.first_step < steps[0]:
        steps.insert(0, replay.past.first_step)
        values.insert(0, _value(replay.past.first_state[leaf].get(), trajectory.element))
    settled = values[: max(len(values) - LAST_STEPS, 1)]
    start = int(np.argmax(np.abs(np.array(settled) - settled[-1])))
    return trajectory._replace(steps=steps[start:], values=values[start:])


def _is_gradual(trajectory: Trajectory) -> bool:
    values = np.array(trajectory.values)
    if len(values) <= MIN_STEPS or not np.isfinite(values).all():
        return False
    strides = np.abs(np.diff(values)) / np.diff(trajectory.steps)
    if strides.max() <= MAX_STRIDE * abs(values[-1] - values[0]):
        return True
    # It may also have crept towards 0, and been thrown from there in the last steps.
    for end in range(len(values) - 2, max(len(values) - 2 - LAST_STEPS, MIN_STEPS), -1):
        is_near_zero = abs(values[end]) < MAX_STRIDE * abs(values[0])
        if is_near_zero and strides[:end].max() <= MAX_STRIDE * abs(values[end] - values[0]):
            return True
    return False


def _is_swept_along(trajectory: Trajectory, last_ordinary: int | None) -> bool:
    """Whether an entry took off only once the loss had blown up, and so is an effect and not the cause.

    Momentum makes such a move look gradual. But it is then `SWEPT_RATIO` times as fast, or as large, as before.
    """
    steps, values = trajectory.steps, trajectory.values
    if last_ordinary is None or steps[-1] - last_ordinary <= LAST_STEPS + 1:
        return False
    if last_ordinary <= steps[0]:
        return abs(values[-1]) > SWEPT_RATIO * max(abs(values[0]), 1)
    value = np.interp(last_ordinary, steps, values)
    speed_before = abs(value - values[0]) / (last_ordinary - steps[0])
    return bool(abs(values[-1] - value) / (steps[-1] - last_ordinary) > SWEPT_RATIO * speed_before)


def _until_thrown(trajectory: Trajectory) -> Trajectory | None:
    """The gradual part of a trajectory that crept up to a limit, such as a solver's, where a huge gradient threw it."""
    if not trajectory.is_alone:
        return None
    steps, values = trajectory.steps, trajectory.values
    for end in range(len(values) - 1, max(len(values) - 1 - LAST_STEPS, MIN_STEPS), -1):
        crept = trajectory._replace(steps=steps[:end], values=values[:end], thrown_to=values[-1])
        if _is_gradual(crept):
            return crept
    return None


def _is_thrown_only_from_there(replay: HistoryReplay, trajectory: Trajectory, leaf: int, earlier: Any) -> bool:
    """False if the step also throws the leaf from its `earlier` value. Then the drift is not the cause."""
    index = replay.index_of(trajectory.steps[-1])
    state = replay.state_before(index)
    throw = replay.effect(index, state).changes[leaf]
    state[leaf] = earlier
    return bool(replay.effect(index, state).changes[leaf] < throw / OUTLIER_RATIO)
