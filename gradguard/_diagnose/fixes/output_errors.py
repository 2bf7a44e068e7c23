"""How far the outputs of a changed step are from what they should be.

Each array gets a relative error of its own, so that none hides behind a larger one. So do its entries that were not
finite, so that one wrong row doesn't hide among a million right ones.

Every entry is compared, one block at a time. A comparison makes a dozen arrays of 64 bits, and for a whole model those
would take many times the memory of its step. A sharded output comes to the host one part at a time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.devices import current_device, is_split, product_rounding
from ..._jaxpr.finiteness import FINITE, to_host, worst
from ..._jaxpr.sites import PRODUCTS
from ..._replay.run import Run
from ..._replay.sharded import rows_on_host, rows_per_part, sharded_like

# A float32 gradient of an ordinary model is right to 1e-6, and one through a solver or at a tie to about 1e-3. The
# mistakes that a fix can make, such as a slope of 0, are of size 1.
TOLERANCE = 1e-2
ROUNDINGS = 8  # in 16 bits, the tolerance is this many times `eps` instead
# A gradient that is below this many times `eps` of the others is noise, as that of an attention key's bias is.
NOISE = 1000
MAX_FLOOR = 0.1  # in 16 bits, that much would excuse anything
UNDERFLOW = 1e-35  # a float32 result this small may have been flushed to 0 on its way
PROBE = 256  # entries that are enough to tell which input an output is the update of
BLOCK = 1 << 15  # entries; several passes over this many stay in a core's cache


def as_reals(array: Any) -> np.ndarray:
    """Flatten an array, with a complex entry as two. Complex numbers have no order, so none lies between two others."""
    array = np.ravel(to_host(array))
    if np.iscomplexobj(array):
        return np.concatenate([np.real(array), np.imag(array)])
    return array


class ShardedReals:
    """What `as_reals` would give for a sharded array, which stays on its devices. NumPy's functions gather it.

    Attributes:
        part_size: How many entries it is best to read together.
    """

    def __init__(self, array: Any) -> None:
        self._array, is_complex = array, np.iscomplexobj(array)
        self.size = array.size * (2 if is_complex else 1)
        self._row_size = array.size // max(len(array), 1)
        rows = None if is_complex else rows_per_part(array)
        self.part_size = self.size if rows is None else rows * self._row_size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(as_reals(self._array), dtype)

    def holding(self, entries: np.ndarray) -> "Reals":
        """Other entries, on the same devices."""
        if np.iscomplexobj(self._array):
            return entries
        return ShardedReals(sharded_like(self._array, entries.reshape(self._array.shape)))

    def __getitem__(self, entries: slice) -> np.ndarray:
        if self.part_size == self.size:
            return as_reals(self._array)[entries]
        start, stop, _ = entries.indices(self.size)
        first, skipped = divmod(start, self._row_size)
        return rows_on_host(self._array, first, -(-stop // self._row_size)).ravel()[skipped : skipped + stop - start]


Reals = np.ndarray | ShardedReals
FlatOutputs = Sequence[Reals]  # a run's watched outputs and then its gradients


def flat_outputs(arrays: Iterable[Any]) -> list[Reals]:
    return [ShardedReals(array) if is_split(array) else as_reals(array) for array in arrays]


class _OutputPart:
    """Some entries of one output, which are read only once from each run, for all of their blocks."""

    def __init__(self, output: int, entries: slice) -> None:
        self._output, self._entries = output, entries
        self._read: dict[int, tuple[Reals, np.ndarray]] = {}  # an array is kept so that no other gets its `id`

    def of(self, outputs: Sequence[Any]) -> np.ndarray:
        array = outputs[self._output]
        if id(array) not in self._read:
            self._read[id(array)] = array, array[self._entries]
        return self._read[id(array)][1]


class OutputBlock(NamedTuple):
    """Some entries of one output.

    Attributes:
        entries: Their positions within the `part`.
        found: Their values in the changed run.
        were_bad: Which of them weren't finite before the change.
    """

    output: int
    part: _OutputPart
    entries: slice
    found: np.ndarray
    were_bad: np.ndarray

    def of(self, outputs: FlatOutputs) -> np.ndarray:
        """The same entries of another run's outputs."""
        return self.part.of(outputs)[self.entries].astype(np.float64, copy=False)

    def gap_to(self, truth: np.ndarray) -> np.ndarray:
        """Equal infinities are no distance apart."""
        return np.where(self.found == truth, 0, self.found - truth)


# Gives the size of the truth at each entry of a block, and one or more kinds of distance from it.
BlockComparison = Callable[[OutputBlock], tuple[np.ndarray, Sequence[np.ndarray]]]


def outputs_of(run: Run) -> FlatOutputs:
    return flat_outputs(map(run.stored_output, run.allowed))


def coarsest_eps(run: Run) -> float:
    """The largest `eps` among the step's dtypes and its matrix products, which by default get fewer bits on a GPU."""
    graph = run.replay.graph
    dtypes = {aval.dtype for aval in graph.avals if is_inexact(aval)}
    products = [node for node in graph.nodes if node.name in PRODUCTS and graph.avals[node.ins[0]].dtype == np.float32]
    precisions = {node.site.eqn.params["precision"] for node in products}
    roundings = [float(jnp.finfo(dtype).eps) for dtype in dtypes]
    return max([*roundings, *(product_rounding(precision, current_device()) for precision in precisions)], default=0.0)


