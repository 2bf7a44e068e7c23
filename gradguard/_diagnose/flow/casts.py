"""Values that are cast to a narrow dtype. The backward pass casts their gradient to it too, with no scale of its own.

(w / scale).astype(jnp.float8_e4m3fn).astype(w.dtype) * scale    # the gradient times `scale` must fit in float8
"""

import jax.numpy as jnp

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import MOVES, Site
from ..._report.evidence.zero import NarrowCast
from .measure import GradientFlow


def widens(graph: Graph, node: Node, slot: int) -> bool:
    """Whether the dtype of a node's result holds smaller numbers than that of its operand `slot`."""
    operand, result = graph.avals[slot], graph.avals[node.outs[0]]
    if not is_inexact(operand) or not is_inexact(result):
        return False
    return float(jnp.finfo(operand.dtype).tiny) > float(jnp.finfo(result.dtype).tiny)


def narrow_cast(flow: GradientFlow, reader: Node, slot: int) -> tuple[Site, NarrowCast]:
    """For a value in a narrow dtype, whose gradient comes from `reader`: where it was cast, and the figures."""
    graph = flow.graph
    dtype, maker = graph.avals[slot].dtype, graph.origin(slot, MOVES - {"convert_element_type"})
    site = maker.site if maker and maker.name == "convert_element_type" else reader.site
    arriving = flow.gradient_stats.get(reader.outs[0]) if reader.name == "convert_element_type" else None
    typical = arriving.typical if arriving and arriving.nonzero else None
    return site, NarrowCast(str(dtype), float(jnp.finfo(dtype).smallest_subnormal), typical)
