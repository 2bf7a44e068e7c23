"""Which operations give the result of an activation function, and what the table of `gg.gradient_flow` calls them.

`jax.nn.gelu` has a `tanh` inside it, whose range and saturation say nothing about the result that the user sees. But
the `tanh` inside `eqx.nn.MLP` is the activation, and gets a row, as "tanh inside mlp".
"""

from ... import _ops
from ..._jax.custom_rules import custom_name
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.identify.functions import FunctionId, library_calls
from ..._jaxpr.sites import CUSTOM, Site
from ..._source.files import is_builtin, only_dispatches

# JAX's activation functions that are made of several operations.
_COMPOSITE = frozenset(
    """celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish selu silu soft_sign softplus
    sparse_plus sparse_sigmoid squareplus""".split()
)


def _composite(site: Site) -> FunctionId | None:
    """The activation function of several operations that a site is inside, if any."""
    return next((called for called in library_calls(site) if called.name in _COMPOSITE and called.is_from("jax")), None)


def statistics_kind(site: Site) -> str:
    """The kind of statistics to keep for an operation, if it is an activation that can die or saturate."""
    return "" if _composite(site) else _ops.for_gradient(site).activation or ""


def is_activation(graph: Graph, node: Node) -> bool:
    """Whether a node gives the result of an activation function."""
    function = _composite(node.site)
    if function is None:
        return bool(_ops.for_gradient(node.site).activation)
    return not any(_composite(user.site) == function for user in _users_in_same_call(graph, node))


def function_name(site: Site) -> str:
    if function := _composite(site):
        return function.name
    return custom_name(site.eqn) if site.name in CUSTOM else site.name


def is_inside_a_call(graph: Graph, node: Node) -> bool:
    """Whether an activation is only a part of the function that the user's line calls."""
    called = next((each for each in library_calls(node.site) if not only_dispatches(each.file)), None)
    if called is None or called == _composite(node.site):
        return False
    return not is_builtin(called.file) or bool(_users_in_same_call(graph, node))


def _users_in_same_call(graph: Graph, node: Node) -> list[Node]:
    users = [user for slot in node.outs for user in graph.consumers.get(slot, ()) if not user.link]
    return [user for user in users if user.site.frames == node.site.frames]
