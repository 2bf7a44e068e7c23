"""Which layer of a model an operation is in, named after the last parameter that was used before it.

A stack of layers that is scanned has one leaf for the same parameter of all its layers. The iteration then says which
layer it is, and goes into the name where the user would have had a list:

    model.layers.attn.weight, at iteration 2   ->   model.layers[2].attn.weight
"""

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import LOOPS, Path, Site, loop_counts
from ..._replay.replay import Replay
from ..._report.evidence.place import Layer

MIN_LAYERED_LEAVES = 8  # with fewer parameters, the line alone says which layer it is, unless they are stacked

Parts = tuple[str, ...]  # of a leaf's name: ("params", "['layers']", ".weight")


class _LayerSlice(NamedTuple):
    """One layer's slice of a stacked parameter. `indices` has one for each scan that slices it, outermost first."""

    name: str
    indices: tuple[int, ...]


def layer_of(replay: Replay, start: Node, iterations: Sequence[int]) -> Layer | None:
    """The layer of a node of the replay's graph, at some iteration of the loops around it."""
    graph = replay.graph
    start = _in_forward_pass(replay, start)
    parameters = _parameters(replay, start)
    # A loop that carries nothing maps over a batch, and is no stack of layers.
    index_in = {loop.path: index for loop, index in zip(_loops(start.site), iterations) if loop_counts(loop.eqn)[1]}
    slices = _slices(graph, parameters, index_in)
    # A scan over a time series looks like a stack too. So a layer must have a slice that is at least a vector. If
    # nothing is differentiated, parameters can't be told from data, and it must have a matrix.
    least_rank = 1 if replay.subject.wrt else 2
    if any(len(graph.avals[slot].shape) >= least_rank for slot in slices):
        return _in_stack(graph, start, slices, parameters.values())
    if len(parameters) < MIN_LAYERED_LEAVES:
        return None
    slot = _last_used(start, graph.search(start.ins, False), parameters)
    return None if slot is None else Layer(parameters[slot], is_parameter=True)


def _loops(site: Site) -> list[Site]:
    return [outer for outer in reversed(site.lineage[1:]) if outer.name in LOOPS]


def _in_forward_pass(replay: Replay, node: Node) -> Node:
    """For a node in a scan's backward pass, which reads only residuals, a node of the same line in the forward scan."""
    loops = _loops(node.site)
    if not any(loop.transposed for loop in loops):
        return node
    for other in replay.graph.nodes:
        if other.link or other.site.frames != node.site.frames:
            continue
        around = _loops(other.site)
        if [loop.frames for loop in around] == [loop.frames for loop in loops] and not around[-1].transposed:
            return other
    return node


def _parameters(replay: Replay, start: Node) -> dict[int, str]:
    """The names of the parameters, by slot.

    If nothing is differentiated, the model is taken to be the argument with the most leaves among those that `start`
    depends on.
    """
    graph = replay.graph
    names = {slot: name for i, slot in enumerate(graph.inputs) if (name := replay.input_name(i))}
    # A counter of steps or a random key is no parameter.
    names = {slot: name for slot, name in names.items() if is_inexact(graph.avals[slot])}
    if leaves := set(replay.subject.leaves):
        return {slot: name for slot, name in names.items() if name in leaves}
    by_argument: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for slot, name in names.items():
        by_argument[_parts(name)[0]][slot] = name
    feeding = graph.upstream(start.ins)
    return max((leaves for leaves in by_argument.values() if not feeding.isdisjoint(leaves)), key=len, default={})


def _slices(graph: Graph, parameters: dict[int, str], index_in: dict[Path, int]) -> dict[int, _LayerSlice]:
    """The slices of parameters inside the scans at the paths of `index_in`, by slot."""
    known = {slot: _LayerSlice(name, ()) for slot, name in parameters.items()}
    for node in graph.nodes:
        if len(node.ins) != 1 or node.ins[0] not in known:
            continue
        whole, result = known[node.ins[0]], node.outs[0]
        if node.link and node.site.path in index_in:
            is_sliced = len(graph.avals[result].shape) < len(graph.avals[node.ins[0]].shape)
            if is_sliced:
                known[result] = whole._replace(indices=(*whole.indices, index_in[node.site.path]))
        elif node.name in ("convert_element_type", "copy", "stop_gradient", "transpose"):
            known[result] = whole
    return {slot: part for slot, part in known.items() if part.indices}


def _in_stack(graph: Graph, start: Node, slices: dict[int, _LayerSlice], parameters: Collection[str]) -> Layer | None:
    """The layer of `start` in a scanned stack, with the last parameter that this iteration has used, if any."""

    def stays_in_this_iteration(node: Node) -> bool:
        return not (node.link and any(node.site.path == loop.path for loop in _loops(start.site)))

    stacked = {_parts(part.name) for part in slices.values()}
    slot = _last_used(start, graph.search(start.ins, False, stays_in_this_iteration), slices)
    part = next(iter(slices.values())) if slot is None else slices[slot]
    parts = _parts(part.name)
    depth = _depth_of_stack(parts, stacked, {_parts(name) for name in parameters})
    layer = "".join(parts[:depth]) + "".join(f"[{index}]" for index in part.indices)
    if slot is None:
        return Layer(layer, is_parameter=False)
    return Layer(layer + "".join(parts[depth:]), is_parameter=True)


def _last_used(start: Node, before: Iterable[Node], slots: Collection[int]) -> int | None:
    """The first of `slots` that `start` reads, or else that the nearest node `before` it does."""
    return next((slot for node in [start, *before] for slot in node.ins if slot in slots), None)


def _parts(name: str) -> Parts:
    parts = re.findall(r"""\[(?:'[^']*'|"[^"]*"|[^\]]*)\]|\.?[^.\[]+""", name) or [name]
    if len(parts) > 2 and parts[-1] == ".value":  # Flax keeps each array in a box, which is no module
        parts[-2:] = [parts[-2] + parts[-1]]
    return tuple(parts)


def _depth_of_stack(leaf: Parts, stacked: set[Parts], parameters: set[Parts]) -> int:
    """How many parts of a stacked leaf's name are the name of the stack: 2 for `model.layers.attn.weight`.

    A pytree doesn't say. The stack is a subtree whose leaves are all stacked. The first of those with several children
    is taken, since `model` and `model.encoder` may hold nothing but `model.encoder.layers`.
    """

    def below(depth: int) -> set[Parts]:
        return {other for other in parameters if other[:depth] == leaf[:depth]}

    depths = [depth for depth in range(1, len(leaf)) if below(depth) <= stacked]
    if not depths:
        return len(leaf)
    depth = next((depth for depth in depths if below(depth) != below(depth + 1)), depths[-1])
    # A subtree of only arrays, such as `model.layers.linear`, is a layer's one module, and the stack is its parent.
    # But the parent must not be the argument itself.
    has_only_arrays = all(len(other) == depth + 1 for other in below(depth))
    if has_only_arrays and depth - 1 in depths and depth > 2:
        return depth - 1
    return depth
