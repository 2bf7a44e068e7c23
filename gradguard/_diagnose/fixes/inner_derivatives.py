"""The line to take a limit along, where the step itself differentiates the failing operation, as a Laplacian does.

Moving the parameters isn't enough then. The inner derivative may be by a data point, or by one argument of a kernel
that gets the same point twice, and those stay singular. Strong zeros would make them finite and wrong: a Matern kernel
would have no curvature on its diagonal. So on this line the data move too, and so do differences that are exactly 0.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.sites import Path, Site, all_sites
from ..._ops import Trait
from ..._repair.strong_zeros import strong_zero_rule
from ..._replay.float64_run import Float64Run
from ..._replay.replay import expression_of
from ..._replay.run import Run
from .nearby import NearbyPoints
from .output_errors import FlatOutputs


@dataclass(frozen=True)
class SeparatedPoints(NearbyPoints):
    """Nearby points at which the subtractions at `differences` give the distance along the line in place of 0."""

    differences: Collection[Path] = ()

    def at(self, distance: float) -> FlatOutputs:
        rewrite = functools.partial(self._separated, distance)
        program = Float64Run(self.wide.run, rewrite, self.differences, self.wide.room)
        return NearbyPoints.at(replace(self, wide=program), distance)

    def _separated(self, distance: float, jaxpr: core.Jaxpr) -> Interpreter:
        def nonzero(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
            (difference,) = interpreter.default(site, operands)
            return [jnp.where(difference == 0, distance, difference)]

        return Interpreter(jaxpr, lambda site: nonzero if site.path in self.differences else strong_zero_rule(site))


def line_for_inner_derivative(wide: Float64Run, failing: Sequence[Site]) -> SeparatedPoints | None:
    """None if the step takes no derivative of its own through the failing operations."""
    graph, kinds = wide.run.replay.graph, {(site.name, expression_of(site)) for site in failing}
    order = _order(wide.run, failing)
    operands = [slot for node in graph.nodes if (node.name, expression_of(node.site)) in kinds for slot in node.ins]
    before = graph.upstream(operands)
    moved = [i for i, slot in enumerate(graph.inputs) if slot in before and is_inexact(graph.avals[slot])]
    # `where(r > 0, potential(r), 0)` takes out a particle's distance to itself, and moving that would bring it back.
    # Strong zeros are right for its force. For a second derivative they can't be trusted even so.
    if order < 1 or (order == 1 and _decides_a_where(graph, [graph.inputs[i] for i in moved])):
        return None
    nearest = graph.search(operands, False, lambda node: node.name != "sub")
    differences = {node.site.path for node in nearest if node.name == "sub" and is_inexact(graph.avals[node.outs[0]])}
    return SeparatedPoints(wide, moved, differences=differences)


def _order(run: Run, failing: Sequence[Site]) -> int:
    """How many derivatives the step takes of the failing expressions, besides the gradient of a whole train step."""
    subject, expressions = run.replay.subject, set(map(expression_of, failing))
    sites = [site for site in all_sites(subject.traced.jaxpr) if expression_of(site) in expressions]
    order = max((site.derivative_order for site in sites), default=0)
    shapes = {jnp.shape(run.stored_output(i)) for i in run.bad}
    updates_an_input = any(is_inexact(value) and jnp.shape(value) in shapes for value in subject.traced.values)
    return order - (not subject.wrt and updates_an_input and any(site.transposed for site in sites))


def _decides_a_where(graph: Graph, slots: Sequence[int]) -> bool:
    def is_where(node: Node) -> bool:
        return node.name == "select_n" and any(
            Trait.CHOOSES in each.operation.traits for each in _ops.matches(node.site)
        )

    after = graph.downstream(slots)
    return any(node.ins[0] in after for node in filter(is_where, graph.nodes))
