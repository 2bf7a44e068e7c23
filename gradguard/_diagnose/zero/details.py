"""From a blocker to its evidence: the figures and the names that a report shows."""

import dataclasses
import math

import numpy as np

from ..._calls.subject import Subject
from ..._jax.arrays import is_inexact
from ..._jax.custom_rules import rule_definition
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import CUSTOM, MOVES, Site
from ..._ops import Trait, has_trait
from ..._report.evidence.place import Place, Range
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..._source import frames
from ..._source.files import is_builtin, package_of
from ..flow.casts import narrow_cast
from ..flow.measure import GradientFlow
from ..places import place_of
from .reasons import Blocker

# What the report says of these is true of one primitive, and may be false of a function that is made of several.
_OF_ONE_PRIMITIVE = (ZeroReason.COMPARISON, ZeroReason.INTEGER_CAST, ZeroReason.ARGMAX, ZeroReason.STOP_GRADIENT)
_A_STEP = "a step"  # for an operation that the source gives no name


def evidence_for(flow: GradientFlow, blocker: Blocker, leaves: list[str]) -> ZeroGradient:
    reason, site = blocker.reason, blocker.site
    assert reason is not None
    extent = None if blocker.operand is None else flow.extent(blocker.operand)
    if site is None:
        return ZeroGradient(leaves, reason, None, extent)

    # A site inside a custom function has no node of its own, and that of the function stands for it.
    paths = {outer.path for outer in site.lineage if outer is site or outer.name in CUSTOM}
    node = next(node for node in flow.graph.nodes if node.site.path in paths)
    cast = None
    if reason == ZeroReason.CAST and blocker.operand is not None:
        site, cast = narrow_cast(flow, node, blocker.operand)
    place = place_of(site)
    selects = reason == ZeroReason.MASK and has_trait(site.name, Trait.SELECTS)
    if selects or reason == ZeroReason.BRANCH:
        extent = _compared(flow, site)
    return ZeroGradient(
        leaves,
        reason,
        _with_rule(place, site) if reason == ZeroReason.RULE else place,
        extent,
        step=_step(flow, node, place, reason),
        bound=_bound(flow, node, extent) if reason == ZeroReason.CLIP else None,
        selects=selects,
        cast=cast,
        differentiated=site.differentiated,
        has_no_curvature=blocker.has_no_curvature,
        is_confirmed=blocker.is_confirmed,
    )


def with_twin(subject: Subject, flow: GradientFlow, zero: ZeroGradient) -> ZeroGradient:
    """For leaves that nothing reads, look for a copy that the loss uses instead, such as a model in its closure."""
    if zero.reason != ZeroReason.UNUSED or zero.place:
        return zero
    graph, values, unused = flow.graph, subject.traced.values, set(zero.leaves)
    others = [i for i, slot in enumerate(graph.inputs) if slot in flow.used and slot not in flow.perturbed]
    for position, name in zip(subject.wrt, subject.leaves):
        leaf = to_host(values[position]) if name in unused else np.zeros(0)
        if leaf.size == 0 or np.all(leaf == leaf.flat[0]):  # arrays of zeros or ones are equal by chance
            continue
        for i in others:
            aval = graph.avals[graph.inputs[i]]
            if is_inexact(aval) and aval.shape == leaf.shape and np.array_equal(to_host(values[i]), leaf):
                twin = subject.input_name(i)  # a constant that is the very same array has the argument's name
                return dataclasses.replace(zero, twin="a closed-over array" if twin == name else twin)
        break  # a copy of a model has all its arrays, so one is enough to try
    return zero


def _with_rule(place: Place, site: Site) -> Place:
    """The place of a custom call, with the `def` of its rule as the innermost line if a package has written that."""
    file, line, name = rule_definition(site.eqn) if site.name in CUSTOM else ("", 0, "")
    if not file or not package_of(file) or is_builtin(file):
        return place
    return dataclasses.replace(place, library_frames=(frames.definition(file, line, name), *place.library_frames))


def _step(flow: GradientFlow, node: Node, place: Place, reason: ZeroReason) -> str | None:
    """The name of the operation, if it is only one step inside what the user's line calls."""
    if place.library_frames:
        written = frames.written_as(place.library_frames[0])
        # A bare name may be a variable, such as `f` for an activation function.
        return f"the call of `{written}`" if written and written.isidentifier() else written or _A_STEP
    if reason in _OF_ONE_PRIMITIVE and node.site.frames:
        readers = flow.graph.search(node.outs, True, lambda later: later.link or later.name in MOVES)
        if any(later.site.frames == node.site.frames and later.name not in MOVES for later in readers):
            return _A_STEP
    return None


def _bound(flow: GradientFlow, node: Node, operand: Range | None) -> float | None:
    """The constant that a maximum or a minimum gives in place of every entry of its operand, if there is one."""
    if node.name not in ("max", "min") or operand is None:
        return None
    for slot in set(node.ins) - flow.perturbed:
        least, largest = flow.extent(slot) or (math.nan, math.nan)
        if least == largest and (operand[1] <= least if node.name == "max" else operand[0] >= least):
            return least
    return None


def _compared(flow: GradientFlow, site: Site) -> Range | None:
    """The range of the value that the condition of a `where` or a `cond` compares."""
    graph = flow.graph
    operands = [node.ins[0] for node in graph.nodes if node.site.path == site.path]
    tests = [graph.origin(slot, MOVES) for slot in operands]
    test = next((test for test in tests if test and test.name in ("gt", "ge", "lt", "le")), None)
    if test is None:
        return None
    varying = [slot for slot in test.ins if slot in flow.perturbed] or set(test.ins) - set(graph.constants)
    return flow.extent(min(varying)) if varying else None
