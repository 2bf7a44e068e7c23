"""Small edits of a suspect line, such as `+` for `-`. One that makes the results agree confirms the line.

An edit changes an operation wherever it runs, as an edit of the source would. No edit has a number that is fitted to
the results: a factor can always be found that makes one scalar agree.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from msgspec.structs import replace

from .._diagnose.places import vmap_levels
from .._jax.arrays import is_key
from .._jax.source_files import is_random
from .._jax.tracebacks import raw_frames
from .._jaxpr.flat import substituted
from .._jaxpr.identify.functions import stack
from .._jaxpr.sites import ELEMENTWISE, PRODUCTS, bodies
from .._replay.unrolled import LINK, Changes, Step
from .._report import Frame
from .._report.evidence.compare import EditKind, TriedEdit
from .fingerprints import COPIES
from .program import DRAW
from .suspects import HARMLESS, Line, SuspectLine
from .trials import ChangedRuns
from .twins import Twins
from .variables import VariableEdits

MAX_LINES = 8
_MAX_OPERATIONS = 10  # of one line
_MAX_CONSTANTS = 4
_DEPTH = 12  # frames of JAX's own that lie between a primitive and the line that asks for it
_OTHER_OPERATORS: dict[str, dict[str, Callable[[Any, Any], Any]]] = {
    "add": {"-": operator.sub},
    "sub": {"+": operator.add},
    "mul": {"/": np.divide},
    "div": {"*": operator.mul},
    "max": {"minimum": np.minimum},
    "min": {"maximum": np.maximum},
    "lt": {"<=": operator.le, ">": operator.gt},
    "le": {"<": operator.lt, ">=": operator.ge},
    "gt": {">=": operator.ge, "<": operator.lt},
    "ge": {">": operator.gt, "<=": operator.le},
    "and": {"|": operator.or_},
    "or": {"&": operator.and_},
}
# An edit of an earlier round says more about where the fault is. A factor does the same on any line of a product.
_ROUNDS = (
    {EditKind.CONSTANT},
    set(EditKind) - {EditKind.CONSTANT, EditKind.VARIABLE, EditKind.FACTOR},
    {EditKind.FACTOR},
    {EditKind.VARIABLE},
)

Rewrite = Callable[[Step, list[Any]], Any]  # from a step and its operands to its one result


class Cure(NamedTuple):
    """An edit with which the results agree. `step` is the first that it changes, of those that aren't cleared."""

    suspect: SuspectLine
    edit: TriedEdit
    step: int
    changes: Changes


def find_cures(
    twins: Twins, runs: ChangedRuns, suspects: Sequence[SuspectLine], factors: Sequence[float]
) -> list[Cure]:
    """At most one cure for each of the first suspects, all from the earliest round of edits that has any.

    Args:
        factors: Those by which the candidate's results may be too large.
    """
    editor, variables, options = _Editor(twins, runs, factors), VariableEdits(twins, runs.run), []
    for suspect in suspects[:MAX_LINES]:
        first_steps: dict[tuple[int, Any], int] = {}
        for number in [*suspect.steps, *editor.scalings_transposed_by(suspect.steps)]:
            key = editor.kind_of(number)
            first_steps[key] = min(first_steps.get(key, number), number)
        steps = list(first_steps.values())[:_MAX_OPERATIONS]
        edits = [
            (i, edit._replace(call=call), functools.partial(editor.changes, runs_of, how))
            for i in steps
            for runs_of, call in editor.scopes_of(i)
            for edit, how in editor.edits_of(i)
        ]
        options.append([*edits, *variables.without_line(suspect), *variables.others_for(steps)])

    def cures_by(kinds: set[EditKind]) -> dict[Line, Cure]:
        cures = {}
        runs.start_over()
        for suspect, edits in zip(suspects, options):
            for number, edit, make in edits:
                if edit.kind in kinds and not runs.are_spent and runs.agree(changes := make()):
                    cures[suspect.line] = Cure(suspect, edit, number, changes)
                    break
        return cures

    cures = next(filter(None, map(cures_by, _ROUNDS)), {})
    if any(_is_a_count(cure, runs) for cure in cures.values()):
        cures |= {line: cure for line, cure in cures_by({EditKind.FACTOR}).items() if line not in cures}
    return list(cures.values())


def _is_a_count(cure: Cure, runs: ChangedRuns) -> bool:
    """Whether a cure multiplies or divides by another whole number. That may make up for a sum in place of a mean."""
    edit = cure.edit
    if edit.kind is not EditKind.CONSTANT or runs.run.steps[cure.step].name not in ("div", "mul"):
        return False
    return all(isinstance(x, float) and x.is_integer() for x in (edit.new, edit.old))


