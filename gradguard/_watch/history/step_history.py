"""The recent past of a run: a few snapshots of its state (S), and a record of every step since the oldest (r).

    first      |-- segment --|-- segment --|-- segment --|-- seg
    state      S r r r r r r S r r r r r r S r r r r r r S r r

Any state in between is computed by replaying from the snapshot before it. The oldest segment is dropped when a new one
begins. Each segment has an equal share of `max_history_bytes`, and ends early when that is used up.
"""

import copy
import dataclasses
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .replicas import ReplicaSketches
from .roles import InputRoles, OutputRoles
from .stored import StoredLeaf
from .summaries import StepSummary
from .unjitted import LoggedProgram

# Each segment has one snapshot. With five, reaching any step replays at most a quarter of the history.
MAX_SEGMENTS = 5
# Steps are checked late, so a segment is still needed for a while after the next one has begun.
MIN_SEGMENTS = 2
SNAPSHOT_SHARE = 0.75  # the most that snapshots may take of the memory; the rest is left for batches
RECORD_BYTES, LEAF_BYTES = 1024, 128  # the overhead of Python objects, for a step and for each leaf of its batch


@dataclass(eq=False, slots=True)
class StepRecord:
    """All that is needed to run one step again, given the state before it.

    Attributes:
        number: Which call of the watched function it was, counted from `first_step=`.
        data: The arguments that aren't state, and then the constants of its `program`.
        edits: The leaves of the state that the caller had replaced since the step before, by their position.
        is_restart: Whether the caller had replaced all floating-point leaves, as in restoring a checkpoint.
        measured: The array behind its `summary`, which stays on the device until the step is checked.
        size: The bytes of those arguments that no earlier step had.
        follows_a_read: Whether the loop had read an array's value since the step before. Known only with `recover=`.
        replicas: Set if the copies of its new state on several devices are to be compared.
        program: Its operations, if it isn't jitted as a whole. `passed` and `from_last_step` are as in `LoggedStep`.
    """

    number: int
    inputs: InputRoles
    outputs: OutputRoles
    data: list[StoredLeaf]
    edits: dict[int, StoredLeaf]
    is_restart: bool
    measured: Any = None
    size: int = 0
    follows_a_read: bool = False
    replicas: ReplicaSketches | None = None
    program: LoggedProgram | None = None
    passed: Mapping[int, int] = field(default_factory=dict)
    from_last_step: Collection[int] = ()

    @property
    def from_state(self) -> set[int]:
        """The positions in `data` of values that were made from a state, and so are not part of the batch."""
        return self.inputs.from_state.union(len(self.inputs.data) + k for k in self.from_last_step)

    @property
    def names(self) -> list[str]:
        """The name of each of its `leaves`."""
        names, constants = self.inputs.names, self.data[len(self.inputs.data) :]
        unnamed = [f"a value of shape {leaf.type[0]} from the step's Python code" for leaf in constants]
        return [*names, *(names[self.passed[k]] if k in self.passed else name for k, name in enumerate(unnamed))]

    def data_name(self, position: int) -> str:
        count = len(self.inputs.data)
        return self.names[self.inputs.data[position] if position < count else len(self.inputs.names) + position - count]

    def leaves(self, state: Sequence[Any], data: Sequence[Any]) -> list[Any]:
        """The step's flat arguments, and then the constants of its `program`."""
        count = len(self.inputs.data)
        return [*self.inputs.joined(state, data[:count]), *data[count:]]

    def is_like(self, other: "StepRecord") -> bool:
        """Whether this step can be run on the other's data. A jitted one can take other shapes, a logged one can't."""
        if self.inputs.structure != other.inputs.structure or len(self.data) != len(other.data):
            return False
        return self.program is None or all(a.type == b.type for a, b in zip(self.data, other.data))

    @property
    def is_ready(self) -> bool:
        return isinstance(self.measured, np.ndarray) or self.measured.is_ready()

    @property
    def summary(self) -> StepSummary:
        """The loss and the leaves' sizes, on the host. This waits for the step to finish."""
        if not isinstance(self.measured, np.ndarray):
            fetch_summaries([self])
        return StepSummary(self.measured, len(self.inputs.state))

    @property
    def all_bytes(self) -> int:
        return self.size + RECORD_BYTES + LEAF_BYTES * len(self.data) + 4 * len(self.inputs.state)


def fetch_summaries(records: Sequence[StepRecord]) -> None:
    """Bring what was measured of some steps to the host. The latest comes first, so that there is only one wait."""
    with jax.transfer_guard_device_to_host("allow"):
        for record in reversed(records):
            record.measured = np.array(record.measured)


@dataclass
class _HistorySegment:
    snapshot: list[StoredLeaf] | None  # the state that went into its first step
    records: list[StepRecord] = field(default_factory=list)
    size: int = 0  # the bytes of its records


