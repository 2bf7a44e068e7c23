"""Edits that pass other values around: the new state for the old, `receivers` for `senders`, or a line left out.

A jaxpr has no names, so a variable is known by the operation that makes it. In each layer or iteration, an expression
gets the value that this operation has made last.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from .._replay.unrolled import LINK, Changes, Step, Unrolled
from .._report.evidence.compare import EditKind, TriedEdit
from .suspects import SuspectLine
from .twins import Twins

_NEAREST = 4  # other variables that are tried for each operand
_WINDOW = 200  # steps before the expression in which they are looked for

Variable = tuple[int, int]  # an operation, and the position among its results; or -1, and the slot of an input
Option = tuple[int, TriedEdit, Callable[[], Changes]]  # the number of a step, its edit, and all changed steps


class VariableEdits:
    def __init__(self, twins: Twins, run: Unrolled) -> None:
        self._trace, self._run, self._producers = twins.trace, run, twins.producers

    def _expression(self, number: int) -> tuple[int, ...]:
        return self._trace.operations[self._trace.steps[number].operation].frames

    def _variable(self, slot: int) -> Variable:
        if slot not in self._producers:
            return -1, slot
        step = self._trace.steps[self._producers[slot]]
        return step.operation, step.outs.index(slot)

    def without_line(self, suspect: SuspectLine) -> Iterator[Option]:
        """For a line such as `y = f(y)`: its last step gives what the line started from."""
        trace, types = self._trace, self._run.types
        on_line = lambda i: any(
            (frame.file, frame.line) == suspect.line for frame in trace.stack(trace.steps[i].operation)
        )
        first = last = suspect.steps[0]
        while first and suspect.steps[0] - first < _WINDOW and on_line(first - 1):
            first -= 1
        while last + 1 < len(trace.steps) and last - first < _WINDOW and on_line(last + 1):
            last += 1
        made = {slot for step in trace.steps[first : last + 1] for slot in step.outs}
        read = dict.fromkeys(slot for step in trace.steps[first : last + 1] for slot in step.ins if slot not in made)
        # Under differentiation, the line ends with values that only the backward pass needs.
        later = {slot for step in trace.steps[last + 1 : last + _WINDOW] for slot in step.ins} | set(trace.results)
        ends = [i for i in range(last, first, -1) if len(trace.steps[i].outs) == 1 and trace.steps[i].outs[0] in later]
        for end in ends[:_NEAREST]:
            for slot in read:
                if types[slot] == types[trace.steps[end].outs[0]] and slot not in self._run.constants:
                    copy = functools.partial(self._copied, trace.steps[end].operation)
                    yield end, TriedEdit(EditKind.LINE), functools.partial(self._changes, self._variable(slot), copy)

    def _copied(self, operation: int, number: int, latest: int) -> Step | None:
        step = self._run.steps[number]
        fits = (
            self._trace.steps[number].operation == operation
            and self._run.types[step.outs[0]] == self._run.types[latest]
        )
        return step._replace(ins=(latest,), compute=list) if fits else None

    def others_for(self, numbers: Sequence[int]) -> Iterator[Option]:
        """For each operand that some steps get from outside their expression, the nearest other values of its type."""
        tried = set()
        for number in numbers:
            expression = self._expression(number)
            for slot in self._trace.steps[number].ins:
                is_inner = slot in self._producers and self._expression(self._producers[slot]) == expression
                if is_inner or slot in self._run.constants or (expression, self._variable(slot)) in tried:
                    continue
                tried.add((expression, self._variable(slot)))
                rewire = functools.partial(self._rewired, expression, self._variable(slot))
                for other in self._nearest(number, slot):
                    edit = TriedEdit(EditKind.VARIABLE, self._trace.stack(other[0])[0])
                    yield number, edit, functools.partial(self._changes, other, rewire)

    def _nearest(self, number: int, slot: int) -> list[Variable]:
        found = []
        for earlier in reversed(range(max(number - _WINDOW, 0), number)):
            step, expression = self._run.steps[earlier], self._expression(earlier)
            if expression and expression != self._expression(earlier + 1) and step.name != LINK:
                found += [
                    self._variable(other) for other in step.outs if self._run.types[other] == self._run.types[slot]
                ]
        return [other for other in dict.fromkeys(found) if other != self._variable(slot)][:_NEAREST]

    def _rewired(self, expression: tuple[int, ...], old: Variable, number: int, latest: int) -> Step | None:
        step, types = self._run.steps[number], self._run.types
        if self._expression(number) != expression:
            return None
        ins = tuple(latest if self._variable(i) == old and types[i] == types[latest] else i for i in step.ins)
        return step._replace(ins=ins) if ins != step.ins else None

    def _changes(self, variable: Variable, change: Callable[[int, int], Step | None]) -> Changes:
        """The steps that `change` gives, from the number of each and the slot that the variable has by then."""
        operation, position = variable
        changes, latest = {}, position if operation < 0 else None
        for number, step in enumerate(self._trace.steps):
            if latest is not None and (changed := change(number, latest)):
                changes[number] = changed
            if step.operation == operation and position < len(step.outs):
                latest = step.outs[position]
        return changes
