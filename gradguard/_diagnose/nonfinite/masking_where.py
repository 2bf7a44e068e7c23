"""Finding the `where` that keeps a bad value out of the loss, but not out of the gradient.

    jnp.where(x > 0, jnp.sqrt(x), 0.0)

At a negative `x` the `where` sends a cotangent of 0 to the square root, whose slope is NaN, and 0 times NaN is NaN.
"""

from ... import _ops
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.graph import Node
from ..._ops import Trait
from ..._replay.replay import Replay
from ..._report import Frame
from ..places import node_at
from ..values.scope import Scope


def masking_where(replay: Replay, scope: Scope, masked: Node, value_is_bad: bool) -> Frame | None:
    """The user's `where` that keeps the result of an operation out of the loss.

    Args:
        value_is_bad: The result itself isn't finite, and not just its slope. The `where` must then be the one after
            which the values are finite again.
    """
    graph = scope.graph if value_is_bad else replay.graph

    def passes_it_on(node: Node) -> bool:
        if node.site.transposed:
            return False
        return not value_is_bad or any(scope.tape.finiteness.get(slot, FINITE) != FINITE for slot in node.outs)

    start = masked.outs if value_is_bad else node_at(graph, masked.site).outs
    reached = graph.downstream(start, passes_it_on)
    for node in graph.search(start, True, passes_it_on):
        site = node.site
        if not _ops.has_trait(node.name, Trait.SELECTS) or site.transposed or reached.isdisjoint(node.ins[1:]):
            continue
        if site.frames and Trait.CHOOSES in _ops.called(site).traits and not (value_is_bad and passes_it_on(node)):
            return site.frames[0]
    return None
