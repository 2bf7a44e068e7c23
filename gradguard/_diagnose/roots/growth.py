"""How a value came to be so large that it overflowed.

From the operation that overflowed, go back to its largest operand, again and again. Where that is a loop's state, read
its size at earlier iterations. Where the same line comes by many times, as in unrolled layers, read it at each.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.identify.functions import library_calls
from ..._jaxpr.sites import CONTROL, LOOPS, MOVES, Site
from ..._report.evidence.roots import Growth, Pace, Size
from ..places import place_of
from .scopes import Carry, Operand, Scope

MAX_SAMPLES = 64  # of a loop's iterations. Each winds the loop once
MIN_GROWTH = 30.0  # healthy values vary by less than this, and in float16 an overflow needs little more
MIN_REPEATS = 3  # with fewer sizes, growth can't be told from a jump
JUMP_SHARE = 0.8  # of all growth, in orders of magnitude, at one step. Repeated squaring has 0.5 at its last
LEVEL = 2.0  # sizes within this factor count as the same
# Growth is steady unless one half of it has this many times the other's orders of magnitude.
UNEVEN = 3.0
MODEST = 1e3  # a weight or a constant up to this is a factor of the growth, and not the thing that grows


class _Made(NamedTuple):
    site: Site
    iterations: tuple[int, ...]
    size: float
    operand_size: float


def growth_before(scope: Scope, node: Node) -> Growth | None:
    """The greatest growth on the way to an operation, if there is any to speak of."""
    way = _Way()
    position = way.largest_operand(scope, node)
    while position:
        check_deadline()
        position = way.back(*position)
    found = [growth for growth in (*way.in_loops, _over_repeats(way.made)) if growth]
    # A jump that is found in one operation has a line, and so is preferred to the same one in a loop's state.
    jump = _in_one_operation(way.made)
    greatest = max(found, key=_orders, default=None)
    if jump and (greatest is None or _orders(jump) >= JUMP_SHARE * _orders(greatest)):
        return jump
    return greatest


def _orders(growth: Growth) -> float:
    return math.log10(growth.last.size) - math.log10(growth.first.size)


def _size(array: np.ndarray) -> float:
    """That of the largest finite entry."""
    sizes = np.abs(array)
    largest = float(sizes.max(initial=0))
    return largest if math.isfinite(largest) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


class _Way:
    """What was measured on the way back, the latest first."""

    def __init__(self) -> None:
        self.made: list[_Made] = []
        self.in_loops: list[Growth | None] = []

    def largest_operand(self, scope: Scope, node: Node) -> tuple[Scope, int] | None:
        def rank(slot: int) -> tuple[bool, float]:
            size, maker = _size(scope.array(slot)), scope.graph.origin(slot, MOVES)
            is_given = maker is None and not isinstance(scope.source(slot), Carry)
            return size > MODEST or not is_given, size

        slots = [slot for slot in node.ins if is_inexact(scope.graph.avals[slot])]
        if len(slots) > 1:
            return scope, max(slots, key=rank)
        return (scope, slots[0]) if slots else None

    def back(self, scope: Scope, slot: int) -> tuple[Scope, int] | None:
        node = scope.maker(slot)
        if node is None:
            return self._out_of_body(scope, slot)
        if node.name not in CONTROL:
            operand = self.largest_operand(scope, node)
            if operand and node.name not in MOVES:
                sizes = _size(scope.array(slot)), _size(scope.array(operand[1]))
                self.made.append(_Made(node.site, scope.iterations, *sizes))
            return operand

        result, step = node.outs.index(slot), 0
        if node.name in LOOPS:
            if result < scope.loop(node).carried:
                return self._through_state(scope, node, result, scope.length(node))
            sizes = [_size(row) for row in scope.array(slot)]
            if not sizes:
                return None
            step = scope.loop(node).index(int(np.argmax(sizes)))
        body = scope.enter(node, step)
        return body, body.graph.outputs[result]

    def _out_of_body(self, scope: Scope, slot: int) -> tuple[Scope, int] | None:
        parent, holder, source = scope.parent, scope.holder, scope.source(slot)
        if parent and holder and isinstance(source, Carry):
            return self._through_state(parent, holder, source.position, scope.step)
        if not (parent and holder and isinstance(source, Operand)):
            return None
        if source.row is not None and scope.step:
            rows, loop = parent.array(source.slot), parent.loop(holder)
            earlier = _size(rows[loop.index(np.arange(scope.step))])
            now = Size(_size(rows[source.row]), source.row)
            if 0 < earlier < now.size / MIN_GROWTH:
                first, place = Size(earlier, loop.index(scope.step - 1)), place_of(holder.site)
                self.in_loops.append(Growth(pace=Pace.INPUT_JUMPS, place=place, first=first, last=now))
        return parent, source.slot

    def _through_state(self, scope: Scope, node: Node, position: int, steps: int) -> tuple[Scope, int]:
        self.in_loops.append(_over_iterations(scope, node, position, steps))
        return scope, scope.first_carry(node, position)


def _over_iterations(scope: Scope, node: Node, position: int, steps: int) -> Growth | None:
    sizes: dict[int, float] = {}

    def size_after(step: int) -> float:
        if step not in sizes:
            check_deadline()
            sizes[step] = _size(scope.carry(node, position, step + 1))
        return sizes[step]

    if steps < 2:
        return None
    for step in np.linspace(steps - 1, 0, min(steps, MAX_SAMPLES)):  # a loop winds back quicker than forth
        size_after(round(step))
    start = _start_of_growth(sizes)
    if start is None:
        return None
    # If one step makes most of the growth, it is the one that passes halfway. Bisect for that.
    before, after, halfway = start, steps - 1, math.sqrt(sizes[start]) * math.sqrt(sizes[steps - 1])
    while after - before > 1:
        middle = (before + after) // 2
        before, after = (middle, after) if size_after(middle) < halfway else (before, middle)

    pace, first, last = _pace(sizes, start)
    index = scope.loop(node).index
    return Growth(
        pace=pace,
        place=place_of(node.site),
        first=Size(sizes[first], index(first)),
        last=Size(sizes[last], index(last)),
        is_gradient=node.site.transposed,
    )


def _start_of_growth(sizes: dict[int, float]) -> int | None:
    """The last step at which a value was about as small as it ever was, if it has grown much since."""
    least = min((size for size in sizes.values() if size), default=math.inf)
    if sizes[max(sizes)] < MIN_GROWTH * least:
        return None
    return max(step for step, size in sizes.items() if 0 < size < LEVEL * least)


def _pace(sizes: dict[int, float], start: int) -> tuple[Pace, int, int]:
    """How a value grew from `start` on, and between which steps."""
    logs = {step: math.log(sizes[step]) for step in sorted(sizes) if step >= start and sizes[step]}
    end = max(logs)
    for before, after in itertools.pairwise(logs):
        if after == before + 1 and logs[after] - logs[before] >= JUMP_SHARE * (logs[end] - logs[start]):
            return Pace.JUMPS, before, after
    halfway = float(np.interp((start + end) / 2, list(logs), list(logs.values())))
    early, late = halfway - logs[start], logs[end] - halfway
    if early > UNEVEN * late:
        return Pace.SLOWS, start, end
    return (Pace.QUICKENS if late > UNEVEN * early else Pace.STEADY), start, end


def _over_repeats(made: Sequence[_Made]) -> Growth | None:
    """The growth from one run of an expression to the next."""
    visits: dict[object, list[_Made]] = defaultdict(list)
    for each in reversed(made):
        if each.site.frames:
            # One call of the user's can hold the same primitive several times, but at different places inside it.
            place_inside = tuple(library_calls(each.site)), each.site.path[-1] if each.site.in_array_function else None
            visits[each.site.frames[0], each.site.name, each.site.transposed, place_inside].append(each)

    found = []
    for repeats in visits.values():
        sizes = {i: each.size for i, each in enumerate(repeats)}
        if len(repeats) >= MIN_REPEATS and (start := _start_of_growth(sizes)) is not None:
            pace, first, last = _pace(sizes, start)
            site = repeats[last].site
            growth = Growth(
                pace=pace,
                place=place_of(site),
                first=Size(sizes[first], first),
                last=Size(sizes[last], last),
                is_gradient=site.transposed,
                is_unrolled=True,
            )
            found.append(growth)
    return max(found, key=_orders, default=None)


def _in_one_operation(made: Sequence[_Made]) -> Growth | None:
    """An operation that gave nearly all the size that arrived at the overflow."""
    if not made or not made[0].size > MODEST:
        return None
    for each in made:
        if each.site.frames and each.size / max(each.operand_size, 1) >= made[0].size ** JUMP_SHARE:
            return Growth(
                pace=Pace.OPERATION_JUMPS,
                place=place_of(each.site, iterations=each.iterations),
                first=Size(each.operand_size or 1.0, 0),
                last=Size(each.size, 1),
                is_gradient=each.site.transposed,
            )
    return None
