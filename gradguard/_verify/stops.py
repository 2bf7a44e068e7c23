"""Whether a `stop_gradient` is meant to change the gradient that is being verified.

Nearly all are, in a library too: a target, a detached weight, a truncated backward pass. The exception is a shortcut
for a derivative that the loss itself takes:

    best = stop_gradient(minimizer(x))
    return cost(x, best)

That leaves the first derivative by `x` right, since `best` is a minimum, and it makes the second one wrong.
"""

from .._jaxpr.graph import Graph, Node
from .._jaxpr.sites import MOVES

_RESHAPES = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "transpose"}


def is_meant(graph: Graph, stop: Node, live: set[int]) -> bool:
    """False if, under an inner derivative, the stopped value meets a `live` slot that it was computed from."""
    if not stop.site.differentiated:
        return True

    def is_in_the_same_pass(node: Node) -> bool:
        is_next_iteration = node.link and node.ins[0] > node.outs[0]
        return graph.smooth(node) and node.site.differentiated and not node.site.transposed and not is_next_iteration

    stopped = graph.downstream(stop.outs, is_in_the_same_pass)
    sources = {graph.copied_from(slot, _RESHAPES) for slot in graph.upstream(stop.ins) - stopped if slot in live}
    for node in filter(is_in_the_same_pass, graph.search(stop.outs, True, is_in_the_same_pass)):
        held = next(slot for slot in node.ins if slot in stopped)
        for other in node.ins:
            if graph.copied_from(other, _RESHAPES) in sources and not _is_usual(graph, node, held, other):
                return False
    return True


def _is_usual(graph: Graph, node: Node, held: int, source: int) -> bool:
    """Whether a node is `x - stop_gradient(x)`, `x + stop_gradient(round(x) - x)`, `x / scale` or a `where`."""
    if node.name == "sub":
        return _are_copies(graph, held, source)
    if node.name == "add":
        made = graph.origin(held, MOVES)
        return bool(made and made.name == "sub" and any(_are_copies(graph, term, source) for term in made.ins))
    return node.name in ("div", "select_n")


def _are_copies(graph: Graph, one: int, other: int) -> bool:
    return graph.copied_from(one, whole=True) == graph.copied_from(other, whole=True)
