"""A fingerprint of every value in a program's 64-bit run, with the steps that lead from one to another.

In 64 bits, an entry such as 0.7310585786300049 hardly ever comes up twice by chance. So if another program has it, that
has computed the same thing, whatever its layout, and however it splits the work into chunks, shards or iterations. A
fingerprint holds the entries that a step has newly made. Of a large program it holds a sample. That is chosen by the
entries' own bits, so that two programs choose the same ones.
"""

import math
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from msgspec import Struct

from .._diagnose.places import operation_name
from .._jax.arrays import is_inexact, is_key
from .._jaxpr.sites import MOVES, Path, all_sites, bodies
from .._replay.unrolled import LINK, Step, Unrolled
from .._report import Frame
from .noise import has_few_bits
from .program import DRAW, Program
from .summary import as_numbers

MAX_ENTRIES = 1 << 21  # about as many are sampled from a whole program
WHOLE = 64  # an array with no more entries has all of them in its sample
COPIES = MOVES | {LINK}
_PICKS = frozenset({"dot_general", "gather", "reduce_sum"})  # these may pick entries out, as by a label
_MOST_ORDERED = 1 << 20  # entries
_CHUNK = 1 << 16  # entries; several passes over this many stay in a core's cache
_LEAST_MASK, _HUGE = 5e3, 1e29
_TELLING_BITS = 12  # a number with no more bits, such as 0.75, tells nothing of how it was computed


class RecordedOperation(Struct, frozen=True, array_like=True):
    """An operation at one place in the source.

    Attributes:
        frames: The user's call stack, innermost first, as positions in `Trace.frames`.
    """

    name: str
    written_as: str
    frames: tuple[int, ...]
    is_backward: bool


class RecordedStep(Struct, array_like=True):
    """One run of the operation with this number, from some slots to others."""

    operation: int
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    iterations: tuple[int, ...]


class Fingerprint(Struct, array_like=True):
    """What is kept of one value.

    Attributes:
        mean: The mean size of its entries, and `spread` their mean square over the square of that. Neither changes with
            the layout, and a factor changes only the first.
        new: The sampled entries that none of the step's operands has, as little-endian 64-bit floats. If it
            only picks a few entries out of an operand, those.
        is_new: Whether the step computes numbers, and doesn't only copy or choose them.
        order: For each axis, its length and a sum that depends on the order along it. A transpose only permutes these.
        draws: For random bits: a hash of each key that drew them, together with how many it drew.
    """

    size: int
    is_float: bool
    mean: float = 0.0
    spread: float = 0.0
    new: bytes = b""
    is_new: bool = False
    order: tuple[tuple[int, float], ...] = ()
    draws: tuple[int, ...] = ()

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self.new, "<f8")


class Trace(Struct):
    """A whole run, as plain data that can be stored.

    Attributes:
        rate: The share of a large array's entries that is sampled.
        values: The fingerprint of each slot.
        constants: The value of each slot that is a scalar constant.
        results: The slot of each result.
    """

    rate: float
    frames: list[Frame] = []
    operations: list[RecordedOperation] = []
    steps: list[RecordedStep] = []
    values: list[Fingerprint] = []
    constants: dict[int, float] = {}
    results: list[int] = []

    def derived_operations(self) -> set[int]:
        """Those of the backward pass that JAX has derived from a forward expression. The others are a custom rule's."""
        forward = {operation.frames for operation in self.operations if not operation.is_backward}
        return {
            i for i, operation in enumerate(self.operations) if operation.is_backward and operation.frames in forward
        }

    def after_backward_pass(self) -> set[int]:
        """The slots that depend on a step of a backward pass."""
        slots: set[int] = set()
        for step in self.steps:
            if self.operations[step.operation].is_backward or not slots.isdisjoint(step.ins):
                slots.update(step.outs)
        return slots

    def derived_steps(self) -> set[int]:
        """The steps that JAX has added to differentiate an expression, such as the `2 * x` for `x**2`.

        Those of the forward pass have the lines of that expression, but no result depends on them without a derivative.
        """
        needed, plain = set(self.results) - self.after_backward_pass(), set()
        for number in reversed(range(len(self.steps))):
            if not needed.isdisjoint(self.steps[number].outs):
                needed.update(self.steps[number].ins)
                plain.add(number)
        frames_of = lambda number: self.operations[self.steps[number].operation].frames
        expressions, backward = set(map(frames_of, plain)), self.derived_operations()
        return {
            number
            for number, step in enumerate(self.steps)
            if step.operation in backward or (number not in plain and frames_of(number) in expressions)
        }

    def stack(self, operation: int) -> list[Frame]:
        return [self.frames[i] for i in self.operations[operation].frames]


