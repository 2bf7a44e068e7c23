"""Piecewise linear functions, such as a relu, under a derivative that is taken inside the loss.

    laplacian = jnp.trace(jax.hessian(relu_network)(x))    # 0, whatever the weights
    forces = -jax.grad(relu_energy)(x)                     # a step function of the biases

The traced program holds the inner derivative already. Of a relu, that is a comparison which picks one of two slopes.
JAX finds that the second derivative is 0 while it traces, and puts a constant in its place. So there is nothing to
measure, and the cause is read from the program's structure, which holds for every input.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..._jax.arrays import is_inexact
from ..._jax.tracebacks import RECOMPUTED
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import MOVES, Site
from ..._ops import Trait, has_trait
from ..._report import Frame
from ..flow.measure import GradientFlow

_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "le_to", "lt_to"})
# Between their kinks, these are linear in all their operands together.
_PIECEWISE_LINEAR = MOVES | frozenset(
    """abs add add_any clamp cumsum link max min neg reduce_max reduce_min reduce_sum reduce_window_max
    reduce_window_min reduce_window_sum scatter scatter-add select_n sort sub""".split()
)


def _is_differentiated_twice(site: Site) -> bool:
    """Whether an equation computes a value of a function that the loss itself differentiates at least twice."""
    # A backward pass adds its own transformations to those of the forward pass, in what a checkpoint recomputes too.
    least = 3 if RECOMPUTED in site.transforms else 2
    return not site.transposed and site.derivative_order >= least


def kinked_operands(graph: Graph, node: Node) -> list[int]:
    """If a node picks the slope of a differentiated function with a kink, that function's operands.

    They are those of its own that go on into the function's value, as a threshold that is only compared with doesn't.
    """
    if node.name not in _COMPARISONS or not node.site.differentiated:
        return []

    def computes(other: Node) -> bool:
        return graph.smooth(other) and not other.link and other.name not in MOVES

    def goes_on(slot: int) -> bool:
        readers = filter(computes, graph.search([slot], True, lambda reader: reader.link or reader.name in MOVES))
        return any(reader.site.line == node.site.line or node.outs[0] in reader.ins for reader in readers)

    def is_variable(slot: int) -> bool:
        return is_inexact(graph.avals[slot]) and slot not in graph.constants

    compared = [graph.copied_from(slot, MOVES - {"gather"}) for slot in node.ins]
    operands = [slot for slot in compared if is_variable(slot) and goes_on(slot)]
    if not operands and RECOMPUTED in node.site.transforms:  # a checkpoint computes the slope again, but not the value
        for other in graph.nodes:
            if other.site.frames[:1] == node.site.frames[:1] and computes(other) and not other.site.transposed:
                return list(filter(is_variable, other.ins))
    return operands


class ZeroCurvature(NamedTuple):
    """A function whose second derivative is 0 everywhere.

    Attributes:
        site: Its first kink.
        leaves: The slots of the leaves that would shape its second derivative if it were smooth.
        is_whole: The loss gets a derivative that is 0 as a whole, and not one in which other terms remain.
    """

    site: Site
    leaves: set[int]
    is_whole: bool


def zero_curvatures(flow: GradientFlow) -> list[ZeroCurvature]:
    """The piecewise linear functions of a flow's leaves that the loss differentiates twice."""
    if not any(_is_differentiated_twice(node.site) for node in flow.graph.nodes):
        return []
    return _TwiceDifferentiated(flow).zero_curvatures()


class _TwiceDifferentiated:
    """The part of a program that is under two or more derivatives."""

    def __init__(self, flow: GradientFlow) -> None:
        # This graph looks into custom functions: a relu is a `max` there, and a softplus is more than one.
        self._graph = graph = Graph(flow.traced.jaxpr)
        self._leaves = flow.leaves  # inputs have the same slots in both graphs
        self._used = graph.upstream(graph.outputs)
        # The equations of a derivative have the frames of the operation that they belong to.
        self._stacks = {tuple(node.site.frames) for node in graph.nodes if _is_differentiated_twice(node.site)}

    def _contains(self, node: Node) -> bool:
        return node.site.differentiated and tuple(node.site.frames) in self._stacks

    def _is_used(self, node: Node) -> bool:
        return not self._used.isdisjoint(node.outs)

    def zero_curvatures(self) -> list[ZeroCurvature]:
        graph = self._graph
        by_stack: dict[tuple[Frame, ...], list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.name in _COMPARISONS and self._contains(node):
                by_stack[tuple(node.site.frames)].append(node)

        found: list[ZeroCurvature] = []
        inside_found: set[int] = set()  # so that a network is one function, and not one for each of its layers
        for comparisons in by_stack.values():
            gives_zeros = self._gives_zeros(comparisons[0].site)
            if any(map(self._is_used, comparisons)) and not gives_zeros:
                continue
            operands = (slot for node in comparisons for slot in kinked_operands(graph, node))
            for operand in dict.fromkeys(operands):
                if operand in inside_found or (values := self._linear_in(operand)) is None:
                    continue
                inside_found |= values
                if leaves := self._shaping(values):
                    found.append(ZeroCurvature(comparisons[0].site, leaves, gives_zeros or self._is_unused))
        return found

    def _linear_in(self, operand: int) -> set[int] | None:
        """The values in this part that depend on an operand, if all are piecewise linear in it."""
        graph = self._graph

        def passes(node: Node) -> bool:
            return graph.smooth(node) and self._contains(node)

        values = graph.downstream([operand], passes)
        for node in filter(passes, graph.search([operand], True, passes)):
            depends = [slot in values for slot in node.ins]
            is_denominator = node.name == "div" and depends[1]
            is_scaled = has_trait(node.name, Trait.SCALES) and sum(depends) == 1 and not is_denominator
            if not is_scaled and node.name not in _PIECEWISE_LINEAR:
                return None
        return values

    def _shaping(self, values: set[int]) -> set[int]:
        """The leaves before a kink or in a factor. That leaves out a last bias, which no derivative depends on."""
        graph = self._graph
        nodes = [node for slot in values for node in graph.consumers.get(slot, ()) if self._contains(node)]
        shapers = [node for node in nodes if node.name in _COMPARISONS or has_trait(node.name, Trait.SCALES)]
        return graph.upstream(slot for node in shapers for slot in node.ins).intersection(self._leaves)

    @cached_property
    def _is_unused(self) -> bool:
        """Whether nothing that is computed in this part reaches an output."""
        return not any(self._is_used(node) for node in self._graph.nodes if self._contains(node))

    @cached_property
    def _zeros(self) -> list[Site]:
        """The arrays of zeros that are used. JAX makes one at the line of a derivative that it knows to be 0."""
        graph, zeros = self._graph, []
        for node in graph.nodes:
            if node.name != "broadcast_in_dim" or node.ins[0] not in graph.constants or not self._is_used(node):
                continue
            if is_inexact(graph.avals[node.outs[0]]) and not np.any(graph.constants[node.ins[0]]):
                zeros.append(node.site)
        return zeros

    def _gives_zeros(self, kink: Site) -> bool:
        """Whether one of the calls around a kink has returned such zeros."""
        callers = [kink.frames[i:] for i in range(1, len(kink.frames))]
        return any(zero.frames in callers and not zero.differentiated for zero in self._zeros)
