"""Reading the operands of the operation that is to blame, for its evidence."""

import dataclasses

import numpy as np

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jax.derivative_lines import have_same_origin
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE
from ..._report.evidence.nonfinite import MadeByOperation, NonFiniteCount, OperandValues
from ..._report.evidence.place import Element
from ..values.dependencies import all_entries, follow_back, operand_entries
from ..values.masks import MarkedEntries, first, only
from .walk import Hop, ScopedHop, operands_at

MAX_KEPT = 4_000_000  # entries of the culprit's operands that a finding holds on to, which is 16 MB in float32


def count_nonfinite(array: np.ndarray) -> NonFiniteCount:
    """Count the bad entries. If they are just the diagonal, that hints at each point's distance to itself."""
    bad = ~np.isfinite(array)
    is_square = bad.ndim == 2 and bad.shape[0] == bad.shape[1]
    return NonFiniteCount(int(bad.sum()), bad.size, is_square and np.array_equal(bad, np.eye(len(bad), dtype=bool)))


def operands_of_hop(hop: Hop) -> OperandValues:
    symbol = _ops.of_primitive(hop.site.name).symbol if len(hop.operands) == 2 else None
    return OperandValues(hop.operands, symbol)


def with_operands(made: MadeByOperation, failing: ScopedHop, culprit: Node) -> MadeByOperation:
    """Add what the culprit got. That isn't known if it ran in another loop than its derivative."""
    scope, avals = failing.scope, failing.scope.graph.avals
    if not scope.has_operands(culprit):
        return made
    if (element := _element_of(culprit, failing)) is not None:
        hop = failing.hop._replace(site=culprit.site, operands=operands_at(culprit, scope, element))
        is_same_shape = avals[culprit.outs[0]].shape == failing.shape
        spread = count_nonfinite(scope.array(failing.slot)) if is_same_shape else None
        return dataclasses.replace(made, operands=operands_of_hop(hop), element=element, spread=spread)

    floats = [slot for slot in culprit.ins if avals[slot].size and is_inexact(avals[slot])]
    largest = [np.max(np.abs(scope.array(slot))) for slot in floats]
    # Size explains an overflow, and says nothing of an operation that has a domain, such as a decomposition.
    tell_largest = bool(largest) and not _ops.of_primitive(culprit.name).domain
    return dataclasses.replace(made, largest_operands=largest, tell_largest=tell_largest)


def _element_of(culprit: Node, failing: ScopedHop) -> Element | None:
    """The entry of an elementwise operation whose derivative fails. Under `jacfwd`, that has further axes."""
    if culprit.name not in ELEMENTWISE:
        return None
    scope, shape = failing.scope, failing.scope.graph.avals[culprit.outs[0]].shape
    if shape == failing.shape:
        return failing.hop.element
    own = {*culprit.ins, *culprit.outs}

    def is_in_rule(node: Node) -> bool:
        return own.isdisjoint(node.outs) and have_same_origin(node.site.eqn, culprit.site.eqn)

    entry = MarkedEntries(scope, failing.slot, only(failing.hop.element, failing.shape))
    ends = follow_back(scope, [entry], is_in_rule)
    return next((first(end.mask) for end in ends if end.slot in own and end.mask.shape == shape), None)


def failing_operands(failing: ScopedHop, culprit: Node) -> list[MarkedEntries]:
    """The entries that the culprit read or, if it is in another scope, those that its derivative did."""
    scope = failing.scope
    entry = MarkedEntries(scope, failing.slot, only(failing.hop.element, failing.shape))
    if culprit is failing.node or not scope.has_operands(culprit):
        return operand_entries(failing.node, entry)
    if (element := _element_of(culprit, failing)) is not None:
        mask = only(element, scope.graph.avals[culprit.outs[0]].shape)
        return operand_entries(culprit, MarkedEntries(scope, culprit.outs[0], mask))
    return all_entries(scope, culprit.ins)


def whole_operands(failing: ScopedHop, culprit: Node) -> list[np.ndarray]:
    """Copies of the culprit's operands for `Finding.arrays`, unless they are too large."""
    scope = failing.scope
    slots = culprit.ins if scope.has_operands(culprit) else failing.node.ins
    if sum(scope.graph.avals[slot].size for slot in slots) > MAX_KEPT:
        return []
    return [np.array(scope.array(slot)) for slot in slots]
