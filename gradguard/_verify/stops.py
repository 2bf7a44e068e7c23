"""Whether a `stop_gradient` is meant to change the gradient that is being verified.

One that the user wrote in their loss is. One in a library may be a shortcut that the user knows nothing of. And one
under an inner `jax.grad` may have been written for that derivative alone, though it cuts the outer one too. These two
count as meant only in their usual roles, which are told by where the stopped value meets one that has a derivative:

    prediction - stop_gradient(target)                 a target
    x + stop_gradient(round(x) - x)                    a straight-through estimator
    log_probability * stop_gradient(advantage)         a score function
    where(is_frozen, stop_gradient(x), x)              a frozen part
"""

from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.libraries import library_frames
from .._jaxpr.sites import MOVES

_SUMS = MOVES | {"add", "sub", "neg", "reduce_sum", "select_n", "link"}


def is_meant(graph: Graph, stop: Node, live: set[int]) -> bool:
    """`live` has the slots that have a derivative."""
    if not stop.site.differentiated and not library_frames(stop.site):
        return True

    def is_stopped(node: Node) -> bool:
        return graph.smooth(node) and live.isdisjoint(node.outs)

    stopped = graph.downstream(stop.outs, is_stopped)
    for node in graph.search(stop.outs, forward=True, passable=is_stopped):
        others = [slot for slot in node.ins if slot in live and is_inexact(graph.avals[slot])]
        if others and graph.smooth(node) and not node.site.transposed:
            held = next(slot for slot in node.ins if slot in stopped)
            if not _is_usual(graph, node, stop, held, others[0]):
                return False
    return True


def _is_usual(graph: Graph, node: Node, stop: Node, held: int, other: int) -> bool:
    """`node` combines `held`, which comes from `stop`, with `other`, which has a derivative."""
    if node.name == "sub":
        if not stop.site.differentiated or _are_copies(graph, held, other):
            return True
        # Under a derivative, a value that is computed from `other` is more likely a minimizer than a target.
        is_forward = lambda node: graph.smooth(node) and not (node.link and node.ins[0] > node.outs[0])
        return other not in graph.upstream(stop.ins, is_forward)
    if node.name == "add":
        terms = _terms_of_difference(graph, other)
        is_zero = bool(terms) and _are_copies(graph, *terms)  # as `x - stop_gradient(x)` is
        return is_zero or any(_are_copies(graph, term, other) for term in _terms_of_difference(graph, held))
    if node.name == "mul":
        return any(made.name == "log" for made in graph.search([other], False, lambda made: made.name in _SUMS))
    return node.name == "select_n"


def _terms_of_difference(graph: Graph, slot: int) -> tuple[int, ...]:
    made = graph.origin(slot, MOVES)
    return made.ins if made and made.name == "sub" else ()


def _are_copies(graph: Graph, one: int, other: int) -> bool:
    return graph.copied_from(one, whole=True) == graph.copied_from(other, whole=True)
