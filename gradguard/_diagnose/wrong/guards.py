"""Blame for a guard with a narrow threshold, which the finest finite differences never leave.

    angle = safe_norm(w)
    rotation = jnp.where(angle < 1e-6, identity, rodrigues(w, angle))

At `w = 0` the gradient is 0, and so is the slope over any step under 1e-6. The verifier may well call that right. But
the guard only replaces a formula whose slope isn't 0, and no optimizer's step stays inside it.

The sign of such a guard is a gap between the real slope and the gradient that is the same to both sides, and the same
for a step and for a quarter of it. A branch with the right slope, such as a series, leaves a gap that shrinks with the
step. A jump leaves one that grows, and a kink one that differs between the sides.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.graph import Node
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Path, Site
from ..._report.evidence.wrong import Decision, Slopes, Tie, WrongGradient
from ..places import place_of
from ..two_points.decisions import ORDERINGS, Decisions
from ..two_points.held import HeldLoss
from ..two_points.run import Direction, entry_sizes
from .entries import LeafEntry
from .order import with_order
from .ties import TieExperiments

NARROW = 1.01e-4  # thresholds up to 1e-4, however rounded. A wider band is likely to be a dead zone that is meant.
_STEPS = 2.0**-3 * 4.0 ** -np.arange(9)  # in units of an entry's size, down to 2e-6
_INSIDE = 1e-6  # the step for the gradient itself, which is the slope if every branch stays as it is at the point
_SAME_GAP = 0.1  # gaps within this share of each other are the same
_LEAST_GAP = 1e-2  # of the slopes
_ROUNDING = 1e-11  # of the loss: a smaller change may be rounding, even in 64 bits
_MOST_LEAVES = 4


def narrow_guards(decisions: Decisions, positions: Sequence[int]) -> list[WrongGradient]:
    """The guards that give the leaves at `positions` a wrong gradient."""
    traced = decisions.traced
    guards = _guards_taken(decisions)
    leaves = [i for i in decisions.leaves_before(guards) if i in positions]
    # A guard is nearly always taken because something starts at zero.
    leaves.sort(key=lambda i: np.count_nonzero(np.asarray(traced.values[i])) / jnp.size(traced.values[i]))
    leaves = leaves[:_MOST_LEAVES]
    ties = TieExperiments(decisions, leaves)
    if not leaves or not ties.held:
        return []

    found: dict[object, tuple[Node, list[str], Slopes]] = {}
    for position in leaves:
        for node, slopes in _guards_changing_slope(ties, ties.held, position):
            if node in guards:
                found.setdefault(node.site.line, (node, [], slopes))[1].append(str(traced.names[position]))
    blamed = []
    for node, names, slopes in found.values():
        is_floor = decisions.bound_behind(node) is not None
        tie = with_order(Tie(place_of(node.site), decisions.kind(node), is_narrow=True, is_floor=is_floor), node.site)
        blamed.append(WrongGradient(names, tie, (names[0], slopes)))
    return blamed


def _guards_taken(decisions: Decisions) -> list[Node]:
    """The branches and masks whose comparison is close to flipping. If no threshold can be narrow, nothing is run."""
    tests: dict[Node, list[Path]] = {}
    for node in decisions.nodes:
        if decisions.kind(node) in (Decision.BRANCH, Decision.MASK):
            bound = decisions.bound_behind(node)  # a floor's derivative has only tests for equality
            comparisons = [bound] if bound else decisions.tests(node)
            tests[node] = [test.site.path for test in comparisons if _may_be_narrow(decisions, test)]
    watched = {path for paths in tests.values() for path in paths}
    if not watched:
        return []
    traced = decisions.traced
    is_close = jax.device_get(
        shared_jit(Observed(traced.jaxpr, _FindNarrowComparisons(watched)).records)(*traced.values)
    )
    return [node for node, paths in tests.items() if any(is_close[path] for path in paths)]


def _may_be_narrow(decisions: Decisions, test: Node) -> bool:
    """Narrow thresholds lie just beside a whole number: `1e-6`, or `1 - 1e-6` for a cosine."""
    if test.name not in ORDERINGS | {"max", "min"}:
        return False
    for slot in test.ins:
        bound = _known_scalar(decisions, slot)
        if bound is not None:
            return bool(np.isfinite(bound) and 0 < abs(bound - round(bound)) <= NARROW)
    return True


def _known_scalar(decisions: Decisions, slot: int) -> float | None:
    """The value of a slot, if it is a constant or an input that isn't differentiated, and is a single number."""
    graph = decisions.graph
    if slot in decisions.perturbed:
        return None
    slot = graph.copied_from(slot, whole=True)
    value: Any = graph.constants.get(slot)
    if slot in graph.inputs:
        value = decisions.traced.values[graph.inputs.index(slot)]
    return float(np.real(np.asarray(value)).item()) if value is not None and np.size(value) == 1 else None


