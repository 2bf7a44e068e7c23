"""An index that is out of bounds: its value as the user gave it, and the input that it came from.

JAX adds the size to a negative index before it reads, so a label of -100 among 4 classes arrives as -96. The value to
show is the one that went into the call.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE, MOVES
from ..._replay.replay import Replay
from ..._report.evidence.nonfinite import BadIndex
from .arguments import name_of, passed_entries
from .feeding import Entries, follow, outside
from .masks import first, only
from .walk import Enclosure, Stop


def bad_index(replay: Replay, stop: Stop) -> BadIndex | None:
    """The index for which a `gather` filled in the entry at `stop`, or None if that is not what happened."""
    node, tape = stop.node, stop.tape
    if node.name != "gather":
        return None
    layout, slice_sizes = node.site.eqn.params["dimension_numbers"], node.site.eqn.params["slice_sizes"]
    shape, indices = tape.graph.avals[node.ins[0]].shape, tape.array(node.ins[1])
    row = tuple(i for axis, i in enumerate(stop.hop.element) if axis not in layout.offset_dims)
    for column, axis in enumerate(layout.start_index_map):
        index = int(indices[*row, column])
        if 0 <= index <= shape[axis] - slice_sizes[axis]:
            continue
        marks = {node.ins[1]: only((*row, column), indices.shape)}
        passed = passed_entries(replay, node.site, tape, stop.enclosures, marks)
        if len(passed) != 1 or not _is_one_integer(passed[0][0]):
            return BadIndex(index if index >= 0 else None, shape[axis])

        entries, enclosures = passed[0]
        given = int(entries.tape.array(entries.slot)[first(entries.mask)])
        if given not in (index, index - shape[axis]):  # the call has computed the index from its argument
            return BadIndex(index if index >= 0 else None, shape[axis])
        if copied := _input_behind(replay, entries, enclosures, lambda node: node.name in MOVES):
            return BadIndex(given, shape[axis], copied)
        computed = _input_behind(replay, entries, enclosures, lambda node: node.name in MOVES | ELEMENTWISE)
        return BadIndex(given, shape[axis], computed, is_computed=True)
    return None


def _is_one_integer(entries: Entries) -> bool:
    return entries.mask.sum() == 1 and np.issubdtype(entries.tape.graph.avals[entries.slot].dtype, np.integer)


def _input_behind(
    replay: Replay, entries: Entries, enclosures: Sequence[Enclosure], passable: Callable[[Node], bool]
) -> tuple[str, tuple[int, ...]] | None:
    """The name and the entry of the input that a value comes from, if there is just one such entry."""
    tape = entries.tape
    ends = follow(tape, {entries.slot: entries.mask}, passable)
    found = [Entries(tape, slot, mask) for slot, mask in ends.items() if slot not in tape.graph.constants]
    if len(found) != 1 or found[0].mask.sum() != 1:
        return None
    if enclosures:
        outer = outside(enclosures[-1], found[0])
        return _input_behind(replay, outer, enclosures[:-1], passable) if outer else None
    name = name_of(replay, found[0])
    return (name, first(found[0].mask)) if name else None
