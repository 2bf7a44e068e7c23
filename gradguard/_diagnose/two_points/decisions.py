"""The places where a program decides something by a value that depends on the differentiated leaves.

A gradient takes every decision as given: which branch of a `where` is taken, which operand of a `maximum` is larger,
which entry is read. All the ways in which a gradient made of right rules can mislead start at one of them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ..._calls.call import TracedCall
from ..._jax.arrays import is_inexact
from ..._jax.derivative_lines import have_same_origin
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import ELEMENTWISE, MOVES, SEALED, STEPS, Path, Site, all_sites, bodies
from ..._report.evidence.wrong import Decision
from ..._verify.deliberate import deliberate_sites

ORDERINGS = frozenset({"lt", "le", "gt", "ge"})
_KINKS = frozenset(
    """abs clamp cummax cummin max min reduce_max reduce_min reduce_window_max reduce_window_min sort top_k""".split()
)
# These turn a boolean or an integer into a floating-point result.
_BY_DISCRETE_OPERAND = {
    "select_n": Decision.BRANCH,
    "cond": Decision.BRANCH,
    "convert_element_type": Decision.MASK,
    "gather": Decision.INDEX,
    "dynamic_slice": Decision.INDEX,
    "dynamic_update_slice": Decision.INDEX,
    "scatter": Decision.INDEX,
    "scatter-add": Decision.INDEX,
}


def is_discrete(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.integer) or jnp.issubdtype(value.dtype, jnp.bool_)


def _is_piecewise_function(site: Site) -> bool:
    """Whether this is a function like `relu`: a few elementwise operations with a kink, and a rule of its own."""
    if site.name != "custom_jvp_call":
        return False
    names = {inner.name for inner in all_sites(bodies(site.eqn)[0].jaxpr) if not bodies(inner.eqn)}
    return names <= ELEMENTWISE | MOVES and not names.isdisjoint(_KINKS | {"select_n"})


def decision_at(site: Site) -> Decision | None:
    """The kind of decision that an operation makes, if its operands change."""
    if site.name in _BY_DISCRETE_OPERAND:
        has_discrete_operand = any(is_discrete(var.aval) for var in site.eqn.invars)
        has_float_result = any(is_inexact(var.aval) for var in site.eqn.outvars)
        return _BY_DISCRETE_OPERAND[site.name] if has_discrete_operand and has_float_result else None
    if site.name in STEPS:
        return Decision.STEP
    return Decision.KINK if site.name in _KINKS or _is_piecewise_function(site) else None


class Decisions:
    """The decisions that a gradient passes through. Those inside a custom derivative are left out: its rule decides.

    Attributes:
        nodes: The kinks, and then the others, each in the program's order.
        kinds: What each is, by the path of its site.
        perturbed: The slots that depend on the leaves in any way.
        reached: The slots that the backward pass gets to.
        is_sealed: Whether all of them lie outside the functions that have a custom derivative.
    """

    is_sealed = True

    def __init__(self, traced: TracedCall, wrt: Sequence[int]) -> None:
        self.traced, self.wrt = traced, wrt
        self.graph = graph = Graph(traced.jaxpr, SEALED)
        self.perturbed = graph.downstream(graph.inputs[i] for i in wrt)
        self.reached = graph.upstream(graph.outputs[:1], graph.smooth)
        self.kinds: dict[Path, Decision] = {}
        self.nodes: list[Node] = []
        deliberate = {site.path for site, _ in deliberate_sites(traced.jaxpr, wrt)}
        for node in graph.nodes:
            path = node.site.path
            if path not in self.kinds and path not in deliberate and (kind := self._kind(node)):
                self.kinds[path] = kind
                self.nodes.append(node)
        self.nodes.sort(key=lambda node: self.kind(node) != Decision.KINK)

    def kind(self, node: Node) -> Decision:
        return self.kinds[node.site.path]

    def _kind(self, node: Node) -> Decision | None:
        avals, site = self.graph.avals, node.site
        moving = [avals[slot] for slot in node.ins if slot in self.perturbed]
        if not moving or not any(slot in self.reached and is_inexact(avals[slot]) for slot in node.outs):
            return None
        if site.name in _BY_DISCRETE_OPERAND and not any(map(is_discrete, moving)):
            return None
        return decision_at(site)

    def tests(self, node: Node) -> Iterator[Node]:
        """The operations, such as comparisons, that make a decision's discrete operands from perturbed floats."""
        graph = self.graph

        def reads_floats(other: Node) -> bool:
            return any(is_inexact(graph.avals[slot]) for slot in other.ins)

        discrete = [slot for slot in node.ins if is_discrete(graph.avals[slot])]
        for other in graph.search(discrete, forward=False, passable=lambda other: not reads_floats(other)):
            if reads_floats(other) and not self.perturbed.isdisjoint(other.ins):
                yield other

    def bound_behind(self, node: Node) -> Node | None:
        """If a decision is part of the derivative of a `maximum`, `minimum` or `clamp` with a fixed bound: that one."""
        if not node.site.differentiated or self.kind(node) == Decision.KINK:
            return None
        for bound in self._bounds.get(node.site.line, ()):
            # Inside a jitted function such as `jnp.clip`, the calls have the same origin, and not the equations.
            pairs = zip(reversed(bound.site.lineage), reversed(node.site.lineage))
            if any(have_same_origin(a.eqn, b.eqn) and (a is bound.site or a.jax_function) for a, b in pairs):
                return bound
        return None

    @functools.cached_property
    def _bounds(self) -> dict[object, list[Node]]:
        """By their line."""
        found: dict[object, list[Node]] = {}
        for node in self.graph.nodes:
            if node.name in ("max", "min", "clamp") and sum(slot in self.perturbed for slot in node.ins) == 1:
                found.setdefault(node.site.line, []).append(node)
        return found

    def leaves_before(self, nodes: Sequence[Node]) -> list[int]:
        """The positions of the leaves that some operations depend on."""
        before = self.graph.upstream(slot for node in nodes for slot in node.ins)
        return [i for i in self.wrt if self.graph.inputs[i] in before and jnp.size(self.traced.values[i])]
