"""Passes a step's flat arguments and results through a `jit` of gradguard's own.

Some of their leaves aren't arrays, and `jit` would refuse them or turn them into tracers. `pack` wraps each of those in
a static pytree node, and `unpack` undoes that.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ..._calls.call import NEEDS_VALUES
from ..._jax.arrays import is_array
from .flat import FlatTree, StepResults, TreeStructure, UserStep, call


@jax.tree_util.register_static
@dataclass(frozen=True)
class StaticLeaf:
    """A leaf that passes through `jit` as a static value. Its type is compared too, since `1 == 1.0 == True`."""

    value: Any
    type: type


def pack(leaves: Sequence[Any], numbers: Collection[int] = ()) -> list[Any]:
    """Wrap each leaf that isn't an array, except for the Python numbers at the positions `numbers`."""
    return [x if is_array(x) or i in numbers else StaticLeaf(x, type(x)) for i, x in enumerate(leaves)]


def unpack(leaves: Sequence[Any]) -> list[Any]:
    return [x.value if isinstance(x, StaticLeaf) else x for x in leaves]


class PythonNumbers:
    """Decides which Python numbers among the arguments are traced.

    Each is static until it changes, as a step's index does. From then on it is traced, or each call would compile.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[TreeStructure, int], Any] = {}
        self._changed: set[tuple[TreeStructure, int]] = set()
        self._can_be_traced = True

    def run(self, program: Callable[[list[Any]], Any], structure: TreeStructure, leaves: Sequence[Any]) -> Any:
        """Call `program` on the packed leaves."""
        traced = set()
        for i, leaf in enumerate(leaves):
            if self._can_be_traced and type(leaf) in (int, float):
                if self._first.setdefault((structure, i), leaf) != leaf:
                    self._changed.add((structure, i))
                if (structure, i) in self._changed:
                    traced.add(i)
        try:
            return program(pack(leaves, traced))
        except (*NEEDS_VALUES, TypeError, ValueError):  # the step takes such a number as a static argument
            if not traced:
                raise
            self._can_be_traced = False
            return program(pack(leaves))


def call_packed(step: UserStep, structure: TreeStructure, leaves: Sequence[Any]) -> tuple[StaticLeaf, list[Any]]:
    """Call the step on packed leaves, inside `jit`. Returns the structure of its results, and their packed leaves."""
    results = call(step, structure.build(unpack(leaves)))
    returned, in_place = results.returned, results.in_place
    layout = returned.structure, in_place.structure, len(returned.leaves), len(returned.leaves) + len(in_place.leaves)
    return StaticLeaf(layout, tuple), pack(results.leaves)


def unpack_results(layout: StaticLeaf, packed: Sequence[Any], objects: Sequence[Any] = ()) -> StepResults:
    """Rebuild the results from what `call_packed` returned. The NNX `objects`, if given, are updated in place."""
    leaves = unpack(packed)
    returned, in_place, count, end = layout.value
    return StepResults(returned.build(leaves[:count]), in_place.build(leaves[count:end], objects), leaves[end:])


def abstract_results(step: UserStep, arguments: FlatTree) -> StepResults:
    """The step's results with a `ShapeDtypeStruct` for each array, found without running it."""
    flat_step = lambda leaves: call_packed(step, arguments.structure, leaves)
    return unpack_results(*jax.eval_shape(flat_step, pack(arguments.leaves)))
