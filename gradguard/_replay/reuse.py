"""The values that a changed replay can take from the tape of the original.

    h = layers(w, x)              # the same in both, so it isn't computed again
    loss = jnp.sqrt(h).sum()      # patched, so this and all that follows from it is

Each value gets a number that stands for how it is made: by which operation, from the values of which numbers. That
holds across two traces of a program, even where a patch has added equations before it.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from .._jaxpr.compile.contents import ContentKeys
from .._jaxpr.graph import Graph
from .tape import Tape, Values


def reusable_values(tape: Tape, graph: Graph, inputs: Sequence[Any]) -> Values:
    """Of the values that a tape has kept, those that `graph` would also compute from `inputs`, by its own slots."""
    numbering = _Numbering()
    earlier = numbering.of_slots(tape.graph, [tape.value(slot) for slot in tape.graph.inputs])
    kept = {earlier[slot]: value for slot, value in tape.kept.items()}
    return {slot: kept[number] for slot, number in numbering.of_slots(graph, inputs).items() if number in kept}


class _Numbering:
    def __init__(self) -> None:
        self._keys = ContentKeys()
        self._numbers: dict[Hashable, int] = {}

    def _number(self, *recipe: Hashable) -> int:
        return self._numbers.setdefault(recipe, len(self._numbers))

    def of_slots(self, graph: Graph, inputs: Sequence[Any]) -> dict[int, int]:
        given = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        numbers = {slot: self._number(graph.avals[slot], self._keys.of_array(value)) for slot, value in given.items()}
        for node in graph.nodes:
            eqn = node.site.eqn
            # What has effects, such as a read of a mutable array, depends on more than its operands.
            operation = object() if eqn.effects else self._keys.of_operation(eqn)
            call = self._number(operation, tuple(numbers[slot] for slot in node.ins))
            for position, slot in enumerate(node.outs):
                numbers[slot] = self._number(call, position)
        return numbers