class KeptSteps(NamedTuple):
    """The contents of a `StepHistory`, as one list for a replay.

    Attributes:
        snapshots: The state before some of the `records`, by their index.
        first_state: The state that the run began with, if it was kept. `first_step` is the number of that call.
        allowed: For each leaf of the state, the worst `Finiteness` that is no fault.
        placed: A small array that is on all of the step's devices, and so tells which those are.
        refills_buffers: Whether the loop has passed the same NumPy array again with other contents. It may then have
            overwritten a batch while a step was reading it.
    """

    records: list[StepRecord]
    snapshots: dict[int, list[StoredLeaf]]
    first_state: list[StoredLeaf] | None
    first_step: int
    allowed: np.ndarray
    placed: Any
    refills_buffers: bool


def snapshots_that_fit(state_bytes: int, limit: float) -> int:
    count = int(min(SNAPSHOT_SHARE * limit / max(state_bytes, 1), MAX_SEGMENTS + 1))
    return count if count >= MIN_SEGMENTS else 0


class StepHistory:
    """Keeps at least the last `length` steps, if they fit into `limit` bytes.

    Attributes:
        has_snapshots: False if the state is too large. The last few batches are still kept.
        shortened_to: How many steps are sure to be kept, once it has turned out that `length` steps don't fit.
    """

    def __init__(self, length: int, state_bytes: int, limit: float, first_step: int = 0) -> None:
        snapshots = snapshots_that_fit(state_bytes, limit)
        self.has_snapshots, self._keeps_first = snapshots > 0, snapshots > MIN_SEGMENTS
        self._count = max(snapshots - self._keeps_first, MIN_SEGMENTS)
        self._interval = math.ceil(length / (self._count - 1))
        self._share = (limit - snapshots * state_bytes) / self._count
        self._segments: deque[_HistorySegment] = deque()
        self._first_state: list[StoredLeaf] | None = None
        self._first_step = first_step
        self.shortened_to: int | None = None

    @property
    def is_due(self) -> bool:
        """Whether the next step begins a segment."""
        if not self._segments:
            return True
        last = self._segments[-1]
        if last.snapshot is None and self.has_snapshots:
            return True
        return len(last.records) >= self._interval or self._is_short_of_memory()

    @property
    def kept_after_next(self) -> float:
        """How many of the latest steps are still kept after the next one. Older ones must be checked before that."""
        if len(self._segments) < self._count or not self.is_due:
            return math.inf
        return sum(len(segment.records) for segment in list(self._segments)[1:])

    def begin_segment(self, state: list[StoredLeaf]) -> None:
        """Take a snapshot of the state that goes into the next step. Call this whenever a segment `is_due`."""
        if self._segments and not self._segments[-1].records:  # the step that it was begun for has raised
            self._segments.pop()
        elif self._segments and len(self._segments[-1].records) < self._interval and self._is_short_of_memory():
            self.shortened_to = (self._count - 1) * len(self._segments[-1].records)
        while len(self._segments) >= self._count:
            self._segments.popleft()
        is_kept = self.has_snapshots and not any(leaf.is_lost for leaf in state)
        snapshot = [leaf.secure() for leaf in state] if is_kept else None
        if self._keeps_first and self._first_state is None:
            self._first_state = snapshot
        self._segments.append(_HistorySegment(snapshot))

    def _is_short_of_memory(self) -> bool:
        """Whether another step like the last would take the segment over its share of the memory."""
        last = self._segments[-1]
        # The first step's size may still shrink by a `refund`, once the second shows which arguments are passed again.
        if len(last.records) == 1 and len(self._segments) == 1:
            return False
        return bool(last.records) and last.size + last.records[-1].all_bytes > self._share

    def append(self, record: StepRecord) -> None:
        self._segments[-1].records.append(record)
        self._segments[-1].size += record.all_bytes

    def refund(self, size: int) -> None:
        """Take bytes off the last step's size. One of its arguments was passed again, so its copy has been dropped."""
        if size and self._segments and (last := self._segments[-1]).records:
            size = min(size, last.records[-1].size)
            last.records[-1].size -= size
            last.size -= size

    def reaches(self, number: int) -> bool:
        """Whether the step with this number is still kept."""
        return any(record.number == number for segment in self._segments for record in segment.records)

    def past(self, allowed: np.ndarray, placed: Any, refills_buffers: bool) -> KeptSteps:
        records, snapshots = [], {}
        for segment in self._segments:
            if segment.snapshot is not None and segment.records:
                snapshots[len(records)] = segment.snapshot
            records += segment.records
        return KeptSteps(records, snapshots, self._first_state, self._first_step, allowed, placed, refills_buffers)

    def rewound(self, number: int) -> "StepHistory":
        """A copy without the step that has this number, and all later ones."""
        other = copy.copy(self)
        other._segments = deque()
        for segment in self._segments:
            if kept := [record for record in segment.records if record.number < number]:
                size = sum(record.all_bytes for record in kept)
                other._segments.append(dataclasses.replace(segment, records=kept, size=size))
        return other
