"""Ranking the lines that aren't cleared by how likely each is to be the first wrong one. This is only a guess.

Each step gets a chance of being wrong, from what it does and from how much of its value has twins. A line is the first
wrong one if it is wrong and no line before it is, so its chance falls with each open line that it depends on.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._replay.unrolled import LINK
from .._report import Frame
from .fingerprints import Trace
from .twins import Twins

Line = tuple[str, int]  # a file and a line's number

# These can't be wrong in themselves, or only together with another step of their line.
HARMLESS = frozenset({LINK, "add_any", "broadcast_in_dim", "convert_element_type", "copy", "name", "squeeze"})
_REARRANGE = frozenset({"reshape", "transpose"})
_CAN_SCALE = frozenset({"div", "mul", "neg", "reduce_sum", "sub"})
_OF_KEYS = frozenset({"random_unwrap", "random_wrap"})
_BEHIND = 3  # cleared steps before the open ones that stay suspects
_SOME = 0.15  # a smaller share of twins may be chance
_PADDED = 0.95  # with a larger share, the entries without twins may be padding
_AFTER_THE_START = 0.75  # the chance that the fault has come by the first value that is only partly right


class SuspectLine(NamedTuple):
    """A line of the source.

    Attributes:
        steps: The numbers of its steps that may be wrong, the likeliest first.
        frames: The call stack of the first of those, from this line outwards.
    """

    line: Line
    steps: list[int]
    frames: list[Frame]
    chance: float


def own_stack(trace: Trace, operation: int, shared: Collection[Frame]) -> list[Frame]:
    """An operation's call stack without the innermost frames that are `shared` with the other program.

    Where both programs call one function, it is the call that may be wrong.
    """
    stack = trace.stack(operation)
    return stack[next((i for i, frame in enumerate(stack) if frame not in shared), 0) :]


def _stacks(twins: Twins) -> list[list[Frame]]:
    shared = set(twins.other.frames)
    return [own_stack(twins.trace, operation, shared) for operation in range(len(twins.trace.operations))]


def _line(stack: Sequence[Frame]) -> Line | None:
    return (stack[0].file, stack[0].line) if stack else None


def in_order(twins: Twins, numbers: Sequence[int]) -> list[SuspectLine]:
    """The lines of some steps, in the order in which they run. Steps that only change a layout are left out."""
    stacks, found = _stacks(twins), {}
    for number in numbers:
        operation = twins.trace.steps[number].operation
        name, line = twins.trace.operations[operation].name, _line(stacks[operation])
        if line and name not in HARMLESS | _REARRANGE | _OF_KEYS:
            found.setdefault(line, SuspectLine(line, [number], stacks[operation], 0.0))
    return list(found.values())


def rank_lines(twins: Twins, among: Sequence[int] | None = None) -> list[SuspectLine]:
    """The lines of the open steps, or of the steps `among`, with the likeliest first."""
    trace, stacks = twins.trace, _stacks(twins)
    chances = _Chances(twins)
    numbers = sorted(among if among is not None else {*twins.open_steps, *_just_behind(twins)})
    lines = {number: _line(stacks[trace.steps[number].operation]) for number in numbers}
    scores: dict[Line, dict[int, float]] = defaultdict(dict)
    reach: dict[Line, int] = defaultdict(int)
    for number, chance in _chances_to_be_first(twins, lines, chances).items():
        if line := lines[number]:
            scores[line][number] = chance
            for slot in trace.steps[number].outs:
                reach[line] |= twins.reach[slot]

    found, most = [], max((bits.bit_count() for bits in reach.values()), default=0)
    ranked = {line: sorted(of_steps, key=lambda number: -of_steps[number]) for line, of_steps in scores.items()}
    for order, (line, steps) in enumerate(sorted(ranked.items(), key=lambda item: item[1][0])):
        # One fault explains all the differing results. Of two lines that are as likely, the earlier is taken.
        chance = scores[line][steps[0]] * reach[line].bit_count() / max(most, 1) * 0.98**order
        found.append(SuspectLine(line, steps, stacks[trace.steps[steps[0]].operation], chance))
    return sorted(found, key=lambda suspect: -suspect.chance)


def _just_behind(twins: Twins) -> set[int]:
    """The last cleared steps before the open ones. A value with a twin may still be the wrong one to use."""
    trace, producers = twins.trace, twins.producers
    found = {producers[slot] for slot in trace.results if twins.reach[slot] and slot in producers}
    last = {*found, *twins.open_steps}
    for _ in range(_BEHIND):
        last = {producers[slot] for number in last for slot in trace.steps[number].ins if slot in producers}
        found |= last
    return found


class _SoFar(NamedTuple):
    """Of a value: the chance that the lines before its own are right, its line, and the chance that this is wrong."""

    earlier: float
    line: Line | None
    wrong: float


def _chances_to_be_first(twins: Twins, lines: dict[int, Line | None], chances: "_Chances") -> dict[int, float]:
    trace = twins.trace
    so_far: dict[int, _SoFar] = {}
    found, of_numbers = {}, {}
    for number, line in lines.items():
        step, own = trace.steps[number], chances.of(number)
        earlier, wrong = 1.0, own
        of_numbers[number] = 1.0
        for slot in filter(so_far.__contains__, step.ins):
            operand = so_far[slot]
            right = operand.earlier if operand.line == line else operand.earlier * (1 - operand.wrong)
            earlier, wrong = min(earlier, right), max(wrong, operand.wrong * (operand.line == line))
            if trace.values[slot].is_float:
                of_numbers[number] = min(of_numbers[number], right)
        found[number] = earlier * own
        if number in chances.first_partial:  # the gap has begun, so what follows is hardly its cause
            wrong = max(wrong, _AFTER_THE_START)
        so_far |= dict.fromkeys(step.outs, _SoFar(earlier, line, wrong))

    # A label or a mask comes from no open line. But it is no likelier to be first than the numbers that it meets.
    meets: dict[int, float] = {}
    for number in reversed(lines):
        step = trace.steps[number]
        chance = of_numbers[number]
        if not any(trace.values[slot].is_new for slot in step.outs):
            later = max((meets[slot] for slot in step.outs if slot in meets), default=1.0)
            found[number] *= later / chance if later < chance else 1
            chance = min(chance, later)
        for slot in step.ins:
            meets[slot] = max(meets.get(slot, 0.0), chance)
    return found


class _Chances:
    """The chance that a step is wrong, before it is known what came earlier.

    Attributes:
        first_partial: The steps at which a value is first right in only some of its entries.
    """

    def __init__(self, twins: Twins) -> None:
        self._twins, trace, other = twins, twins.trace, twins.other
        self._last_cleared = {step.operation: i for i, step in enumerate(trace.steps) if twins.agreement[i] == 1}
        self._derived = trace.derived_operations()
        self._their_constants = {abs(x) for x in other.constants.values()} | {0.0, 1.0}
        self._their_frames = set(other.frames)
        self.first_partial: set[int] = set()
        after: set[int] = set()
        for number in twins.open_steps:
            step = trace.steps[number]
            shares = [
                twins.lookups[slot].share for slot in step.outs if trace.values[slot].is_new and twins.reach[slot]
            ]
            if after.isdisjoint(step.ins) and any(_SOME < share < _PADDED for share in shares):
                self.first_partial.add(number)
            if number in self.first_partial or not after.isdisjoint(step.ins):
                after.update(step.outs)

    def of(self, number: int) -> float:
        twins, trace = self._twins, self._twins.trace
        step, agreement = trace.steps[number], twins.agreement[number]
        operation, values = trace.operations[step.operation], [trace.values[slot] for slot in step.outs]
        is_float, computes = any(value.is_float for value in values), any(value.is_new for value in values)
        constants = [abs(trace.constants[slot]) for slot in step.ins if slot in trace.constants]
        has_new_constant = is_float and not self._their_constants.issuperset(constants)

        chance = 0.4 if has_new_constant and computes else self._by_kind(number)
        if agreement == 1:
            chance *= 0.05
        elif agreement >= _PADDED:
            chance *= 0.25
        elif agreement > _SOME and computes and number not in self.first_partial:  # its formula holds for some entries
            chance *= 0.4
        if twins.is_nearly_right[number] and any(value.size > 1 for value in values):
            chance *= 0.6 if computes and operation.name in _CAN_SCALE else 0.25
        if is_float and step.operation in self._last_cleared and number not in self.first_partial:
            # Its formula is right in another layer or iteration.
            chance *= 0.1 if self._last_cleared[step.operation] > number else 0.4 if computes else 0.8
        if step.operation in self._derived:
            chance *= 0.1
        if operation.frames and trace.frames[operation.frames[0]] in self._their_frames and not has_new_constant:
            chance *= 0.3
        return chance

    def _by_kind(self, number: int) -> float:
        trace, step = self._twins.trace, self._twins.trace.steps[number]
        name = trace.operations[step.operation].name
        if name in HARMLESS:
            return 0.02
        if name in _REARRANGE:
            # After a broadcast it repeats entries, and there are several ways to do that.
            source = trace.steps[self._twins.producers.get(step.ins[0], number)]
            is_repeat = len(source.ins) == 1 and 1 < trace.values[source.ins[0]].size < trace.values[step.ins[0]].size
            return 0.25 if is_repeat else 0.08
        return 0.3 if any(trace.values[slot].is_new for slot in step.outs) else 0.25
