"""What surrounds a culprit: its vmap lane, its shard, its layer, and the `where` that was meant to mask it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.identify.libraries import own_vmaps
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site, bodies, loop_counts
from ..._ops import Trait
from ..._replay.replay import Replay, expression_of
from ..._report import Frame
from ..._report.evidence import Place
from ..places import place_of, vmap_levels
from .layers import layer_of
from .walk import Stop


def full_place(replay: Replay, stop: Stop, guilty: Node) -> Place:
    """The place of `stop`, named after the `guilty` operation, in whose derivative it may be."""
    hop = stop.hop
    lanes, shard = _lanes(replay, hop.site, stop.tape.graph.avals[stop.slot].shape, hop.element)
    return place_of(
        hop.site,
        operation=hop.site.written_as or guilty.name,
        iterations=hop.iterations,
        lanes=lanes,
        shard=shard or _placed_shard(replay, stop),
        layer=layer_of(replay, _node_at(replay.graph, hop.site), hop.iterations),
    )


def _node_at(graph: Graph, site: Site) -> Node:
    return next(node for node in graph.nodes if node.site.path == site.path and not node.link)


def _lanes(
    replay: Replay, site: Site, shape: Sequence[int], element: Sequence[int]
) -> tuple[list[int], dict[str, int]]:
    """The vmap lanes and the `shard_map` coordinates of an entry.

    A jaxpr doesn't say which axis was mapped. The size of each vmap is read from the values that leave it, and the
    entry's first axis of that size is taken. Where there is none, no lane is given.
    """
    levels = vmap_levels(site)
    users_levels = levels[: max(len(levels) - own_vmaps(site), 0)]
    lanes: list[int] = []
    shard: dict[str, int] = {}
    if not users_levels:
        return lanes, shard

    # A derivative's values leave the vmap along the axes that the inputs came in on, so follow the value itself.
    start: list[int] = []
    for node in replay.primal_nodes_of(expression_of(site)):
        if not node.link and node.site.frames == site.frames and vmap_levels(node.site) == levels:
            start += node.outs
    only_backward = not start
    if only_backward:
        start = list(_node_at(replay.graph, site).outs)

    free_axes = list(range(len(shape)))
    for depth, mesh_axis in enumerate(users_levels):
        sizes = _sizes_leaving_vmap(replay, start, depth, only_backward)
        axis = next((axis for size in sizes for axis in free_axes if shape[axis] == size), None)
        if axis is None:
            break
        free_axes.remove(axis)
        if mesh_axis is None:
            lanes.append(element[axis])
        else:
            shard[mesh_axis] = element[axis]
    return lanes, shard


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


def shard_of(sharding: jax.sharding.Sharding | None, shape: Sequence[int], element: Sequence[int]) -> dict[str, int]:
    """The mesh coordinates of the shard that holds an entry. Axes along which it is replicated are left out."""
    if sharding is None or sharding.is_fully_replicated:
        return {}
    holders = []
    for device, slices in sharding.devices_indices_map(tuple(shape)).items():
        if all(i in range(*part.indices(size)) for i, part, size in zip(element, slices, shape)):
            holders.append(device.id)
    mesh = getattr(sharding, "mesh", None)
    if mesh is None:
        return {"device": holders[0]}

    coordinates = np.argwhere(np.isin(mesh.device_ids, holders))
    shard = {}
    for axis, name in enumerate(mesh.axis_names):
        if mesh.shape[name] > 1 and len(set(coordinates[:, axis])) == 1:
            shard[str(name)] = int(coordinates[0, axis])
    return shard


def input_sharding(replay: Replay, position: int) -> jax.sharding.Sharding | None:
    """How an input of the replay was sharded in the step."""
    recorded, i = replay.subject.shardings, position - len(replay.constants)
    if recorded is not None and 0 <= i < len(recorded):
        return recorded[i]
    return getattr(replay.values[position], "sharding", None)


class _AskForSharding(Observer[None]):
    """Has XLA tell, as it compiles, how it shards one value."""

    def __init__(self, stop: Stop) -> None:
        self._path, self._result = stop.hop.site.path, stop.node.outs.index(stop.slot)
        self.shardings: list[jax.sharding.Sharding] = []

    def watches(self, site: Site) -> bool:
        return site.path == self._path

    def start(self, site: Site) -> None:
        return None

    def note(self, record: None, visit: Visit) -> None:
        jax.debug.inspect_array_sharding(visit.results[self._result], callback=self.shardings.append)


def _placed_shard(replay: Replay, stop: Stop) -> dict[str, int]:
    """The shard on which XLA computes an entry, found by compiling the program, without running it."""
    shardings: list[Any] = []
    for position in range(len(replay.graph.inputs)):
        sharding = input_sharding(replay, position)
        is_on_mesh = isinstance(sharding, jax.NamedSharding) and len(sharding.device_set) > 1
        shardings.append(sharding if is_on_mesh else None)
    if all(sharding is None or sharding.is_fully_replicated for sharding in shardings):
        return {}

    shapes = [shape.update(sharding=sharding) for shape, sharding in zip(replay.input_shapes, shardings)]
    observer = _AskForSharding(stop)
    program = Observed(replay.jaxpr, observer)
    jax.jit(lambda *values: program(*values)[0]).lower(*shapes).compile()
    if not observer.shardings:
        return {}
    return shard_of(observer.shardings[0], stop.tape.graph.avals[stop.slot].shape, stop.hop.element)


def reads_loop_state(stop: Stop) -> bool:
    """Whether an operation's operands depend on what earlier iterations of the innermost loop around it computed."""
    inner = stop.tape.graph
    slots = list(stop.node.ins)
    for around in reversed(stop.enclosures):
        body = bodies(around.node.site.eqn)[around.branch]
        inputs, feeding = inner.inputs[len(body.consts) :], inner.upstream(slots)
        if around.iteration is None:  # a branch
            slots = [around.node.ins[i] for i, slot in zip(body.operands, inputs) if slot in feeding]
            inner = around.tape.graph
            continue
        fixed, carried = loop_counts(around.node.site.eqn)
        params = around.node.site.eqn.params
        is_first = around.iteration == (params["length"] - 1 if params.get("reverse") else 0)
        state = [slot for slot in inputs[fixed : fixed + carried] if is_inexact(inner.avals[slot])]
        return not is_first and not feeding.isdisjoint(state)
    return False


def masking_where(replay: Replay, stop: Stop, is_forward: bool) -> Frame | None:
    """The user's `where` that keeps an operation's result out of the loss.

    If that result is itself not finite, it must be the `where` at which it becomes so again.
    """
    graph = stop.tape.graph if is_forward else replay.graph

    def passes_it_on(node: Node) -> bool:
        if node.site.transposed:
            return False
        return not is_forward or any(stop.tape.finiteness.get(slot, FINITE) != FINITE for slot in node.outs)

    start = stop.node.outs if is_forward else _node_at(graph, stop.node.site).outs
    reached = graph.downstream(start, passes_it_on)
    for node in graph.search(start, True, passes_it_on):
        site = node.site
        if not _ops.has_trait(node.name, Trait.SELECTS) or site.transposed or reached.isdisjoint(node.ins[1:]):
            continue
        if site.frames and Trait.CHOOSES in _ops.called(site).traits and not (is_forward and passes_it_on(node)):
            return site.frames[0]
    return None
