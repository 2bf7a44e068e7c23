"""The steps of a watched run, run again from its journal, on the devices that they first ran on."""

import bisect
import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._calls.call import Call, Traced
from ..._calls.operation_log import LoggedOperation
from ..._delivery.deadline import begin_stage, current_deadline
from ..._jax.arrays import is_array, is_inexact
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.rewrite.local import USES_A_REF, NotReplayable, quiet_rule
from ..._jaxpr.sites import Site, all_sites, binders
from ..history.flat import Step
from ..history.journal import Entry, Past
from ..history.readings import Reading, are_alike, measure, size_of
from ..history.staged import QuietStep, flat_step
from ..history.stored import Stored, copied

State = list[Any]
Data = Sequence[Stored]

MAX_KNOWN_OPERATIONS = 4096
CLOCK_STEPS = 16  # between two looks at the time budget, each of which is a collective if there are several processes


class Stepper:
    """Takes a step once more, without repeating what it prints or logs. It lasts as long as the watch does."""

    def __init__(self, step: Step) -> None:
        self.step, self.steps, self.has_compiled_anew = step, 0, False
        self._quiet = QuietStep(step)
        self._is_silent: dict[Any, bool] = {}
        self._quiet_operations: dict[Hashable, Callable[..., Sequence[Any]] | None] = {}

    def traced(self, entry: Entry, leaves: Sequence[Any]) -> Traced:
        """The step from flat arguments to flat results, with the user's names."""
        fun = entry.program.run if entry.program else flat_step(self.step, entry.inputs.shape)
        # As an array, a number that Python has supplied gets a name, and isn't taken for one that is written down.
        is_bad_number = lambda x: entry.program and isinstance(x, float) and not math.isfinite(x)
        call = Call(fun, ([jnp.asarray(x) if is_bad_number(x) else x for x in leaves],), {})
        call.leaf_names = entry.names
        return dataclasses.replace(call.trace(), log=entry.program.log) if entry.program else call.trace_to_diagnose()

    def __call__(self, entry: Entry, leaves: Sequence[Any]) -> list[Any]:
        """The user's own executables are best, since they round as the run did, and need no compiling."""
        self.steps += 1
        if entry.program:
            return entry.program.run(leaves, self._apply_quietly)
        shape = entry.inputs.shape
        if shape not in self._is_silent:
            self._is_silent[shape] = not _with_side_effects(self.traced(entry, leaves).jaxpr)
        if self._is_silent[shape]:
            return flat_step(self.step, shape)(list(leaves))
        self.has_compiled_anew = True
        return self._quiet(shape, leaves)

    def _apply_quietly(self, operation: LoggedOperation, operands: list[Any]) -> Sequence[Any]:
        key = operation.kind, *map(jax.typeof, operands)
        if key not in self._quiet_operations:
            if len(self._quiet_operations) >= MAX_KNOWN_OPERATIONS:
                self._quiet_operations.clear()
            self._quiet_operations[key] = self._quiet_form(operation, operands)
        return (self._quiet_operations[key] or operation.apply)(*operands)

    def _quiet_form(self, operation: LoggedOperation, operands: list[Any]) -> Callable[..., Sequence[Any]] | None:
        """None for an operation that has no side effect."""
        traced = Call(operation.apply, operands, {}).trace()
        if not (sites := _with_side_effects(traced.jaxpr)):
            return None

        def quiet(*operands: Any) -> list[Any]:
            traced = Call(operation.apply, operands, {}).trace()
            return Interpreter(traced.jaxpr, quiet_rule, sealed=True)(*traced.values)

        if all(len(site.lineage) == 1 for site in sites):  # a print of its own, with nothing to compile around it
            return quiet
        self.has_compiled_anew = True
        return jax.jit(quiet)


def _with_side_effects(jaxpr: core.Jaxpr) -> list[Site]:
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in binders(jaxpr)):
        raise NotReplayable(USES_A_REF)
    return [site for site in all_sites(jaxpr) if quiet_rule(site)]


@jax.jit
def _changes(old: Sequence[Any], new: Sequence[Any]) -> jax.Array:
    def change(before: Any, after: Any) -> jax.Array:
        if not is_inexact(after):
            return size_of(after)
        return size_of(jnp.where(after == before, 0, after - before))  # an infinity that stays is no change

    return jnp.stack([*map(change, old, new), jnp.zeros((), jnp.float32)])[:-1]


class Effect(NamedTuple):
    """What one step did.

    Attributes:
        changes: For each leaf of the state, the most that an entry moved.
    """

    reading: Reading
    changes: np.ndarray
    has_failed: bool