def is_sampled(entries: np.ndarray, rate: float) -> np.ndarray:
    """Chooses a share of 64-bit floats by 20 bits of their mantissas. Rounding seldom changes those."""
    bits = entries.view(np.uint64) >> np.uint64(26)
    return (bits + np.uint64(0x5A5A5)) & np.uint64((1 << 20) - 1) < np.uint64(math.ceil(rate * (1 << 20)))


def _is_masked(entries: np.ndarray) -> np.ndarray:
    """Where entries aren't finite, or are near a mask's -1e4 or -1e9. Those hide the others, and match any mask."""
    with np.errstate(all="ignore"):
        exponents = np.log10(-entries)
        is_round = np.abs(exponents - np.round(exponents)) < 0.01
    return ~(np.abs(entries) < _HUGE) | (is_round & (entries < -_LEAST_MASK))


def measure(value: Any, rate: float) -> tuple[float, float, np.ndarray]:
    """The `mean` and `spread` of an array, and the sorted sample of its entries."""
    array = as_numbers(value)
    if array.dtype == jax.dtypes.float0:  # the cotangent of an integer
        return 0.0, 0.0, np.zeros(0)
    is_float = is_inexact(array)
    flat = array.ravel(order="K")
    if np.iscomplexobj(flat):
        flat = flat.astype(np.complex128).view(np.float64)
    total, squares, samples = 0.0, 0.0, [np.zeros(0)]
    for start in range(0, flat.size, _CHUNK):
        chunk = np.ascontiguousarray(flat[start : start + _CHUNK], np.float64)
        sizes = np.abs(chunk)
        if is_float and not sizes.max() < _LEAST_MASK:
            kept = ~_is_masked(chunk)
            chunk, sizes = chunk[kept], sizes[kept]
        total, squares = total + sizes.sum(), squares + np.einsum("i,i", sizes, sizes)
        if is_float:
            samples.append(chunk if flat.size <= WHOLE or rate == 1 else chunk[is_sampled(chunk, rate)])
    sample = np.unique(np.concatenate(samples))
    mean = float(total / max(flat.size, 1))
    # What is this far below the other entries is left over from a cancellation, and is other noise in each program.
    sample = sample[~has_few_bits(sample, _TELLING_BITS) & (np.abs(sample) > 1e-12 * min(mean, 1))]
    return mean, float(squares / flat.size / mean**2) if mean > 1e-150 else 0.0, sample


def _order_of(array: Any) -> tuple[tuple[int, float], ...]:
    if not 1 < np.size(array) <= _MOST_ORDERED:
        return ()
    sizes = np.nan_to_num(np.minimum(np.abs(np.asarray(array)), _LEAST_MASK)).squeeze()
    sums = (np.moveaxis(sizes, axis, 0).reshape(length, -1).sum(axis=1) for axis, length in enumerate(sizes.shape))
    return tuple(sorted((len(each), float(each @ np.sqrt(np.arange(1.0, len(each) + 1)))) for each in sums))


def fingerprint_of(value: Any, rate: float) -> Fingerprint:
    """The fingerprint of an array by itself, in which all entries count as new."""
    mean, spread, sample = measure(value, rate)
    return Fingerprint(np.size(value), True, mean, spread, sample.astype("<f8").tobytes(), True, _order_of(value))


