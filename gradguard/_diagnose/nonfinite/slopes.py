"""From a step of a derivative back to the operation that is being differentiated.

The gradient of `jnp.sqrt(x)` at 0 fails in a division, `0.5 / sqrt(x)`, which the user never wrote. JAX credits that
division to the same place in the source as the root, and that is how the root is found.
"""

from collections.abc import Iterable

from ... import _ops
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import Site
from ..._replay.replay import Replay, expression_of
from .walk import Stop

# The most operations between a value and the singular factor of its derivative, as in `rsqrt(1 - x**2)` for `arcsin`.
MAX_RULE_DEPTH = 3


def differentiated_operation(replay: Replay, stop: Stop, is_one_operation: bool) -> Node | None:
    """The operation with a singular point whose derivative holds `stop`, if there is one.

    Args:
        is_one_operation: Whether the user's expression is a single operation, and not a library call that holds many.
    """
    site = stop.hop.site

    def likeliest(nodes: Iterable[Node]) -> Node | None:
        def rank(node: Node) -> tuple[int, bool]:
            return _ops.suspicion(node.name), not replay.is_primal(node.site)

        suspects = [node for node in nodes if _has_singular_point(node) and _can_explain(node, site)]
        found = min(suspects, key=rank, default=None)
        return None if found is None or found.site.path == site.path else found

    nearby = _nearby(stop)
    candidates = [*nearby, *replay.primal_nodes_of(expression_of(site))]
    traceback = site.eqn.source_info.traceback
    if found := likeliest(node for node in candidates if node.site.eqn.source_info.traceback == traceback):
        return found
    if is_one_operation:
        return likeliest(candidates)
    return likeliest(node for node in nearby if not set(stop.node.ins).isdisjoint(node.ins + node.outs))


def slope_inside_value(replay: Replay, stop: Stop) -> Node | None:
    """The same, where the derivative is a part of the value, as a Jacobian is in a solver's step.

    A derivative's equations then look like any others. But they have the very traceback of the operation, and JAX
    computes a singular slope with other primitives than that.
    """
    site = stop.hop.site
    if "jvp(" not in site.transforms:
        return None
    node = differentiated_operation(replay, stop, is_one_operation=False)
    if node is None or node.site.eqn.source_info.traceback != site.eqn.source_info.traceback:
        return None
    return None if _ops.has_trait(node.name, _ops.Trait.IN_SINGULAR_SLOPES) or node.name == site.name else node


def _has_singular_point(node: Node) -> bool:
    if node.name == "integer_pow" and node.site.eqn.params["y"] >= 0:
        return False
    return bool(_ops.of_primitive(node.name).singular)


def _can_explain(node: Node, failing: Site) -> bool:
    """The slope of `exp` is `exp` itself. So if another operation is the first to fail, that slope was finite."""
    only_overflows = all(isinstance(cause, _ops.Overflow) for cause in _ops.of_primitive(node.name).singular)
    return not only_overflows or node.name == failing.name or _ops.has_trait(node.name, _ops.Trait.FROM_A_LIBRARY)


def _nearby(stop: Stop) -> list[Node]:
    """The operations of the same expression that read or make what led up to `stop`."""
    graph, expression = stop.tape.graph, expression_of(stop.hop.site)
    near = set(stop.node.ins)
    for _ in range(MAX_RULE_DEPTH):
        for slot in list(near):
            for maker in graph.producers.get(slot, ()):
                if expression_of(maker.site) == expression:
                    near.update(maker.ins)
    touching = [node for node in stop.tape.plan.nodes if not near.isdisjoint(node.ins + node.outs)]
    return [node for node in touching if expression_of(node.site) == expression]
