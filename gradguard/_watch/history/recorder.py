"""Taking a watched step, and writing it into the journal."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from ..._calls.call import Call
from ..._delivery.output import WarnOnce
from ..._jax.arrays import is_inexact
from ..._jax.placement import expects_accelerator
from ..._jaxpr.finiteness import INF, NAN, worst
from ..._settings import settings
from . import flat, readings
from .feedback import Reference, Returned, reference, states_among
from .flat import Flat, Results, Step
from .journal import Entry, Journal, Past, snapshots_that_fit
from .logged import StepLogger
from .roles import Inputs, Roles, shapes_of
from .staged import HoldingStep, abstract_results
from .stored import Stored, host_bytes

LAG = 8  # the most steps between taking one and looking at it
BATCH_SHARE = 0.25  # of the memory: a larger batch isn't copied, and so can't be replayed if the step donates it


_Kept = tuple[Reference, Stored]  # a value as it was passed, and as it is kept


def _secure_if(has_room: bool, leaves: Sequence[Stored]) -> None:
    for leaf in leaves:
        if has_room:
            leaf.secure()
        else:
            leaf.keep_unless_it_may_change()


def _is_same(value: Any, earlier: Any) -> bool:
    return value is earlier or (isinstance(value, int | float) and type(value) is type(earlier) and value == earlier)


def _is_restart(state: Sequence[Any], edited: Collection[int]) -> bool:
    return bool(edited) and all(i in edited for i, leaf in enumerate(state) if is_inexact(leaf))


def _allowed(state: Sequence[Any], grades: Sequence[int]) -> list[int]:
    """A NaN in a new state may mark what isn't set yet. In all of its arrays, it is damage."""
    arrays = [grade for leaf, grade in zip(state, grades) if is_inexact(leaf) and leaf.size > 1]
    return [min(grade, INF) for grade in grades] if arrays and min(arrays) == NAN else list(grades)


