"""An index that is out of bounds: its value as the user gave it, and the input that it came from.

JAX adds the size to a negative index before it reads, so a label of -100 among 4 classes arrives as -96. The value to
show is the one that went into the call.
"""

from collections.abc import Collection

import numpy as np

from ..._jaxpr.sites import ELEMENTWISE, MOVES
from ..._replay.replay import Replay
from ..._report.evidence.nonfinite import BadIndex
from ..._report.evidence.place import Element
from ..values.dependencies import follow_back
from ..values.masks import MarkedEntries, first, only
from .call_arguments import input_name, passed_entries
from .walk import ScopedHop


def bad_index(replay: Replay, failing: ScopedHop) -> BadIndex | None:
    """The index for which a `gather` gave its fill value, or None if that is not what happened."""
    node, scope = failing.node, failing.scope
    if node.name != "gather":
        return None
    layout, slice_sizes = node.site.eqn.params["dimension_numbers"], node.site.eqn.params["slice_sizes"]
    shape, indices = scope.graph.avals[node.ins[0]].shape, scope.array(node.ins[1])
    # The last axis of `indices` has one start for each indexed axis. The others are the result's non-offset axes.
    row = tuple(i for axis, i in enumerate(failing.hop.element) if axis not in layout.offset_dims)
    for column, axis in enumerate(layout.start_index_map):
        index = int(indices[*row, column])
        if not 0 <= index <= shape[axis] - slice_sizes[axis]:
            entry = MarkedEntries(scope, node.ins[1], only((*row, column), indices.shape))
            return _as_given(replay, index, shape[axis], passed_entries(replay, node.site, scope, [entry]))
    return None


def _as_given(replay: Replay, index: int, size: int, passed: list[MarkedEntries]) -> BadIndex:
    """The evidence for an index that the `gather` got, from the argument entries that it was computed from."""
    given = _one_integer(passed[0]) if len(passed) == 1 else None
    if given not in (index, index - size):  # the call has computed the index from its arguments
        return BadIndex(index if index >= 0 else None, size)
    if copied := _input_behind(replay, passed[0], through=MOVES):
        return BadIndex(given, size, copied)
    return BadIndex(given, size, _input_behind(replay, passed[0], through=MOVES | ELEMENTWISE), is_computed=True)


def _one_integer(entries: MarkedEntries) -> int | None:
    if entries.mask.sum() != 1 or not np.issubdtype(entries.scope.graph.avals[entries.slot].dtype, np.integer):
        return None
    return int(entries.array[first(entries.mask)])


def _input_behind(replay: Replay, entries: MarkedEntries, through: Collection[str]) -> tuple[str, Element] | None:
    """The name and index of the one input entry that a value comes from, by way of the primitives in `through`."""
    found = follow_back(entries.scope, [entries], lambda node: node.name in through)
    if len(found) != 1 or found[0].mask.sum() != 1:
        return None
    if outer := found[0].outside():
        return _input_behind(replay, outer, through)
    name = input_name(replay, found[0])
    return (name, first(found[0].mask)) if name else None
