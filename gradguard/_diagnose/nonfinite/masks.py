"""Masks: boolean arrays that mark the entries of a value which are being followed."""

from collections.abc import Callable

import numpy as np

from ..._report.evidence import Element, Spread

Mask = np.ndarray


def first(mask: Mask) -> Element:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def only(element: Element, shape: tuple[int, ...]) -> Mask:
    mask = np.zeros(shape, bool)
    mask[element] = True
    return mask


def unbroadcast(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """The entries of an operand of this shape that an elementwise operation spreads to the marked ones."""
    if not shape:
        return np.asarray(mask.any())
    return mask.any(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def fewest(mask: Mask, is_enough: Callable[[Mask], bool]) -> Mask:
    """A part of a mask that is still enough, found by halving. Mostly that is a single entry."""

    def marking(indices: np.ndarray) -> Mask:
        part = np.zeros(mask.size, bool)
        part[indices] = True
        return part.reshape(mask.shape)

    indices = np.flatnonzero(mask)
    while len(indices) > 1:
        half = next((half for half in np.array_split(indices, 2) if is_enough(marking(half))), None)
        if half is None:
            break
        indices = half
    return marking(indices)


def spread_of(array: np.ndarray) -> Spread:
    """How much of an array isn't finite. A diagonal is the mark of each point's distance to itself."""
    bad = ~np.isfinite(array)
    is_square = bad.ndim == 2 and bad.shape[0] == bad.shape[1]
    return Spread(int(bad.sum()), bad.size, is_square and np.array_equal(bad, np.eye(len(bad), dtype=bool)))
