"""A step's batch: other batches to put in its place, and mixtures of the two."""

import itertools
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._jax.arrays import is_array, is_inexact, is_key
from ..._jaxpr.finiteness import to_host
from ..history.feedback import is_made_from
from ..history.journal import Entry
from ..history.stored import Stored, placed_like

COMPARED_VALUES, SLOW_CHANGE = 8, 0.9  # the pairs of values in a row that are compared, and their least correlation


def _has_rows(value: Any) -> bool:
    return is_array(value) and not is_key(value) and value.ndim > 0 and value.size > 0


def _types(entry: Entry) -> list[Any]:
    return [leaf.type for leaf in entry.data]


def _varying(own: Entry, other: Entry) -> list[int]:
    mirrors = own.mirrors | other.mirrors
    return [i for i, (a, b) in enumerate(zip(own.data, other.data)) if a is not b and i not in mirrors]


def find_followers(entries: Sequence[Entry]) -> None:
    """Tell which arguments that could be either are copies of the state: each value is much like the one before."""
    for inputs in dict.fromkeys(entry.inputs for entry in entries):
        for positions in inputs.like_the_state:
            own = [entry for entry in entries if entry.inputs is inputs]
            largest = max(positions, key=lambda i: own[0].data[i].size)
            values = [leaf for leaf in dict.fromkeys(entry.data[largest] for entry in own) if not leaf.is_lost]
            pairs = itertools.islice(itertools.pairwise(leaf.get() for leaf in values), COMPARED_VALUES)
            verdicts = [is_made_from(new, old, SLOW_CHANGE) for old, new in pairs if _is_float_array(old)]
            if verdicts.count(True) > verdicts.count(False):
                inputs.mirrors.update(positions)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_inexact(value) and value.size > 2


def stand_ins(entries: Sequence[Entry], index: int, avoided: Collection[int] = ()) -> list[int]:
    """The steps whose batches can take the place of one's own: the nearest first, and earlier ones before later.

    Those of the same shapes come before all others, since they need no compiling.
    """
    own = entries[index]
    order = [*range(index - 1, -1, -1), *range(index + 1, len(entries))]
    others = [i for i in order if i not in avoided and own.is_like(entries[i])]
    others = [i for i in others if _varying(own, entries[i])]
    types = _types(own)
    return [i for i in others if _types(entries[i]) == types] or others


def with_batch_of(own: Entry, other: Entry) -> list[Stored]:
    """A step's arguments, with another's batch.

    A learning rate or a key that is passed beside a batch stays the step's own. But where nothing else varies, such a
    value is what the batch is made from.
    """
    varying = _varying(own, other)
    swapped = [i for i in varying if own.data[i].type[0]] or varying
    return [other.data[i] if i in swapped else leaf for i, leaf in enumerate(own.data)]


def _example_axes(shapes: dict[int, tuple[int, ...]]) -> dict[int, int]:
    """For each leaf that has examples, their axis. It is the first, unless the batch has time in front of it.

    Inputs of shape (time, examples, features) show that by labels of shape (examples,).
    """
    largest = max(shapes.values(), key=math.prod)
    is_alone = sum(shape[0] == largest[0] for shape in shapes.values()) == 1
    if is_alone and len(largest) > 2 and largest[1:2] in (shape[:1] for shape in shapes.values() if shape != largest):
        return {i: shape.index(largest[1]) for i, shape in shapes.items() if largest[1] in shape[:2]}
    return {i: 0 for i, shape in shapes.items() if shape[:1] == largest[:1]}


class Examples:
    """The rows of a batch.

    Attributes:
        count: The number of rows. It is 0 if the batch has no such axis.
        rows: The entries of each leaf that has them, with that axis first, by the leaf's position in the step's data.
    """

    def __init__(self, own: Entry, ordinary: Sequence[Stored]) -> None:
        self._own, self._ordinary = own, ordinary
        values = {i: leaf.get() for i, leaf in enumerate(own.data) if leaf is not ordinary[i]}
        self._values = {i: value for i, value in values.items() if _has_rows(value)}
        self._axes = _example_axes({i: value.shape for i, value in self._values.items()}) if self._values else {}
        self.rows = {i: self.rows_of(i, self._values[i]) for i in self._axes}
        self.count = max(map(len, self.rows.values()), default=0)

    def rows_of(self, position: int, value: Any) -> np.ndarray:
        """A leaf of this batch or of another, on the host, with its examples first. Doing it twice undoes it."""
        entries = to_host(value)
        return entries.swapaxes(0, 1) if self._axes[position] else entries

    def as_passed(self, position: int, element: tuple[int, ...]) -> tuple[int, ...]:
        """The place in a leaf of an entry of its rows."""
        return (element[1], element[0], *element[2:]) if self._axes[position] and len(element) > 1 else element

    @cached_property
    def ordinary_rows(self) -> dict[int, np.ndarray] | None:
        """Those of the ordinary batch, if it has the same shapes."""
        rows = {i: self.rows_of(i, self._ordinary[i].get()) for i in self.rows}
        return rows if all(rows[i].shape == self.rows[i].shape for i in rows) else None

    def repeated(self, row: int) -> dict[int, np.ndarray]:
        return {i: np.broadcast_to(rows[row], rows.shape) for i, rows in self.rows.items()}

    def mixed(self, kept: Sequence[int], filling: dict[int, np.ndarray]) -> list[Stored]:
        """The step's data with only some of its rows. The others are those of `filling`."""
        data = list(self._own.data)
        for i, rows in self.rows.items():
            entries = np.array(filling[i])
            entries[list(kept)] = rows[list(kept)]
            data[i] = Stored(placed_like(self.rows_of(i, entries), self._values[i]))
        return data

    def name(self, position: int) -> str:
        return self._own.data_name(position)

    def is_argument(self, position: int) -> bool:
        return position < len(self._own.inputs.data)
