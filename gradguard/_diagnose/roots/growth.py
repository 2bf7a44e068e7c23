"""How a value came to be so large that it overflowed.

From the operation that overflowed, go back to its largest operand, again and again. If that is a loop's carry, read its
size at earlier iterations. If the same line is passed many times, as in unrolled layers, read its size at each. A
value's size is that of its largest finite entry.
"""

import bisect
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
from ..._ops import Trait, is_inside
from ..._report.evidence.roots import Growth, GrowthPace, SizeAtStep
from ..places import place_of
from ..values.scope import Scope

MAX_SAMPLES = 64  # iterations at which a carry is read. Each runs a part of the loop again
MIN_GROWTH = 30.0  # healthy values vary by less than this, and in float16 an overflow needs little more
MIN_REPEATS = 3  # with fewer sizes, growth can't be told from a jump
# A step is a jump if it has this share of all growth, in orders of magnitude. Repeated squaring has 0.5 at its last.
JUMP_SHARE = 0.8
LEVEL = 2.0  # sizes within this factor count as the same
# Growth is steady unless one half of it has this many times the other's orders of magnitude.
UNEVEN = 3.0
MODEST = 1e3  # a weight or a constant up to this is a factor of the growth, and not the thing that grows


class _OperationSizes(NamedTuple):
    """The size of an operation's result, and of its largest operand."""

    site: Site
    iterations: tuple[int, ...]
    size: float
    operand_size: float


def growth_before(scope: Scope, node: Node) -> Growth | None:
    """The greatest growth on the way to an operation, if there is any to speak of."""
    path = _LargestOperandPath()
    position = path.largest_operand(scope, node)
    while position:
        check_deadline()
        position = path.back(*position)
    found = [growth for growth in (*path.in_loops, _over_repeats(path.made)) if growth]
    # A jump that is found in one operation has a line, and so is preferred to the same one in a loop's carry.
    jump = _in_one_operation(path.made)
    greatest = max(found, key=_orders, default=None)
    if jump and (greatest is None or _orders(jump) >= JUMP_SHARE * _orders(greatest)):
        return jump
    return greatest


def _orders(growth: Growth) -> float:
    """By how many orders of magnitude a value grew."""
    return math.log10(growth.last.size) - math.log10(growth.first.size)


def _size(array: np.ndarray) -> float:
    sizes = np.abs(array)
    largest = float(sizes.max(initial=0))
    return largest if math.isfinite(largest) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


class _LargestOperandPath:
    """Goes back through the largest operands, one value at a time.

    Attributes:
        made: The operations that it has passed, the latest first.
        in_loops: For each loop that it has passed, the growth there, if any.
    """

    def __init__(self) -> None:
        self.made: list[_OperationSizes] = []
        self.in_loops: list[Growth | None] = []

    def largest_operand(self, scope: Scope, node: Node) -> tuple[Scope, int] | None:
        def rank(slot: int) -> tuple[bool, float]:
            size, source = _size(scope.array(slot)), scope.source(slot)
            is_carried = source is not None and source.carry is not None
            is_given = scope.graph.origin(slot, MOVES) is None and not is_carried
            return size > MODEST or not is_given, size

        slots = [slot for slot in node.ins if is_inexact(scope.graph.avals[slot])]
        if len(slots) > 1:
            return scope, max(slots, key=rank)
        return (scope, slots[0]) if slots else None

    def back(self, scope: Scope, slot: int) -> tuple[Scope, int] | None:
        """The value to look at after this one, or None at an input or a constant."""
        node = scope.maker(slot)
        if node is None:
            return self._out_of_body(scope, slot)
        if node.name not in CONTROL:
            operand = self.largest_operand(scope, node)
            if operand and node.name not in MOVES:
                sizes = _size(scope.array(slot)), _size(scope.array(operand[1]))
                self.made.append(_OperationSizes(node.site, scope.iterations, *sizes))
            return operand

        result, step = node.outs.index(slot), 0
        if node.name in LOOPS:
            if result < scope.loop(node).carried:
                return self._through_carry(scope, node, result, scope.length(node))
            sizes = [_size(row) for row in scope.array(slot)]
            if not sizes:
                return None
            step = scope.loop(node).index(int(np.argmax(sizes)))
        body = scope.enter(node, step)
        return body, body.graph.outputs[result]

    def _out_of_body(self, scope: Scope, slot: int) -> tuple[Scope, int] | None:
        source = scope.source(slot)
        if source is None:
            return None
        if source.carry is not None:
            return self._through_carry(source.scope, source.node, source.carry, scope.step)
        if source.row is not None and scope.step:  # is this slice of a scanned input far larger than the earlier ones?
            rows, loop = source.scope.array(source.slot), source.scope.loop(source.node)
            earlier = _size(rows[loop.index(np.arange(scope.step))])
            now = SizeAtStep(_size(rows[source.row]), source.row)
            if 0 < earlier < now.size / MIN_GROWTH:
                first, place = SizeAtStep(earlier, loop.index(scope.step - 1)), place_of(source.node.site)
                self.in_loops.append(Growth(pace=GrowthPace.INPUT_JUMPS, place=place, first=first, last=now))
        return source.scope, source.slot

    def _through_carry(self, scope: Scope, node: Node, position: int, steps: int) -> tuple[Scope, int]:
        self.in_loops.append(_over_iterations(scope, node, position, steps))
        return scope, scope.first_carry(node, position)


