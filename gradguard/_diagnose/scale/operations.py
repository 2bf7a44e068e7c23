"""Gradients that vanish or explode at a single operation, or that a narrow dtype can't hold."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _ops
from ..._ops import Trait
from ..._ops.solvers import has_continuous_adjoint
from ..._report.evidence.scale import Float16Overflow, Float16Underflow, Flushed, LargeGradient, Saturated
from ..flow.casts import narrow_cast, widens
from ..flow.gradient_stats import FLOAT16_MAX
from ..places import place_of
from .leaves import LeafGradients, longest_path

SATURATED_SLOPE = 1e-4  # tanh has this at 5.3, and the logistic function at 9.2
MIN_SATURATED_INPUT = 3.0  # nearer to 0, a small ratio of norms comes from something else, such as a mask
# A gradient is large above this. With any usual learning rate, one step would move a parameter by many times its size.
LARGE = 1e6
# A float16 gradient of this size is subnormal, with only 4 of its 11 bits left.
_FLOAT16_COARSE = 2.0**-20


def saturated(leaves: LeafGradients) -> list[Saturated]:
    """The first function such as `tanh` that passes almost none of the gradient back, if there is one."""
    flow = leaves.flow
    for node in flow.nodes.values():
        if not _ops.has_trait(node.name, Trait.SQUASHES) or node.ins[0] not in flow.perturbed:
            continue
        passed_on, arrived = leaves.gradient(node.ins[0]), flow.gradient(node.outs[0])
        least, largest = flow.extent(node.ins[0]) or (0, 0)
        if not passed_on or not arrived or not passed_on < SATURATED_SLOPE * arrived:
            continue
        # The operand's gradient may also be small because that of another path cancels it.
        farthest = max(-least, largest)
        if farthest > MIN_SATURATED_INPUT and jax.grad(getattr(lax, node.name))(farthest) < SATURATED_SLOPE:
            return [Saturated(place_of(node.site), leaves.feeding(node.ins), (least, largest), passed_on / arrived)]
    return []


def large(leaves: LeafGradients) -> list[LargeGradient]:
    """The evidence for gradients above `LARGE`, if there are any.

    A parameter that is smaller than 1 naturally has a larger gradient, so its gradient is multiplied by its size first.
    """
    flow = leaves.flow
    effects = [norm * min(size, 1.0) for norm, size in zip(leaves.norms, leaves.sizes)]
    if max(effects, default=0) <= LARGE:
        return []
    i = int(np.argmax(effects))

    # Blame the operation that multiplies the gradient by the most on its way back to that leaf.
    gains, of_operand = [], leaves.norms[i]
    for node, result in longest_path(flow, [flow.leaves[i]], flow.graph.outputs[0], avoid_zeros=True):
        of_result = flow.gradient(result)
        if of_operand and of_result:
            gains.append((of_operand / of_result, node.site))
        of_operand = of_result
    if not gains:
        return []
    gain, site = max(gains, key=lambda pair: pair[0])
    evidence = LargeGradient(
        place=place_of(site),
        leaves=[name for name, effect in zip(leaves.names, effects) if effect > LARGE],
        largest=leaves.names[i],
        norm=leaves.norms[i],
        typical=leaves.sizes[i],
        gain=gain,
        solves_backward=has_continuous_adjoint(site),
    )
    return [evidence]


def flushed(leaves: LeafGradients) -> list[Flushed]:
    """The first cast to 8 bits or fewer that rounds most entries of a gradient to 0, but not all, if there is one."""
    flow = leaves.flow
    for node in flow.nodes.values():
        if node.name != "convert_element_type" or not widens(flow.graph, node, slot := node.ins[0]):
            continue
        before, after = flow.gradient_stats.get(node.outs[0]), flow.gradient_stats.get(slot)
        if flow.graph.avals[slot].dtype.itemsize == 1 and before and after and 0 < after.nonzero < before.nonzero / 2:
            site, cast = narrow_cast(flow, node, slot)
            return [Flushed(place_of(site), leaves.feeding([slot]), cast, float(1 - after.nonzero / before.nonzero))]
    return []


def beyond_float16(leaves: LeafGradients, as_float16: bool) -> list[Float16Underflow | Float16Overflow]:
    """The first underflow and the first overflow that the gradient meets on its way back."""
    flow = leaves.flow
    found: dict[type, Float16Underflow | Float16Overflow] = {}
    for node in reversed(flow.nodes.values()):
        slot = node.outs[0]
        measured, is_float16 = flow.gradient_stats.get(slot), flow.graph.avals[slot].dtype == jnp.float16
        if measured is None or not measured.nonzero or not (as_float16 or is_float16):
            continue
        least, largest = flow.extent(slot) or (0, 0)
        typical = measured.typical
        underflows = measured.below_float16 > measured.nonzero / 2 or (is_float16 and typical < _FLOAT16_COARSE)
        overflows = measured.above_float16 or FLOAT16_MAX < max(-least, largest) < math.inf
        if underflows and Float16Underflow not in found:
            found[Float16Underflow] = Float16Underflow(place_of(node.site), leaves.feeding([slot]), typical)
        elif overflows and not underflows and Float16Overflow not in found:
            in_gradient = bool(measured.above_float16)
            found[Float16Overflow] = Float16Overflow(place_of(node.site), leaves.feeding([slot]), in_gradient)
    return list(found.values())
