"""The index of a failing entry in each `vmap` around it, and its position in each `shard_map`.

A jaxpr doesn't say which axis of a value was mapped. So the size of each `vmap` is read from the values that leave it,
and the entry's first axis of that size is taken. If it has no such axis, no index is given.
"""

from ..._jaxpr.graph import Node
from ..._jaxpr.identify.libraries import own_vmaps
from ..._replay.replay import Replay, expression_of
from ..places import node_at, vmap_levels
from .walk import ScopedHop


def batch_index(replay: Replay, failing: ScopedHop) -> tuple[list[int], dict[str, int]]:
    """The index in each of the user's vmaps, outermost first, and the position along each `shard_map` axis."""
    site, element, shape = failing.hop.site, failing.hop.element, failing.shape
    levels = vmap_levels(site)
    users_levels = levels[: max(len(levels) - own_vmaps(site), 0)]
    indices: list[int] = []
    shard: dict[str, int] = {}
    if not users_levels:
        return indices, shard

    # Gradients leave a vmap along the axes that the inputs came in on, which may be any. So follow the primal value.
    start: list[int] = []
    for node in replay.primal_nodes_of(expression_of(site)):
        if not node.link and node.site.frames == site.frames and vmap_levels(node.site) == levels:
            start += node.outs
    only_backward = not start
    if only_backward:
        start = list(node_at(replay.graph, site).outs)

    free_axes = list(range(len(shape)))
    for depth, mesh_axis in enumerate(users_levels):
        sizes = _sizes_leaving_vmap(replay, start, depth, only_backward)
        axis = next((axis for size in sizes for axis in free_axes if shape[axis] == size), None)
        if axis is None:
            break
        free_axes.remove(axis)
        if mesh_axis is None:
            indices.append(element[axis])
        else:
            shard[mesh_axis] = element[axis]
    return indices, shard


def _sizes_leaving_vmap(replay: Replay, start: list[int], depth: int, only_backward: bool) -> list[int]:
    """The length of axis `depth` in each value that depends on `start`, and is used outside the vmap at that depth."""
    graph = replay.graph

    def is_inside(node: Node) -> bool:
        return len(vmap_levels(node.site)) > depth and (only_backward or not node.site.transposed)

    inside = graph.downstream(start, is_inside)
    leaving = []
    for node in graph.search(start, True, is_inside):
        if len(vmap_levels(node.site)) <= depth:
            leaving += [slot for slot in node.ins if slot in inside]
    leaving += inside.intersection(graph.outputs if only_backward else graph.outputs[: replay.output_count])
    shapes = [graph.avals[slot].shape for slot in leaving]
    return [shape[depth] for shape in shapes if len(shape) > depth]
