"""Single entries of a run's values, and the entries that each was computed from."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE
from ..._ops import Trait, has_trait
from ..._replay import host
from ..._report.evidence import Element
from ..nonfinite.sources import wiring
from .scopes import Scope

MAX_TERMS = 4096  # of one sum or product. Part of one proves nothing, so a longer one is not looked into


class Entry(NamedTuple):
    """One number of a run."""

    scope: Scope
    slot: int
    element: Element
    value: float

    @staticmethod
    def at(scope: Scope, slot: int, element: Element) -> "Entry":
        return Entry(scope, slot, element, float(scope.array(slot)[element]))

    @property
    def dtype(self) -> Any:
        return self.scope.graph.avals[self.slot].dtype

    @property
    def maker(self) -> Node | None:
        return self.scope.maker(self.slot)


def is_real(scope: Scope, slot: int) -> bool:
    return is_inexact(scope.graph.avals[slot]) and jnp.issubdtype(scope.graph.avals[slot].dtype, jnp.floating)


def elementwise_operands(scope: Scope, node: Node, element: Element) -> list[Entry]:
    """The real operands at one entry of the result. Of a `where`, just the one that it takes."""

    def at(slot: int) -> Entry:
        shape = scope.graph.avals[slot].shape
        return Entry.at(scope, slot, tuple(0 if size == 1 else i for i, size in zip(element, shape)))

    slots = node.ins
    if has_trait(node.name, Trait.SELECTS):
        slots = [node.ins[1 + int(at(node.ins[0]).value)]]
    return [at(slot) for slot in slots if is_real(scope, slot)]


def operands_of(entry: Entry, node: Node) -> list[Entry]:
    """All entries that feed one entry, operand by operand. There are none where that isn't known."""
    scope = entry.scope
    if node.name in ELEMENTWISE:
        return elementwise_operands(scope, node, entry.element)
    floats = [slot for slot in node.ins if is_inexact(scope.graph.avals[slot])]
    has_fixed_wiring = has_trait(node.name, Trait.FIXED_WIRING) or node.name == "cumprod"
    if not has_fixed_wiring or not floats or not all(is_real(scope, slot) for slot in floats):
        return []
    if node.name == "dot_general":
        return _row_and_column(entry, node) if len(floats) == 2 else []

    mask = np.zeros(scope.graph.avals[entry.slot].shape, bool)
    mask[entry.element] = True
    indices = [scope.array(slot) for slot in node.ins if slot not in floats]
    feeding = wiring(node.site.eqn, node.outs.index(entry.slot), host.can_stand_in(()))(mask, *indices)
    if sum(np.count_nonzero(entries) for entries in feeding) > MAX_TERMS:
        return []
    operands = []
    for slot, entries in zip(floats, feeding):
        array = scope.array(slot)
        for element in map(tuple, np.argwhere(np.asarray(entries)).tolist()):
            operands.append(Entry(scope, slot, element, float(array[element])))
    return operands


def _row_and_column(entry: Entry, node: Node) -> list[Entry]:
    """The left factors of a matrix product's terms, and then the right ones in the same order."""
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
            factors.append(Entry(entry.scope, slot, element, float(array[element])))
    return factors
