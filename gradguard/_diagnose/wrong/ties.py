"""Blame for a tie: a `where`, `max`, `abs` or other decision whose operand is exactly where it switches.

Each rule of JAX's is right, and yet these have the gradient 0 at `x = 0`, where their slope is 1:

    jnp.where(x != 0, jnp.sin(x), 0)    # the guard's branch has the right value, and no slope
    jax.nn.relu(x) - jax.nn.relu(-x)    # the kinks cancel, and the slopes chosen for them don't

JAX differentiates the function in which every decision is *held*: it keeps the branch that it takes at this point. So
the decisions are released one after another, and the one that moves the slope towards the true one is blamed. The line
of a real kink is found in the same way, by the gap between the slopes on its two sides.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.flat import substituted, value_and_grads
from ..._jaxpr.graph import Node
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._replay.bounded import BoundedFunction
from ..._report.evidence.place import Place
from ..._report.evidence.wrong import Decision, InputOffset, Slopes, Tie
from ..places import place_of
from ..two_points.decisions import Decisions
from ..two_points.held import HeldLoss, causes_of_change
from ..two_points.run import Direction
from .entries import STEPS, LeafEntry
from .order import with_order

_UNEXPLAINED = 0.1  # the share of a gap that an explanation may leave over
_RIGHT = 1e-2  # a gradient within this share of the slope is right, as for a proven fix
_CLEAR_KINK = 1e-4  # of the slopes; the same as the verifier's tolerance


class TieExperiments:
    """Experiments on the entries of the leaves at `moving`. The program is compiled for the first of them."""

    def __init__(self, decisions: Decisions, moving: Sequence[int]) -> None:
        self.decisions, self._moving = decisions, moving

    @functools.cached_property
    def held(self) -> HeldLoss | None:
        """The loss with decisions that can be held. None if it has none, or can't be run that way."""
        if not self.decisions.nodes:
            return None
        held = HeldLoss(self.decisions, self._moving)
        return held if held.can_run else None

    def blame(self, entry: LeafEntry, slopes: Slopes) -> list[Tie]:
        """The decisions that make an entry's gradient differ from its slope."""
        return list(self.blame_nodes(entry, slopes).values())

    def blame_nodes(self, entry: LeafEntry, slopes: Slopes) -> dict[Node, Tie]:
        if not (held := self.held):
            return {}
        traced = self.decisions.traced
        direction, unit = entry.direction(traced), entry.unit(traced)
        analytic, numeric = complex(slopes.analytic).real, complex(slopes.numeric).real
        allowed = _UNEXPLAINED * abs(numeric - analytic)
        for step in STEPS:
            smooth, real = (held.sides(direction, step * unit, released).slope for released in (0, held.count))
            # A `stop_gradient` elsewhere shifts both slopes alike, and a second fault leaves the real one as it is.
            gives_the_gradient = abs(smooth - analytic) <= allowed < abs(real - smooth)
            if gives_the_gradient or abs((real - smooth) - (numeric - analytic)) <= allowed:
                nodes = self.changing_slope(direction, step * unit)
                ties = {node: self._tie(node, direction, step * unit) for node in nodes}
                if not any(tie.place.library_frames for tie in ties.values()):
                    return ties
                # The user can't change a library's line, but can move the input away from the tie.
                workaround = self._workaround(entry, numeric)
                return {node: dataclasses.replace(tie, workaround=workaround) for node, tie in ties.items()}
        return {}

    def _workaround(self, entry: LeafEntry, slope: float) -> InputOffset | None:
        """The smallest of a few offsets of an entry with which its gradient, in its own dtype, is the true `slope`."""
        traced, position = self.decisions.traced, entry.position
        leaf = traced.values[position]
        if jnp.iscomplexobj(leaf):
            return None
        program = value_and_grads(Interpreter(traced.jaxpr, quiet_rule, sealed=True), [position])
        gradient = shared_jit(BoundedFunction(lambda *values: program(*values)[1][0], traced.values))
        for step in STEPS:
            step = 10.0 ** round(math.log10(step * entry.unit(traced)))
            moved = jnp.asarray(leaf).at[entry.element].add(step)
            found, finished = gradient(*substituted(traced.values, [position], [moved]))
            if finished and abs(found[entry.element] - slope) <= _RIGHT * abs(slope):
                return InputOffset(str(traced.names[position]), entry.element, step, float(found[entry.element]))
        return None

    def changing_slope(self, direction: Direction, step: float) -> list[Node]:
        """The decisions that change the slope over a step, one for each line."""
        held, by_line = self.held, {}
        assert held
        for i in causes_of_change(lambda released: held.sides(direction, step, released).slope, held.count):
            node = self.decisions.nodes[i]
            by_line.setdefault(node.site.line, node)
        return list(by_line.values())

    def _tie(self, node: Node, direction: Direction, step: float) -> Tie:
        kind = self.decisions.kind(node)
        partner = self._partner(node, direction, step) if kind == Decision.KINK else None
        is_floor = self.decisions.bound_behind(node) is not None
        return with_order(Tie(place_of(node.site), kind, partner=partner, is_floor=is_floor), node.site)

    def _partner(self, node: Node, direction: Direction, step: float) -> Place | None:
        """The decision whose kink cancels that of `node`."""
        held, position = self.held, self.decisions.nodes.index(node)
        assert held

        @functools.cache
        def kink(released: int) -> float:
            return held.sides(direction, step, released).kink

        own = kink(position + 1) - kink(position)
        others = lambda released: kink(released) - (own if released > position else 0)
        if abs(others(held.count) - others(0)) <= _UNEXPLAINED * abs(own) or not own:
            return None
        found = causes_of_change(others, held.count)
        return place_of(self.decisions.nodes[found[0]].site) if found else None

    def true_kink(self, entry: LeafEntry) -> Place | None:
        """The decision that makes the slopes to the two sides of an entry differ."""
        if not (held := self.held):
            return None
        traced = self.decisions.traced
        direction, step = entry.direction(traced), STEPS[0] * entry.unit(traced)
        smooth, real = held.sides(direction, step, 0), held.sides(direction, step, held.count)
        is_clear = abs(real.kink) > _CLEAR_KINK * max(abs(real.left), abs(real.right))
        if not (is_clear and abs(smooth.kink) <= _UNEXPLAINED * abs(real.kink)):
            return None
        found = causes_of_change(lambda released: held.sides(direction, step, released).kink, held.count)
        return place_of(self.decisions.nodes[found[0]].site) if found else None
