"""How coarsely a program rounds, and so how much error its gradient may have."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from .._jax.arrays import is_inexact
from .._jaxpr.devices import DEFAULT_PRODUCT_EPS, current_platform
from .._jaxpr.graph import Graph, Node
from .._jaxpr.sites import MOVES, PRODUCTS, Site

_LEAST_TOLERANCE = 0.01  # a smaller error harms no optimizer, and healthy factorisations in float32 come near it
# A solver that runs to a tolerance takes other steps in 64 bits, and its results differ by that tolerance, which can't
# be read from the program. At `rtol=1e-3` an ODE's gradient moves by about 3%. So it is judged as bfloat16 is.
_SOLVER = 2.0**-8


def unit_roundoff(dtype: Any) -> float:
    """The largest relative error of one rounding: 6e-8 in float32, and 0.004 in bfloat16."""
    return float(jnp.finfo(dtype).eps) / 2


MARGIN = 4  # a gradient may be off by this many times what a perturbation of the inputs does to it
# Many operations each add an error, so a healthy float32 program is off by tens of its inputs' roundings. Perturbing
# the inputs by 16 roundings allows for that. A real fault is off by thousands of roundings.
SMALLEST_PERTURBATION = 16 * unit_roundoff(jnp.float32)
UNDERFLOW = float(jnp.finfo(jnp.float32).tiny)  # float32 rounds a smaller gradient to 0, which is no fault


def tolerance(rounding: float) -> float:
    """The relative error that a healthy gradient stays under: 1% in float32, 5% in float16 and 11% in bfloat16."""
    return max(_LEAST_TOLERANCE, rounding**0.4)


def relative(distance: Any, size: Any, xp: ModuleType = jnp) -> Any:
    """`distance / size`, but 0 for a distance that underflows in float32. `xp` is NumPy or `jax.numpy`."""
    return xp.where(distance <= UNDERFLOW, 0, distance / xp.maximum(size, UNDERFLOW))


def has_default_precision(site: Site) -> bool:
    """Whether a matrix product leaves it to the device how its operands are rounded."""
    precision = site.eqn.params.get("precision")
    return site.name in PRODUCTS and (precision is None or "DEFAULT" in str(precision))


def _roundings(graph: Graph, node: Node) -> Iterator[float]:
    for slot in node.outs:
        if is_inexact(graph.avals[slot]):
            yield unit_roundoff(graph.avals[slot].dtype)
    if node.name == "reduce_precision":
        yield 2.0 ** -(node.site.eqn.params["mantissa_bits"] + 1)
    if has_default_precision(node.site) and graph.avals[node.outs[0]].dtype == jnp.float32:
        yield DEFAULT_PRODUCT_EPS.get(current_platform(), 0.0) / 2


def coarsest_rounding(graph: Graph) -> float:
    """The largest relative error of one rounding, among the operations on which the outputs depend."""
    nodes = list(graph.search(graph.outputs, forward=False))
    found = max((rounding for node in nodes for rounding in _roundings(graph, node)), default=0.0)
    return max(found, _SOLVER) if _runs_to_a_tolerance(graph, nodes) else found


def _runs_to_a_tolerance(graph: Graph, nodes: list[Node]) -> bool:
    """Whether floating-point inputs decide when a `while` loop among the `nodes` ends."""
    # A loop's test is linked to its results, so it is among the boolean slots that the loop's links read.
    passed = {node.ins[0] for node in nodes if node.link and node.site.name == "while"}
    tests = [slot for slot in passed if getattr(graph.avals[slot], "dtype", None) == jnp.bool_]
    deciding = graph.upstream(tests)
    return any(slot in deciding and is_inexact(graph.avals[slot]) for slot in graph.inputs)


def rounding_before_use(graph: Graph, slot: int) -> float:
    """The coarsest rounding of an input before any arithmetic, as when float32 weights are cast to bfloat16."""

    def only_moves(node: Node) -> bool:
        return node.link or node.name in MOVES

    found = 0.0
    for node in graph.search([slot], forward=True, passable=only_moves):
        if node.name in ("convert_element_type", "reduce_precision") or node.name in PRODUCTS:
            found = max([found, *_roundings(graph, node)])
    return found
