"""What keeps a right derivative from matching its finite differences, even when both are computed in 64 bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from .. import _ops
from .._float64.widen import is_narrow, narrow_precision
from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph
from .._jaxpr.identify.kernels import only_raises
from .._jaxpr.sites import CUSTOM, SEALED, all_sites
from .._replay.bounded import BoundedFunction

_SLACK_AT_TIES = 3e-3  # ten times the step by which `safe_eigh` and `safe_svd` separate tied values in float32


class ComparisonLimits(NamedTuple):
    """How exactly the two slopes of one function can agree.

    Attributes:
        precision: The relative precision of one evaluation of the function.
        narrow_primitive: If that is less than float64's, the primitive that can't run in 64 bits. Otherwise "".
        slack: The relative error that the derivative may have from rounded constants and from such primitives.
        has_solver: Whether the result comes from a `while` loop, which may stop at a tolerance.
        is_implicit: Whether such a loop is differentiated through the equation that it solves, and not step by step.
    """

    precision: float
    narrow_primitive: str
    slack: float
    has_solver: bool
    is_implicit: bool


def comparison_limits(
    jaxpr: core.Jaxpr, value: BoundedFunction, derivative: BoundedFunction, indices: Sequence[int]
) -> ComparisonLimits:
    """`jaxpr` is the user's program. The other two take its inputs, and `derivative` then tangents or cotangents."""
    graph, derivative_graph = Graph(value.jaxpr), Graph(derivative.jaxpr)
    inputs, derivative_inputs = graph.inputs[len(value.consts) :], derivative_graph.inputs[len(derivative.consts) :]

    moving = graph.downstream(inputs[i] for i in indices)
    precision, narrow_primitive = max([(float(np.finfo(np.float64).eps), ""), *_narrow_operations(graph, moving)])
    has_solver = any(node.site.name == "while" for node in graph.between(moving))

    # A kernel that only the derivative rule calls rounds the slope, though the values are exact.
    differentiated = [*(derivative_inputs[i] for i in indices), *derivative_inputs[len(inputs) :]]
    in_rules = _narrow_operations(derivative_graph, derivative_graph.downstream(differentiated))
    is_all_float64 = all(jnp.finfo(a.dtype).bits == 64 for a in graph.avals if is_inexact(a) and not a.weak_type)
    slacks = [1e-13 if is_all_float64 else 1e-6, 8 * precision, *(8 * eps for eps, _ in in_rules)]
    # A constant that both programs have is rounded alike in both. One that only the derivative has is an error in it.
    shared = _rounded_constants(graph)
    slacks += [2 * eps for constant, eps in _rounded_constants(derivative_graph).items() if constant not in shared]
    if any(site.name in CUSTOM and _ops.is_inside(site, _ops.Trait.MOVES_TIES) for site in all_sites(jaxpr)):
        slacks.append(_SLACK_AT_TIES)
    is_implicit = has_solver and _has_iterative_implicit_solve(jaxpr)
    return ComparisonLimits(precision, narrow_primitive, max(slacks), has_solver, is_implicit)


def _narrow_operations(graph: Graph, moving: set[int]) -> list[tuple[float, str]]:
    """The precision and name of each operation that can't run in 64 bits, between `moving` slots and the outputs."""
    found = []
    for node in graph.between(moving):
        moves = [slot in moving and is_inexact(graph.avals[slot]) for slot in node.ins]
        if not node.link and any(moves) and is_narrow(node.site) and not only_raises(node.site):
            found.append((narrow_precision(node.site, moves), node.name))
    return found


def _rounded_constants(graph: Graph) -> dict[float, float]:
    """The 16-bit scalars in a program that look rounded, each with the precision of its dtype."""
    found = {}
    for slot, value in graph.constants.items():
        aval = graph.avals[slot]
        if is_inexact(aval) and aval.dtype.itemsize == 2 and not aval.shape:
            # Numbers like 0.5, 1.5 and small integers were probably written that way, and so are exact.
            mantissa, _ = math.frexp(float(value))
            if math.isfinite(mantissa) and mantissa * 4 % 1 and (float(value) % 1 or abs(float(value)) > 256):
                found[abs(float(value))] = float(jnp.finfo(aval.dtype).eps) / 2
    return found


def _has_iterative_implicit_solve(jaxpr: core.Jaxpr) -> bool:
    loops = (site for site in all_sites(jaxpr) if site.name == "while")
    return any(outer.name in SEALED and _ops.residual_of(outer) for loop in loops for outer in loop.lineage)