def record(program: Program) -> tuple[Trace, Unrolled]:
    """Run a program in 64 bits, and take its fingerprints."""
    jaxpr, constants = program.widen(inline=False)
    entries = 0
    for site in all_sites(jaxpr):
        repeats = math.prod(outer.eqn.params["length"] for outer in site.lineage[1:] if outer.name == "scan")
        if site.name not in COPIES and not bodies(site.eqn):
            entries += repeats * sum(getattr(var.aval, "size", 0) for var in site.eqn.outvars)
    recorder = TraceRecorder(min(1.0, MAX_ENTRIES / max(entries, 1)))

    def visit(slot: int, value: Any, step: Step | None) -> None:
        recorder.add_value(value, step.name if step else None, step.ins if step else ())

    with program.in_64_bits():
        run = Unrolled(jaxpr, lambda: program.wide_inputs(constants), visit)
    trace = recorder.trace
    operations: dict[tuple[Path, str], int] = {}
    for step in run.steps:
        site = step.site
        if (site.path, step.name) not in operations:
            written_as = operation_name(site) or site.name
            operations[site.path, step.name] = recorder.operation(step.name, written_as, site.frames, site.transposed)
        trace.steps.append(RecordedStep(operations[site.path, step.name], step.ins, step.outs, step.iterations))
    scalars = {slot: x for slot, x in run.constants.items() if not np.ndim(x) and not is_key(x)}
    trace.constants = {
        slot: float(x) for slot, x in scalars.items() if np.asarray(x).dtype.kind in "iuf" and np.isfinite(x)
    }
    trace.results = run.outputs
    return trace, run


class TraceRecorder:
    """Fills a trace's tables of values, operations and frames."""

    def __init__(self, rate: float) -> None:
        self.trace = Trace(rate)
        self._samples: list[np.ndarray] = []  # by slot; a copy may share that of its operand, which holds its own
        self._keys: dict[int, np.ndarray] = {}
        self._numbers: dict[Hashable, int] = {}

    def add_value(self, value: Any, made_by: str | None = None, ins: Sequence[int] = ()) -> int:
        """Give a value the next slot. Unless it is an input, it is `made_by` a primitive from the slots `ins`."""
        slot, size, is_float = len(self.trace.values), math.prod(np.shape(value)), is_inexact(value)
        if is_key(value):
            self._keys[slot] = np.asarray(jax.random.key_data(value)).reshape(size, -1) if size else np.zeros((0, 0))
        sources = [i for i in ins if self.trace.values[i].is_float]
        is_pick = made_by in _PICKS and any(self.trace.values[i].size >= 2 * size for i in sources)
        is_copy = made_by in COPIES and is_float and len(sources) == 1 and not is_pick
        if is_copy and size > WHOLE and (self._samples[sources[0]].size or size > _CHUNK):
            self._samples.append(self._samples[sources[0]])
            self.trace.values.append(Fingerprint(size, is_float))
            return slot

        mean, spread, sample = measure(value, self.trace.rate)
        self._samples.append(sample)
        found = Fingerprint(size, is_float, mean, spread)
        if is_float and made_by not in COPIES:
            new = sample
            for i in sources:
                new = new[~_among(new, self._samples[i])]
            is_unsampled = not sample.size and size > WHOLE and not has_few_bits(np.array(mean * size), 24)
            found.is_new = bool(new.size or is_unsampled)
            found.new = new.astype("<f8").tobytes()
            found.order = _order_of(value) if found.is_new else ()
        if is_pick and not found.is_new:
            found.new = sample.astype("<f8").tobytes()
        if made_by == DRAW:
            keys = self._keys[ins[0]]
            what = f"{size // max(len(keys), 1)} {value.dtype}".encode()
            found.draws = tuple(zlib.crc32(key.tobytes() + what) for key in keys)
        self.trace.values.append(found)
        return slot

    def operation(self, name: str, written_as: str, frames: Sequence[Frame], is_backward: bool) -> int:
        """The number of an operation. Those that a Python loop has made from one expression share one."""
        numbers = tuple(self._number(frame, self.trace.frames) for frame in frames)
        return self._number(RecordedOperation(name, written_as, numbers, is_backward), self.trace.operations)

    def _number(self, item: Any, table: list[Any]) -> int:
        if item not in self._numbers:
            self._numbers[item] = len(table)
            table.append(item)
        return self._numbers[item]


def _among(entries: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin` for sorted `others`, in a time that hardly grows with their number."""
    if not others.size:
        return np.zeros(entries.shape, bool)
    return others[np.minimum(np.searchsorted(others, entries), others.size - 1)] == entries
