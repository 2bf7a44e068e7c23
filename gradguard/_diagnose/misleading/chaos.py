"""Loops in which a tiny change of the leaves grows exponentially, while the state itself doesn't.

Two runs start very close. Every loop records how far apart their carries are, and how far they move in a step:

    apart   1e-12  1e-10  1e-8  1e-6      apart   1e-12  1e-10  1e-8  1e-6
    moved   0.5    0.7    0.4   0.6       moved   1e-3   1e-1   1e1   1e3
    chaos                                 an unstable system: its large gradient is true of a real step too

The gradient grows like `apart` without end, while a real change stops growing once it is as large as the state. So a
loop is reported only if the gradient also promises far more than a real step gives. All this needs no derivative, so
it sees into `while` loops and into solvers that have an adjoint of their own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._calls.call import TracedCall
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import LOOPS, Path, Site, loop_counts
from ..._report.evidence.misleading import Chaos
from ..places import place_of
from ..two_points.run import TwoPoints, of_first, slope_along, uphill

MIN_STEPS = 16  # with fewer, exponential growth can't be told from any other
MAX_STEPS = 2**16  # later steps of a loop aren't recorded
# How far apart the runs start, relative to each entry: far above 64-bit rounding, and with much room to grow.
_FIRST_GAP = 1e-12
REAL_STEP = 1e-2  # of each entry. The horizon is where a change of this size has grown to that of the state.
_OVERSTATED = 10.0  # how many times the slope over a real step the gradient must be
_SATURATED = 1e-2  # runs that are this share of a step's movement apart no longer part at their own rate
# Growth over the later half of the steps, and over the three eighths before. A drift like t**3 gains 8× in the later
# half, and a single close pass of an unstable point gains in only one of the two.
_LATE_GROWTH, _EARLY_GROWTH = 12.0, 2.0
_STILL_MOVING = 1e-2  # of its fastest movement; a state that has come to rest isn't chaotic


class _LoopDistances(NamedTuple):
    """What is recorded of one loop, over all the times that it runs.

    Attributes:
        steps: How many steps it has taken.
        distances: For each step and carry: how far apart the two runs are, and how far the carry moved in that step.
    """

    steps: jax.Array
    distances: jax.Array


class _Divergence(NamedTuple):
    rate: float
    total: float  # in the steps that were measured


def chaotic_loops(traced: TracedCall, gradients: Mapping[int, np.ndarray]) -> list[Chaos]:
    graph = Graph(traced.jaxpr, closed={"custom_linear_solve"})
    carries = _perturbed_carries(graph, list(gradients))
    before = graph.upstream(slot for slots in carries.values() for slot in slots)
    moving = [i for i in gradients if graph.inputs[i] in before and gradients[i].any()]
    if not moving:
        return []
    loops = sorted(carries, key=lambda site: site.path)  # an outer loop comes before those in it
    points = TwoPoints(traced, moving, lambda _, values: _DistanceRecorder(traced, loops).run(values))
    if not points.can_run:
        return []

    direction = {i: uphill(traced.values[i], gradients[i]) for i in moving}
    _, *records = points(direction, 0, _FIRST_GAP)
    for loop, steps, distances in zip(loops, records[::2], records[1::2]):
        length = int(np.nan_to_num(steps[1]))
        by_carry = np.moveaxis(distances[1, : min(length, MAX_STEPS)], 0, -1)
        growths = [growth for apart, moved in by_carry if (growth := _exponential_growth(apart, moved))]
        if not growths:
            continue
        changes = [np.diff(points(direction, 0, side * REAL_STEP)[0].ravel())[0] for side in (-1, 1)]
        promised, real = slope_along(direction, gradients) * REAL_STEP, float(np.max(np.abs(changes)))
        if not promised > _OVERSTATED * real:
            return []
        rate = max(growths, key=lambda growth: growth.total).rate
        feeding = graph.upstream(carries[loop])
        chaos = Chaos(
            place=place_of(loop),
            leaves=[str(traced.names[i]) for i in moving if graph.inputs[i] in feeding],
            rate=rate,
            length=length,
            horizon=max(round(math.log(1 / REAL_STEP) / math.log(rate)), 1),
            step=REAL_STEP,
            promised=promised,
            real=real,
        )
        return [chaos]
    return []


def _most_steps(loop: Site) -> int:
    """How often a loop's body may run, with the loops around it."""
    around = [site for site in loop.lineage if site.name in LOOPS]
    return min(math.prod(site.eqn.params.get("length", MAX_STEPS) for site in around), MAX_STEPS)


