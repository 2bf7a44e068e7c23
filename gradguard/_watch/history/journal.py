"""The recent past of a run: a few snapshots of its state, and the arguments of every step since the oldest.

    first      |-- segment --|-- segment --|-- segment --|-- seg
    state      S e e e e e e S e e e e e e S e e e e e e S e e

Any state in between is had by replaying from the snapshot before it. The oldest segment goes when a new one begins.
Each segment has an equal share of `max_history_bytes`, and ends early when that is used up.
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

from .logged import Program
from .readings import Reading
from .roles import Inputs, Outputs
from .stored import Stored

MAX_SEGMENTS = 5  # so a replay to any step takes a quarter of the history at most
# Two snapshots are the fewest that will do: the older is needed until the last steps after it have been looked at.
MIN_SEGMENTS = 2
SNAPSHOT_SHARE = 0.75  # of the memory; the rest is sure to be there for batches
ENTRY_BYTES, LEAF_BYTES = 1024, 128  # Python's own objects, for a step and for each leaf of its batch


@dataclass(eq=False, slots=True)
class Entry:
    """One step.

    Attributes:
        number: Which call it was, from 0.
        data: The arguments that aren't state, and then the constants of its `program`.
        edits: The leaves of the state that the caller had replaced since the step before.
        is_restart: Those are all of its floats, as when a checkpoint is restored. Earlier steps then have no bearing.
        measured: The result of `measure`, which stays on the device until the step is looked at.
        size: The bytes of those arguments that no earlier step had.
        follows_a_read: The loop has read some array's value since the step before. It is known only with `recover`.
        program: What it computed, if it isn't jitted as a whole. `passed` and `from_last_step` are as in `Logged`.
    """

    number: int
    inputs: Inputs
    outputs: Outputs
    data: list[Stored]
    edits: dict[int, Stored]
    is_restart: bool
    measured: Any = None
    size: int = 0
    follows_a_read: bool = False
    program: Program | None = None
    passed: Mapping[int, int] = field(default_factory=dict)
    from_last_step: Collection[int] = ()

    @property
    def mirrors(self) -> set[int]:
        """The positions in `data` of what comes from a state, and so is no batch."""
        return self.inputs.mirrors.union(len(self.inputs.data) + k for k in self.from_last_step)

    @property
    def names(self) -> list[str]:
        """Those of its `leaves`."""
        names, constants = self.inputs.names, self.data[len(self.inputs.data) :]
        unnamed = [f"a value of shape {leaf.type[0]} from the step's Python code" for leaf in constants]
        return [*names, *(names[self.passed[k]] if k in self.passed else name for k, name in enumerate(unnamed))]

    def data_name(self, position: int) -> str:
        count = len(self.inputs.data)
        return self.names[self.inputs.data[position] if position < count else len(self.inputs.names) + position - count]

    def leaves(self, state: Sequence[Any], data: Sequence[Any]) -> list[Any]:
        """The flat arguments, and then the constants."""
        count = len(self.inputs.data)
        return [*self.inputs.joined(state, data[:count]), *data[count:]]

    def is_like(self, other: "Entry") -> bool:
        """Whether this step can be run on the other's data. A logged one can't be traced anew for other shapes."""
        if self.inputs.shape != other.inputs.shape or len(self.data) != len(other.data):
            return False
        return self.program is None or all(a.type == b.type for a, b in zip(self.data, other.data))

    @property
    def is_ready(self) -> bool:
        return isinstance(self.measured, np.ndarray) or self.measured.is_ready()

    def wait(self) -> None:
        if not isinstance(self.measured, np.ndarray):
            self.measured.block_until_ready()

    @property
    def reading(self) -> Reading:
        """It waits for the step."""
        if not isinstance(self.measured, np.ndarray):
            with jax.transfer_guard_device_to_host("allow"):
                self.measured = np.array(self.measured)
        return Reading(self.measured, len(self.inputs.state))

    @property
    def all_bytes(self) -> int:
        return self.size + ENTRY_BYTES + LEAF_BYTES * len(self.data) + 4 * len(self.inputs.state)


@dataclass
class _Segment:
    snapshot: list[Stored] | None  # the state that went into its first step
    entries: list[Entry] = field(default_factory=list)
    size: int = 0  # the bytes of its entries


class Past(NamedTuple):
    """A journal, laid out for replaying.

    Attributes:
        snapshots: The state before some entries, by their index.
        first_state: That with which the run began, if it was kept. `first_step` is the number of that call.
        allowed: For each leaf of the state, the worst `Finiteness` that is no fault.
        placed: A small array on all of the step's devices.
        refills_buffers: The loop has passed a NumPy array again with other entries. It may do that while a step runs.
    """

    entries: list[Entry]
    snapshots: dict[int, list[Stored]]
    first_state: list[Stored] | None
    first_step: int
    allowed: np.ndarray
    placed: Any
    refills_buffers: bool


def snapshots_that_fit(state_bytes: int, limit: float) -> int:
    count = int(min(SNAPSHOT_SHARE * limit / max(state_bytes, 1), MAX_SEGMENTS + 1))
    return count if count >= MIN_SEGMENTS else 0


class Journal:
    """Keeps at least `history` steps, if they fit into `limit` bytes.

    Attributes:
        has_snapshots: False if the state is too large. The last few batches are still kept.
        shortened_to: The steps that are sure to be kept, once it has turned out that `history` don't fit.
    """

    def __init__(self, history: int, state_bytes: int, limit: float, first_step: int = 0) -> None:
        snapshots = snapshots_that_fit(state_bytes, limit)
        self.has_snapshots, self._keeps_first = snapshots > 0, snapshots > MIN_SEGMENTS
        self._count = max(snapshots - self._keeps_first, MIN_SEGMENTS)
        self._interval = math.ceil(history / (self._count - 1))
        self._share = (limit - snapshots * state_bytes) / self._count
        self._segments: deque[_Segment] = deque()
        self._first_state: list[Stored] | None = None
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
        return len(last.entries) >= self._interval or self._is_short_of_memory()

    @property
    def staying(self) -> float:
        """How many of the latest steps are still here after the next one."""
        if len(self._segments) < self._count or not self.is_due:
            return math.inf
        return sum(len(segment.entries) for segment in list(self._segments)[1:])

    def begin_segment(self, state: list[Stored]) -> None:
        """Call it with the state that goes into the next step, if that `is_due`."""
        if self._segments and not self._segments[-1].entries:  # the step that it was begun for has raised
            self._segments.pop()
        elif self._segments and len(self._segments[-1].entries) < self._interval and self._is_short_of_memory():
            self.shortened_to = (self._count - 1) * len(self._segments[-1].entries)
        while len(self._segments) >= self._count:
            self._segments.popleft()
        is_kept = self.has_snapshots and not any(leaf.is_lost for leaf in state)
        snapshot = [leaf.secure() for leaf in state] if is_kept else None
        if self._keeps_first and self._first_state is None:
            self._first_state = snapshot
        self._segments.append(_Segment(snapshot))

    def _is_short_of_memory(self) -> bool:
        """Whether another step like the last would be more than the segment's share."""
        last = self._segments[-1]
        if len(last.entries) == 1 and len(self._segments) == 1:  # it may yet turn out that its arrays are constants
            return False
        return bool(last.entries) and last.size + last.entries[-1].all_bytes > self._share

    def append(self, entry: Entry) -> None:
        self._segments[-1].entries.append(entry)
        self._segments[-1].size += entry.all_bytes

    def refund(self, size: int) -> None:
        """The last step's arguments take so many bytes fewer than was thought, since they are the caller's own."""
        if size and self._segments and (last := self._segments[-1]).entries:
            size = min(size, last.entries[-1].size)
            last.entries[-1].size -= size
            last.size -= size

    def reaches(self, number: int) -> bool:
        """Whether a step is still here."""
        return any(entry.number == number for segment in self._segments for entry in segment.entries)

    def past(self, allowed: np.ndarray, placed: Any, refills_buffers: bool) -> Past:
        entries, snapshots = [], {}
        for segment in self._segments:
            if segment.snapshot is not None and segment.entries:
                snapshots[len(entries)] = segment.snapshot
            entries += segment.entries
        return Past(entries, snapshots, self._first_state, self._first_step, allowed, placed, refills_buffers)

    def rewound(self, number: int) -> "Journal":
        """A copy without the step that has this number, and all later ones."""
        other = copy.copy(self)
        other._segments = deque()
        for segment in self._segments:
            if kept := [entry for entry in segment.entries if entry.number < number]:
                size = sum(entry.all_bytes for entry in kept)
                other._segments.append(dataclasses.replace(segment, entries=kept, size=size))
        return other
