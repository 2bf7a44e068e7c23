"""Which results of a jitted call have to be tested, to know whether any of them holds a NaN.

Adam's new parameters are computed from its new moments, so a NaN in a moment is in a parameter too. The parameters are
*witnesses* for the moments, and the test reads only a third of the state.
"""

from collections.abc import Collection

import jax.numpy as jnp

from ...._jaxpr.graph import Graph, Node

# A NaN in any entry of any operand of these gives a NaN in the result.
_KEEP_A_NAN = frozenset(
    "abs add add_any broadcast_in_dim convert_element_type copy div mul neg reshape rsqrt sqrt sub transpose".split()
)
# Some narrower types have no NaN, and a cast of a complex number drops its imaginary part.
_PLAIN_FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))


def witnesses(graph: Graph, outputs: Collection[int]) -> list[int]:
    """Of some positions among a program's outputs, those whose NaN might not show in any of the others."""

    def keeps_a_nan(node: Node) -> bool:
        if node.name not in _KEEP_A_NAN or any(outer.name != "jit" for outer in node.site.lineage[1:]):
            return False  # under a `shard_map`, for one, a result may be taken from a single shard
        avals = [graph.avals[slot] for slot in (*node.ins, *node.outs)]
        return all(aval.dtype in _PLAIN_FLOATS and aval.size for aval in avals)

    nodes = graph.search((graph.outputs[i] for i in outputs), forward=False, passable=keeps_a_nan)
    shown_elsewhere = {slot for node in nodes if keeps_a_nan(node) for slot in node.ins}
    return [i for i in outputs if graph.outputs[i] not in shown_elsewhere]