def _perturbed_carries(graph: Graph, wrt: Sequence[int]) -> dict[Site, list[int]]:
    """The long loops that carry a change of the leaves on to the loss, with the slots of those carries."""
    perturbed = graph.downstream((graph.inputs[i] for i in wrt), graph.smooth)
    used = graph.upstream(graph.outputs[:1])
    carries: dict[Site, list[int]] = {}
    for node in graph.nodes:
        if not node.link or node.site.name not in LOOPS or _most_steps(node.site) < MIN_STEPS:
            continue
        (source,), (target,) = node.ins, node.outs
        is_fed_back = source > target  # slots are numbered in the program's order
        if is_fed_back and source in perturbed and target in used:
            carries.setdefault(node.site, []).append(target)
    return carries


def _distance(a: Any, b: Any) -> jax.Array:
    """The largest finite difference between entries. Solvers fill what they haven't computed yet with infinities."""
    gaps = jnp.abs(a - b).astype(float)
    return jnp.max(jnp.where(jnp.isfinite(gaps), gaps, 0), initial=0)


class _DistanceRecorder(Interpreter):
    """Records `_LoopDistances` of some loops. An `Observer` would see only a loop's end, and not each of its steps."""

    def __init__(self, traced: TracedCall, loops: Sequence[Site]) -> None:
        self._loops: dict[Path, Site] = {loop.path: loop for loop in loops}
        super().__init__(traced.jaxpr, self._choose)

    def _choose(self, site: Site) -> Rule | None:
        return Interpreter.enter if site.path in self._loops else quiet_rule(site)

    def body(self, site: Site, branch: int, args: Sequence[Any]) -> list[Any]:
        results = super().body(site, branch, args)
        if site.path in self._loops and branch == 0:
            fixed, carried = loop_counts(site.eqn)
            row = []
            for old, new in zip(args[fixed:], results[:carried]):
                if is_inexact(jax.typeof(new)):
                    row.append([_distance(new, of_first(new)), _distance(new, old)])
            steps, distances = self.state[site.path]
            self.state[site.path] = _LoopDistances(steps + 1, distances.at[steps].set(jnp.array(row), mode="drop"))
        return results

    def run(self, values: Sequence[Any]) -> list[jax.Array]:
        """The loss, and then the fields of each loop's `_LoopDistances`."""
        for path, loop in self._loops.items():
            floats = sum(is_inexact(var.aval) for var in loop.eqn.outvars[: loop_counts(loop.eqn)[1]])
            self.state[path] = _LoopDistances(jnp.int32(0), jnp.zeros((_most_steps(loop), floats, 2)))
        loss = self(*values)[0]
        return [loss, *(field for path in self._loops for field in self.state.pop(path))]


def _exponential_growth(apart: np.ndarray, moved: np.ndarray) -> _Divergence | None:
    """How fast one carry's two runs part, if they do so exponentially, and far faster than its own movement grows."""
    if len(apart) < MIN_STEPS or not apart.any():
        return None
    saturated = np.flatnonzero(apart > _SATURATED * moved.max())
    end = int(saturated[0]) if len(saturated) else len(apart)
    start, middle = end // 8, end // 2
    # The largest so far, since both swing as the state goes round.
    widest, fastest = np.maximum.accumulate(apart[:end]), np.maximum.accumulate(moved[:end])
    if end < MIN_STEPS // 2 or not (widest[start] > 0 and fastest[start] > 0):
        return None
    relative = widest / np.maximum(fastest, fastest[start])
    grows = relative[middle] > _EARLY_GROWTH * relative[start] and relative[-1] > _LATE_GROWTH * relative[middle]
    if not grows or moved[middle:end].max() < _STILL_MOVING * fastest[-1]:
        return None
    exponent = np.polyfit(np.arange(start, end), np.log(widest[start:]), 1)[0]
    return _Divergence(math.exp(exponent), relative[-1] / relative[start])
