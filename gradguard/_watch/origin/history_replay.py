"""Runs the recorded steps of a watched run again, on the devices that they first ran on."""

import bisect
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ..._calls.call import TracedCall
from ..._delivery.deadline import begin_stage, current_deadline
from ..._jax.arrays import is_array, is_inexact
from ..._jaxpr.rewrite.side_effects import NotReplayable
from ..history.step_history import KeptSteps
from ..history.stored import StoredLeaf, copied
from ..history.summaries import StepSummary, are_alike, measure, size_of
from .step_runner import StepRunner

State = list[Any]
Data = Sequence[StoredLeaf]

CLOCK_STEPS = 16  # steps between two checks of the time budget; with several processes, each is a collective


@jax.jit
def _changes(old: Sequence[Any], new: Sequence[Any]) -> jax.Array:
    def change(before: Any, after: Any) -> jax.Array:
        if not is_inexact(after):
            return size_of(after)
        return size_of(jnp.where(after == before, 0, after - before))  # an infinity that stays is no change

    return jnp.stack([*map(change, old, new), jnp.zeros((), jnp.float32)])[:-1]


class StepEffect(NamedTuple):
    """What one step did.

    Attributes:
        changes: For each leaf of the state, the most that an entry moved.
    """

    summary: StepSummary
    changes: np.ndarray
    has_failed: bool


