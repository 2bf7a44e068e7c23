"""Single entries of a run's arrays, and the entries that each was computed from."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._jax.arrays import is_floating, is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE
from ..._ops import Trait, has_trait
from ..._report.evidence.place import Element
from ..values.dependencies import masks_by_derivative
from ..values.masks import MarkedEntries, only, unbroadcast_index
from ..values.scope import Scope

# A sum or product with more terms is not looked into at all, since a part of its terms would prove nothing.
MAX_TERMS = 4096


class SingleEntry(NamedTuple):
    """One real number of a run: the entry `element` of the value `slot` in a scope."""

    scope: Scope
    slot: int
    element: Element
    value: float

    @staticmethod
    def at(scope: Scope, slot: int, element: Element) -> "SingleEntry":
        return SingleEntry(scope, slot, element, float(scope.array(slot)[element]))

    @property
    def dtype(self) -> Any:
        return self.scope.graph.avals[self.slot].dtype

    @property
    def maker(self) -> Node | None:
        return self.scope.maker(self.slot)


def is_real(scope: Scope, slot: int) -> bool:
    """Whether a value has a floating-point dtype that isn't complex."""
    return is_floating(scope.graph.avals[slot])


def elementwise_operands(scope: Scope, node: Node, element: Element) -> list[SingleEntry]:
    """The real operands at one entry of the result. For a `where`, just the one that it takes."""

    def at(slot: int) -> SingleEntry:
        return SingleEntry.at(scope, slot, unbroadcast_index(element, scope.graph.avals[slot].shape))

    slots = node.ins
    if has_trait(node.name, Trait.SELECTS):
        slots = [node.ins[1 + int(at(node.ins[0]).value)]]
    return [at(slot) for slot in slots if is_real(scope, slot)]


def operands_of(entry: SingleEntry, node: Node) -> list[SingleEntry]:
    """All entries that `node` computed one entry from, operand by operand. The list is empty if that isn't known."""
    scope = entry.scope
    if node.name in ELEMENTWISE:
        return elementwise_operands(scope, node, entry.element)
    floats = [slot for slot in node.ins if is_inexact(scope.graph.avals[slot])]
    reads_fixed_entries = has_trait(node.name, Trait.FIXED_WIRING) or node.name == "cumprod"
    if not reads_fixed_entries or not floats or not all(is_real(scope, slot) for slot in floats):
        return []
    if node.name == "dot_general":
        return _row_and_column(entry, node) if len(floats) == 2 else []

    result = MarkedEntries(scope, entry.slot, only(entry.element, scope.graph.avals[entry.slot].shape))
    masks = masks_by_derivative(node, result)
    if sum(np.count_nonzero(mask) for mask in masks.values()) > MAX_TERMS:
        return []
    operands = []
    for position, mask in masks.items():
        slot = node.ins[position]
        array = scope.array(slot)
        for element in map(tuple, np.argwhere(mask).tolist()):
            operands.append(SingleEntry(scope, slot, element, float(array[element])))
    return operands


def _row_and_column(entry: SingleEntry, node: Node) -> list[SingleEntry]:
    """The left factors of the terms of a matrix product's entry, and then the right ones in the same order."""
    summed, batch = node.site.eqn.params["dimension_numbers"]
    lengths = [entry.scope.graph.avals[node.ins[0]].shape[axis] for axis in summed[0]]
    if math.prod(lengths) > MAX_TERMS:
        return []
    # The result has the batch axes first, then the other axes of the left operand, then those of the right.
    free = iter(entry.element[len(batch[0]) :])
    factors = []
    for slot, summed_axes, batch_axes in zip(node.ins, summed, batch):
        array, index = entry.scope.array(slot), dict(zip(batch_axes, entry.element))
        index |= {axis: next(free) for axis in range(array.ndim) if axis not in (*summed_axes, *batch_axes)}
        for term in np.ndindex(*lengths):
            index.update(zip(summed_axes, term))
            element = tuple(index[axis] for axis in range(array.ndim))
            factors.append(SingleEntry(entry.scope, slot, element, float(array[element])))
    return factors
