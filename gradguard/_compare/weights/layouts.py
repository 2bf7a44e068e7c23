"""Finding the entries of one array in others, through transposes, reshapes, flips, splits and fusions.

After any of those, the array consists of *boxes*. Within a box, one step along an axis is a fixed stride in the array
that it came from. So one entry is looked up by its value, its neighbours give the strides, and the box is grown for as
long as the values match. Single values would not do: in bfloat16, each comes up thousands of times.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._delivery.deadline import check_deadline
from ..noise import has_few_bits

LEAST_DISTINCT = 6  # so many distinct values aren't equal by chance
_WINDOW = 4096  # entries, of which the largest is looked up. Large values are the rarest
_WITNESSES = 12  # entries of a box on which a stride is tried
_MAX_STARTS = 64  # places with the value that is looked up
_MAX_MISSES = 12


class Stretch(NamedTuple):
    """Says that `array.flat[at] == sources[source][origin]`."""

    at: np.ndarray
    source: int
    origin: np.ndarray


def is_telling(values: np.ndarray) -> bool:
    """Whether values are so varied that another array can only have them as a copy. A fresh bias's zeros are not."""
    flat = values.reshape(-1)
    return any(np.unique(part).size >= LEAST_DISTINCT for part in (flat[:_WINDOW], flat[:: flat.size // _WINDOW + 1]))


def find_stretches(array: np.ndarray, sources: Sequence[np.ndarray], order: Sequence[int]) -> list[Stretch]:
    """Where the telling parts of an array are in the flat `sources`, which are searched in the given `order`."""
    order, flat = list(order), array.reshape(-1)
    is_found = np.zeros(flat.size, bool)
    is_skipped = (flat == 0) | ~np.isfinite(flat)
    boxes: list[Stretch] = []
    misses = 0
    while misses < _MAX_MISSES and not is_skipped[first := int(np.argmin(is_skipped))]:
        check_deadline()
        window = slice(first, first + _WINDOW)
        anchor = first + int(np.argmax(np.where(is_skipped[window], -1, np.abs(flat[window]))))
        box = next(_boxes_around(array, anchor, sources, order), None)
        if box is None:
            # Go on in another part of the array, which may have another origin.
            part = flat.size // _MAX_MISSES + 1
            is_skipped[anchor // part * part :][:part] = True
            misses += 1
            continue
        is_new = ~is_found[box.at]
        boxes.append(box if is_new.all() else Stretch(box.at[is_new], box.source, box.origin[is_new]))
        is_found[box.at] = is_skipped[box.at] = is_skipped[anchor] = True
        order.insert(0, order.pop(order.index(box.source)))
    if not is_found.all():
        boxes += _shuffled(flat, np.flatnonzero(~is_found), sources, order)
    return list(_joined(boxes, sources))


def _boxes_around(
    array: np.ndarray, anchor: int, sources: Sequence[np.ndarray], order: Sequence[int]
) -> Iterator[Stretch]:
    """For each source that has one, the largest telling box that holds the entry at the flat position `anchor`."""
    value = array.flat[anchor]
    for number in order:
        source, places = sources[number], {}
        best = None
        for start in np.flatnonzero(source == value)[:_MAX_STARTS]:
            at, index = _grown(array, anchor, source, int(start), places)
            if at.size >= LEAST_DISTINCT and (best is None or at.size > best.at.size) and is_telling(source[index]):
                best = Stretch(at, number, index)
            if at.size == min(array.size, source.size):
                break
        if best:
            yield best


def _grown(
    array: np.ndarray, anchor: int, source: np.ndarray, start: int, places: dict[float, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The box in which `anchor` is at `start`, as flat positions in both. `places` remembers where values are."""
    flat, dtype = array.reshape(-1), np.min_scalar_type(-2 * max(array.size, source.size, 1 << 16))
    position = np.unravel_index(anchor, array.shape)
    at, index = np.array([anchor], dtype), np.array([start], dtype)
    for axis in sorted(range(array.ndim), key=lambda axis: -array.shape[axis]):
        own_stride = int(np.prod(array.shape[axis + 1 :]))
        steps = np.arange(array.shape[axis]) - position[axis]
        witnesses = np.linspace(0, at.size, _WITNESSES + 2).astype(int)[1:-1]

        def holds(stride: np.ndarray | int, step: np.ndarray | int) -> np.ndarray:
            """Whether the box is found again after a step, for each of some strides or of some steps."""
            theirs = index[witnesses] + np.multiply(stride, step)[..., None]  # noqa: B023
            own = flat[at[witnesses] + np.multiply(own_stride, step)[..., None]]  # noqa: B023
            return ((theirs >= 0) & (theirs < source.size) & (source.take(theirs, mode="clip") == own)).all(-1)

        best, best_steps = 0, steps[steps == 0]
        for direction in steps[np.abs(steps) == 1]:
            neighbour = flat.item(anchor + direction * own_stride)
            if neighbour not in places:
                places[neighbour] = np.flatnonzero(source == neighbour)
            strides = (places[neighbour] - start) * direction
            strides = strides[(strides != 0) & holds(strides, direction)]
            if strides.size > 1:  # equal values allow several strides, and the right one holds for more steps
                score = np.sum([holds(strides, step) for step in steps[np.abs(steps) <= 3]], axis=0)
                strides = strides[np.lexsort((np.abs(strides), -score))[:1]]
            for stride in strides:
                breaks = steps[~holds(stride, steps)]
                last_before, first_after = breaks[breaks < 0].max(initial=-flat.size), breaks[breaks > 0][:1]
                run = steps[(steps > last_before) & (steps < first_after.min(initial=flat.size))]
                if run.size > best_steps.size:
                    best, best_steps = stride, run
        # On a single entry, any other one gives a stride that holds for one step.
        if at.size > 1 or best_steps.size >= min(3, steps.size):
            at = np.add.outer((best_steps * own_stride).astype(dtype), at)
            index = np.add.outer((best_steps * best).astype(dtype), index)
            matches = (source.take(index, mode="clip") == flat[at]) & (index >= 0) & (index < source.size)
            # The box may have grown by chance along an earlier axis. That part doesn't go on along this one.
            matches &= matches.mean(axis=0) > 0.5
            at, index = at[matches], index[matches]
    return at, index


def _shuffled(
    flat: np.ndarray, at: np.ndarray, sources: Sequence[np.ndarray], order: Sequence[int]
) -> Iterator[Stretch]:
    """For the entries `at`: a source that has them all in any order, or sources that are all among them."""
    for number in order:
        values, source = flat[at], sources[number]
        if not is_telling(values):
            return
        is_part = values.size <= source.size
        if pairs := _inclusion(values, source) if is_part else _inclusion(source, values):
            own, index = pairs if is_part else pairs[::-1]
            yield Stretch(at[own], number, index)
            at = at[:0] if is_part else np.delete(at, own)


def _inclusion(part: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """If one array has all values of another: the positions in both, but for the values that come up twice."""
    probes = part[:: part.size // _WITNESSES + 1]
    is_coarse = has_few_bits(probes.astype(np.float64), 11).all()  # then any long array has them by chance
    if (is_coarse and part.size != whole.size) or not all((whole == probe).any() for probe in probes):
        return None
    ranks = np.argsort(whole)
    first, last = (np.searchsorted(whole, part, side, ranks) for side in ("left", "right"))
    if (last == first).any() or (is_coarse and not np.array_equal(np.sort(part), whole[ranks])):
        return None
    unique = np.flatnonzero(last - first == 1)
    return unique, ranks[first[unique]]


def _joined(boxes: Sequence[Stretch], sources: Sequence[np.ndarray]) -> Iterator[Stretch]:
    """Join boxes that follow each other in one source. One that repeats entries starts another stretch."""
    groups: list[list[Stretch]] = []
    is_used = np.zeros(0, bool)
    for box in boxes:
        if not groups or groups[-1][0].source != box.source or is_used[box.origin].any():
            groups.append([])
            is_used = np.zeros(sources[box.source].size, bool)
        groups[-1].append(box)
        is_used[box.origin] = True
    for group in groups:
        at, index = np.concatenate([box.at for box in group]), np.concatenate([box.origin for box in group])
        if at.size:
            yield Stretch(at, group[0].source, index)
