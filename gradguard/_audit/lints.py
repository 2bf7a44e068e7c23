"""Detectors that read the jaxpr of the loss."""

import itertools
import math
from typing import Any

import numpy as np

from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.functions import is_inside
from .._jaxpr.sites import ELEMENTWISE, LOOPS, MOVES, SEALED, Site
from .._report import Finding
from .._report.phrases import starting_with
from .findings import objection
from .setup import Setup


def _graph(setup: Setup) -> tuple[Graph, set[int]]:
    """The loss's graph, and the slots that depend on the parameters."""
    subject = setup._subject
    graph = Graph(subject.traced.jaxpr, SEALED)
    return graph, graph.downstream(graph.inputs[i] for i in subject.wrt)


def _root(graph: Graph, slot: int) -> int:
    while len(made := graph.producers.get(slot, ())) == 1 and made[0].name in (
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "convert_element_type",
    ):
        slot = made[0].ins[0]
    return slot


def _is_accident(graph: Graph, node: Node, size: int, learned: set[int]) -> bool:
    shapes = {graph.avals[slot].shape: slot for slot in node.ins}
    if shapes.keys() != {(size, 1), (1, size)} or not is_inexact(graph.avals[node.outs[0]]):
        return False
    row, column = shapes[1, size], shapes[size, 1]
    promotion = graph.origin(row, {"convert_element_type"})
    if promotion is None or promotion.name not in MOVES or promotion.site.frames[:1] != node.site.frames[:1]:
        return False  # the user wrote the row as a row
    added_axis = (maker := graph.origin(column, ())) is not None and maker.name in ("broadcast_in_dim", "reshape")
    if _root(graph, row) == _root(graph, column) or (added_axis and {row, column} <= learned):
        return False  # all pairs of scores
    # A matrix that is meant meets another matrix, or is used by row. An accident is only ever summed whole.
    square = graph.downstream(node.outs, lambda n: n.name in ELEMENTWISE or (n.name in ("custom_jvp_call",)))
    for user in {id(n): n for slot in square for n in graph.consumers.get(slot, ())}.values():
        if square.isdisjoint(user.outs):
            if user.name != "reduce_sum" or graph.avals[user.outs[0]].shape:
                return False
        elif any(
            slot not in square and graph.avals[_root(graph, slot)].shape == (size, size) and not _is_outer(graph, slot)
            for slot in user.ins
        ):
            return False
    return True


def _is_outer(graph: Graph, slot: int) -> bool:
    """Whether a square value was itself spread out of rows and columns."""
    node = graph.origin(slot, ())
    return (
        node is not None
        and node.name in ("add", "sub", "mul", "div")
        and all(graph.avals[s].shape != graph.avals[slot].shape for s in node.ins)
    )


def shape_contract(setup: Setup) -> Finding | None:
    size = setup._batch_size
    if size is None or size < 2:
        setup.skip("needs a batch of at least 2 examples")
    graph, learned = _graph(setup)
    used = graph.upstream(graph.outputs[:1])
    for node in graph.nodes:
        if (
            node.name in ("add", "sub", "mul", "div")
            and node.outs[0] in used
            and _is_accident(graph, node, size, learned)
        ):
            cause = (
                f"{starting_with(node.site.operation)} combines shapes ({size},) and ({size}, 1). They broadcast to "
                "a square, which pairs each example with every other, and that is then summed."
            )
            return objection(
                node.site,
                cause,
                "Give both the same shape, with [:, 0] or .squeeze(-1).",
                title="An accidental broadcast",
            )
    return None