def _over_iterations(scope: Scope, node: Node, position: int, steps: int) -> Growth | None:
    """The growth of one array of a loop's carry over its first `steps` iterations."""
    sizes: dict[int, float] = {}

    def size_after(step: int) -> float:
        if step not in sizes:
            check_deadline()
            sizes[step] = _size(scope.carry(node, position, step + 1))
        return sizes[step]

    if steps < 2:
        return None
    for step in np.linspace(steps - 1, 0, min(steps, MAX_SAMPLES)):  # `Loop.at` is quickest with falling steps
        size_after(round(step))
    start = _start_of_growth(sizes)
    if start is None:
        return None
    # If one step makes most of the growth, it is the one that passes the geometric mean. The bisection is run only so
    # that `sizes` gets the steps on both sides of that one.
    halfway = math.sqrt(sizes[start]) * math.sqrt(sizes[steps - 1])
    bisect.bisect_left(range(steps - 1), halfway, lo=start + 1, key=size_after)

    pace, first, last = _pace(sizes, start)
    index = scope.loop(node).index
    return Growth(
        pace=pace,
        place=place_of(node.site),
        first=SizeAtStep(sizes[first], index(first)),
        last=SizeAtStep(sizes[last], index(last)),
        is_gradient=node.site.transposed and not is_inside(node.site, Trait.SOLVES_BACKWARD),
    )


def _start_of_growth(sizes: dict[int, float]) -> int | None:
    """The last step at which a value was about as small as it ever was, if it has grown much since."""
    least = min((size for size in sizes.values() if size), default=math.inf)
    if sizes[max(sizes)] < MIN_GROWTH * least:
        return None
    return max(step for step, size in sizes.items() if 0 < size < LEVEL * least)


def _pace(sizes: dict[int, float], start: int) -> tuple[GrowthPace, int, int]:
    """How a value grew from `start` on, and between which steps."""
    logs = {step: math.log(sizes[step]) for step in sorted(sizes) if step >= start and sizes[step]}
    end = max(logs)
    for before, after in itertools.pairwise(logs):
        if after == before + 1 and logs[after] - logs[before] >= JUMP_SHARE * (logs[end] - logs[start]):
            return GrowthPace.JUMPS, before, after
    halfway = float(np.interp((start + end) / 2, list(logs), list(logs.values())))
    early, late = halfway - logs[start], logs[end] - halfway
    if early > UNEVEN * late:
        return GrowthPace.SLOWS, start, end
    return (GrowthPace.QUICKENS if late > UNEVEN * early else GrowthPace.STEADY), start, end


def _over_repeats(made: Sequence[_OperationSizes]) -> Growth | None:
    """The greatest growth from one run of an expression to the next, as in a Python loop over layers."""
    visits: dict[object, list[_OperationSizes]] = defaultdict(list)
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
                first=SizeAtStep(sizes[first], first),
                last=SizeAtStep(sizes[last], last),
                is_gradient=site.transposed,
                is_unrolled=True,
            )
            found.append(growth)
    return max(found, key=_orders, default=None)


def _in_one_operation(made: Sequence[_OperationSizes]) -> Growth | None:
    """The growth in a single operation, if one made nearly all of the size that arrived at the overflow."""
    if not made or not made[0].size > MODEST:
        return None
    for each in made:
        if each.site.frames and each.size / max(each.operand_size, 1) >= made[0].size ** JUMP_SHARE:
            return Growth(
                pace=GrowthPace.OPERATION_JUMPS,
                place=place_of(each.site, iterations=each.iterations),
                first=SizeAtStep(each.operand_size or 1.0, 0),
                last=SizeAtStep(each.size, 1),
                is_gradient=each.site.transposed,
            )
    return None
