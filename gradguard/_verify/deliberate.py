"""The places where a derivative is meant to differ from the function's slope, such as a `stop_gradient`."""

from collections.abc import Sequence

from jax.extend import core

from .. import _ops
from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import has_user_rule
from .._jaxpr.sites import CUSTOM, MOVES, SEALED, Site, bodies
from .._replay.unsharded import ONE_SIDED_INSIDE
from .._report.evidence.verify import DeliberateChange
from .._source import frames
from .stops import is_meant


def deliberate_sites(
    jaxpr: core.Jaxpr, indices: Sequence[int], in_frameworks: bool = False
) -> list[tuple[Site, DeliberateChange | str]]:
    """Those between the inputs at `indices` and the outputs, each with its kind or with the registry's name for it.

    A `stop_gradient` of Flax, Diffrax or another framework counts only if `in_frameworks`.
    """
    graph = Graph(jaxpr, SEALED)
    moving = graph.downstream(graph.inputs[i] for i in indices)
    live = graph.downstream((graph.inputs[i] for i in indices), graph.smooth)
    found = []
    for node in graph.between(moving):
        if node.link:
            continue
        site, operand_moves = node.site, [slot in moving and is_inexact(graph.avals[slot]) for slot in node.ins]
        if site.name == "stop_gradient" and is_inexact(graph.avals[node.ins[0]]):
            counts = in_frameworks or frames.called_by_user(site.eqn.source_info.traceback)
            if counts and not _is_softmax_shift(graph, node.ins[0]) and is_meant(graph, node, live):
                found.append((site, DeliberateChange.STOP_GRADIENT))
        elif site.name in CUSTOM and ONE_SIDED_INSIDE in site.transforms:
            found.append((site, DeliberateChange.ONE_WAY_COLLECTIVE))
        elif name := _name_in_registry(site):
            found.append((site, name))
        elif has_user_rule(site) and _is_surrogate(site, operand_moves):
            found.append((site, DeliberateChange.SURROGATE))
    return found


def _name_in_registry(site: Site) -> str | None:
    if site.name not in CUSTOM:
        return _ops.of_primitive(site.name).deliberate
    return next((match.operation.deliberate for match in _ops.matches(site) if match.operation.deliberate), None)


def _is_softmax_shift(graph: Graph, slot: int) -> bool:
    """Whether a stopped value is the maximum that a library's softmax subtracts, which changes no derivative."""
    node = graph.origin(slot, MOVES)
    if node is None or node.name not in ("reduce_max", "max", "select_n"):
        return False
    return any(_ops.Trait.SUBTRACTS_ITS_MAXIMUM in match.operation.traits for match in _ops.matches(node.site))


def _is_surrogate(site: Site, moving: Sequence[bool]) -> bool:
    """Whether a custom function depends on an operand only through operations with no slope, such as `round`."""
    body = bodies(site.eqn)[0]
    graph = Graph(body.jaxpr)
    passable = lambda node: graph.smooth(node) or node.name == "stop_gradient"
    used, smoothly = graph.upstream(graph.outputs), graph.upstream(graph.outputs, passable)
    inputs = zip(body.operands, graph.inputs[len(body.consts) :])
    return any(moving[operand] and slot in used and slot not in smoothly for operand, slot in inputs)
