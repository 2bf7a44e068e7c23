"""Detectors that look for suspicious patterns in the jaxpr of the loss."""

import itertools
import math
from collections.abc import Callable, Hashable

import jax

from .._diagnose.places import place_of
from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.functions import is_inside
from .._jaxpr.sites import ELEMENTWISE, LOOPS, MOVES, SEALED, Site
from .._report.evidence.audit import AccidentalBroadcast, DoubleSoftmax, HiddenNan, KeyReusedInLoop, KeyUsedTwice
from .cached_setup import CachedSetup

_ARITHMETIC = ("add", "sub", "mul", "div")
_RESHAPES_AND_CASTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type")


def _graph(setup: CachedSetup) -> tuple[Graph, set[int]]:
    """The loss's graph, and the slots that depend on the parameters."""
    graph = Graph(setup.subject.traced.jaxpr, SEALED)
    return graph, graph.downstream(graph.inputs[i] for i in setup.subject.wrt)


def _before_reshaping(graph: Graph, slot: int) -> int:
    return graph.copied_from(slot, _RESHAPES_AND_CASTS)


def _is_accidental_broadcast(graph: Graph, node: Node, size: int, learned: set[int]) -> bool:
    shapes = {graph.avals[slot].shape: slot for slot in node.ins}
    if shapes.keys() != {(size, 1), (1, size)} or not is_inexact(graph.avals[node.outs[0]]):
        return False
    row, column = shapes[1, size], shapes[size, 1]
    # If the user passed shape (size,), then the same `jax.numpy` call has added the row's first axis.
    promotion = graph.origin(row, {"convert_element_type"})
    if promotion is None or promotion.name not in MOVES or promotion.site.frames[:1] != node.site.frames[:1]:
        return False
    added_axis = (maker := graph.origin(column, ())) is not None and maker.name in ("broadcast_in_dim", "reshape")
    is_same_array = _before_reshaping(graph, row) == _before_reshaping(graph, column)
    if is_same_array or (added_axis and {row, column} <= learned):
        return False  # as in `scores[:, None] - scores`, which is meant to compare all pairs

    # An intended (size, size) result is combined with another matrix, or reduced along one axis. An accidental one is
    # only ever summed to a scalar.
    square = graph.downstream(node.outs, lambda n: n.name in ELEMENTWISE or n.name == "custom_jvp_call")
    for user in (user for slot in square for user in graph.consumers.get(slot, ())):
        if square.isdisjoint(user.outs):
            if user.name != "reduce_sum" or graph.avals[user.outs[0]].shape:
                return False
        elif any(slot not in square and _is_true_matrix(graph, slot, size) for slot in user.ins):
            return False
    return True


def _is_true_matrix(graph: Graph, slot: int, size: int) -> bool:
    """Whether a value has shape (size, size), and didn't get it from broadcasting rows and columns."""
    if graph.avals[_before_reshaping(graph, slot)].shape != (size, size):
        return False
    node = graph.origin(slot, ())
    if node is None or node.name not in _ARITHMETIC:
        return True
    return any(graph.avals[operand].shape == graph.avals[slot].shape for operand in node.ins)


def shape_contract(setup: CachedSetup) -> AccidentalBroadcast | None:
    """Finds `predictions - targets` with shapes (batch, 1) and (batch,)."""
    size = setup.batch_size
    graph, learned = _graph(setup)
    used = graph.upstream(graph.outputs[:1])
    for node in graph.nodes:
        if node.name in _ARITHMETIC and node.outs[0] in used and _is_accidental_broadcast(graph, node, size, learned):
            return AccidentalBroadcast(place_of(node.site), size)
    return None


