"""Gradients that are zero because an ODE solver stops at an event, without a root finder for its exact time.

    solution = diffeqsolve(..., event=Event(has_landed))
    return solution.ts[-1]    # the end of the step in which it landed, which no small change moves

The gradient is blocked inside the solver's own derivative rule, where `search.py` doesn't look.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from ... import _ops
from ..._calls.subject import Subject
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import LOOPS, Path, Site
from ..._ops import Trait
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..places import place_of
from ..values.largest import largest_at

# The reasons that `search.py` gives for a solver that passes no gradient back.
_VAGUE = (ZeroReason.FLAT, ZeroReason.DROPPED, ZeroReason.RULE)


def behind_events(subject: Subject, found: list[ZeroGradient]) -> list[ZeroGradient]:
    """The same evidence, with an event as the reason wherever it only pointed into a solver that was stopped by one."""
    vague = [zero for zero in found if zero.reason in _VAGUE or (zero.place and zero.place.library_frames)]
    if not vague:
        return found
    graph = Graph(subject.traced.jaxpr)
    tests = [node for node in graph.nodes if not node.link and _ops.is_inside(node.site, Trait.TESTS_FOR_AN_EVENT)]
    outcomes = list(_outcomes(graph, tests))
    if not outcomes:
        return found
    sites, traced = [outcome.site for outcome, _ in outcomes], subject.traced
    has_fired = largest_at(sites, lambda visit: jnp.any(visit.results[0]), traced.jaxpr, traced.values)
    slots = {name: graph.inputs[i] for name, i in zip(subject.leaves, subject.wrt)}

    def event_behind(leaf: str) -> Site | None:
        """The event that fired and whose condition depends on the leaf, if the loss does so in no other way."""
        moved = graph.downstream([slots[leaf]], graph.smooth)
        if graph.outputs[0] in moved:
            return None
        for outcome, reader in outcomes:
            site = outcome.site
            own = [node for node in tests if _innermost_loop(node.site) == _innermost_loop(site)]
            is_tested = any(not moved.isdisjoint(node.ins) for node in own)
            if has_fired[site.path] and is_tested and graph.outputs[0] in graph.downstream(outcome.outs):
                return reader.site
        return None

    def explained(zero: ZeroGradient) -> ZeroGradient:
        events = [event_behind(leaf) for leaf in zero.leaves] if zero in vague else [None]
        if events[0] is None or None in events:
            return zero
        return ZeroGradient(zero.leaves, ZeroReason.EVENT, place_of(events[0], library_frames=()), None)

    return list(map(explained, found))


def _outcomes(graph: Graph, tests: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Each operation that says whether an event has happened, with the solver's operation that reads its answer."""
    inside = {id(node) for node in tests}
    for node in tests:
        if graph.avals[node.outs[0]].dtype == bool and loop_depth(node.site):
            readers = graph.consumers.get(node.outs[0], ())
            if reader := next((other for other in readers if not other.link and id(other) not in inside), None):
                yield node, reader


def _innermost_loop(site: Site) -> Path | None:
    return next((outer.path for outer in site.lineage[1:] if outer.name in LOOPS), None)
