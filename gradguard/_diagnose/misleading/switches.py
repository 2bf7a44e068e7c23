"""Switches that move with the leaves: an impact in a simulation with fixed steps, an edge, or an accepted sample.

    v = jnp.where(y < 0, -0.9 * v, v)
    sample = proposals[jnp.argmax(proposals > 0)]

A ball that starts a little higher bounces a few steps later, and with a larger mean other proposals are accepted. The
loss is then a staircase: between its jumps every decision stays as it is, and that is all that the gradient sees. It is
right, and can even have the wrong sign for any step that an optimiser would take.

One of the `suspects` is reported if all of this holds:

- Over two finite steps, and to both sides, the real slope differs from the gradient in the same way.
- With every branch held as it is at the start (`two_points/held.py`), it doesn't. So the gap isn't from curvature.
- The gap comes in jumps. A continuous switch, like a leaky ReLU or a spring that starts to push, makes none.
- Among samples or cells, the jumps go one way far more often than by chance. Those of a router are mostly noise.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._calls.call import TracedCall
from ..._report.evidence.misleading import MovingSwitch, Switch
from ..places import place_of
from ..two_points.decisions import Decisions
from ..two_points.held import HeldLoss
from ..two_points.run import Direction, entry_sizes, slope_along, uphill
from .suspects import SwitchSuspect, suspects_among

# The steps to try, in units of an entry's size. What one shows must also show over twice that step. Coarse time steps
# need a long one to move the switch at all, and a loss that wiggles, as after several bounces, needs a short one.
_USUAL_STEP = 0.05
_STEPS = [_USUAL_STEP * 2.0**power for power in (0, 1, -1, -2, -3, -4)]
_LONG_STEPS = [4 * _USUAL_STEP, 8 * _USUAL_STEP]  # for few samples or coarse cells, of which a short step flips too few
_LEAST_GAP = 0.2  # of the larger of the gradient and the real slope
_SAME_GAP = 2.5  # a factor. It is loose since a step spans only a few jumps; a gap from curvature changes by 4.
_UNEXPLAINED = 0.3  # the share of the gap that may remain with every decision held
_HALVINGS = 24  # of the step, to close in on a jump. What is left of a continuous change is then 6e-8 of it.
_LEAST_JUMP = 1e-5  # of the gap over the whole step
_NOTICED = 1e-2  # the share of a jump at which releasing a decision has brought it back
# The jumps are summed in this many parts of a step. If their signs are random, the total exceeds `_BEYOND_CHANCE` times
# their norm about once in 10,000 tries.
_PARTS, _BEYOND_CHANCE = 32, 3.5
# Each probe takes several runs, so a model with more than `_LARGE` entries gets few.
_MOST_PROBES, _MOST_PROBES_IF_LARGE, _LARGE = 12, 3, 1_000_000


class _TriedDirection(NamedTuple):
    """A direction to try. For a single entry it has the `element`, and the change of it in a step of 1."""

    direction: Direction
    element: tuple[int, ...] | None = None
    unit: float = 1.0


class _RealSlope(NamedTuple):
    """The slope of the loss over a `step` to each side."""

    step: float
    slope: float


def moving_switches(traced: TracedCall, gradients: Mapping[int, np.ndarray]) -> list[MovingSwitch]:
    decisions = Decisions(traced, list(gradients))
    suspects = suspects_among(decisions)
    moving = decisions.leaves_before(list(suspects))
    if not moving or not (held := HeldLoss(decisions, moving)).can_run:
        return []
    are_in_time = all(suspect.switch is Switch.TIME for suspect in suspects.values())
    steps = _STEPS if are_in_time else _STEPS + _LONG_STEPS

    found: dict[object, list[tuple[SwitchSuspect, _TriedDirection, _RealSlope]]] = {}
    for probe in _probes(traced, moving, gradients):
        direction = probe.direction
        for gap in _steady_gaps(held, direction, slope_along(direction, gradients), steps):
            position = _jumping_decision(held, direction, gap.step)
            if position is None or (suspect := suspects.get(decisions.nodes[position])) is None:
                break
            if suspect.switch is Switch.TIME or _jumps_one_way(held, direction, 2 * gap.step):
                found.setdefault(suspect.site.line, []).append((suspect, probe, gap))
                break

    switches = []
    for cases in found.values():
        suspect, probe, gap = cases[0]
        positions = dict.fromkeys(i for _, other, _ in cases for i in other.direction)
        switch = MovingSwitch(
            place=place_of(suspect.site),
            switch=suspect.switch,
            leaves=[str(traced.names[i]) for i in positions],
            probed=[str(traced.names[i]) for i in probe.direction],
            element=probe.element,
            step=gap.step * probe.unit,
            gradient=slope_along(probe.direction, gradients) / probe.unit,
            slope=gap.slope / probe.unit,
        )
        switches.append(switch)
    return switches


def _probes(
    traced: TracedCall, moving: Sequence[int], gradients: Mapping[int, np.ndarray]
) -> Iterator[_TriedDirection]:
    """The directions to try: single entries while there is room, then whole leaves, then all the rest at once.

    Small leaves come first, since the constants of a simulation would be lost beside a network's weights.
    """
    waiting = sorted(moving, key=lambda i: gradients[i].size)
    room = _MOST_PROBES_IF_LARGE if sum(gradients[i].size for i in moving) > _LARGE else _MOST_PROBES
    while waiting and (room > 1 or len(waiting) == 1):
        i = waiting.pop(0)
        if gradients[i].size > max(room - len(waiting), 1):
            room -= 1
            yield _TriedDirection({i: uphill(traced.values[i], gradients[i])})
            continue
        sizes = entry_sizes(traced.values[i])
        for element in np.ndindex(sizes.shape):
            step = np.zeros_like(sizes)
            step[element] = sizes[element]
            room -= 1
            yield _TriedDirection({i: step}, element, float(sizes[element]))
    if waiting:
        yield _TriedDirection({i: uphill(traced.values[i], gradients[i]) for i in waiting})


def _steady_gaps(held: HeldLoss, direction: Direction, gradient: float, steps: Sequence[float]) -> Iterator[_RealSlope]:
    """Each step over which the decisions make the slope differ from the gradient, as they do over twice that step."""
    real_sides = functools.cache(lambda step: held.sides(direction, step, held.count))

    def bears_out_the_gradient(step: float) -> bool:
        real = real_sides(step)
        return all(abs(slope - gradient) <= _LEAST_GAP * abs(gradient) for slope in (real.left, real.right))

    @functools.cache
    def gap_over(step: float) -> float | None:
        real = real_sides(step)
        gap = real.slope - gradient
        if not abs(gap) > _LEAST_GAP * max(abs(gradient), abs(real.slope)):
            return None
        smooth = held.sides(direction, step, 0)
        shares = (real.left - smooth.left) / gap, (real.right - smooth.right) / gap
        is_on_both_sides = all(share > _LEAST_GAP for share in shares)
        return gap if is_on_both_sides and abs(smooth.slope - gradient) <= _UNEXPLAINED * abs(gap) else None

    for step in steps:
        # Shorter and longer steps are tried only while the real slope keeps differing from the gradient.
        nearer = [other for other in steps if step < other <= _USUAL_STEP or 2 * _USUAL_STEP <= other < step]
        if any(map(bears_out_the_gradient, nearer)):
            continue
        gap = gap_over(step)
        wider = gap_over(2 * step) if gap else None
        if gap and wider and 1 / _SAME_GAP < wider / gap < _SAME_GAP:
            # Past a guard that is taken only at this point, the local slope is the real one. On a staircase it isn't.
            tiny = step * 2.0**-_HALVINGS
            local = held.change(direction, -step, -step + tiny, 0) + held.change(direction, step, step + tiny, 0)
            if not abs(local / (2 * tiny) - (gradient + gap)) > _UNEXPLAINED * abs(gap):
                return
            yield _RealSlope(step, gradient + gap)


def _jumps_one_way(held: HeldLoss, direction: Direction, step: float) -> bool:
    """Whether the jumps within a `step` to each side add up to far more than they would with random signs."""
    jumps = []
    for start, end in itertools.pairwise(np.linspace(-step, step, _PARTS + 1)):
        jumps.append(held.change(direction, start, end, held.count) - held.change(direction, start, end, 0))
    return bool(abs(sum(jumps)) > _BEYOND_CHANCE * np.linalg.norm(jumps))


def _jumping_decision(held: HeldLoss, direction: Direction, step: float) -> int | None:
    """Close in on a jump of the loss, and give the position of the decision that makes it. None if there is no jump."""

    def gap(offset: float) -> float:
        return held.change(direction, 0, offset, held.count) - held.change(direction, 0, offset, 0)

    whole = gap(step)
    low, high, at_low, at_high = 0.0, step, 0.0, whole
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        at_middle = gap(middle)
        if (at_middle - at_low) * whole > (at_high - at_middle) * whole:
            high, at_high = middle, at_middle
        else:
            low, at_low = middle, at_middle
    jump = abs(at_high - at_low)

    def jumps(released: int) -> bool:
        return not abs(held.change(direction, low, high, released)) <= _NOTICED * jump

    if not jump > _LEAST_JUMP * abs(whole) or jumps(0):
        return None
    # Across so small a step only the guilty decision turns by itself. Others may follow it, but only once it has.
    return bisect.bisect_left(range(held.count), True, lo=1, key=jumps) - 1
