"""Which derivative of a line fails: its order, and whether each level is in forward or in reverse mode.

JAX notes the transformations around each equation. The backward half of `jax.hessian(f)`, say, is traced under
`jvp(transpose(jvp(f)))`: forward mode over reverse mode.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from ..._jax.arrays import is_inexact
from ..._jax.tracebacks import derivative_levels
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.sites import ELEMENTWISE, MOVES, PRODUCTS, Site, all_sites
from ..._replay.replay import Replay
from ..._replay.tape import run_node
from ..._report.evidence.nonfinite import Derivative, DerivativeMode
from ..values.scope import Scope

MAX_OPERATIONS = 40  # before the failing one, that are tried in reverse mode. The `where` that saves it is close by


def which_derivative(replay: Replay, scope: Scope, culprit: Node) -> Derivative | None:
    """The derivative that the program takes of an operation, or None if it takes none."""
    modes = [DerivativeMode.REVERSE] * replay.gradient + _modes_in_users_program(replay, culprit.site)
    if modes == [DerivativeMode.FORWARD]:
        return Derivative(modes, is_finite_in_reverse=_is_finite_in_reverse(scope, culprit))
    return Derivative(modes) if modes else None


def _modes_in_users_program(replay: Replay, site: Site) -> list[DerivativeMode]:
    """The derivatives that the checked function itself takes of a site's expression, outermost first."""
    sites = list(all_sites(replay.subject.traced.jaxpr))
    if not site.frames or not any(other.differentiated for other in sites):
        return []

    # The replay is another trace, so its sites are matched by their stacks. It alone may have traced a line of a custom
    # rule, and the nearest caller then stands in for that line.
    def is_related(other: Site) -> bool:
        return bool(other.frames) and other.frames[0] in site.frames

    def nearness(other: Site) -> tuple[int, int, bool]:
        shared = sum(frame in site.frames for frame in other.frames)
        return -site.frames.index(other.frames[0]), shared, library_frames(other) == inside

    inside = library_frames(site)
    found = [(nearness(other), derivative_levels(other.transforms)) for other in sites if is_related(other)]
    # A checkpoint or a custom rule calls `jax.vjp` again for one derivative. So count where that adds no level: outside
    # any backward pass, and at the site with the fewest.
    nearest = max((near for near, levels in found if not any(levels)), default=None)
    if nearest is None:
        return []
    order = min(len(levels) for near, levels in found if near == nearest)
    # A line that only computes a factor of a custom rule has no backward equations. The lines beside it have.
    callers = site.frames[1:]
    beside = [other for other in sites if callers and other.frames[-len(callers) :] == callers]
    passes = [levels for near, levels in found if near >= nearest] + [derivative_levels(x.transforms) for x in beside]
    is_reverse = [any(levels[i] for levels in passes if len(levels) >= order) for i in range(order)]
    return [DerivativeMode.REVERSE if reverse else DerivativeMode.FORWARD for reverse in is_reverse]


def _is_finite_in_reverse(scope: Scope, culprit: Node) -> bool:
    """Whether a cotangent of an operation's result is finite again once it has passed the operations before it.

    The backward pass of a `where` drops an infinite cotangent, while forward mode multiplies it by a tangent of 0.
    """

    def is_plain(node: Node) -> bool:
        return node.name in ELEMENTWISE | MOVES | PRODUCTS | {"reduce_sum"}

    if not scope.has_operands(culprit):
        return False
    before = itertools.islice(filter(is_plain, scope.graph.search(culprit.ins, False, is_plain)), MAX_OPERATIONS)
    nodes = [*sorted(before, key=lambda node: node.outs), culprit]
    read = {slot for node in nodes for slot in node.ins} - {slot for node in nodes for slot in node.outs}
    constants = {slot: scope.graph.constants[slot] for slot in read if slot in scope.graph.constants}
    given = {slot: scope.tape.value(slot) for slot in read - constants.keys()}

    def is_finite(given: dict[int, Any]) -> jax.Array:
        def result(floats: dict[int, Any]) -> jax.Array:
            known = constants | given | floats
            for node in nodes:
                known.update(zip(node.outs, run_node(node, [known[slot] for slot in node.ins])))
            return known[culprit.outs[0]]

        out, pull_back = jax.vjp(result, {slot: value for slot, value in given.items() if is_inexact(value)})
        return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(pull_back(jnp.ones_like(out)))]).all()

    return culprit.name in ELEMENTWISE and bool(shared_jit(is_finite)(given))