class _FindNarrowComparisons(Observer[jax.Array]):
    """Whether the two sides of a comparison ever differ, but only narrowly."""

    def __init__(self, paths: set[Path]) -> None:
        self._paths = paths

    def watches(self, site: Site) -> bool:
        return site.path in self._paths

    def start(self, site: Site) -> jax.Array:
        return jnp.bool_(False)

    def note(self, record: jax.Array, visit: Visit) -> jax.Array:
        distance = jnp.abs(visit.operands[0] - visit.operands[1])
        return record | jnp.any((distance > 0) & (distance <= NARROW))


def _guards_changing_slope(ties: TieExperiments, held: HeldLoss, position: int) -> Iterator[tuple[Node, Slopes]]:
    """The guards that leave such a gap in a leaf, with the slopes of an entry that shows it."""
    traced = ties.decisions.traced
    sizes = entry_sizes(traced.values[position])
    random = np.random.default_rng(0)
    whole = sizes * random.uniform(0.5, 1, sizes.shape) * random.choice([-1, 1], sizes.shape)
    step = _step_with_steady_gap(held, {position: whole}, 1.0, least=0)
    if step is None:
        return
    entry = _entry_with_largest_gap(held, position, whole, step)
    direction, unit = entry.direction(traced), entry.unit(traced)
    step = _step_with_steady_gap(held, direction, unit, _LEAST_GAP)
    if step is None:
        return
    analytic, numeric = held.sides(direction, _INSIDE * unit, 0).slope, held.sides(direction, step, held.count).slope
    slopes = Slopes(analytic, numeric, abs(analytic - numeric) / (abs(analytic) + abs(numeric)), entry.element)
    for node in ties.changing_slope(direction, step):
        yield node, slopes


def _step_with_steady_gap(held: HeldLoss, direction: Direction, unit: float, least: float) -> float | None:
    """The smallest step whose gap is also that of the step before it, and at least the share `least` of the slope."""
    found, earlier = None, []
    for step in _STEPS * unit:
        # With no decision released, the loss is the smooth function that JAX differentiates. With all, the real one.
        smooth, real = held.sides(direction, step, 0), held.sides(direction, step, held.count)
        gap = real.slope - smooth.slope
        if abs(gap) * step <= _ROUNDING * abs(real.value):
            break  # this step is inside the guard, or there is none
        gaps = [real.left - smooth.left, real.right - smooth.right]
        is_steady = bool(earlier) and all(abs(other - gap) <= _SAME_GAP * abs(gap) for other in gaps + earlier)
        if is_steady and abs(gap) >= least * max(abs(real.slope), abs(smooth.slope)):
            found = float(step)
        earlier = [gap]
    return found


def _entry_with_largest_gap(held: HeldLoss, position: int, whole: np.ndarray, step: float) -> LeafEntry:
    """Halve the direction `whole` again and again, and keep the half with the larger gap."""

    def gap(span: tuple[int, int]) -> float:
        part = np.zeros(whole.size, whole.dtype)
        part[span[0] : span[1]] = np.ravel(whole)[span[0] : span[1]]
        direction = {position: part.reshape(whole.shape)}
        return abs(held.change(direction, 0, step, held.count) - held.change(direction, 0, step, 0))

    low, high = 0, whole.size
    while high - low > 1:
        middle = (low + high) // 2
        low, high = max((low, middle), (middle, high), key=gap)
    return LeafEntry(position, tuple(map(int, np.unravel_index(low, whole.shape))))