def tolerance_of(run: Run) -> float:
    """The relative error up to which a changed step counts as right."""
    return max(TOLERANCE, ROUNDINGS * coarsest_eps(run))


def _rms(x: np.ndarray, count: int) -> float:
    """`sqrt(sum(x**2) / count)`, without an overflow in the squares."""
    largest = np.abs(x).max(initial=0)
    return float(largest * np.sqrt(np.sum(np.square(x / largest)) / count)) if 0 < largest < np.inf else float(largest)


class OutputErrors:
    """The outputs of a run before and after a change, ready to be compared with some truth.

    Args:
        of_updates: In a whole train step, make errors relative to each parameter's update, and not to the parameter.

    Attributes:
        found: The outputs after the change.
        values: How many are the function's own. The rest are gradients.
        noise_share: A result below this share of the others may be all rounding.
    """

    def __init__(self, before: Run, after: Run, of_updates: bool = True) -> None:
        self.found, self.before = outputs_of(after), outputs_of(before)
        self._before_run = before
        self.values = len(after.replay.subject.watched)
        self.rounding = coarsest_eps(before)
        self.noise_share = min(NOISE * self.rounding, MAX_FLOOR)
        has_updates = of_updates and not after.replay.subject.wrt
        self._starts = _updated_inputs(after, self.found) if has_updates else [None] * len(self.found)

    @cached_property
    def spoiled(self) -> list[int]:
        """The outputs that had entries which weren't finite before the change."""
        run = self._before_run
        return [place for place, i in enumerate(run.allowed) if worst(run.stored_output(i)) != FINITE]

    def errors(self, compare: BlockComparison, outputs: int | None = None) -> list[float]:
        """For each kind of distance that `compare` gives, the largest relative error in the first `outputs`, or all."""
        measured = [self._magnitudes(i, compare) for i in range(len(self.found))[:outputs]]
        largest_gradient = max((size[0] for size, *_ in measured[self.values :]), default=0.0)
        errors = []
        for i, (size, *gaps) in enumerate(measured):
            scale = largest_gradient if i >= self.values else size[0]
            floor = max(self.noise_share * scale, UNDERFLOW)
            errors.append([float(np.max(gap / np.maximum(size, floor))) for gap in gaps])
        return [max(kind) for kind in zip(*errors)]

    def error_from(self, truth: Callable[[OutputBlock], np.ndarray], outputs: int | None = None) -> float:
        """The largest relative error, given the true values for each block."""

        def compare(block: OutputBlock) -> tuple[np.ndarray, list[np.ndarray]]:
            true = truth(block)
            return true, [block.gap_to(true)]

        return max(self.errors(compare, outputs), default=0.0)

    def change_of_finite_values(self, outputs: int) -> float:
        """How much the change has moved those entries of the first `outputs` that were finite."""
        return self.error_from(lambda block: np.where(block.were_bad, block.found, block.of(self.before)), outputs)

    def _magnitudes(self, output: int, compare: BlockComparison) -> np.ndarray:
        """Root mean squares, with a row for the truth and then one for each kind of distance from it.

        The first column is over all entries of the output, and the second over those that weren't finite.
        """
        count, bad_count, shares = max(self.found[output].size, 1), 0, []
        for block in self._blocks(output):
            bad_count += int(np.count_nonzero(block.were_bad))
            size, gaps = compare(block)
            if self._starts[output] is not None:  # an update is rounded as it is added to its parameter
                size = size - block.part.of(self._starts)[block.entries]
                gaps = [np.maximum(np.abs(gap) - 2 * self.rounding * np.abs(block.found), 0) for gap in gaps]
            rows = [np.where(np.isfinite(size), size, 0), *(np.where(np.isnan(gap), np.inf, gap) for gap in gaps)]
            shares.append([[_rms(x, count), _rms(x[block.were_bad], count)] for x in rows])
        return np.hypot.reduce(shares) * [1, np.sqrt(count / max(bad_count, 1))]

    def _blocks(self, output: int) -> Iterator[OutputBlock]:
        """An empty output has one block too."""
        whole = self.found[output]
        part_size = max(whole.part_size if isinstance(whole, ShardedReals) else whole.size, 1)
        for start in range(0, max(whole.size, 1), part_size):
            part = _OutputPart(output, slice(start, start + part_size))
            found, before = part.of(self.found), part.of(self.before)
            for first in range(0, max(found.size, 1), BLOCK):
                entries = slice(first, first + BLOCK)
                yield OutputBlock(
                    output, part, entries, found[entries].astype(np.float64), ~np.isfinite(before[entries])
                )


def _updated_inputs(run: Run, outputs: FlatOutputs) -> list[Reals | None]:
    """For each output of a whole train step, the input that it is a small update of, if any.

    Beside the parameters themselves, a gradient that is wholly wrong would look like a small error.
    """
    sizes = {output.size for output in outputs if output.size}
    reals = [value for value in run.replay.values if is_inexact(value) and not np.iscomplexobj(value)]
    inputs = flat_outputs(value for value in reals if np.size(value) in sizes)
    probes = [each[:PROBE].astype(np.float64) for each in inputs]

    def start_of(output: Reals) -> Reals | None:
        probe = output[:PROBE].astype(np.float64)
        start, least = None, _rms(np.nan_to_num(probe), probe.size)
        for candidate, its_probe in zip(inputs, probes):
            if candidate.size == output.size and (distance := _rms(probe - its_probe, probe.size)) < least / 2:
                start, least = candidate, distance
        return start

    return list(map(start_of, outputs))
