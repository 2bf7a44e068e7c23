"""A leaf that moved, a little at each step, to where the step fails."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import to_host
from ..._report.evidence.origin import Course, Drift
from ..history.stored import placed_like
from .instability import last_ordinary_step
from .kicks import LEAP
from .rerun import Rerun, State
from .subsets import all_guilty, smallest_passing

MIN_STEPS = 5  # fewer are a jump
MAX_STRIDE = 0.25  # of the whole way, for any one step
LAST_STEPS = 3  # close to a pole the gradient is huge, and these may throw an entry far past it
MAX_LEAVES, MAX_ENTRIES = 6, 4  # that are looked for, in all and in each leaf
MAX_SEARCHED_SIZE = 1 << 20  # a larger leaf isn't copied for each try
# A run that has only just got past a limit is cured by putting back almost anything. So a drift must also make the
# earlier state fail, when it is carried on to this many times its length. Otherwise it was a small part of the way.
ENTRY_REACH, LEAF_REACH = 3, 2
SWEPT = 1000  # times its earlier speed, or its size


class _Entry(NamedTuple):
    """`is_alone` is false if it only stands for a leaf that has moved as a whole."""

    leaf: int
    element: tuple[int, ...]
    is_alone: bool


def drift(rerun: Rerun, index: int, failing: State) -> Drift | None:
    """The leaves that make the step at `index` finite when they are put back, if they came a long way by degrees."""
    start = rerun.beginning(index)
    # The less has to be undone, the more it says. At the start of a run, any leaf that is put back may be a cure.
    for earlier in sorted((i for i in rerun.past.snapshots if start <= i <= index - MIN_STEPS), reverse=True):
        before = [leaf.get() for leaf in rerun.past.snapshots[earlier]]
        if leaves := _curing_leaves(rerun, index, failing, before):
            break
    else:
        return None

    healthy = _put_back(failing, before, leaves) if rerun.effect(index, before).has_failed else before
    found = (_guilty_entry(rerun, index, failing, before, healthy, leaves, leaf) for leaf in leaves)
    if not (entries := [entry for entry in found if entry]):
        return None
    values = np.array([_values(state, entries) for state in rerun.states(start, index)])
    steps = [entry.number for entry in rerun.entries[start : index + 1]]
    names, ranked = rerun.entries[index].inputs.state_names, []
    last_ordinary = last_ordinary_step(rerun, index)
    for entry, column in zip(entries, values.T.tolist()):
        course = Course(names[entry.leaf], entry.element, steps, column, entry.is_alone)
        course = _from_its_start(course, _first_value(rerun, entry))
        if _is_swept_along(course, last_ordinary):
            continue
        if not _is_gradual(course):
            course = _until_thrown(course)
            if course is None or not _is_thrown_only_from_there(rerun, course, entry.leaf, before[entry.leaf]):
                continue
        was, now = column[earlier - start], column[-1]
        ranked.append((abs(now - was) / (abs(now) + abs(was) or 1), course))
    if not ranked:
        return None
    ranked.sort(key=lambda pair: -pair[0])
    return Drift([course for _, course in ranked], rerun.entries[earlier].number)


def _put_back(failing: State, before: State, leaves: Sequence[int]) -> State:
    return [before[i] if i in leaves else leaf for i, leaf in enumerate(failing)]


def _curing_leaves(rerun: Rerun, index: int, failing: State, before: State) -> list[int]:
    floats = [i for i, leaf in enumerate(failing) if is_inexact(leaf) and leaf.size]
    cures = lambda leaves: not rerun.effect(index, _put_back(failing, before, leaves)).has_failed
    return all_guilty(floats, cures, MAX_LEAVES)[0]


def _guilty_entry(
    rerun: Rerun, index: int, failing: State, before: State, healthy: State, leaves: list[int], leaf: int
) -> _Entry | None:
    """One that has to be put back or, if many do, the one that has moved furthest. None if the leaf did little.

    `healthy` is a state without the drift, on which the step is finite.
    """
    now, was = to_host(failing[leaf]), to_host(before[leaf])
    with np.errstate(invalid="ignore"):
        order = np.argsort(-np.nan_to_num(np.abs(now - was)).ravel(), kind="stable")[:MAX_SEARCHED_SIZE].tolist()
    # Other leaves are put back too, if this one is no cure by itself.
    is_enough = not rerun.effect(index, _put_back(failing, before, [leaf])).has_failed
    base = failing if is_enough else _put_back(failing, before, leaves)

    def fails(state: State, entries: np.ndarray) -> bool:
        return rerun.effect(index, [*state[:leaf], placed_like(entries, failing[leaf]), *state[leaf + 1 :]]).has_failed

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
        return _Entry(leaf, element(min(found, key=order.index)), is_alone=True)
    return _Entry(leaf, element(order[0]), is_alone=False) if is_enough_by_itself(slice(None), LEAF_REACH) else None


def _value(leaf: Any, element: tuple[int, ...]) -> float:
    is_on_one_device = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) == 1
    value = to_host(leaf[element]) if is_on_one_device and leaf.size > MAX_SEARCHED_SIZE else to_host(leaf)[element]
    return float(abs(value) if np.iscomplexobj(value) else value)


def _values(state: State, entries: Sequence[_Entry]) -> list[float]:
    return [_value(state[entry.leaf], entry.element) for entry in entries]


def _first_value(rerun: Rerun, entry: _Entry) -> tuple[int, float] | None:
    first = rerun.past.first_state
    return None if first is None else (rerun.past.first_step, _value(first[entry.leaf].get(), entry.element))


def _from_its_start(course: Course, first: tuple[int, float] | None) -> Course:
    """A course from where it was furthest from its end. That may be the start of the run, before the history."""
    steps, values = list(course.steps), list(course.values)
    if first and first[0] < steps[0]:
        steps, values = [first[0], *steps], [first[1], *values]
    settled = values[: max(len(values) - LAST_STEPS, 1)]
    start = int(np.argmax(np.abs(np.array(settled) - settled[-1])))
    return course._replace(steps=steps[start:], values=values[start:])


def _is_gradual(course: Course) -> bool:
    values = np.array(course.values)
    if len(values) <= MIN_STEPS or not np.isfinite(values).all():
        return False
    strides = np.abs(np.diff(values)) / np.diff(course.steps)
    if strides.max() <= MAX_STRIDE * abs(values[-1] - values[0]):
        return True
    # It may also have crept up to 0, and been thrown from there.
    for end in range(len(values) - 2, max(len(values) - 2 - LAST_STEPS, MIN_STEPS), -1):
        is_near_zero = abs(values[end]) < MAX_STRIDE * abs(values[0])
        if is_near_zero and strides[:end].max() <= MAX_STRIDE * abs(values[end] - values[0]):
            return True
    return False


def _is_swept_along(course: Course, last_ordinary: int | None) -> bool:
    """Whether an entry got going only once the loss had blown up. Momentum then carries it on, quite smoothly."""
    if last_ordinary is None or course.steps[-1] - last_ordinary <= LAST_STEPS + 1:
        return False
    if last_ordinary <= course.steps[0]:
        return abs(course.values[-1]) > SWEPT * max(abs(course.values[0]), 1)
    value = np.interp(last_ordinary, course.steps, course.values)
    speed_before = abs(value - course.values[0]) / (last_ordinary - course.steps[0])
    return bool(abs(course.values[-1] - value) / (course.steps[-1] - last_ordinary) > SWEPT * speed_before)


def _until_thrown(course: Course) -> Course | None:
    """The course of an entry that crept up to a limit, such as a solver's, where a huge gradient threw it far off."""
    if not course.is_alone:
        return None
    for end in range(len(course.values) - 1, max(len(course.values) - 1 - LAST_STEPS, MIN_STEPS), -1):
        crept = course._replace(steps=course.steps[:end], values=course.values[:end], thrown_to=course.values[-1])
        if _is_gradual(crept):
            return crept
    return None


def _is_thrown_only_from_there(rerun: Rerun, course: Course, leaf: int, earlier: Any) -> bool:
    """If the step also throws the leaf from its `earlier` value, the way that it had come is not the cause."""
    index = rerun.index_of(course.steps[-1])
    state = rerun.state_before(index)
    throw = rerun.effect(index, state).changes[leaf]
    state[leaf] = earlier
    return bool(rerun.effect(index, state).changes[leaf] < throw / LEAP)