def double_softmax(setup: Setup) -> Finding | None:
    graph = Graph(setup._subject.traced.jaxpr)  # newer JAX wraps its softmax in a custom rule, so look inside those

    def is_softmax(node: Node) -> bool:
        top, total = (graph.origin(slot, MOVES) for slot in node.ins)
        if top is None or total is None or (top.name, total.name) != ("exp", "reduce_sum"):
            return False
        return graph.origin(total.ins[0], MOVES) is top

    def shifts(node: Node) -> bool:
        scaling = node.name in ("mul", "div") and any(not graph.avals[slot].shape for slot in node.ins)
        return node.name in MOVES or node.name in ("sub", "select_n") or scaling

    for node in graph.nodes:
        if node.name == "div" and is_softmax(node):
            powers = [
                out for found in graph.search(node.outs, True, shifts) if found.name == "exp" for out in found.outs
            ]
            sums = [
                out
                for found in graph.search(powers, True, lambda n: n.name in MOVES)
                if found.name == "reduce_sum"
                for out in found.outs
            ]
            for log in graph.search(sums, True, lambda n: n.name in MOVES or n.name == "abs"):
                if log.name == "log":
                    place = f" at {log.site.frames[0].place}" if log.site.frames else ""
                    cause = (
                        f"These probabilities go into {log.site.operation}{place}, which expects logits and applies a "
                        "softmax again. The gradient is small, and the loss can't come near 0."
                    )
                    return objection(
                        node.site,
                        cause,
                        "Pass the logits on, without this softmax.",
                        title="A softmax before a cross-entropy",
                    )
    return None


def _exclusive(a: Site, b: Site) -> bool:
    """Whether two sites lie in different branches of one `cond`."""
    return any(
        s.name == "cond" and b.path[: len(s.path)] == s.path and a.path[len(s.path)] != b.path[len(s.path)]
        for s in a.lineage[1:]
    )


def key_reuse(setup: Setup) -> Finding | None:
    """Values are numbered so that two keys derived in the same way from the same key get the same number."""
    graph, _ = _graph(setup)
    numbers: dict[Any, int] = {}
    number = lambda description: numbers.setdefault(description, len(numbers))
    scalars = {
        slot: value
        for slot, value in graph.constants.items()
        if not graph.avals[slot].shape and np.isscalar(value) | hasattr(value, "val")
    }
    identity = {slot: number(("constant", str(value))) for slot, value in scalars.items()}
    draws: dict[int, list[Site]] = {}
    fix = "Split the key with jax.random.split, and use each part once."
    for node in graph.nodes:
        given = tuple(identity.setdefault(slot, number(slot)) for slot in node.ins)
        if node.name in ("random_wrap", "random_unwrap"):
            identity[node.outs[0]] = given[0]
        elif node.name in MOVES or node.name in ("random_split", "random_fold_in", "random_seed"):
            identity.update(
                (slot, number((node.name, str(node.site.eqn.params), given, i))) for i, slot in enumerate(node.outs)
            )
        elif node.name == "random_bits":
            draws.setdefault(given[0], []).append(node.site)
            before = {found.site.path for found in graph.search(node.ins, False) if found.link}
            if loop := next(
                (
                    s
                    for s in node.site.lineage
                    if s.name in LOOPS and s.path not in before and s.eqn.params.get("length") != 1
                ),
                None,
            ):
                subject = starting_with(node.site.operation)
                cause = f"{subject} draws the same numbers in every iteration of the {loop.name}."
                return objection(
                    node.site,
                    cause,
                    "Scan over split keys, or fold the step into the key.",
                    title="A PRNG key is reused",
                )
    for sites in draws.values():
        for first, second in itertools.combinations(sites, 2):
            if not _exclusive(first, second):
                places = " from ".join(frame.place for frame in first.frames[:2])
                cause = (
                    f"This key was already used by {first.operation} at {places}, so the two draws are not independent."
                )
                return objection(second, cause, fix, title="A PRNG key is reused")
    return None


def hidden_nan(setup: Setup) -> Finding | None:
    """Filling gaps in the data is fine. Covering up what the model computed is not."""
    graph, learned = _graph(setup)
    for node in graph.nodes:
        if node.name == "ne" and node.ins[0] in learned and is_inside(node.site, "jax", "nan_to_num"):
            twin = next(other for other in setup._flow.graph.nodes if other.site.path == node.site.path)
            extent = setup._flow.extent(twin.ins[0])
            if extent and not extent[0] > extent[1] and not all(map(math.isfinite, extent)):
                cause = "On this batch it replaces a NaN or inf that the model computed."
                fix = "Remove it, and let gg.explain name the line that makes the value."
                return objection(node.site, cause, fix, title="nan_to_num hides a fault")
    return None