def double_softmax(setup: CachedSetup) -> DoubleSoftmax | None:
    """Finds `exp(x) / sum(exp(x))` whose result goes into `log(sum(exp(...)))`."""
    graph = Graph(setup.subject.traced.jaxpr)  # newer JAX wraps its softmax in a custom rule, so look inside those

    def is_softmax(node: Node) -> bool:
        top, total = (graph.origin(slot, MOVES) for slot in node.ins)
        if top is None or total is None or (top.name, total.name) != ("exp", "reduce_sum"):
            return False
        return graph.origin(total.ins[0], MOVES) is top

    def shifts_or_scales(node: Node) -> bool:
        scales = node.name in ("mul", "div") and any(not graph.avals[slot].shape for slot in node.ins)
        return node.name in MOVES or node.name in ("sub", "select_n") or scales

    def users(nodes: list[Node], name: str, through: Callable[[Node], bool]) -> list[Node]:
        slots = [slot for node in nodes for slot in node.outs]
        return [user for user in graph.search(slots, True, through) if user.name == name]

    for node in graph.nodes:
        if node.name == "div" and is_softmax(node):
            exps = users([node], "exp", through=shifts_or_scales)
            sums = users(exps, "reduce_sum", through=lambda n: n.name in MOVES)
            if logs := users(sums, "log", through=lambda n: n.name in MOVES or n.name == "abs"):
                return DoubleSoftmax(place_of(node.site), place_of(logs[0].site))
    return None


def _in_different_branches(a: Site, b: Site) -> bool:
    """Whether two sites lie in different branches of one `cond`, so that only one of them runs."""
    conds = [outer.path for outer in a.lineage[1:] if outer.name == "cond"]
    return any(b.path[: len(cond)] == cond and a.path[len(cond)] != b.path[len(cond)] for cond in conds)


def _loop_with_constant_key(graph: Graph, draw: Node) -> Site | None:
    """A loop around a random draw whose key depends neither on the loop's carry nor on its scanned inputs."""
    feeding = {node.site.path for node in graph.search(draw.ins, False) if node.link}
    for outer in draw.site.lineage:
        if outer.name in LOOPS and outer.path not in feeding and outer.eqn.params.get("length") != 1:
            return outer
    return None


def key_reuse(setup: CachedSetup) -> KeyReusedInLoop | KeyUsedTwice | None:
    """Finds two draws from one key, even if each derives it anew, as with `jax.random.split(key)[0]` twice."""
    graph, _ = _graph(setup)
    # Value numbering: slots that are computed in the same way from the same values get the same number.
    numbers: dict[Hashable, int] = {}
    number_for = lambda description: numbers.setdefault(description, len(numbers))
    number_of = {
        slot: number_for(("constant", str(value)))
        for slot, value in graph.constants.items()
        if not graph.avals[slot].shape and not isinstance(value, jax.Array)
    }
    draws: dict[int, list[Site]] = {}  # by the number of their key
    for node in graph.nodes:
        operands = tuple(number_of.setdefault(slot, number_for(slot)) for slot in node.ins)
        if node.name in ("random_wrap", "random_unwrap"):
            number_of[node.outs[0]] = operands[0]
        elif node.name in MOVES or node.name in ("random_split", "random_fold_in", "random_seed"):
            for i, slot in enumerate(node.outs):
                number_of[slot] = number_for((node.name, str(node.site.eqn.params), operands, i))
        elif node.name == "random_bits":
            if loop := _loop_with_constant_key(graph, node):
                return KeyReusedInLoop(place_of(node.site), loop.name)
            draws.setdefault(operands[0], []).append(node.site)
    for sites in draws.values():
        for first, second in itertools.combinations(sites, 2):
            if not _in_different_branches(first, second):
                return KeyUsedTwice(place_of(second), place_of(first))
    return None


def hidden_nan(setup: CachedSetup) -> HiddenNan | None:
    """Finds a `nan_to_num` that covers up what the model computed. One that fills gaps in the data is fine."""
    graph, learned = _graph(setup)
    for node in graph.nodes:
        if node.name == "ne" and node.ins[0] in learned and is_inside(node.site, "jax", "nan_to_num"):  # its `x != x`
            measured = next(other for other in setup.flow.graph.nodes if other.site.path == node.site.path)
            extent = setup.flow.extent(measured.ins[0])
            # The least value is above the largest if the operation never ran.
            if extent and not extent[0] > extent[1] and not all(map(math.isfinite, extent)):
                return HiddenNan(place_of(node.site))
    return None