class _Editor:
    def __init__(self, twins: Twins, runs: ChangedRuns, factors: Sequence[float]) -> None:
        self._twins, self._steps, self._factors = twins, runs.run.steps, factors
        self._derived = twins.trace.derived_steps()
        self._holds_draws = not any(operation.name == DRAW for operation in twins.trace.operations)
        self._runs_of: dict[int, list[int]] = {}
        for number, step in enumerate(twins.trace.steps):
            self._runs_of.setdefault(step.operation, []).append(number)

    def kind_of(self, number: int) -> tuple[int, Any]:
        """Equal for the runs of one operation. A call such as `gelu` has several of one name, at other lines of JAX."""
        return self._twins.trace.steps[number].operation, tuple(raw_frames(self._steps[number].site.traceback))[:_DEPTH]

    def _in_other_pass(self, number: int) -> list[int]:
        """For a step that scales by a constant, which is its own transpose: the same in the other pass."""
        trace = self._twins.trace
        own, constants = trace.operations[trace.steps[number].operation], set(self._constants_of(number))
        other = replace(own, is_backward=not own.is_backward)
        if own.name not in ("mul", "div") or not any(constants) or other not in trace.operations:
            return []
        return [i for i in self._runs_of[trace.operations.index(other)] if set(self._constants_of(i)) == constants]

    def scalings_transposed_by(self, numbers: Sequence[int]) -> list[int]:
        """The forward steps of those that scale a gradient. Where a weight is zero, only the latter show a slip."""
        backward = [number for number in numbers[:_MAX_OPERATIONS] if self._steps[number].site.transposed]
        return [forward for number in backward for forward in self._in_other_pass(number)[:1]]

    def scopes_of(self, number: int) -> list[tuple[list[int], Frame | None]]:
        """The steps that an edit changes: all runs of an expression and then, if it has several callers, those of one.

        The second stands for an edit of that call, whose frame it comes with.
        """
        trace, kind = self._twins.trace, self.kind_of(number)
        own, frames = trace.operations[kind[0]], trace.stack(kind[0])
        runs = [other for other in self._runs_of[kind[0]] if self.kind_of(other) == kind]
        runs += [] if own.is_backward else self._in_other_pass(number)
        if not frames or frames[0] in self._twins.other.frames:
            return [(runs, None)]
        expression = lambda operation: (operation.name, operation.frames[:1], operation.is_backward)
        alike = [i for i, other in enumerate(trace.operations) if other != own and expression(other) == expression(own)]
        is_library = lambda entry: entry[0].co_filename != frames[0].file
        inside = lambda i: list(itertools.takewhile(is_library, self.kind_of(i)[1]))
        own_inside = inside(number)
        others = [other for i in alike for other in self._runs_of[i] if inside(other) == own_inside]
        if not others:
            return [(runs, None)]
        stacks = [trace.stack(i) for i in alike]
        is_own = lambda depth: all(stack[: depth + 1] != frames[: depth + 1] for stack in stacks)
        return [([*runs, *others], None), (runs, frames[next(filter(is_own, range(len(frames))), -1)])]

    def _constants_of(self, number: int) -> list[float | None]:
        trace = self._twins.trace
        return [trace.constants.get(slot) for slot in trace.steps[number].ins]

    def changes(self, numbers: Sequence[int], rewrite: Rewrite) -> Changes:
        def changed(step: Step) -> Step:
            aval: Any = step.site.eqn.outvars[0].aval

            def compute(operands: list[Any]) -> list[Any]:
                try:
                    with np.errstate(all="ignore"):
                        return [np.broadcast_to(np.asarray(rewrite(step, operands), aval.dtype), aval.shape)]
                except (IndexError, OverflowError, TypeError, ValueError):  # the edit doesn't fit this run's types
                    return list(step.compute(operands))

            return step._replace(compute=compute)

        return {number: changed(self._steps[number]) for number in numbers}

    def edits_of(self, number: int) -> Iterator[tuple[TriedEdit, Rewrite]]:
        step = self._steps[number]
        operands: list[Any] = [var.aval for var in step.site.eqn.invars]
        if step.name == LINK or bodies(step.site.eqn) or len(step.outs) != 1:
            return
        if any(is_key(var.aval) for var in [*step.site.eqn.invars, *step.site.eqn.outvars]):
            return
        result: Any = step.site.eqn.outvars[0].aval
        if self._holds_draws and step.name != "lt" and any(is_random(call.file) for call in stack(step.site)):
            return  # on one held number, many an edit of a sampler's own steps gives the right result by chance
        if number in self._derived:
            # JAX has derived this step, so no edit of the source could change it alone, but for a `stop_gradient`.
            if result.dtype.kind in "fc" and step.name not in COPIES and step.site.transposed:
                yield TriedEdit(EditKind.FACTOR, 0.0), lambda step, xs: 0
            return
        yield from self._constants(number, operands)
        if step.name in HARMLESS:
            return
        if step.name not in PRODUCTS:
            for i, aval in enumerate(operands):
                if (aval.shape, aval.dtype) == (result.shape, result.dtype) and self._constants_of(number)[i] is None:
                    yield TriedEdit(EditKind.DROP), lambda step, xs, i=i: xs[i]
        for symbol, function in _OTHER_OPERATORS.get(step.name, {}).items():
            yield TriedEdit(EditKind.OPERATOR, symbol), lambda step, xs, f=function: f(*map(np.asarray, xs))
        if step.name in ("sub", "div", "select_n"):
            yield TriedEdit(EditKind.ORDER), lambda step, xs: step.compute([*xs[:-2], xs[-1], xs[-2]])[0]
        yield from _other_axes(step, operands, result)
        for i, which in enumerate(("first", "second") if step.name in PRODUCTS | {"mul", "div"} else ()):
            if operands[i].dtype.kind == "c":
                yield TriedEdit(EditKind.CONJUGATE, which), functools.partial(_with_conjugate, i)
        if result.dtype.kind in "iu" and step.name not in COPIES:
            for shift in (1, -1):
                yield TriedEdit(EditKind.SHIFT, shift), lambda step, xs, by=shift: np.asarray(step.compute(xs)[0]) + by
        if result.dtype.kind in "fc" and step.name not in COPIES:
            if any(vmap_levels(step.site)) and result.shape and step.name in ("reduce_sum", "dot_general"):
                yield TriedEdit(EditKind.OVER_SHARDS), lambda step, xs: np.sum(step.compute(xs)[0], 0, keepdims=True)
            for factor in self._factors_for(number):
                yield (
                    TriedEdit(EditKind.FACTOR, factor),
                    lambda step, xs, by=factor: by * np.asarray(step.compute(xs)[0]),
                )

    def _constants(self, number: int, operands: Sequence[Any]) -> Iterator[tuple[TriedEdit, Rewrite]]:
        """The reference's constants in place of the step's: first those that the candidate lacks, then the nearest."""
        trace = self._twins.trace
        own = set(trace.constants.values())
        for i, old in enumerate(self._constants_of(number)):
            dtype = operands[i].dtype
            if old is None or dtype.kind not in "if":
                continue
            others = {
                x for x in self._twins.other.constants.values() if x != old and (dtype.kind == "f" or x.is_integer())
            }
            others = {x for x in others if dtype.kind == "f" or abs(x) <= np.iinfo(dtype).max}
            distance = lambda x, old=old: (x in own, abs(math.log(abs(x) + 1e-300) - math.log(abs(old) + 1e-300)))
            for new in sorted(others, key=distance)[:_MAX_CONSTANTS]:
                yield TriedEdit(EditKind.CONSTANT, new, old), functools.partial(_with_constant, i, old, new)

    def _factors_for(self, number: int) -> list[float]:
        """Factors to multiply a step's result by."""
        twins, step = self._twins, self._steps[number]
        seen = [twins.lookups[slot].factor for slot in step.outs if slot in twins.lookups]
        factors = [1 / factor for factor in [*seen, *self._factors] if factor]
        if step.name in ("mul", "div", "neg"):
            factors += [2.0, 0.5, -1.0]
        return list({f"{factor:.9g}": factor for factor in factors}.values())


