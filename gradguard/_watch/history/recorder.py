"""Takes a watched step, and adds it to the history."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._calls.call import Call
from ..._calls.wrapping import donated_leaves
from ..._delivery.output import WarnOnce
from ..._device.detect import are_together
from ..._jax.arrays import is_inexact
from ..._jax.placement import expects_accelerator
from ..._jaxpr.finiteness import INF, NAN, worst
from ..._settings import settings
from . import flat
from .fed_back import LastReturnedState, Reference, reference, states_among
from .flat import FlatTree, StepResults, UserStep
from .holding import HoldingStep
from .replicas import sketch_replicas
from .roles import InputRoles, RoleFinder, shapes_of
from .step_history import MAX_SEGMENTS, KeptSteps, StepHistory, StepRecord, snapshots_that_fit
from .stored import StoredLeaf, host_bytes, is_complex
from .summaries import measure, measure_apart
from .through_jit import abstract_results
from .unjitted import StepLogger

LAG = 8  # the most steps between taking one and checking it
MIN_COMPARISON_INTERVAL = 16  # replicas are compared as often as snapshots are taken, but no more often than this
BATCH_SHARE = 0.25  # of `max_history_bytes`; a larger batch isn't copied, so it is lost if the step donates it


_Kept = tuple[Reference, StoredLeaf]  # a value as it was passed, and as it is kept


class StepCall(NamedTuple):
    """A call of the step, taken apart.

    Attributes:
        state: The leaves of `arguments` that are state.
        edited: The positions in `state` of the leaves that aren't those which the last step returned.
    """

    arguments: FlatTree
    inputs: InputRoles
    state: list[Any]
    edited: list[int]


def _secure_if(has_room: bool, leaves: Sequence[StoredLeaf]) -> None:
    """Copy the leaves. Without room they stay borrowed, but a NumPy array is dropped, since a loader may refill it."""
    for leaf in leaves:
        if has_room:
            leaf.secure()
        elif leaf.is_borrowed and isinstance(leaf.get(), np.ndarray):
            leaf.forget()


def _is_same(value: Any, earlier: Any) -> bool:
    return value is earlier or (isinstance(value, int | float) and type(value) is type(earlier) and value == earlier)


def _is_restart(state: Sequence[Any], edited: Collection[int]) -> bool:
    """Whether the caller has replaced every floating-point leaf of the state."""
    return bool(edited) and all(i in edited for i, leaf in enumerate(state) if is_inexact(leaf))


def _allowed(state: Sequence[Any], grades: Sequence[int]) -> list[int]:
    """The worst `Finiteness` that each leaf may have without being a fault, from the `grades` of a run's first state.

    A NaN in some arrays may be a placeholder for what isn't set yet. If all have one, the state is already damaged.
    """
    arrays = [grade for leaf, grade in zip(state, grades) if is_inexact(leaf) and leaf.size > 1]
    return [min(grade, INF) for grade in grades] if arrays and min(arrays) == NAN else list(grades)


class RunRecorder:
    """Calls the step, and records its arguments and the summary of its results.

    A *run* is a series of steps whose states have the same names and shapes. Any other state begins a new run, with an
    empty history.

    Attributes:
        allowed: For each leaf of the state, its `Finiteness` when the run began. That much is no fault: a mask may hold
            `-inf` all along.
        inputs: The roles of the last step's arguments. None between runs.
        replacement: After a rewind, the state to use in the place of the one that the last step returned.
        holding: Set if the state is too large for snapshots. Steps are taken with it for as long as `is_holding`.
    """

    def __init__(self, step: UserStep, length: int, first_step: int) -> None:
        self._step, self._length = step, length
        self._roles, self._limit, self._logger = RoleFinder(step.fun), math.inf, StepLogger()
        self.history = StepHistory(length, 0, math.inf)
        self.allowed = np.zeros(0, np.int8)
        self.inputs: InputRoles | None = None
        self.replacement: list[Any] | None = None
        self.holding: HoldingStep | None = None
        self.is_holding = self.has_complex_state = False
        self._count = self._next_comparison = first_step
        self._shapes: list[Any] = []
        self._returned = LastReturnedState()
        self._failed_names: list[str] | None = None  # the state's names, if the last run was ended by a fault
        self._refills_buffers = False
        self._held: list[Any] = []  # the last state that `holding` returned
        self._data: list[_Kept] = []  # of the last step, like `_constants`
        self._constants: list[_Kept] = []
        self._measure: Callable[..., Any] | None = None
        self._sends_ahead, self._placed = False, None
        self._warn_once = WarnOnce()

    def take_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepCall:
        """Flatten a call's arguments, and say which of them are state."""
        arguments = flat.flatten((args, kwargs))
        if not self._roles.are_guessed:
            self._limit = settings.max_history_bytes
            fits = snapshots_that_fit(sum(map(host_bytes, arguments.leaves)), self._limit)
            if self._step.is_compiled and (self._step.loss or not fits):
                results = abstract_results(self._step, arguments)  # a bad `loss=` raises here, with nothing donated
                if not fits:  # `_first_step` can't copy all arguments, so the state must be known beforehand
                    self._roles.guess(arguments, shapes_of(arguments.leaves), results.returned)
        elif not self._roles.are_final:
            self._roles.confirm(arguments)
        inputs = self._roles.inputs(arguments)
        state = list(map(arguments.leaves.__getitem__, inputs.state))
        return StepCall(arguments, inputs, state, self._edited(state))

    def begins_run(self, call: StepCall) -> bool:
        _, inputs, state, edited = call
        if self.inputs is None or (inputs is not self.inputs and inputs.state_names != self.inputs.state_names):
            return True
        if not edited:
            return False
        # Holding ends when a run goes on with a NaN in its state. It starts again once the state is restored.
        is_restored = self.holding is not None and not self.is_holding and _is_restart(state, edited)
        # Once a leaf that came in with a NaN has been put right, a NaN in it is a fault.
        is_mended = any(self.allowed[i] == NAN and worst(state[i]) != NAN for i in edited)
        return is_restored or is_mended or shapes_of(state) != self._shapes

    def _edited(self, state: Sequence[Any]) -> list[int]:
        """The positions of the leaves that aren't the very ones which the last step returned."""
        returned = list(map(operator.call, self._returned.references))
        if all(map(operator.is_, state, returned)):
            return []
        return [i for i, (leaf, earlier) in enumerate(zip(state, returned)) if not _is_same(leaf, earlier)]

    def has_new_arrays(self, state: Sequence[Any]) -> bool:
        """Whether the caller has replaced parameters or the like since the last step. Zeroing a sum doesn't count."""
        edited = self._edited(state)
        arrays = (state[i] for i in edited if is_inexact(state[i]) and np.ndim(state[i]))
        return _is_restart(state, edited) or any(array.any() for array in arrays)

    def with_replacement(self, arguments: FlatTree, positions: Sequence[int]) -> FlatTree:
        """The arguments, with `replacement` for the state at these positions. Leaves that the caller changed stay."""
        if self.replacement is None:
            return arguments
        leaves, edited = list(arguments.leaves), self._edited([arguments.leaves[i] for i in positions])
        for k, (i, leaf) in enumerate(zip(positions, self.replacement)):
            if k not in edited:
                leaves[i] = leaf
        return arguments.structure.build(leaves, arguments.objects)

    def hand_over(self) -> None:
        """Note that the caller has been given the `replacement`."""
        if self.replacement is not None:
            self._note_returned(self.replacement)

    def _note_returned(self, state: list[Any]) -> None:
        self._returned.references, self.replacement = list(map(reference, state)), None
        self._held = state if self.holding else []

    def step(self, call: StepCall, begins_run: bool) -> tuple[Any, StepRecord]:
        """Take a step. Returns its result, and its record in the history."""
        arguments, inputs, state, edited = call
        if not self._roles.are_guessed:
            return self._first_step(arguments)
        if begins_run:
            self._begin_run(arguments, inputs, _allowed(state, [worst(leaf) for leaf in state]))
        elif self.replacement is not None:
            arguments = self.with_replacement(arguments, inputs.state)
            state = [arguments.leaves[i] for i in inputs.state]
        edits, edits_size = {}, 0
        if edited and not begins_run:
            edits = {i: StoredLeaf(state[i]) for i in edited}
            edits_size = self._keep_edits(edits.values())
        values = [arguments.leaves[i] for i in inputs.data]
        inputs.from_state.update(states_among(values))
        self._data, size = self._stored(values, self._data)
        if self.history.is_due:
            self._begin_segment([StoredLeaf(leaf) for leaf in state])

        if self.holding and self.is_holding:
            results, measured = self.holding(inputs, arguments)
        else:
            results, measured = self._call(arguments), None
        outputs, data = self._roles.outputs(inputs, results), [leaf for _, leaf in self._data]
        is_restart = _is_restart(state, edits)
        record = StepRecord(self._count, inputs, outputs, data, edits, is_restart, measured, size + edits_size)
        return self._finish(record, arguments, results)

    def _call(self, arguments: FlatTree) -> StepResults:
        return flat.call(self._step, arguments) if self._step.is_compiled else self._logger.run(self._step, arguments)

    def _first_step(self, arguments: FlatTree) -> tuple[Any, StepRecord]:
        """`step`, before it is known which arguments are state or are donated. So all are copied, if they fit."""
        leaves = arguments.leaves
        stored = [StoredLeaf(leaf) for leaf in leaves]
        grades, shapes = [worst(leaf) for leaf in leaves], shapes_of(leaves)
        references, sizes = [reference(leaf) for leaf in leaves], [leaf.size for leaf in stored]
        _secure_if(sum(sizes) <= self._limit, stored)
        results = self._call(arguments)
        self._roles.guess(arguments, shapes, results.returned)
        inputs = self._roles.inputs(arguments)

        state = [leaves[i] for i in inputs.state]
        allowed = _allowed(state, [grades[i] for i in inputs.state])
        self._start_history(inputs, state, allowed, sum(sizes[i] for i in inputs.state))
        self._shapes = [shapes[i] for i in inputs.state]
        self._begin_segment([stored[i] for i in inputs.state])
        self._data = [(references[i], stored[i]) for i in inputs.data]
        data = [stored[i] for i in inputs.data]
        record = StepRecord(self._count, inputs, self._roles.outputs(inputs, results), data, {}, is_restart=False)
        record.size = sum(leaf.size for leaf in data)
        return self._finish(record, arguments, results)

    def _begin_run(self, arguments: FlatTree, inputs: InputRoles, grades: Sequence[int]) -> None:
        state = [arguments.leaves[i] for i in inputs.state]
        if inputs.state_names == self._failed_names:  # the caller may go on from the damaged state
            grades = np.minimum(grades, self.allowed).tolist()
        self._shapes, self._failed_names = shapes_of(state), None
        self._start_history(inputs, state, grades, sum(map(host_bytes, state)))
        if not self.history.has_snapshots and self._step.is_compiled:
            call = Call(self._step.fun, *arguments.tree)
            donated = {id(call.leaves[i]) for i in donated_leaves(call)}
            is_donating = all(id(leaf) in donated for leaf in state if isinstance(leaf, jax.Array))
            self.holding, self.is_holding = HoldingStep(self._step, self._roles, self.allowed, is_donating), True

    def _start_history(self, inputs: InputRoles, state: Sequence[Any], grades: Sequence[int], size: int) -> None:
        self.has_complex_state = any(is_complex(getattr(leaf, "dtype", None)) for leaf in state)
        self.inputs, self.allowed = inputs, np.array(grades, np.int8)
        self.holding, self.is_holding, self.replacement = None, False, None
        self._measure, self._data, self._next_comparison = None, [], self._count
        if snapshots_that_fit(size, self._limit):
            self.history = StepHistory(self._length, size, self._limit, first_step=self._count)
            return
        self.history = StepHistory(2 * LAG, size, self._limit, first_step=self._count)
        outcome = (
            "is still traced to its line" if self._step.is_compiled else "isn't located, since the step isn't jitted"
        )
        self._warn_once(
            "state",
            f"Two snapshots of this state, of {size:,} bytes each, don't fit into max_history_bytes={self._limit:,}. "
            f"So gg.watch keeps no history: a failing step {outcome}, but no earlier origin is found. "
            "Raise the limit with gg.configure.",
        )

    def _begin_segment(self, state: list[StoredLeaf]) -> None:
        self.history.begin_segment(state)
        if (steps := self.history.shortened_to) is not None and self.history.has_snapshots:
            self._warn_once(
                "batches",
                f"gg.watch keeps about {steps} steps and not history={self._length}, since more batches don't fit "
                f"into max_history_bytes={self._limit:,}. Raise the limit with gg.configure.",
            )

    def _stored(self, values: Sequence[Any], last_time: list[_Kept]) -> tuple[list[_Kept], int]:
        """Store a step's data, and say how many bytes that took. A value that was passed last time too is shared."""
        earlier = last_time if len(last_time) == len(values) else [None] * len(values)
        data, fresh = [], []
        for value, before in zip(values, earlier):
            if before:
                passed, kept = before
                is_same, is_numpy = _is_same(value, passed()), isinstance(value, np.ndarray)
                if (is_same or is_numpy) and kept.holds(value):
                    self.history.refund(kept.borrow(value))
                    data.append(kept)
                    continue
                self._refills_buffers |= is_same and is_numpy
                if kept.is_borrowed and not kept.is_lost:
                    fresh.append(kept)  # it needed no copy while each step was passed it, but that has ended
            data.append(StoredLeaf(value))
            fresh.append(data[-1])
        size = 0
        if fresh:
            _secure_if(sum(leaf.size for leaf in fresh) <= BATCH_SHARE * self._limit, fresh)
            size = sum(leaf.size for leaf in fresh if not leaf.is_lost)
        return [(reference(value), leaf) for value, leaf in zip(values, data)], size

    def _keep_edits(self, edits: Collection[StoredLeaf]) -> int:
        """Copy the leaves that the caller has replaced, if there is room. Returns the bytes that they take."""
        size = sum(leaf.size for leaf in edits)
        fits = self.history.has_snapshots or size * LAG <= BATCH_SHARE * self._limit
        for leaf in edits:
            if fits:
                leaf.secure()
            else:
                leaf.forget()
        return size if fits else 0

    def _add_log(self, record: StepRecord, arguments: FlatTree, results: StepResults) -> None:
        logged = self._logger.finish(arguments, results, record.inputs, record.outputs)
        self._constants, size = self._stored(logged.constants, self._constants)
        record.data += [leaf for _, leaf in self._constants]
        record.program, record.passed, record.from_last_step = logged.program, logged.passed, logged.from_last_step
        record.size += size + logged.size

    def _finish(self, record: StepRecord, arguments: FlatTree, results: StepResults) -> tuple[Any, StepRecord]:
        """Measure a step's results, and add its record to the history."""
        if not self._step.is_compiled:
            self._add_log(record, arguments, results)
        leaves = results.leaves
        state, losses = record.outputs.new_state(leaves), [leaves[i] for i in record.outputs.losses]
        if self._measure is None:
            on_same_devices = are_together([x for x in [*state, *losses] if isinstance(x, jax.Array)])
            self._measure = measure if on_same_devices else measure_apart
            self._sends_ahead = on_same_devices and expects_accelerator()
        if record.measured is None:
            record.measured = self._measure(state, losses)
        if self._sends_ahead:  # so that checking the step won't have to wait for a transfer
            with jax.transfer_guard_device_to_host("allow"):
                record.measured.copy_to_host_async()
        if self._count == self._next_comparison:
            record.replicas = sketch_replicas(state)
            self._next_comparison += max(self._length // (MAX_SEGMENTS - 1), MIN_COMPARISON_INTERVAL)
        self._placed = record.measured
        self.history.append(record)
        self.inputs, self._count = record.inputs, self._count + 1
        self._note_returned(state)
        if not self._roles.are_final:
            self._roles.note(record.inputs, results)
        elif not state:
            self._warn_once(
                "no state",
                "gg.watch found no state in this step, and checks only its loss. The step must take its state as "
                "arguments, and return it anew or change NNX objects in place.",
            )
        return results.returned.tree, record

    def past(self, failing: StepRecord | None = None) -> KeptSteps:
        """The history, for a replay. A state that has been held since the `failing` step counts as a snapshot."""
        past = self.history.past(self.allowed, self._placed, self._refills_buffers)
        if failing and self.is_holding:
            index = past.records.index(failing)
            if not any(leaf.is_lost for record in past.records[index:] for leaf in record.edits.values()):
                held = [StoredLeaf(leaf) for leaf in self.replacement or self._held]
                past.snapshots[index] = [failing.edits.get(i, leaf) for i, leaf in enumerate(held)]
        return past

    def held_step(self, record: StepRecord, state: list[Any]) -> tuple[list[Any], Any]:
        """Take a recorded step again with `holding`. Returns the new state, and what `measure` gave."""
        assert self.holding is not None
        leaves = record.inputs.joined(state, [leaf.for_step() for leaf in record.data])
        results, measured = self.holding(record.inputs, record.inputs.structure.build(leaves))
        return record.outputs.new_state(results.leaves), measured

    def end_run(self) -> None:
        """Drop the history after a fault. The next step begins a new run, from whatever state it gets."""
        self._failed_names = self.inputs.state_names if self.inputs else self._failed_names
        self.inputs, self.replacement, self._held = None, None, []
        self.history = StepHistory(self._length, 0, math.inf)
