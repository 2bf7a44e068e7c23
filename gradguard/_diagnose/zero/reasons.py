"""Why one operation passes no gradient back.

A *structural* reason, as for `jnp.floor` or `argmax`, holds for every input. A *dynamic* one holds for these values: a
relu whose inputs are all negative, or a product with a mask of zeros. Mostly the registry names the reason.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.interpreter import may_run_user_code
from ..._jaxpr.sites import CUSTOM, MOVES, Site, all_sites, bodies
from ..._ops import Trait
from ..._report.evidence.zero import ZeroReason
from ..flow.casts import widens
from ..flow.measure import GradientFlow
from ..scale.operations import MIN_SATURATED_INPUT
from .piecewise import kinked_operands

_STRUCTURAL = (ZeroReason.STOP_GRADIENT, ZeroReason.ROUNDING, ZeroReason.ARGMAX)
# A gradient is taken to have underflowed if its norm would be within this of the smallest number. Single entries are
# smaller than the norm, by the root of their count.
_UNDERFLOW_MARGIN = 1e3


class Blocker(NamedTuple):
    """An operation that passes no gradient back, and why.

    Attributes:
        reason: None if the zero is harmless.
        operand: The slot whose range explains it, if one does.
        is_confirmed: False if the reason is only an estimate.
        has_no_curvature: As in `ZeroGradient`.
    """

    reason: ZeroReason | None
    site: Site | None = None
    operand: int | None = None
    is_confirmed: bool = True
    has_no_curvature: bool = False


HARMLESS = Blocker(None)


@dataclass(frozen=True)
class BlockerReasons:
    """Explains the blockers of one step.

    Attributes:
        learning: The slots of the leaves that do get a gradient.
    """

    flow: GradientFlow
    learning: set[int]
    loss: float | None

    def structural(self, node: Node) -> ZeroReason | None:
        """Why a node passes no gradient for any input, or None if it can pass one."""
        graph = self.flow.graph
        if node.link or graph.smooth(node):
            return None
        if (reason := _ops.of_primitive(node.name).flat) in _STRUCTURAL:
            return reason
        if not self.flow.perturbed.isdisjoint(kinked_operands(graph, node)):
            return ZeroReason.PIECEWISE_LINEAR
        return ZeroReason.COMPARISON if graph.avals[node.outs[0]].dtype == bool else ZeroReason.INTEGER_CAST

    def dynamic(self, node: Node, slot: int) -> Blocker:
        """Why a node that gets a gradient passes none to its operand `slot`."""
        flow, site, known = self.flow, node.site, _ops.for_gradient(node.site)
        is_rectifier = self._is_rectifier(node)
        if self._normalises_one_entry(node):
            return Blocker(ZeroReason.SINGLE, site)
        # A hinge loss of 0 is flat because there is nothing left to learn, which is no fault.
        may_be_solved = self.loss == 0 and (is_rectifier or known.flat == ZeroReason.SATURATION)
        if may_be_solved and known.is_solved and known.is_solved(flow, slot):
            return HARMLESS

        if is_rectifier:
            _, largest = flow.extent(slot) or (0, 0)
            if known.flat_from is not None and largest >= known.flat_from:
                return Blocker(ZeroReason.CLIP, site, slot)
            # Positive entries that no gradient arrives at would make the range look like a contradiction.
            return Blocker(ZeroReason.DEAD_RELU, site, slot if largest <= 0 else None)
        if rectifier := self._rectifier_of_slope(node):
            return Blocker(ZeroReason.DEAD_RELU, rectifier.site)
        if _ops.has_trait(node.name, Trait.SCALES):
            return self._of_product(node, slot)
        if node.name == "convert_element_type" and widens(flow.graph, node, slot):
            return Blocker(ZeroReason.CAST, site, slot)
        if node.name == "reduce_precision":  # its derivative rounds the gradient in the same way
            return Blocker(ZeroReason.UNDERFLOW, site)
        if known.flat is None and may_run_user_code(site.eqn):
            return Blocker(ZeroReason.RULE, site, slot)
        if known.flat in (ZeroReason.MASK, ZeroReason.DROPPED):
            return Blocker(known.flat, site)
        is_at_singular_point = known.clamp is not None and self._is_zero(slot)  # where a safe slope is 0 by convention
        if known.flat is None or known.flat in _STRUCTURAL or is_at_singular_point:
            return Blocker(ZeroReason.FLAT, site, slot)
        if known.flat == ZeroReason.SATURATION and not self._is_saturated(node, slot):
            return Blocker(ZeroReason.FLAT, site, slot)
        return Blocker(known.flat, site, slot)

    def _is_saturated(self, node: Node, slot: int) -> bool:
        """Whether a function that can saturate has done so. A softmax also passes nothing back if it is summed."""
        least, largest = self.flow.extent(slot) or (-math.inf, math.inf)
        if node.name in CUSTOM and Trait.NORMALISES in _ops.for_gradient(node.site).traits:
            _, top = self.flow.extent(node.outs[0]) or (0, 0)
            return top in (0, 1)  # a probability of exactly 1, or its logarithm
        return max(-least, largest) > MIN_SATURATED_INPUT

    def _is_zero(self, slot: int) -> bool:
        return self.flow.extent(slot) == (0, 0)

    def _is_rectifier(self, node: Node) -> bool:
        """Whether a node is a relu, or one that is written out as `maximum(x, 0)` or `where(x > 0, x, 0)`."""
        flow, known = self.flow, _ops.for_gradient(node.site)
        if known is not _ops.of_primitive(node.name):  # it is inside a function that the registry knows
            return known.flat == ZeroReason.DEAD_RELU
        if node.name == "max":
            return any(self._is_zero(slot) and slot not in flow.perturbed for slot in node.ins)
        if node.name != "select_n" or len(node.ins) != 3:
            return False
        test = flow.graph.origin(node.ins[0], MOVES)
        passed = [slot for slot in node.ins[1:] if slot in flow.perturbed]
        if test is None or test.name not in ("gt", "ge", "lt", "le") or len(passed) != 1 or passed[0] not in test.ins:
            return False
        return all(self._is_zero(slot) for slot in (*node.ins[1:], *test.ins) if slot != passed[0])

    def _rectifier_of_slope(self, node: Node) -> Node | None:
        """If a node applies the slope of a relu, in a derivative that the loss itself takes, that relu."""
        graph = self.flow.graph
        if node.name != "select_n" or (test := graph.origin(node.ins[0], MOVES)) is None:
            return None
        readers = [reader for slot in kinked_operands(graph, test) for reader in graph.consumers[slot]]
        return next((r for r in readers if r.site.line == node.site.line and self._is_rectifier(r)), None)

    def _normalises_one_entry(self, node: Node) -> bool:
        """Whether a node is, or is part of, a softmax that sums over a single entry."""
        if not any(Trait.NORMALISES in match.operation.traits for match in _ops.matches(node.site)):
            return False
        inside = [site for body in bodies(node.site.eqn) for site in all_sites(body.jaxpr)]
        beside = [other.site for other in self.flow.graph.nodes if other.site.frames == node.site.frames]
        total: Any = next((site.eqn for site in inside + beside if site.name == "reduce_sum"), None)
        return total is not None and total.invars[0].aval.size == total.outvars[0].aval.size

    def _of_product(self, node: Node, slot: int) -> Blocker:
        """Why a product or a quotient passes no gradient to its operand `slot`."""
        flow = self.flow
        others = [other for other in node.ins if other != slot]
        if zero_factors := list(filter(self._is_zero, others)):
            return self._of_zero_factor(node, zero_factors[0])

        factor = max(map(abs, flow.extent(others[0]) or (1,))) if others else 1
        if node.name == "div" and slot == node.ins[0]:
            factor = 1 / factor
        smallest = float(jnp.finfo(flow.graph.avals[slot].dtype).tiny)
        estimate = (flow.gradient(node.outs[0]) or 1) * factor
        if estimate < _UNDERFLOW_MARGIN * smallest:
            if widens(flow.graph, node, slot):
                return Blocker(ZeroReason.CAST, node.site, slot, is_confirmed=estimate < smallest)
            return Blocker(ZeroReason.UNDERFLOW, node.site, is_confirmed=estimate < smallest)
        return Blocker(ZeroReason.FLAT, node.site, slot)

    def _of_zero_factor(self, product: Node, factor: int) -> Blocker:
        """A product passes nothing back because its other factor is zero. The blame is where those zeros began."""
        flow = self.flow
        zeros, makers = self._where_zeros_begin(factor)
        if not self.learning.isdisjoint(zeros):
            return HARMLESS  # the factor starts at zero and will move, as in LoRA
        for maker in makers:
            if self._is_rectifier(maker):
                operand = next((slot for slot in maker.ins if slot in flow.perturbed), maker.ins[0])
                return Blocker(ZeroReason.DEAD_RELU, maker.site, operand)
            if rectifier := self._rectifier_of_slope(maker):
                return Blocker(ZeroReason.DEAD_RELU, rectifier.site)
            if maker.outs[0] not in flow.perturbed:
                continue
            if _ops.for_gradient(maker.site).flat in (ZeroReason.SATURATION, ZeroReason.UNDERFLOW):
                return Blocker(ZeroReason.UNDERFLOW, maker.site, maker.ins[0])
            if _ops.has_trait(maker.name, Trait.SELECTS):
                return Blocker(ZeroReason.MASK, maker.site)
            if maker.name in ("add", "sub"):  # a residual that is exactly zero, as at a minimum
                return Blocker(ZeroReason.FLAT, product.site)
        if product.site.transposed:  # in the loss's own backward pass, the zeros are a cotangent that a `where` dropped
            for slot in sorted(zeros):
                for maker in flow.graph.producers.get(slot, ()):
                    if maker.site.transposed and _ops.has_trait(maker.name, Trait.SELECTS):
                        return Blocker(ZeroReason.MASK, maker.site)
        return Blocker(ZeroReason.MASK if zeros.isdisjoint(flow.leaves) else ZeroReason.ZERO_INIT, product.site)

    def _where_zeros_begin(self, slot: int) -> tuple[set[int], list[Node]]:
        """The all-zero values that lead to the all-zero `slot`, and the nodes that first made one of those."""
        graph = self.flow.graph
        zeros, queue, makers = {slot}, [slot], []
        while queue:
            for maker in graph.producers.get(queue.pop(), ()):
                earlier = [slot for slot in maker.ins if self._is_zero(slot) and is_inexact(graph.avals[slot])]
                # The zero that a relu or a `where` puts in is its own, unless its real operand is zero as well.
                if self._is_rectifier(maker) or _ops.has_trait(maker.name, Trait.SELECTS):
                    perturbed = self.flow.perturbed.intersection(maker.ins)
                    earlier = earlier if all(map(self._is_zero, perturbed)) else []
                if not earlier:
                    makers.append(maker)
                queue += [slot for slot in earlier if slot not in zeros]
                zeros.update(earlier)
        return zeros, makers