class HistoryReplay:
    """The recorded steps, which can be run again on any state, and with other data.

    A step's `index` is its position in `records`, and its `number` counts the calls of the watched function.
    """

    def __init__(self, runner: StepRunner, past: KeptSteps) -> None:
        self.runner, self.past, self.records = runner, past, past.records
        self._first_steps = runner.steps
        self._edit_sizes: dict[int, dict[int, float]] = {}

    @property
    def steps(self) -> int:
        """How many steps have been run since this was made, those of diverged replays included."""
        return self.runner.steps - self._first_steps

    def index_of(self, number: int) -> int:
        return bisect.bisect_left(self.records, number, key=lambda record: record.number)

    def beginning(self, index: int) -> int:
        """The earliest step that can be replayed and that leads up to this one, with no checkpoint restored between."""
        self.snapshot_before(index)  # raises if there is none
        oldest = min(self.past.snapshots)
        return next((i for i in range(index, oldest, -1) if self._is_another_state(i)), oldest)

    def incoming_state(self, index: int) -> tuple[int, list[StoredLeaf]] | None:
        """The state that the run up to this step began with, or was last restored to, and the number of its step."""
        start = self.beginning(index)
        number = self.records[start].number
        if start > min(self.past.snapshots) or number == self.past.first_step:
            return number, [StoredLeaf(leaf) for leaf in self.state_before(start)]
        return None if self.past.first_state is None else (self.past.first_step, self.past.first_state)

    def snapshot_before(self, index: int) -> int:
        """The latest step, up to this one, whose incoming state was saved."""
        starts = [start for start in self.past.snapshots if start <= index]
        if not starts:
            raise NotReplayable("the state before it was not kept. Raise gg.configure(max_history_bytes=...)")
        return max(starts)

    def _is_another_state(self, index: int) -> bool:
        """Whether a step got a checkpoint or the like, and not the last step's result, copied or clipped."""
        if not self.records[index].is_restart:
            return False
        sizes, before = self._sizes_of_edits(index), self.records[index - 1].summary.sizes
        return not are_alike(list(sizes.values()), before[list(sizes)])

    def _sizes_of_edits(self, index: int) -> dict[int, float]:
        """The largest magnitude in each leaf that the caller replaced before a step.

        NaN for those that weren't kept.
        """
        if index not in self._edit_sizes:
            self._edit_sizes[index] = {
                i: np.nan if leaf.is_lost else float(np.asarray(measure([leaf.get()], ()))[0])
                for i, leaf in self.records[index].edits.items()
            }
        return self._edit_sizes[index]

    def _may_come_from_the_state(self, index: int, leaf: int) -> bool:
        """Whether an edit may depend on the state. A key, a zeroed sum or a scalar that the step passes on doesn't."""
        record, size = self.records[index], self._sizes_of_edits(index)[leaf]
        is_scalar = record.edits[leaf].type[0] == ()
        return size != 0 and not (is_scalar and size == record.summary.sizes[leaf])

    def diverging_at(self, start: int) -> "HistoryReplay":
        """The steps for an experiment that differs from the real run from `start` on. `self`, if they are the same.

        The caller's loop can't be run again. What it made from the real run's later states, such as clipped parameters
        or a new target network, would bring that run's damage back, and so is left out.
        """
        own, records, has_changed = self.records[start], self.records[: start + 1], False
        for index, record in enumerate(self.records[start + 1 :], start + 1):
            edits = {i: leaf for i, leaf in record.edits.items() if not self._may_come_from_the_state(index, i)}
            from_state = record.from_state if record.is_like(own) else ()
            data = [own.data[i] if i in from_state else leaf for i, leaf in enumerate(record.data)]
            has_changed |= len(edits) < len(record.edits) or data != record.data
            records.append(dataclasses.replace(record, edits=edits, data=data))
        if not has_changed:
            return self
        other = copy.copy(self)
        other.records = records
        return other

    def step(self, index: int, state: State, data: Data | None = None) -> tuple[State, Any]:
        """Take a step, with `data` for its own if given.

        Returns the new state and its `measure`. It may donate `state`.
        """
        record = self.records[index]
        data = record.data if data is None else data
        if any(leaf.is_lost for leaf in data):
            raise NotReplayable("a batch was too large to keep. Raise gg.configure(max_history_bytes=...)")
        if (self.steps + 1) % CLOCK_STEPS == 0 and (deadline := current_deadline()):
            begin_stage(deadline.stage)
        results = self.runner(record, record.leaves(state, [leaf.for_step() for leaf in data]))
        state = record.outputs.new_state(results)
        # Waiting keeps the host from queueing hundreds of states, and CPUs' collectives from running out of threads.
        return state, jax.block_until_ready(measure(state, [results[i] for i in record.outputs.losses]))

    def edited(self, index: int, state: State) -> State:
        """The state that went into a step: what the step before returned, with the caller's edits."""
        edits = self.records[index].edits
        return [edits[i].for_step() if i in edits else leaf for i, leaf in enumerate(state)]

    def advance(self, index: int, state: State, data: Data | None = None) -> State:
        """Take a step, and return the state that goes into the next one."""
        return self.edited(index + 1, self.step(index, state, data)[0])

    def state_before(self, index: int) -> State:
        start = self.snapshot_before(index)
        state = [leaf.for_step() for leaf in self.past.snapshots[start]]
        for i in range(start, index):
            state = self.advance(i, state)
        return state

    def with_changed_updates(
        self,
        first: int,
        last: int,
        leaves: Sequence[int],
        changed: Callable[[int, Any, Any], Any],
        state: State | None = None,
    ) -> list[StepSummary] | None:
        """Take the steps from `first` to `last`, and after each give the `leaves` the value `changed(leaf, old, new)`.

        They begin with `state`, which may be donated, or else with the run's own. Returns their summaries, or None if
        one of them fails.
        """
        state, summaries = state or self.state_before(first), []
        for i in range(first, last + 1):
            before = copied([state[k] for k in leaves])
            state, measured = self.step(i, state)
            summaries.append(self.summary(measured))
            if summaries[-1].bad(self.past.allowed):
                return None
            for k, old in zip(leaves, before):
                state[k] = changed(k, old, state[k])
            if i < last:
                state = self.edited(i + 1, state)
        return summaries

    def summary(self, measured: Any) -> StepSummary:
        return StepSummary(np.asarray(measured), len(self.past.allowed))

    def replayed_summary(self, index: int) -> StepSummary:
        """A step's summary in a replay, to be compared with the one from the run."""
        return self.summary(self.step(index, self.state_before(index))[1])

    def attempt(self, index: int, state: State, data: Data | None = None) -> tuple[State, StepEffect]:
        """Take a step on a copy of `state`. Returns the new state, and what the step did."""
        new, measured = self.step(index, copied(state), data)
        summary = self.summary(measured)
        return new, StepEffect(summary, np.asarray(_changes(state, new)), bool(summary.bad(self.past.allowed)))

    def effect(self, index: int, state: State, data: Data | None = None) -> StepEffect:
        return self.attempt(index, state, data)[1]

    def traced(self, index: int, state: State) -> tuple[TracedCall, dict[int, int]]:
        """A step's jaxpr, and for each flat result that is an array, its position among the jaxpr's outputs."""
        record = self.records[index]
        traced = self.runner.traced(record, record.leaves(state, [leaf.get() for leaf in record.data]))
        results = traced.layout.result([np.int32(i) for i in range(traced.layout.size)])
        return traced, {i: int(position) for i, position in enumerate(results) if is_array(position)}
