"""Finds other batches to put in the place of a step's own, and mixes the rows of two batches."""

import itertools
import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..._jax.arrays import is_array, is_inexact, is_key
from ..._jaxpr.finiteness import to_host
from ..history.fed_back import is_made_from
from ..history.step_history import StepRecord
from ..history.stored import StoredLeaf, placed_like

# For `find_state_copies`: how many consecutive values are compared, and the correlation that they must have.
COMPARED_VALUES, SLOW_CHANGE = 8, 0.9


def _has_rows(value: Any) -> bool:
    return is_array(value) and not is_key(value) and value.ndim > 0 and value.size > 0


def _types(record: StepRecord) -> list[Any]:
    return [leaf.type for leaf in record.data]


def _varying(own: StepRecord, other: StepRecord) -> list[int]:
    """The positions of the data that differs between two steps, and that wasn't made from a state."""
    from_state = own.from_state | other.from_state
    return [i for i, (a, b) in enumerate(zip(own.data, other.data)) if a is not b and i not in from_state]


def find_state_copies(records: Sequence[StepRecord]) -> None:
    """Decide on the arguments in `InputRoles.maybe_from_state`. A copy of the state changes slowly, unlike a batch."""
    for inputs in dict.fromkeys(record.inputs for record in records):
        for positions in inputs.maybe_from_state:
            own = [record for record in records if record.inputs is inputs]
            largest = max(positions, key=lambda i: own[0].data[i].size)
            values = [leaf for leaf in dict.fromkeys(record.data[largest] for record in own) if not leaf.is_lost]
            pairs = itertools.islice(itertools.pairwise(leaf.get() for leaf in values), COMPARED_VALUES)
            verdicts = [is_made_from(new, old, SLOW_CHANGE) for old, new in pairs if _is_float_array(old)]
            if verdicts.count(True) > verdicts.count(False):
                inputs.from_state.update(positions)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_inexact(value) and value.size > 2


def substitutes(records: Sequence[StepRecord], index: int, avoided: Collection[int] = ()) -> list[int]:
    """The steps whose batches can replace that of the step at `index`: earlier ones and then later, nearest first.

    If any have the same shapes, only those are returned, since they need no compiling.
    """
    own = records[index]
    order = [*range(index - 1, -1, -1), *range(index + 1, len(records))]
    others = [i for i in order if i not in avoided and own.is_like(records[i])]
    others = [i for i in others if _varying(own, records[i])]
    types = _types(own)
    return [i for i in others if _types(records[i]) == types] or others


def with_batch_of(own: StepRecord, other: StepRecord) -> list[StoredLeaf]:
    """The data of a step, with the batch of another.

    A scalar that is passed beside the batch, such as a learning rate or a key, stays the step's own. But if only
    scalars vary, the step makes its batch from them, and they are swapped.
    """
    varying = _varying(own, other)
    swapped = [i for i in varying if own.data[i].type[0]] or varying
    return [other.data[i] if i in swapped else leaf for i, leaf in enumerate(own.data)]


def _example_axes(shapes: dict[int, tuple[int, ...]]) -> dict[int, int]:
    """For each leaf that has a row for each example, the axis of those rows.

    It is the first axis, unless time comes first. That shows as inputs of shape (time, examples, features) beside
    labels of shape (examples,).
    """
    largest = max(shapes.values(), key=math.prod)
    is_alone = sum(shape[0] == largest[0] for shape in shapes.values()) == 1
    if is_alone and len(largest) > 2 and largest[1:2] in (shape[:1] for shape in shapes.values() if shape != largest):
        return {i: shape.index(largest[1]) for i, shape in shapes.items() if largest[1] in shape[:2]}
    return {i: 0 for i, shape in shapes.items() if shape[:1] == largest[:1]}


class BatchRows:
    """The examples of a step's batch, and mixtures of them with those of an `ordinary` batch.

    Attributes:
        count: The number of examples. It is 0 if the batch has no such axis.
        rows: Each leaf that has examples, with their axis first, by the leaf's position in the step's data.
    """

    def __init__(self, own: StepRecord, ordinary: Sequence[StoredLeaf]) -> None:
        self._own, self._ordinary = own, ordinary
        values = {i: leaf.get() for i, leaf in enumerate(own.data) if leaf is not ordinary[i]}
        self._values = {i: value for i, value in values.items() if _has_rows(value)}
        self._axes = _example_axes({i: value.shape for i, value in self._values.items()}) if self._values else {}
        self.rows = {i: self.rows_of(i, self._values[i]) for i in self._axes}
        self.count = max(map(len, self.rows.values()), default=0)

    def rows_of(self, position: int, value: Any) -> np.ndarray:
        """A leaf of this batch or of another, on the host, with its examples first. It is its own inverse."""
        array = to_host(value)
        return array.swapaxes(0, 1) if self._axes[position] else array

    def as_passed(self, position: int, element: tuple[int, ...]) -> tuple[int, ...]:
        """Turn an index into `rows[position]` into an index into the array that the user passed."""
        return (element[1], element[0], *element[2:]) if self._axes[position] and len(element) > 1 else element

    @cached_property
    def ordinary_rows(self) -> dict[int, np.ndarray] | None:
        """The `rows` of the ordinary batch, if it has the same shapes."""
        rows = {i: self.rows_of(i, self._ordinary[i].get()) for i in self.rows}
        return rows if all(rows[i].shape == self.rows[i].shape for i in rows) else None

    def repeated(self, row: int) -> dict[int, np.ndarray]:
        """The `rows` of a batch that has nothing but one example."""
        return {i: np.broadcast_to(rows[row], rows.shape) for i, rows in self.rows.items()}

    def mixed(self, kept: Sequence[int], filling: dict[int, np.ndarray]) -> list[StoredLeaf]:
        """The step's data with only the `kept` rows. The others are taken from `filling`."""
        data = list(self._own.data)
        for i, rows in self.rows.items():
            mixture = np.array(filling[i])
            mixture[list(kept)] = rows[list(kept)]
            data[i] = StoredLeaf(placed_like(self.rows_of(i, mixture), self._values[i]))
        return data

    def name(self, position: int) -> str:
        return self._own.data_name(position)

    def is_argument(self, position: int) -> bool:
        """False for a constant of a step that isn't jitted."""
        return position < len(self._own.inputs.data)
