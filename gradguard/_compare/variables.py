"""The edit that gives an expression another variable: the new state for the old, `receivers` for `senders`.

A jaxpr has no names, so a variable is known by the operation that makes it. In each layer or iteration, the expression
gets the value that this operation has made last.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from .._replay.unrolled import LINK, Changes, Unrolled
from .._report.evidence.compare import EditKind, TriedEdit
from .fingerprints import Trace

_NEAREST = 4  # other variables that are tried for each operand
_WINDOW = 200  # steps before the expression in which they are looked for

Variable = tuple[int, int]  # an operation, and the position among its results


def other_variables(
    trace: Trace, run: Unrolled, numbers: Sequence[int]
) -> Iterator[tuple[int, TriedEdit, Callable[[], Changes]]]:
    """For some steps of a line: the step, the edit, and a function that gives the changed steps."""
    producers, tried = trace.producers(), set()

    def expression(number: int) -> tuple[int, ...]:
        return trace.operations[trace.steps[number].operation].frames

    def variable(slot: int) -> Variable:
        if slot not in producers:
            return -1, slot
        step = trace.steps[producers[slot]]
        return step.operation, step.outs.index(slot)

    for number in numbers:
        for slot in trace.steps[number].ins:
            is_inner = slot in producers and expression(producers[slot]) == expression(number)
            if is_inner or slot in run.constants or (expression(number), variable(slot)) in tried:
                continue
            tried.add((expression(number), variable(slot)))
            others: dict[Variable, int] = {}
            for earlier in range(number - 1, max(number - _WINDOW, 0) - 1, -1):
                step = trace.steps[earlier]
                ends_expression = expression(earlier + 1) != expression(earlier) and run.steps[earlier].name != LINK
                for other in step.outs if ends_expression and expression(earlier) else ():
                    if run.types[other] == run.types[slot] and variable(other) != variable(slot):
                        others.setdefault(variable(other), step.operation)
            for other, operation in list(others.items())[:_NEAREST]:
                edit = TriedEdit(EditKind.VARIABLE, trace.stack(operation)[0])
                yield (
                    number,
                    edit,
                    functools.partial(_changes, trace, run, expression(number), variable(slot), other, variable),
                )


def _changes(
    trace: Trace,
    run: Unrolled,
    frames: tuple[int, ...],
    old: Variable,
    new: Variable,
    variable: Callable[[int], Variable],
) -> Changes:
    changes, latest = {}, None
    for number, step in enumerate(trace.steps):
        if latest is not None and trace.operations[step.operation].frames == frames:
            ins = tuple(latest if variable(i) == old and run.types[i] == run.types[latest] else i for i in step.ins)
            if ins != step.ins:
                changes[number] = run.steps[number]._replace(ins=ins)
        if step.operation == new[0] and new[1] < len(step.outs):
            latest = step.outs[new[1]]
    return changes
