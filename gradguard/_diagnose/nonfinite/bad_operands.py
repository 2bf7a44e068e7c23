"""One step of the walk: which non-finite entries of an operation's operands reach given entries of its result.

    x = [[1, nan], [inf, 1]]
    y = x.sum(axis=1)              # [nan, inf]

If only `y[1]` goes on to the loss, the entry to follow is `x[1, 0]`, and the NaN is harmless.
"""

import jax.numpy as jnp
import numpy as np

from ..._jaxpr.finiteness import FINITE, to_host
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE
from ..._ops import Trait, has_trait
from ..._replay.tape import run_node
from ..values.dependencies import masks_by_derivative
from ..values.masks import MarkedEntries, Mask, fewest, unbroadcast

OperandMasks = dict[int, Mask]  # by the position of the operand


def bad_operands(node: Node, result: MarkedEntries) -> OperandMasks:
    """The non-finite operand entries that reach the marked entries of a result. If there are none, `node` made them."""
    tape, mask = result.scope.tape, result.mask
    bad: OperandMasks = {}
    for position, slot in enumerate(node.ins):
        if tape.finiteness[slot] != FINITE:
            bad[position] = ~np.isfinite(tape.array(slot))
    if not bad:
        return {}

    array = result.array
    if node.name in ELEMENTWISE:
        for position in bad:
            reaching = mask
            if has_trait(node.name, Trait.SELECTS):  # its first operand says which of the others is taken
                reaching = mask & (tape.array(node.ins[0]) == position - 1)
            bad[position] &= unbroadcast(reaching, bad[position].shape)
    elif has_trait(node.name, Trait.USES_EVERY_ENTRY) and np.array_equal(mask, ~np.isfinite(array)):
        pass  # all bad entries of the result are marked, so all bad entries of the operands reach a marked one
    elif has_trait(node.name, Trait.FIXED_WIRING):
        read = masks_by_derivative(node, result)
        bad = {position: entries & read[position] for position, entries in bad.items()}
    else:
        bad = _by_experiment(node, result, bad)

    # An infinite result of `max`, say, is a copy of an operand entry that is equal to it.
    if has_trait(node.name, Trait.PICKS) and not np.isnan(array[mask]).any():
        for position in bad:
            bad[position] &= np.isin(tape.array(node.ins[position]), array[mask])
    return {position: np.asarray(entries) for position, entries in bad.items() if entries.any()}


def _by_experiment(node: Node, result: MarkedEntries, bad: OperandMasks) -> OperandMasks:
    """Run the operation with 1 in place of all but some bad entries, to find the fewest that still spoil the result."""
    tape, which = result.scope.tape, node.outs.index(result.slot)
    arrays = {position: tape.array(node.ins[position]) for position in bad}

    def spoils(kept: OperandMasks) -> bool:
        operands = [tape.value(slot) for slot in node.ins]
        for position, array in arrays.items():
            replaced = bad[position] & ~kept.get(position, np.False_)
            operands[position] = jnp.asarray(np.where(replaced, 1, array), tape.graph.avals[node.ins[position]].dtype)
        return not np.isfinite(to_host(run_node(node, operands)[which])[result.mask]).all()

    if spoils({}):  # the experiment shows nothing, as for the Cholesky factor of a matrix with ones put in
        return _in_same_matrices(bad, result.mask)
    found = {}
    for position, entries in bad.items():
        if spoils({position: entries}):
            found[position] = fewest(entries, lambda some, position=position: spoils({position: some}))
    return found or bad


def _in_same_matrices(bad: OperandMasks, mask: Mask) -> OperandMasks:
    """In a batch of matrices, keep only the bad entries of the matrices whose result is marked."""
    if mask.ndim <= 2:
        return bad
    marked = mask.any(axis=(-2, -1), keepdims=True)
    found = {}
    for position, entries in bad.items():
        is_same_batch = entries.ndim == mask.ndim and entries.shape[:-2] == mask.shape[:-2]
        found[position] = entries & marked if is_same_batch else entries
    return found
