"""Finding the vmapped `cond`s that a check is inside, to know in which lanes it counts.

Under `vmap`, JAX runs every branch of a `cond` for all lanes. What is left of it in the jaxpr is:

    x1 = select_n(index == 1, stop_gradient(x), x)     # each operand, on its way into branch 1
    y1 = branch_1(x1)                                  # the check is in here
    y = select_n(index, y0, y1)                        # each result, on its way out

Either kind of `select_n` tells which value chooses the branch.
"""

from typing import NamedTuple

from .._jax.control_flow_names import BRANCHING_FUNCTIONS
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.functions import is_inside
from .._jaxpr.sites import MOVES


class BranchCondition(NamedTuple):
    """A check counts in the lanes where the value in `slot` equals `branch`."""

    slot: int
    branch: int


def branch_conditions(graph: Graph, check: Node) -> list[BranchCondition]:
    """The conditions under which the vmapped branches around a check are taken."""
    return _from_operands(graph, check) + _from_results(graph, check)


def _is_select_of_cond(node: Node) -> bool:
    return node.name == "select_n" and not node.site.transposed and is_inside(node.site, "jax", *BRANCHING_FUNCTIONS)


def _from_operands(graph: Graph, check: Node) -> list[BranchCondition]:
    """Follow the check's flag back to the selects that lead into branches. This works even if its result is unused."""

    def enters_a_branch(node: Node) -> bool:
        stopped = graph.origin(node.ins[1], ()) if _is_select_of_cond(node) and len(node.ins) == 3 else None
        return stopped is not None and stopped.name == "stop_gradient" and stopped.ins[0] == node.ins[2]

    flag = check.ins[check.site.eqn.params["count"]]
    conditions = []
    for node in graph.search([flag], False, lambda node: enters_a_branch(node) or not _is_select_of_cond(node)):
        if enters_a_branch(node) and (made := graph.origin(node.ins[0], MOVES)):
            conditions.append(BranchCondition(made.outs[0], 1))
    return conditions


def _from_results(graph: Graph, check: Node) -> list[BranchCondition]:
    """Follow the check's results forward to the selects that merge branches, from the innermost `cond` outwards."""
    position = next(i for i, node in enumerate(graph.nodes) if node is check)
    earlier = {id(node) for node in graph.nodes[:position]}

    def index_slot(node: Node) -> int | None:
        """For a select that merges a `cond` whose branch was chosen before the check, the slot of that choice."""
        if not _is_select_of_cond(node):
            return None
        slot = node.ins[0]
        while len(makers := graph.producers.get(slot, ())) == 1:  # go back through the index's broadcasts
            if id(makers[0]) in earlier or makers[0].name not in MOVES:
                break
            slot = makers[0].ins[0]
        return slot if not makers or id(makers[0]) in earlier else None

    def is_within_branch(node: Node) -> bool:
        return not node.site.transposed and index_slot(node) is None

    slots, conditions = list(check.outs[:-1]), []
    while True:
        reached = graph.downstream(slots, is_within_branch)
        found, merged = set(), []
        for node in graph.search(slots, True, is_within_branch):
            if (index := index_slot(node)) is not None:
                found |= {BranchCondition(index, i) for i, slot in enumerate(node.ins[1:]) if slot in reached}
                merged += node.outs
        # The check is in a branch only if everything that it leads to leaves through that one branch's selects.
        if len(found) != 1 or not reached.isdisjoint(graph.outputs):
            return conditions
        conditions += found
        slots = merged
