"""From a failing equation inside a derivative back to the operation that is being differentiated.

The gradient of `jnp.sqrt(x)` at 0 fails in a division, `0.5 / sqrt(x)`, which the user never wrote. JAX credits that
division to the same place in the source as the square root, and that is how the square root is found.
"""

from collections.abc import Iterable

from ... import _ops
from ..._jax.derivative_lines import have_same_origin
from ..._jax.tracebacks import is_custom_call
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE, Site
from ..._replay.replay import Replay, expression_of
from .walk import ScopedHop

# The most operations between a value and the singular factor of its derivative, as in `rsqrt(1 - x**2)` for `arcsin`.
MAX_RULE_DEPTH = 3


def differentiated_operation(replay: Replay, failing: ScopedHop, is_one_operation: bool) -> Node | None:
    """The operation whose derivative `failing` is a part of, if that derivative can be infinite or NaN.

    Args:
        is_one_operation: Whether the user's expression is a single operation, and not a library call that holds many.
    """
    site = failing.hop.site
    if original := _original(failing):
        return original

    def likeliest(nodes: Iterable[Node]) -> Node | None:
        def rank(node: Node) -> tuple[int, bool]:
            return _ops.suspicion(node.name), not replay.is_primal(node.site)

        suspects = [node for node in nodes if _has_singular_point(node) and _can_explain(node, site)]
        found = min(suspects, key=rank, default=None)
        return None if found is None or found.site.path == site.path else found

    nearby = _nearby(failing)
    candidates = [*nearby, *replay.primal_nodes_of(expression_of(site))]
    if found := likeliest(node for node in candidates if have_same_origin(node.site.eqn, site.eqn)):
        return found
    if is_one_operation:
        return likeliest(candidates)
    # In a library call with many operations, trust only one that makes or shares an operand of the failing equation.
    return likeliest(node for node in nearby if not set(failing.node.ins).isdisjoint(node.ins + node.outs))


def slope_inside_value(replay: Replay, failing: ScopedHop) -> Node | None:
    """Like `differentiated_operation`, where the loss itself contains a derivative, as a Newton step has a Jacobian.

    The derivative's equations then look like any others of the forward pass. Two things give them away: they have the
    traceback of the operation, and JAX computes an infinite slope with other primitives than that operation's.
    """
    site = failing.hop.site
    if not site.differentiated:
        return None
    if original := _original(failing):
        return original
    node = differentiated_operation(replay, failing, is_one_operation=False)
    if node is None or not have_same_origin(node.site.eqn, site.eqn):
        return None
    return None if _ops.has_trait(node.name, _ops.Trait.IN_SINGULAR_SLOPES) or node.name == site.name else node


def _original(failing: ScopedHop) -> Node | None:
    """The elementwise operation whose own rule `failing` is in, if both are in one scope.

    The second derivative of `x ** 1.5` has `x ** 0.5` and `x ** -0.5` too, all with one traceback. JAX computes a
    value before its derivatives, so the earliest is the user's. It need not have been run, if no output uses it.
    """
    graph, site = failing.scope.graph, failing.hop.site
    if site.traceback is None or is_custom_call(site.traceback):  # all of a custom rule has the call's traceback
        return None

    def is_related(node: Node) -> bool:
        return have_same_origin(node.site.eqn, site.eqn) and node.site.frames == site.frames

    # A rule reads the operands or the result. It may have broadcast them, or computed with them, before it fails.
    read = graph.upstream(failing.node.ins, is_related)
    related = [node for slot in read for node in graph.consumers.get(slot, ()) if is_related(node)]
    found = min(filter(_has_singular_point, related), key=lambda n: (_ops.suspicion(n.name), n.outs), default=None)
    if found is None or found is failing.node or found.name not in ELEMENTWISE or not _can_explain(found, site):
        return None
    # A loop in Python may give one traceback to many passes of a line. Each then reads the result of the last.
    results = graph.downstream(found.outs, is_related)
    return None if any(node.name == found.name and node.ins[0] in results for node in related) else found


def _has_singular_point(node: Node) -> bool:
    if node.name == "integer_pow" and node.site.eqn.params["y"] >= 0:
        return False
    return bool(_ops.of_primitive(node.name).singular)


def _can_explain(node: Node, failing: Site) -> bool:
    """False for `exp` if another primitive fails: its slope is `exp` itself, which would have overflowed first."""
    only_overflows = all(isinstance(cause, _ops.Overflow) for cause in _ops.of_primitive(node.name).singular)
    return not only_overflows or node.name == failing.name or _ops.has_trait(node.name, _ops.Trait.FROM_A_LIBRARY)


def _nearby(failing: ScopedHop) -> list[Node]:
    """The operations of the same expression that read or make a value shortly before `failing`."""
    graph, expression = failing.scope.graph, expression_of(failing.hop.site)
    near = set(failing.node.ins)
    for _ in range(MAX_RULE_DEPTH):
        for slot in list(near):
            for maker in graph.producers.get(slot, ()):
                if expression_of(maker.site) == expression:
                    near.update(maker.ins)
    touching = [node for node in failing.scope.tape.plan.nodes if not near.isdisjoint(node.ins + node.outs)]
    return [node for node in touching if expression_of(node.site) == expression]
