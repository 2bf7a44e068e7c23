"""Two rounding faults that persist in 64 bits, and so would be mistaken for real singular points."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._jaxpr.finiteness import worst
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import Site
from ..._replay.float64_run import Float64Run
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._report import Frame

ROUNDING_IN_64_BITS = 1e-12  # what is left of terms of moderate size that should cancel
NEAREST_OPERATIONS = 50  # an epsilon stands close to what it guards

_EDGES = {"sqrt": 0, "pow": 0, "acos": 1, "asin": 1, "acosh": 1}  # the operand's magnitude at the edge of the domain


def is_outside_by_rounding(run: Run, site: Site) -> bool:
    """Whether an operand is outside its domain only by rounding, in 64 bits too.

    An example is `sqrt(|a|² + |b|² - 2ab)` for a == b. The test moves operands that are very near the edge onto it.
    """
    if site.name not in _EDGES:
        return False

    def choose(other: Site) -> Rule | None:
        return _snapped_to_edge if (other.name, expression_of(other)) == (site.name, expression_of(site)) else None

    outputs = Float64Run(run, lambda jaxpr: Interpreter(jaxpr, choose), needs=[site.path]).outputs
    watched = run.replay.subject.watched
    return outputs is not None and all(worst(outputs[i]) <= allowed for i, allowed in watched.items())


def _snapped_to_edge(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    x, edge = operands[0], _EDGES[site.name]
    if not jnp.iscomplexobj(x):
        is_at_edge = jnp.abs(jnp.abs(x) - edge).astype(jnp.float32) < ROUNDING_IN_64_BITS
        x = jnp.where(is_at_edge, edge * jnp.sign(x), x)
    return interpreter.default(site, [x, *operands[1:]])


def lost_epsilon(run: Run, expression: Frame | None) -> Site | None:
    """Find a sum with a float16 constant of 0, in an expression or shortly before it.

    In float16, JAX rounds the `1e-8` in `x + 1e-8` to 0 as it traces. Widening the jaxpr doesn't bring it back.
    """
    graph = run.replay.graph
    own = [node for node in graph.nodes if expression_of(node.site) == expression]
    before = graph.search((slot for node in own for slot in node.ins), False)
    for node in [*own, *itertools.islice(before, NEAREST_OPERATIONS)]:
        for slot in constant_operands(graph, node) if node.name in ("add", "sub") and node.site.frames else ():
            if graph.avals[slot].dtype == jnp.float16 and not np.any(graph.constants[slot]):
                return node.site
    return None


def constant_operands(graph: Graph, node: Node) -> list[int]:
    """The slots of the constants that an operation gets, also if they were cast or broadcast on the way."""
    found = []
    for slot in node.ins:
        slot = graph.copied_from(slot)
        if slot in graph.constants:
            found.append(slot)
    return found
