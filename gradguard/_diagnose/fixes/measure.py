"""How far the outputs of a changed step are from what they should be.

Each array is judged by itself, so that none hides behind a larger one. So are the entries that were not finite, so
that one wrong row doesn't hide among a million right ones.

Every entry is compared, one block at a time. A comparison makes a dozen arrays of 64 bits, and for a whole model those
would take many times the memory of its step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.devices import current_device, product_rounding
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.sites import PRODUCTS
from ..._replay.run import Run
from .nearby import Arrays, as_reals

# A float32 gradient of an ordinary model is right to 1e-6, and one through a solver or at a tie to about 1e-3. The
# mistakes that a fix can make, such as a slope of 0, are of size 1.
TOLERANCE = 1e-2
ROUNDINGS = 8  # in 16 bits, the tolerance is this many of them instead
# A gradient that is this many roundings smaller than the others is noise, as that of an attention key's bias is.
NOISE = 1000
MAX_FLOOR = 0.1  # in 16 bits, that many roundings would excuse anything
PROBE = 256  # entries that are enough to tell which input an output is the update of
BLOCK = 1 << 15  # entries; several passes over this many stay in a core's cache


class Block(NamedTuple):
    """Some entries of one output.

    Attributes:
        found: Their values in the changed run.
        were_bad: Which of them weren't finite before the change.
    """

    output: int
    entries: slice
    found: np.ndarray
    were_bad: np.ndarray

    def of(self, outputs: Arrays) -> np.ndarray:
        """The same entries of another run's outputs."""
        return outputs[self.output][self.entries].astype(np.float64, copy=False)

    def gap_to(self, truth: np.ndarray) -> np.ndarray:
        """Equal infinities are no distance apart."""
        return np.where(self.found == truth, 0, self.found - truth)


# Gives the size of the truth at each entry of a block, and one or more kinds of distance from it.
Comparison = Callable[[Block], tuple[np.ndarray, Sequence[np.ndarray]]]


def outputs_of(run: Run) -> Arrays:
    return [as_reals(run.output(i)) for i in run.allowed]


def coarsest_rounding(run: Run) -> float:
    """That of the step's dtypes, or of its matrix products: by default a GPU gives those fewer bits."""
    graph = run.replay.graph
    dtypes = {aval.dtype for aval in graph.avals if is_inexact(aval)}
    products = [node for node in graph.nodes if node.name in PRODUCTS and graph.avals[node.ins[0]].dtype == np.float32]
    precisions = {node.site.eqn.params["precision"] for node in products}
    roundings = [float(jnp.finfo(dtype).eps) for dtype in dtypes]
    return max([*roundings, *(product_rounding(precision, current_device()) for precision in precisions)], default=0.0)


def tolerance_of(run: Run) -> float:
    """The relative error up to which a changed step counts as right."""
    return max(TOLERANCE, ROUNDINGS * coarsest_rounding(run))


def _rms(x: np.ndarray) -> float:
    largest = np.abs(x).max(initial=0)
    return float(largest * np.sqrt(np.mean(np.square(x / largest)))) if 0 < largest < np.inf else float(largest)


class _Rms(NamedTuple):
    """The root mean square of `entries` numbers."""

    value: float = 0.0
    entries: int = 0

    def including(self, x: np.ndarray) -> "_Rms":
        if not x.size:
            return self
        total = self.entries + x.size
        return _Rms(
            math.hypot(self.value * math.sqrt(self.entries / total), _rms(x) * math.sqrt(x.size / total)), total
        )


class _Magnitude(NamedTuple):
    """Of a quantity over one output: at all its entries, and at those that were bad."""

    overall: _Rms = _Rms()
    where_bad: _Rms = _Rms()

    def including(self, x: np.ndarray, were_bad: np.ndarray) -> "_Magnitude":
        return _Magnitude(self.overall.including(x), self.where_bad.including(x[were_bad]))