def _with_constant(position: int, old: float, new: float, step: Step, operands: list[Any]) -> Any:
    if step.site.transposed and step.name == "mul" and np.ndim(operands[position]):
        position = 1 - position  # transposing may exchange the factors
    if np.ndim(operands[position]) == 0 and operands[position] == old:
        operands = substituted(operands, [position], [np.asarray(new, operands[position].dtype)])
    return step.compute(operands)[0]


def _with_conjugate(position: int, step: Step, operands: list[Any]) -> Any:
    return step.compute(substituted(operands, [position], [np.conj(operands[position])]))[0]


def _other_axes(step: Step, operands: Sequence[Any], result: Any) -> Iterator[tuple[TriedEdit, Rewrite]]:
    """Two axes of an operand exchanged, where that changes no shape: the slips that a square array lets through."""
    if step.name not in ELEMENTWISE and not step.name.startswith(("reduce_", "dot_", "cum")):
        return
    for i, aval in enumerate(operands):
        lengths = result.shape if step.name in ELEMENTWISE else aval.shape
        for a, b in itertools.combinations(range(aval.ndim), 2):
            if lengths[a] == lengths[b] > 1 and max(aval.shape[a], aval.shape[b]) > 1:

                def rewrite(step: Step, xs: list[Any], i: int = i, axes: tuple[int, int] = (a, b)) -> Any:
                    xs = [*xs[:i], np.swapaxes(xs[i], *axes), *xs[i + 1 :]]
                    if step.name in ELEMENTWISE:
                        xs = list(np.broadcast_arrays(*jax.device_get(xs)))
                    return step.compute(xs)[0]

                yield TriedEdit(EditKind.AXIS), rewrite