class Rerun:
    """Steps are known by their index in the journal. A state that is passed to `step` may be donated."""

    def __init__(self, stepper: Stepper, past: Past) -> None:
        self.stepper, self.past, self.entries = stepper, past, past.entries
        self._first_steps = stepper.steps
        self._edit_sizes: dict[int, dict[int, float]] = {}

    @property
    def steps(self) -> int:
        """How many have been run, those of detours included."""
        return self.stepper.steps - self._first_steps

    def index_of(self, number: int) -> int:
        return bisect.bisect_left(self.entries, number, key=lambda entry: entry.number)

    def beginning(self, index: int) -> int:
        """The earliest step that has a bearing on this one, and that can be run again."""
        starts = [start for start in self.past.snapshots if start <= index]
        if not starts:
            raise NotReplayable("the state before it was not kept. Raise gg.configure(max_history_bytes=...)")
        return next((i for i in range(index, min(starts), -1) if self._is_another_state(i)), min(starts))

    def _is_another_state(self, index: int) -> bool:
        """Whether a step got a checkpoint or the like, and not the last step's result, copied or clipped."""
        if not self.entries[index].is_restart:
            return False
        sizes, before = self._sizes_of_edits(index), self.entries[index - 1].reading.sizes
        return not are_alike(list(sizes.values()), before[list(sizes)])

    def _sizes_of_edits(self, index: int) -> dict[int, float]:
        """NaN for those that weren't kept."""
        if index not in self._edit_sizes:
            self._edit_sizes[index] = {
                i: np.nan if leaf.is_lost else float(np.asarray(measure([leaf.get()], ()))[0])
                for i, leaf in self.entries[index].edits.items()
            }
        return self._edit_sizes[index]

    def _may_come_from_the_state(self, index: int, leaf: int) -> bool:
        """For an edit. A key doesn't, nor a sum that is reset, nor a learning rate that the step only passes on."""
        entry, size = self.entries[index], self._sizes_of_edits(index)[leaf]
        is_scalar = entry.edits[leaf].type[0] == ()
        return size != 0 and not (is_scalar and size == entry.reading.sizes[leaf])

    def detour(self, start: int) -> "Rerun":
        """The same steps, for a replay that leaves the run's course at `start`. It is this one if nothing changes.

        The caller's loop can't be run again. What it made of the later states, such as clipped parameters or a new
        target network, would bring the run's damage back, and so is left out.
        """
        own, entries, has_changed = self.entries[start], self.entries[: start + 1], False
        for index, entry in enumerate(self.entries[start + 1 :], start + 1):
            edits = {i: leaf for i, leaf in entry.edits.items() if not self._may_come_from_the_state(index, i)}
            mirrors = entry.mirrors if entry.is_like(own) else ()
            data = [own.data[i] if i in mirrors else leaf for i, leaf in enumerate(entry.data)]
            has_changed |= len(edits) < len(entry.edits) or data != entry.data
            entries.append(dataclasses.replace(entry, edits=edits, data=data))
        if not has_changed:
            return self
        other = copy.copy(self)
        other.entries = entries
        return other

    def step(self, index: int, state: State, data: Data | None = None) -> tuple[State, Any]:
        """The new state, and what `measure` gives. `data` stands in for the step's own."""
        entry = self.entries[index]
        data = entry.data if data is None else data
        if any(leaf.is_lost for leaf in data):
            raise NotReplayable("a batch was too large to keep. Raise gg.configure(max_history_bytes=...)")
        if (self.steps + 1) % CLOCK_STEPS == 0 and (deadline := current_deadline()):
            begin_stage(deadline.stage)
        results = self.stepper(entry, entry.leaves(state, [leaf.for_step() for leaf in data]))
        state = entry.outputs.new_state(results)
        # Waiting keeps the host from queueing hundreds of states, and CPUs' collectives from running out of threads.
        return state, jax.block_until_ready(measure(state, [results[i] for i in entry.outputs.losses]))

    def edited(self, index: int, state: State) -> State:
        """The state as the caller passed it to a step, given what the step before returned."""
        edits = self.entries[index].edits
        return [edits[i].for_step() if i in edits else leaf for i, leaf in enumerate(state)]

    def state_before(self, index: int) -> State:
        self.beginning(index)
        start = max(start for start in self.past.snapshots if start <= index)
        state = [leaf.for_step() for leaf in self.past.snapshots[start]]
        for i in range(start, index):
            state = self.edited(i + 1, self.step(i, state)[0])
        return state

    def states(self, start: int, end: int, state: State | None = None) -> Iterator[State]:
        """The state before each step from `start` to `end`, both included. Read each before asking for the next."""
        state = self.state_before(start) if state is None else state
        for i in range(start, end):
            yield state
            state = self.edited(i + 1, self.step(i, state)[0])
        yield state

    def reading(self, measured: Any) -> Reading:
        return Reading(np.asarray(measured), len(self.past.allowed))

    def reading_again(self, index: int) -> Reading:
        """What a replay gives for a step, to be compared with what the run gave."""
        return self.reading(self.step(index, self.state_before(index))[1])

    def attempt(self, index: int, state: State, data: Data | None = None) -> tuple[State, Effect]:
        """A step that leaves the given state whole."""
        new, measured = self.step(index, copied(state), data)
        reading = self.reading(measured)
        return new, Effect(reading, np.asarray(_changes(state, new)), bool(reading.bad(self.past.allowed)))

    def effect(self, index: int, state: State, data: Data | None = None) -> Effect:
        return self.attempt(index, state, data)[1]

    def traced(self, index: int, state: State) -> tuple[Traced, dict[int, int]]:
        """A step's program, and for each of its results that is an array, the position among its outputs."""
        entry: Entry = self.entries[index]
        traced = self.stepper.traced(entry, entry.leaves(state, [leaf.get() for leaf in entry.data]))
        results = traced.layout.result([np.int32(i) for i in range(traced.layout.size)])
        return traced, {i: int(position) for i, position in enumerate(results) if is_array(position)}
