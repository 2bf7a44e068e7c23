"""A NaN that does its harm by failing a test, without flowing into the result.

    y = jnp.sqrt(x)                                  # the culprit
    jnp.where(jnp.isnan(y).any(), jnp.nan, middle)   # as in jnp.median: the NaN that comes out is a constant

A density likewise finds that a NaN is outside its support, and a solver's loop ends on one. Following values alone
would blame the constant, so the walk asks here whether to go on from a test's operand instead.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._jaxpr.finiteness import FINITE, NAN, to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, ELEMENTWISE, MOVES, bodies
from ..._ops import Trait, has_trait
from ..._replay.replay import expression_of
from ..._replay.tape import Tape, run_node
from .masks import Mask, fewest, unbroadcast


class Trigger(NamedTuple):
    """Entries of a value that decided a test."""

    slot: int
    mask: Mask


def of_selection(node: Node, position: int, tape: Tape, mask: Mask) -> Trigger | None:
    """The NaN that made a select choose its operand at `position`, if that is a constant."""
    graph = tape.graph
    if not has_trait(node.name, Trait.SELECTS) or not _is_constant(graph, node.ins[position]):
        return None

    def is_logic(other: Node) -> bool:
        return other.name not in CONTROL and all(graph.avals[slot].dtype == bool for slot in other.outs)

    condition = node.ins[0]
    logic = sorted(filter(is_logic, graph.search([condition], False, is_logic)), key=lambda other: other.outs[0])
    mask = unbroadcast(mask, graph.avals[condition].shape)

    def is_still_chosen(flipped: dict[int, Mask]) -> bool:
        """Whether the constant is chosen even if some outcomes of some comparisons are the other way round."""
        outcomes: dict[int, Any] = {}
        for step in logic:
            results = run_node(step, [outcomes[slot] if slot in outcomes else tape.value(slot) for slot in step.ins])
            for slot, result in zip(step.outs, results):
                outcomes[slot] = to_host(result) ^ flipped.get(slot, False)
        return bool(((outcomes[condition] == position - 1) & mask).any())

    suspects = _comparisons_with_nan(logic, tape)
    all_flipped = {outcome: suspect.mask for outcome, suspect in suspects.items()}
    for outcome, suspect in suspects.items():
        # A NaN may be enough by itself, or only together with the others.
        for others in (all_flipped, {}):

            def is_enough(kept: Any, outcome: int = outcome, others: dict[int, Mask] = others) -> bool:
                return is_still_chosen(others | {outcome: all_flipped[outcome] & ~kept})

            if is_enough(suspect.mask) and not is_enough(np.False_):
                return Trigger(suspect.slot, fewest(suspect.mask, is_enough))
    return None


def _is_constant(graph: Graph, slot: int) -> bool:
    while (makers := graph.producers.get(slot)) and makers[0].name in MOVES and len(makers[0].ins) == 1:
        slot = makers[0].ins[0]
    return slot in graph.constants


def _comparisons_with_nan(logic: list[Node], tape: Tape) -> dict[int, Trigger]:
    """By the slot of its outcome, the operand of each comparison that met a NaN."""
    found = {}
    for step in logic:
        if step.name not in ELEMENTWISE:
            continue
        for slot in step.ins:
            if tape.finiteness[slot] == FINITE or _is_constant(tape.graph, slot):
                continue
            operand = tape.array(slot)
            deciding = ~np.isfinite(operand) if step.name == "is_finite" else np.isnan(operand)
            if deciding.any():
                found[step.outs[0]] = Trigger(slot, deciding)
    return found


def of_solver(node: Node, tape: Tape) -> Trigger | None:
    """A NaN that ended a loop of the same library call, and so left `node` without a proper operand."""
    for loop in tape.graph.search(node.ins, False):
        if not has_trait(loop.name, Trait.LOOPS_ON_A_TEST) or expression_of(loop.site) != expression_of(node.site):
            continue
        test = Graph(bodies(loop.site.eqn)[1].jaxpr)
        tested = test.upstream(test.outputs)
        for carry, slot in zip(test.inputs[-len(loop.outs) :], loop.outs):
            if carry in tested and tape.finiteness[slot] == NAN:
                return Trigger(slot, np.isnan(tape.array(slot)))
    return None
