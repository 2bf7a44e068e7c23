"""How far the outputs of a changed step are from what they should be.

Each array gets a relative error of its own, so that none hides behind a larger one. So do its entries that were not
finite, so that one wrong row doesn't hide among a million right ones.

Every entry is compared, one block at a time. A comparison makes a dozen arrays of 64 bits, and for a whole model those
would take many times the memory of its step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.devices import current_device, product_rounding
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.sites import PRODUCTS
from ..._replay.run import Run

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

FlatOutputs = list[np.ndarray]  # a run's watched outputs and then its gradients, each as `as_reals` gives it


def as_reals(array: np.ndarray) -> np.ndarray:
    """Flatten an array, with a complex entry as two. Complex numbers have no order, so none lies between two others."""
    array = np.ravel(array)
    if np.iscomplexobj(array):
        return np.concatenate([np.real(array), np.imag(array)])
    return array


class OutputBlock(NamedTuple):
    """Some entries of one output.

    Attributes:
        found: Their values in the changed run.
        were_bad: Which of them weren't finite before the change.
    """

    output: int
    entries: slice
    found: np.ndarray
    were_bad: np.ndarray

    def of(self, outputs: FlatOutputs) -> np.ndarray:
        """The same entries of another run's outputs."""
        return outputs[self.output][self.entries].astype(np.float64, copy=False)

    def gap_to(self, truth: np.ndarray) -> np.ndarray:
        """Equal infinities are no distance apart."""
        return np.where(self.found == truth, 0, self.found - truth)


# Gives the size of the truth at each entry of a block, and one or more kinds of distance from it.
BlockComparison = Callable[[OutputBlock], tuple[np.ndarray, Sequence[np.ndarray]]]


def outputs_of(run: Run) -> FlatOutputs:
    return [as_reals(run.output(i)) for i in run.allowed]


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
        were_bad: For each, the entries that weren't finite before the change.
        values: How many are the function's own. The rest are gradients.
        noise_share: A result below this share of the others may be all rounding.
    """

    def __init__(self, before: Run, after: Run, of_updates: bool = True) -> None:
        self.found, self.before = outputs_of(after), outputs_of(before)
        self.were_bad = [~np.isfinite(output) for output in self.before]
        self.values = len(after.replay.subject.watched)
        self.rounding = coarsest_eps(before)
        self.noise_share = min(NOISE * self.rounding, MAX_FLOOR)
        has_updates = of_updates and not after.replay.subject.wrt
        self._starts = [_updated_input(after, x) if has_updates else None for x in self.found]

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
        start, found, were_bad = self._starts[output], self.found[output], self.were_bad[output]
        count, bad_count = found.size, int(np.count_nonzero(were_bad))
        shares = []
        for first in range(0, max(count, 1), BLOCK):  # an empty output has one block too
            entries = slice(first, first + BLOCK)
            block = OutputBlock(output, entries, found[entries].astype(np.float64), were_bad[entries])
            size, gaps = compare(block)
            if start is not None:  # an update is rounded as it is added to its parameter
                size = size - start[entries]
                gaps = [np.maximum(np.abs(gap) - 2 * self.rounding * np.abs(block.found), 0) for gap in gaps]
            rows = [np.where(np.isfinite(size), size, 0), *(np.where(np.isnan(gap), np.inf, gap) for gap in gaps)]
            shares.append([[_rms(x, count), _rms(x[block.were_bad], bad_count)] for x in rows])
        return np.hypot.reduce(shares)


def _updated_input(run: Run, output: np.ndarray) -> np.ndarray | None:
    """The input that an output of a whole train step is a small update of, if any.

    Beside the parameters themselves, a gradient that is wholly wrong would look like a small error.
    """
    probe = output[:PROBE].astype(np.float64)
    start, least = None, _rms(np.nan_to_num(probe), probe.size)
    for value in run.replay.values:
        if is_inexact(value) and np.size(value) == output.size > 0 and not np.iscomplexobj(value):
            candidate = np.ravel(value)
            distance = _rms(probe - candidate[:PROBE].astype(np.float64), probe.size)
            if distance < least / 2:
                start, least = candidate, distance
    return None if start is None else to_host(start)