class Recorder:
    """A run is a series of steps with the same names and shapes in their state. Another state begins a new one.

    Attributes:
        allowed: For each leaf of the state, how far from finite it was when the run began. That much is no fault.
        replacement: A state to use in the place of the one that the last step returned.
        holding: The form of the step that holds its state after a fault, if that is too large for snapshots.
    """

    def __init__(self, step: Step, history: int, donated: Callable[[Call], set[int]]) -> None:
        self._step, self._history, self._donated = step, history, donated
        self._roles, self._limit, self._logger = Roles(step.fun), math.inf, StepLogger()
        self.journal = Journal(history, 0, math.inf)
        self.allowed = np.zeros(0, np.int8)
        self.inputs: Inputs | None = None
        self.replacement: list[Any] | None = None
        self.holding: HoldingStep | None = None
        self.is_holding = False
        self._count = 0
        self._shapes: list[Any] = []
        self._returned = Returned()
        self._failed_names: list[str] | None = None  # of the state, if the last run was ended by a fault
        self._refills_buffers = False
        self._held: list[Any] = []
        self._data: list[_Kept] = []
        self._constants: list[_Kept] = []
        self._measure: Callable[..., Any] | None = None
        self._sends_ahead, self._placed = False, None
        self._warn_once = WarnOnce()

    def take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Flat, Inputs]:
        arguments = flat.flatten((args, kwargs))
        if not self._roles.are_guessed:
            self._limit = settings.max_history_bytes
            fits = snapshots_that_fit(sum(map(host_bytes, arguments.leaves)), self._limit)
            if self._step.is_compiled and (self._step.loss or not fits):
                results = abstract_results(self._step, arguments)  # a bad `loss=` raises here, with nothing donated
                if not fits:  # there is no room to copy everything, so the state must be told from the rest beforehand
                    self._roles.guess(arguments, shapes_of(arguments.leaves), results.returned)
        elif not self._roles.are_final:
            self._roles.confirm(arguments)
        return arguments, self._roles.inputs(arguments)

    def begins_run(self, arguments: Flat, inputs: Inputs) -> bool:
        if self.inputs is None or (inputs is not self.inputs and inputs.state_names != self.inputs.state_names):
            return True
        state = [arguments.leaves[i] for i in inputs.state]
        if not (edited := self._edited(state)):
            return False
        # A state that was let go after a NaN is held again once the caller has restored it.
        is_restored = self.holding is not None and not self.is_holding and _is_restart(state, edited)
        # Once a leaf that came in with a NaN has been put right, a NaN in it is a fault.
        is_mended = any(self.allowed[i] == NAN and worst(state[i]) != NAN for i in edited)
        return is_restored or is_mended or shapes_of(state) != self._shapes

    def _edited(self, state: Sequence[Any]) -> list[int]:
        """The leaves that aren't those which the last step returned."""
        returned = [each() for each in self._returned.references]
        if all(map(operator.is_, state, returned)):
            return []
        return [i for i, (leaf, earlier) in enumerate(zip(state, returned)) if not _is_same(leaf, earlier)]

    def has_new_arrays(self, state: Sequence[Any]) -> bool:
        """Whether the caller has changed parameters or the like since the last step, and not just reset a sum to 0."""
        edited = self._edited(state)
        return _is_restart(state, edited) or any(
            is_inexact(state[i]) and np.ndim(state[i]) and state[i].any() for i in edited
        )

    def with_replacement(self, arguments: Flat, positions: Sequence[int]) -> Flat:
        """Arguments with the state at these positions replaced, but for the leaves that the caller has changed."""
        if self.replacement is None:
            return arguments
        leaves, edited = list(arguments.leaves), self._edited([arguments.leaves[i] for i in positions])
        for k, (i, leaf) in enumerate(zip(positions, self.replacement)):
            if k not in edited:
                leaves[i] = leaf
        return arguments.shape.build(leaves, arguments.objects)

    def hand_over(self) -> None:
        """The caller now has the replacement."""
        if self.replacement is not None:
            self._note_returned(self.replacement)

    def _note_returned(self, state: list[Any]) -> None:
        self._returned.references, self.replacement = [reference(leaf) for leaf in state], None
        self._held = state if self.holding else []

    def step(self, arguments: Flat, inputs: Inputs, begins_run: bool) -> tuple[Any, Entry]:
        """The step's result, and its entry in the journal."""
        if not self._roles.are_guessed:
            return self._first_step(arguments)
        edited = [] if begins_run else self._edited([arguments.leaves[i] for i in inputs.state])
        arguments = arguments if begins_run else self.with_replacement(arguments, inputs.state)
        state = [arguments.leaves[i] for i in inputs.state]
        if begins_run:
            self._begin_run(arguments, inputs, _allowed(state, [worst(leaf) for leaf in state]))
        edits = {i: Stored(state[i]) for i in edited}
        edits_size = self._keep(list(edits.values()), always=self.journal.has_snapshots)
        values = [arguments.leaves[i] for i in inputs.data]
        inputs.mirrors.update(states_among(values))
        self._data, size = self._stored(values, self._data)
        if self.journal.is_due:
            self.begin_segment([Stored(leaf) for leaf in state])

        if self.holding and self.is_holding:
            results, measured = self.holding(inputs, arguments)
        else:
            results, measured = self._call(arguments), None
        outputs, data = self._roles.outputs(inputs, results), [leaf for _, leaf in self._data]
        entry = Entry(self._count, inputs, outputs, data, edits, _is_restart(state, edits), measured, size + edits_size)
        return self._finish(entry, arguments, results)

    def _call(self, arguments: Flat) -> Results:
        return flat.call(self._step, arguments) if self._step.is_compiled else self._logger.run(self._step, arguments)

    def _first_step(self, arguments: Flat) -> tuple[Any, Entry]:
        """It isn't known yet which arguments are state, nor which are donated. So all are kept, if they fit."""
        leaves = arguments.leaves
        stored, grades, shapes = [Stored(leaf) for leaf in leaves], [worst(leaf) for leaf in leaves], shapes_of(leaves)
        references, sizes = [reference(leaf) for leaf in leaves], [leaf.size for leaf in stored]
        _secure_if(sum(sizes) <= self._limit, stored)
        results = self._call(arguments)
        self._roles.guess(arguments, shapes, results.returned)
        inputs = self._roles.inputs(arguments)

        allowed = _allowed([leaves[i] for i in inputs.state], [grades[i] for i in inputs.state])
        self._start_journal(inputs, allowed, sum(sizes[i] for i in inputs.state))
        self._shapes = [shapes[i] for i in inputs.state]
        self.begin_segment([stored[i] for i in inputs.state])
        self._data = [(references[i], stored[i]) for i in inputs.data]
        data = [stored[i] for i in inputs.data]
        entry = Entry(self._count, inputs, self._roles.outputs(inputs, results), data, {}, is_restart=False)
        entry.size = sum(leaf.size for leaf in data)
        return self._finish(entry, arguments, results)

    def _begin_run(self, arguments: Flat, inputs: Inputs, grades: Sequence[int]) -> None:
        state = [arguments.leaves[i] for i in inputs.state]
        if inputs.state_names == self._failed_names:  # the caller may go on from the damaged state
            grades = np.minimum(grades, self.allowed).tolist()
        self._shapes, self._failed_names = shapes_of(state), None
        self._start_journal(inputs, grades, sum(map(host_bytes, state)))
        if not self.journal.has_snapshots and self._step.is_compiled:
            call = Call(self._step.fun, *arguments.tree)
            donated = {id(call.leaves[i]) for i in self._donated(call)}
            is_donating = all(id(leaf) in donated for leaf in state if isinstance(leaf, jax.Array))
            self.holding, self.is_holding = HoldingStep(self._step, self._roles, self.allowed, is_donating), True

    def _start_journal(self, inputs: Inputs, grades: Sequence[int], size: int) -> None:
        self.allowed, self.holding, self._measure, self._data = np.array(grades, np.int8), None, None, []
        self.inputs, self.replacement, self.is_holding = inputs, None, False
        if snapshots_that_fit(size, self._limit):
            self.journal = Journal(self._history, size, self._limit, first_step=self._count)
            return
        self.journal = Journal(2 * LAG, size, self._limit, first_step=self._count)
        outcome = "gets its line" if self._step.is_compiled else "isn't located, since the step isn't jitted"
        self._warn_once(
            "state",
            f"Two snapshots of this state, of {size:,} bytes each, don't fit into max_history_bytes={self._limit:,}. "
            f"So gg.watch keeps no history: a failing step {outcome}, but no earlier origin is found. "
            "Raise the limit with gg.configure.",
        )

    def begin_segment(self, state: list[Stored]) -> None:
        self.journal.begin_segment(state)
        if (steps := self.journal.shortened_to) is not None and self.journal.has_snapshots:
            self._warn_once(
                "batches",
                f"gg.watch keeps about {steps} steps and not history={self._history}, since more batches don't fit "
                f"into max_history_bytes={self._limit:,}. Raise the limit with gg.configure.",
            )

    def _stored(self, values: Sequence[Any], last_time: list[_Kept]) -> tuple[list[_Kept], int]:
        """Each value, kept safe; and the bytes that this has taken. What was passed last time is kept only once."""
        earlier = last_time if len(last_time) == len(values) else [None] * len(values)
        data, fresh = [], []
        for value, before in zip(values, earlier):
            is_same, is_numpy = before and _is_same(value, before[0]()), isinstance(value, np.ndarray)
            if before and (is_same or is_numpy) and before[1].holds(value):
                self.journal.refund(before[1].borrow(value))
                data.append(before[1])
                continue
            self._refills_buffers |= bool(is_same and is_numpy)
            if before and before[1].is_borrowed and not before[1].is_lost:
                fresh.append(before[1])  # a constant that the caller is done with
            data.append(Stored(value))
            fresh.append(data[-1])
        _secure_if(sum(leaf.size for leaf in fresh) <= BATCH_SHARE * self._limit, fresh)
        size = sum(leaf.size for leaf in fresh if not leaf.is_lost)
        return [(reference(value), leaf) for value, leaf in zip(values, data)], size

    def _keep(self, edits: list[Stored], always: bool) -> int:
        """Secure the leaves that the caller has replaced, if there is room. Gives the bytes that they take."""
        size = sum(leaf.size for leaf in edits)
        fits = always or size * LAG <= BATCH_SHARE * self._limit
        for leaf in edits:
            if fits:
                leaf.secure()
            else:
                leaf.forget()
        return size if fits else 0

    def _add_log(self, entry: Entry, arguments: Flat, results: Results) -> None:
        logged = self._logger.finish(arguments, results, entry.inputs, entry.outputs)
        self._constants, size = self._stored(logged.constants, self._constants)
        entry.data += [leaf for _, leaf in self._constants]
        entry.program, entry.passed, entry.from_last_step = logged.program, logged.passed, logged.from_last_step
        entry.size += size + logged.size

    def _finish(self, entry: Entry, arguments: Flat, results: Results) -> tuple[Any, Entry]:
        if not self._step.is_compiled:
            self._add_log(entry, arguments, results)
        leaves = results.leaves
        state, losses = entry.outputs.new_state(leaves), [leaves[i] for i in entry.outputs.losses]
        if self._measure is None:
            are_together = readings.can_be_measured_together([*state, *losses])
            self._measure = readings.measure if are_together else readings.measure_apart
            self._sends_ahead = are_together and expects_accelerator()
        if entry.measured is None:
            entry.measured = self._measure(state, losses)
        if self._sends_ahead:
            with jax.transfer_guard_device_to_host("allow"):
                entry.measured.copy_to_host_async()
        self._placed = entry.measured
        self.journal.append(entry)
        self.inputs, self._count = entry.inputs, self._count + 1
        self._note_returned(state)
        if not self._roles.are_final:
            self._roles.note(entry.inputs, results)
        elif not state:
            self._warn_once(
                "no state",
                "gg.watch found no state in this step, and checks only its loss. The step must take its state as "
                "arguments, and return it anew or change NNX objects in place.",
            )
        return results.returned.tree, entry

    def past(self, failing: Entry | None = None) -> Past:
        """The journal. A state that is being held since the `failing` step counts as a snapshot."""
        past = self.journal.past(self.allowed, self._placed, self._refills_buffers)
        if failing and self.is_holding:
            index = past.entries.index(failing)
            if not any(leaf.is_lost for entry in past.entries[index:] for leaf in entry.edits.values()):
                held = [Stored(leaf) for leaf in self.replacement or self._held]
                past.snapshots[index] = [failing.edits.get(i, leaf) for i, leaf in enumerate(held)]
        return past

    def held_step(self, entry: Entry, state: list[Any]) -> tuple[list[Any], Any]:
        """A step of the journal once more, in the form that holds its state. Gives the new state, and its reading."""
        assert self.holding is not None
        arguments = entry.inputs.shape.build(entry.inputs.joined(state, [leaf.for_step() for leaf in entry.data]))
        results, measured = self.holding(entry.inputs, arguments)
        return entry.outputs.new_state(results.leaves), measured

    def end_run(self) -> None:
        """After a fault. The next step begins a new one, from whatever state it gets."""
        self._failed_names = self.inputs.state_names if self.inputs else self._failed_names
        self.inputs, self.replacement, self._held = None, None, []
        self.journal = Journal(self._history, 0, math.inf)
