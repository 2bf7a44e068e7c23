"""A NaN that does its harm through a condition, without flowing into the result.

    y = jnp.sqrt(x)                                  # the real fault
    jnp.where(jnp.isnan(y).any(), jnp.nan, middle)   # as in jnp.median: the NaN that comes out is a constant

Likewise a density returns -inf because a NaN is outside its support, and a solver's loop ends because a NaN fails its
condition. Following values alone would blame the constant, so the walk asks here whether to follow a condition instead.
"""

from typing import Any

import numpy as np

from ..._jaxpr.finiteness import FINITE, NAN, to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, ELEMENTWISE, bodies
from ..._ops import Trait, has_trait
from ..._replay.replay import expression_of
from ..._replay.tape import run_node
from ..values.masks import MarkedEntries, Mask, fewest, unbroadcast
from ..values.scope import Scope


def nan_that_chose_a_constant(node: Node, position: int, result: MarkedEntries) -> MarkedEntries | None:
    """If `node` is a `where` that took a constant from its operand at `position`: the NaN that made it do so."""
    tape, graph = result.scope.tape, result.scope.graph
    if not has_trait(node.name, Trait.SELECTS) or not _is_constant(graph, node.ins[position]):
        return None

    def is_logic(other: Node) -> bool:
        return other.name not in CONTROL and all(graph.avals[slot].dtype == bool for slot in other.outs)

    # The comparisons and boolean operations that compute the condition, in the order in which they run.
    condition = node.ins[0]
    logic = sorted(filter(is_logic, graph.search([condition], False, is_logic)), key=lambda other: other.outs[0])
    mask = unbroadcast(result.mask, graph.avals[condition].shape)

    def is_still_chosen(flipped: dict[int, Mask]) -> bool:
        """Whether the constant is chosen even with the `flipped` entries of some comparisons' results inverted."""
        outcomes: dict[int, Any] = {}
        for step in logic:
            results = run_node(step, [outcomes[slot] if slot in outcomes else tape.value(slot) for slot in step.ins])
            for slot, outcome in zip(step.outs, results):
                outcomes[slot] = to_host(outcome) ^ flipped.get(slot, False)
        return bool(((outcomes[condition] == position - 1) & mask).any())

    # Inverting a comparison where it met a NaN imitates a finite operand. A NaN is to blame if the constant is chosen
    # with it, and not without it. It may be enough by itself, or only together with the other NaNs.
    compared = _comparisons_with_nan(logic, result.scope)
    all_flipped = {outcome: nans.mask for outcome, nans in compared.items()}
    for outcome, nans in compared.items():
        for others in (all_flipped, {}):

            def is_enough(kept: Any, outcome: int = outcome, others: dict[int, Mask] = others) -> bool:
                return is_still_chosen(others | {outcome: all_flipped[outcome] & ~kept})

            if is_enough(nans.mask) and not is_enough(np.False_):
                return nans._replace(mask=fewest(nans.mask, is_enough))
    return None


def _is_constant(graph: Graph, slot: int) -> bool:
    """Whether a value is a constant, perhaps broadcast, reshaped or cast."""
    return graph.copied_from(slot, whole=True) in graph.constants


def _comparisons_with_nan(logic: list[Node], scope: Scope) -> dict[int, MarkedEntries]:
    """The NaNs that each comparison got, by the slot of its result. For `is_finite`, infinities count too."""
    found = {}
    for step in logic:
        if step.name not in ELEMENTWISE:
            continue
        for slot in step.ins:
            if scope.tape.finiteness[slot] == FINITE or _is_constant(scope.graph, slot):
                continue
            operand = scope.array(slot)
            deciding = ~np.isfinite(operand) if step.name == "is_finite" else np.isnan(operand)
            if deciding.any():
                found[step.outs[0]] = MarkedEntries(scope, slot, deciding)
    return found


def nan_that_ended_a_loop(node: Node, scope: Scope) -> MarkedEntries | None:
    """A NaN that ended a `while_loop` earlier in the same library call, and so left `node` with unfinished operands."""
    for loop in scope.graph.search(node.ins, False):
        if not has_trait(loop.name, Trait.LOOPS_ON_A_TEST) or expression_of(loop.site) != expression_of(node.site):
            continue
        condition = Graph(bodies(loop.site.eqn)[1].jaxpr)
        tested = condition.upstream(condition.outputs)
        for carry, slot in zip(condition.inputs[-len(loop.outs) :], loop.outs):
            if carry in tested and scope.tape.finiteness[slot] == NAN:
                return MarkedEntries(scope, slot, np.isnan(scope.array(slot)))
    return None
