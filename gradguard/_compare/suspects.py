"""Ranking the lines that aren't cleared by how likely each is to be the first wrong one. This is only a guess.

Each step gets a chance of being wrong, from what it does and from how much of its value has twins. A line is the first
wrong one if it is wrong and no line before it is, so its chance falls with each open line that it depends on.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._replay.unrolled import LINK
from .._report import Frame
from .fingerprints import COPIES, Trace
from .twins import Twins

Line = tuple[str, int]  # a file and a line's number

# These can't be wrong in themselves, or only together with another step of their line.
HARMLESS = frozenset({LINK, "add_any", "broadcast_in_dim", "convert_element_type", "copy", "name", "squeeze"})
_REARRANGE = frozenset({"reshape", "transpose"})
_CAN_SCALE = frozenset({"div", "mul", "neg", "reduce_sum", "sub"})
_BEHIND = 3  # a value with a twin may still be the wrong one to use. So many cleared steps back stay suspects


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


def rank_lines(twins: Twins, among: Sequence[int] | None = None) -> list[SuspectLine]:
    """The lines of the open steps, or of the steps `among`, with the likeliest first."""
    trace, shared = twins.trace, set(twins.other.frames)
    stacks = [own_stack(trace, operation, shared) for operation in range(len(trace.operations))]
    producers, chances = trace.producers(), _Chances(twins)
    suspects = {number: chances.of(number) for number in (twins.open_steps if among is None else among)}
    behind = list(suspects) if among is None else []
    behind += [producers[slot] for slot in trace.results if twins.reach[slot] and slot in producers]
    for _ in range(_BEHIND):
        makers = {producers[slot] for number in behind for slot in trace.steps[number].ins if slot in producers}
        behind = list(makers - suspects.keys()) if among is None else []
        suspects |= {number: chances.of(number) for number in behind}

    # For each slot: the chance that no earlier line is wrong, the line that made it, and that line's chance so far.
    so_far: dict[int, tuple[float, Line | None, float]] = {}
    scores: dict[Line, dict[int, float]] = defaultdict(dict)
    reach: dict[Line, int] = defaultdict(int)
    for number in sorted(suspects):
        step = trace.steps[number]
        line = next(((frame.file, frame.line) for frame in stacks[step.operation]), None)
        before, on_line = 1.0, suspects[number]
        for clean, earlier, wrong in (so_far[slot] for slot in step.ins if slot in so_far):
            before = min(before, clean if earlier == line else clean * (1 - wrong))
            on_line = max(on_line, wrong) if earlier == line else on_line
        so_far |= dict.fromkeys(step.outs, (before, line, on_line))
        if line:
            scores[line][number] = before * suspects[number]
            for slot in step.outs:
                reach[line] |= twins.reach[slot]

    found, most = [], max((bits.bit_count() for bits in reach.values()), default=0)
    for order, (line, of_steps) in enumerate(scores.items()):
        steps = sorted(of_steps, key=lambda number: -of_steps[number])
        # One fault explains all the differing results. Of two lines that are as likely, the earlier is taken.
        chance = of_steps[steps[0]] * reach[line].bit_count() / max(most, 1) * 0.98**order
        found.append(SuspectLine(line, steps, stacks[trace.steps[steps[0]].operation], chance))
    return sorted(found, key=lambda suspect: -suspect.chance)


class _Chances:
    """The chance that a step is wrong, before it is known what came earlier."""

    def __init__(self, twins: Twins) -> None:
        self._twins, trace, other = twins, twins.trace, twins.other
        self._cleared = {step.operation for step, agreement in zip(trace.steps, twins.agreement) if agreement == 1}
        self._forward = {operation.frames for operation in trace.operations if not operation.is_backward}
        self._their_constants = {abs(x) for x in other.constants.values()} | {0.0, 1.0}
        self._their_frames = set(other.frames)

    def of(self, number: int) -> float:
        twins, trace = self._twins, self._twins.trace
        step = trace.steps[number]
        operation = trace.operations[step.operation]
        computes = any(trace.values[slot].is_new for slot in step.outs)
        is_float = any(trace.values[slot].is_float for slot in step.outs)
        constants = [abs(trace.constants[slot]) for slot in step.ins if slot in trace.constants]
        has_new_constant = not self._their_constants.issuperset(constants)

        if operation.name in HARMLESS:
            chance = 0.02
        elif operation.name in _REARRANGE:
            chance = 0.08
        elif operation.name in COPIES or operation.name == "iota":
            chance = 0.25
        else:
            chance = 0.4 if has_new_constant else 0.3
        chance *= 0.05 if twins.agreement[number] == 1 else 1 - 0.85 * twins.agreement[number]
        if twins.is_scaled[number] and not (is_float and operation.name in _CAN_SCALE):
            chance *= 0.15
        if computes and step.operation in self._cleared:  # its formula was right in another layer or iteration
            chance *= 0.4
        if operation.is_backward and operation.frames in self._forward:  # JAX has derived it from a forward step
            chance *= 0.1
        if operation.frames and trace.frames[operation.frames[0]] in self._their_frames and not has_new_constant:
            chance *= 0.3
        return chance