class Measure:
    """For one changed run.

    Args:
        of_updates: In a whole train step, errors are relative to each parameter's update.

    Attributes:
        found: Its outputs.
        were_bad: For each, the entries that weren't finite before the change.
        noise_share: A result below this share of the others may be all rounding.
    """

    def __init__(self, before: Run, after: Run, of_updates: bool = True) -> None:
        self.found, self.before = outputs_of(after), outputs_of(before)
        self.were_bad = [~np.isfinite(output) for output in self.before]
        self.values = len(after.replay.subject.watched)
        self.rounding = coarsest_rounding(before)
        self.noise_share = min(NOISE * self.rounding, MAX_FLOOR)
        has_updates = of_updates and not after.replay.subject.wrt
        self._starts = [_updated_input(after, x) if has_updates else None for x in self.found]

    def errors(self, compare: Comparison, outputs: int | None = None) -> list[float]:
        """For each kind of distance, the largest relative error among the first `outputs`, or among all."""
        measured = [self._magnitudes(i, compare) for i in range(len(self.found))[:outputs]]
        gradient_floor = self.noise_share * max(
            (size.overall.value for size, _ in measured[self.values :]), default=0.0
        )
        errors = []
        for i, (size, gaps) in enumerate(measured):
            floor = gradient_floor if i >= self.values else 0.0
            floor = max(floor, self.noise_share * size.overall.value, float(np.finfo(np.float32).tiny))
            errors.append([max(far.value / max(large.value, floor) for far, large in zip(gap, size)) for gap in gaps])
        return [max(kind) for kind in zip(*errors)]

    def error_from(self, truth: Callable[[Block], np.ndarray], outputs: int | None = None) -> float:
        def compare(block: Block) -> tuple[np.ndarray, list[np.ndarray]]:
            true = truth(block)
            return true, [block.gap_to(true)]

        return max(self.errors(compare, outputs), default=0.0)

    def change_of_finite_values(self) -> float:
        """How much the change has moved those of the function's own outputs that were finite."""
        return self.error_from(lambda block: np.where(block.were_bad, block.found, block.of(self.before)), self.values)

    def _magnitudes(self, output: int, compare: Comparison) -> tuple[_Magnitude, list[_Magnitude]]:
        """Those of the truth, and of each kind of distance from it."""
        start, of_size, of_gaps = self._starts[output], _Magnitude(), []
        for block in self._blocks(output):
            size, gaps = compare(block)
            if start is not None:  # an update is rounded as it is added
                size = size - start[block.entries]
                gaps = [np.maximum(np.abs(gap) - 2 * self.rounding * np.abs(block.found), 0) for gap in gaps]
            of_size = of_size.including(np.where(np.isfinite(size), size, 0), block.were_bad)
            of_gaps = [
                so_far.including(np.where(np.isnan(gap), np.inf, gap), block.were_bad)
                for so_far, gap in zip(of_gaps or [_Magnitude()] * len(gaps), gaps)
            ]
        return of_size, of_gaps

    def _blocks(self, output: int) -> Iterator[Block]:
        """An empty output has one too."""
        found, were_bad = self.found[output], self.were_bad[output]
        for first in range(0, max(found.size, 1), BLOCK):
            entries = slice(first, first + BLOCK)
            yield Block(output, entries, found[entries].astype(np.float64), were_bad[entries])


def _updated_input(run: Run, output: np.ndarray) -> np.ndarray | None:
    """The input that an output of a whole train step is a small update of, if any.

    Beside the parameters themselves, a gradient that is wholly wrong would look like a small error.
    """
    probe = output[:PROBE].astype(np.float64)
    start, least = None, _rms(np.nan_to_num(probe))
    for value in run.replay.values:
        if is_inexact(value) and np.size(value) == output.size > 0 and not np.iscomplexobj(value):
            candidate = np.ravel(value)
            distance = _rms(probe - candidate[:PROBE].astype(np.float64))
            if distance < least / 2:
                start, least = candidate, distance
    return None if start is None else to_host(start)
