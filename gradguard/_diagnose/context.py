"""What surrounds a culprit: its vmap lane, its shard, its layer, and the `where` that was meant to mask it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._program.finiteness import FINITE
from .._program.graph import Graph, Node
from .._program.interpreter import Interpreter
from .._program.local import SHARD_SCOPE
from .._program.sites import Site
from .._report import Frame
from .replay import Replay
from .walk import Spot


def node_at(graph: Graph, site: Site) -> Node:
    return next(node for node in graph.nodes if node.site.path == site.path and not node.link)


def vmap_levels(site: Site) -> list[str | None]:
    """The vmaps around a site, outermost first: a mesh axis for one that stands for a `shard_map`, else None."""
    levels, axis = [], None
    # Those inside JAX's own functions, such as jnp.linalg.solve, mean nothing to the user.
    own = (s for s in reversed(site.lineage) if s.jax_function)
    for name in next(own, site).transforms:
        if name.startswith(SHARD_SCOPE):
            axis = name.removeprefix(SHARD_SCOPE)
        elif name == "vmap(":
            levels.append(axis)
            axis = None
    return levels


def lanes(replay: Replay, site: Site, shape: Sequence[int], element: Sequence[int]) -> tuple[list[int], dict[str, int]]:
    """The vmap lanes and the `shard_map` coordinates of an entry.

    A jaxpr doesn't say which axis was mapped. The size of each vmap is read from the values that leave it, and the
    entry's first axis of that size is taken. Where there is none, no lane is given.
    """
    graph, levels, batch, shard = replay.graph, vmap_levels(site), [], {}
    if not levels:
        return batch, shard
    # A derivative's values leave the vmap along the axes that the inputs came in on, so follow the value itself.
    twins = (n for n in graph.nodes if n.site.path in replay.primal and n.site.frames == site.frames and not n.link)
    start = [slot for node in twins if vmap_levels(node.site) == levels for slot in node.outs]
    backward, start, free = not start, start or node_at(graph, site).outs, list(range(len(shape)))
    for depth, mesh_axis in enumerate(levels):
        inside = lambda node, depth=depth: (
            len(vmap_levels(node.site)) > depth and (backward or not node.site.transposed)
        )
        within = graph.downstream(start, inside)
        leaving = [
            slot
            for node in graph.search(start, True, inside)
            if len(vmap_levels(node.site)) <= depth
            for slot in node.ins
            if slot in within
        ]
        shapes = [
            graph.avals[slot].shape
            for slot in [*leaving, *within.intersection(graph.outputs[: None if backward else replay.count])]
        ]
        sizes = [found[depth] for found in shapes if len(found) > depth]
        axis = next((axis for size in sizes for axis in free if shape[axis] == size), None)
        if axis is None:
            break
        free.remove(axis)
        if mesh_axis is None:
            batch.append(element[axis])
        else:
            shard[mesh_axis] = element[axis]
    return batch, shard


def shard_of(sharding: Any, shape: Sequence[int], element: Sequence[int]) -> dict[str, int]:
    """The mesh coordinates of the shard that holds an entry. Axes along which it is replicated are left out."""
    if sharding is None or sharding.is_fully_replicated:
        return {}
    inside = lambda index: all(i in range(*part.indices(n)) for i, part, n in zip(element, index, shape))
    holders = [device for device, index in sharding.devices_indices_map(tuple(shape)).items() if inside(index)]
    if not hasattr(sharding, "mesh"):
        return {"device": holders[0].id}
    places = np.argwhere(np.isin(sharding.mesh.device_ids, [device.id for device in holders]))
    names = sharding.mesh.axis_names
    return {
        str(name): int(places[0, i])
        for i, name in enumerate(names)
        if len(set(places[:, i])) == 1 and sharding.mesh.shape[name] > 1
    }


def input_sharding(replay: Replay, position: int) -> Any:
    given, i = replay.subject.shardings, position - (len(replay.values) - replay.given)
    if given is not None and 0 <= i < len(given):
        return given[i]
    return getattr(replay.values[position], "sharding", None)


def placed_shard(replay: Replay, spot: Spot) -> dict[str, int]:
    """The shard on which XLA computes an entry, found by compiling the program, without running it."""
    shardings = [input_sharding(replay, i) for i in range(len(replay.values))]
    shardings = [s if isinstance(s, jax.NamedSharding) and len(s.device_set) > 1 else None for s in shardings]
    if all(s is None or s.is_fully_replicated for s in shardings):
        return {}
    result, seen = spot.node.outs.index(spot.slot), []

    def inspect(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        outs = interpreter.default(site, args)
        jax.debug.inspect_array_sharding(outs[result], callback=seen.append)
        return outs

    avals = [replay.graph.avals[slot] for slot in replay.graph.inputs]
    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s, weak_type=a.weak_type) for a, s in zip(avals, shardings)
    ]
    program = Interpreter(replay.jaxpr, lambda site: inspect if site.path == spot.hop.site.path else None)
    jax.jit(lambda *values: program(*values)).lower(*shapes).compile()
    return shard_of(seen[0], spot.tape.graph.avals[spot.slot].shape, spot.hop.element) if seen else {}


def layer(replay: Replay, site: Site) -> str | None:
    """In a model with many parameters, the one that was used most recently before a site."""
    graph = replay.graph
    names = {slot: replay.input_name(i) for i, slot in enumerate(graph.inputs)}
    roots = [name.split("[")[0].split(".")[0] for name in names.values() if name]
    model = max(set(roots), key=roots.count, default=None)
    leaves = set(replay.subject.leaves) or {
        name for name in names.values() if name and model and name.startswith(model)
    }
    if len(leaves) < 8:
        return None
    start = node_at(graph, site)
    for node in [start, *graph.search(start.ins, False)]:
        if used := [names[slot] for slot in node.ins if names.get(slot) in leaves]:
            return f"after {used[0]}"
    return None


def masking_where(replay: Replay, spot: Spot, forward: bool) -> Frame | None:
    """The user's `where` that keeps this value out of the loss."""
    graph = spot.tape.graph if forward else replay.graph

    def passes(node: Node) -> bool:
        if node.site.transposed:
            return False
        return any(spot.tape.grade.get(slot, FINITE) != FINITE for slot in node.outs) if forward else True

    start = spot.node.outs if forward else node_at(graph, spot.node.site).outs
    reached = graph.downstream(start, passes)
    for node in graph.search(start, True, passes):
        site = node.site
        if node.name == "select_n" and not site.transposed and not reached.isdisjoint(node.ins[1:]):
            chosen = any(word in site.operation for word in ("where", "select", "cond", "switch", "piecewise"))
            if chosen and site.frames and not (forward and passes(node)):
                return site.frames[0]
    return None
