"""Boolean masks that mark the entries of an array which a search is following."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._report.evidence.place import Element
from .scope import Scope

Mask = np.ndarray


class MarkedEntries(NamedTuple):
    """The entries `mask` of the value `slot` in a scope."""

    scope: Scope
    slot: int
    mask: Mask

    @property
    def array(self) -> np.ndarray:
        """The whole value."""
        return self.scope.array(self.slot)

    def outside(self) -> "MarkedEntries | None":
        """For an input of a loop's body or of a branch: the same entries in the operand of that loop or `cond`.

        None for any other value, and for a carry, which an earlier iteration may have changed.
        """
        source = self.scope.source(self.slot)
        if source is None or source.carry is not None:
            return None
        if source.row is None:
            return MarkedEntries(source.scope, source.slot, self.mask)
        stacked = np.zeros(source.scope.graph.avals[source.slot].shape, bool)
        stacked[source.row] = self.mask
        return MarkedEntries(source.scope, source.slot, stacked)


def first(mask: Mask) -> Element:
    """The index of the first marked entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def only(element: Element, shape: tuple[int, ...]) -> Mask:
    """A mask that marks a single entry."""
    mask = np.zeros(shape, bool)
    mask[element] = True
    return mask


def unbroadcast(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """From a mask of an elementwise operation's result, the mask of an operand that was broadcast from `shape`."""
    if not shape:
        return np.asarray(mask.any())
    return mask.any(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def unbroadcast_index(element: Element, shape: tuple[int, ...]) -> Element:
    """The same for the index of one entry: [2, 5] of the result is [2, 0] of an operand of shape (4, 1)."""
    return tuple(0 if size == 1 else i for i, size in zip(element, shape))


def fewest(mask: Mask, is_enough: Callable[[Mask], bool]) -> Mask:
    """Halve the marked entries for as long as one half `is_enough`. Usually a single entry is left."""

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
