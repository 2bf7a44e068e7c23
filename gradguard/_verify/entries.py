"""Rounding error entry by entry, so that an error in a small entry of a leaf isn't lost beside a large one.

A leaf may hold parameters in different units. So each slope is multiplied by the size of its parameter. This scaled
gradient is the change of the loss if that parameter changes by its own size:

    amounts = [1030, 3e-4]     gradient = [2.8e-10, -9.7e-4]     scaled = [2.9e-7, -2.9e-7]

For a long leaf, the scaled gradient is summed with random signs into a short *sketch*, which is judged instead.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._float64.noise import SKETCH_SIZE, sketch
from .._float64.stepwise import always_jit
from .._float64.widen import wide
from .directions import entry_scales
from .problem import SMALL_INPUTS
from .result import Accuracy
from .rounding import MARGIN, SMALLEST_PERTURBATION, relative, tolerance, unit_roundoff

# Among many entries, some are further off than the leaf as a whole. So one entry may be off by more than a leaf.
_LEAST_TOLERANCE = 0.03
_NEGLIGIBLE_ROUNDINGS = 1700  # 1e-4 in float32
_OTHER_UNITS = 1000  # two parameters whose sizes differ by this factor are taken to be in different units


def _negligible_error(sizes: Any, scaled: Any, rounding: float, xp: ModuleType = jnp) -> Any:
    """For each entry of a leaf's `scaled` gradient, an absolute error that is no fault, however small the entry is.

    The slope of a saturated `tanh` is off by 100%, and a healthy network has many such entries. They don't matter
    beside the leaf's larger slopes. But in a short leaf, only parameters of similar `sizes` excuse each other so.
    """
    # In 16 bits a healthy leaf may be off by nearly its tolerance, and most of that in its largest parameter.
    share = min(_NEGLIGIBLE_ROUNDINGS * rounding, MARGIN * tolerance(rounding))
    if sizes.size > SMALL_INPUTS or rounding > unit_roundoff(np.float32):
        return xp.full(scaled.shape, share * xp.linalg.norm(scaled))
    sizes = xp.ravel(sizes)
    are_alike = (sizes[:, None] < _OTHER_UNITS * sizes) & (sizes < _OTHER_UNITS * sizes[:, None])
    return share * xp.linalg.norm(xp.where(are_alike, scaled, 0), axis=1)


def entries_agree(leaf: np.ndarray, found: np.ndarray, reference: np.ndarray, rounding: float) -> bool:
    """Whether two gradients of a leaf are so close in every entry that one verdict holds for both."""
    sizes = np.abs(np.ravel(leaf))
    sizes = np.where(sizes > 0, sizes, sizes.mean() or 1)
    found, reference = sizes * np.ravel(found), sizes * np.ravel(reference)
    with np.errstate(all="ignore"):
        allowed = np.maximum(_negligible_error(sizes, reference, rounding, np), tolerance(rounding) * np.abs(reference))
        return not np.any(np.abs(found - reference) > allowed)


@always_jit
def _scaled_sketch(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    return sketch(entry_scales(leaf) * wide(gradient))


@always_jit
def furthest_entry(actual: jax.Array, exact: jax.Array, leaf: jax.Array | None = None) -> jax.Array:
    """The index of the entry that is furthest off, and its two values. With the `leaf`, by the scaled gradient."""
    actual, exact = jnp.ravel(actual), jnp.ravel(exact)
    gaps = jnp.abs(wide(actual) - exact)
    index = jnp.argmax(gaps if leaf is None else gaps * jnp.ravel(entry_scales(leaf)))
    return jnp.stack([index.astype(exact.dtype), wide(actual[index]), exact[index]])


def _padded_rows(rows: Sequence[jax.Array]) -> jax.Array:
    longest = max(row.size for row in rows)
    return jnp.stack([jnp.pad(row, (0, longest - row.size)) for row in rows])


class EntryMeasures(NamedTuple):
    """What the 64-bit runs have shown so far. Each array has a row for each leaf."""

    exact: jax.Array  # the scaled gradient at the inputs themselves
    spread: jax.Array  # the most that a perturbation of the inputs has moved each of its entries
    furthest: jax.Array  # `furthest_entry` for a long leaf, whose sketch doesn't tell single entries apart


class EntryAccuracy:
    """Judges the entries of the user's `actual` gradients of some `leaves`."""

    def __init__(self, leaves: Sequence[Any], actual: Sequence[Any], rounding: float) -> None:
        self._leaves, self._actual, self._rounding = list(map(jnp.asarray, leaves)), actual, rounding
        self._is_long = np.array([leaf.size > SKETCH_SIZE for leaf in self._leaves])
        self._scaled_actual = self._scaled(actual)
        # The user's gradient is good enough for this bound, and is known before the loop over the 64-bit runs.
        pairs = zip(self._leaves, self._scaled_actual)
        rows = [_negligible_error(entry_scales(leaf), scaled[: leaf.size], rounding) for leaf, scaled in pairs]
        self._negligible = _padded_rows(rows)

    def _scaled(self, gradients: Sequence[Any]) -> jax.Array:
        return _padded_rows(list(map(_scaled_sketch, self._leaves, gradients)))

    def start(self) -> EntryMeasures:
        zeros = jnp.zeros_like(self._scaled_actual)
        return EntryMeasures(zeros, zeros, jnp.zeros((len(self._leaves), 3)))

    def update(self, measures: EntryMeasures, gradients: Sequence[Any], is_first: Any, counts: Any) -> EntryMeasures:
        """Take in one run's `gradients`. The first run is exact, and a later one adds to the spread if it `counts`."""
        scaled = self._scaled(gradients)
        exact = jnp.where(is_first, scaled, measures.exact)
        change = jnp.abs(scaled - exact)
        spread = jnp.maximum(measures.spread, jnp.where(counts & jnp.isfinite(change), change, 0))
        by_leaf = zip(self._is_long, self._actual, gradients, self._leaves)
        furthest = jnp.stack([furthest_entry(*arrays) if is_long else jnp.zeros(3) for is_long, *arrays in by_leaf])
        return EntryMeasures(exact, spread, jnp.where(is_first, furthest, measures.furthest))

    def excess(self, measures: EntryMeasures) -> jax.Array:
        """Each entry's error as a multiple of the allowed one. It is 0 if a perturbation changes the entry entirely."""
        size, spread = jnp.abs(measures.exact), measures.spread
        # An entry may be small by chance, as a sum of large terms. Its spread shows how large those are.
        terms = jnp.minimum(spread / (MARGIN * SMALLEST_PERTURBATION), jnp.max(size, axis=1, keepdims=True))
        allowed = max(_LEAST_TOLERANCE, tolerance(self._rounding)) * jnp.maximum(size, terms)
        allowed = jnp.maximum(jnp.maximum(allowed, MARGIN * spread), self._negligible)
        excess = jnp.nan_to_num(jnp.abs(self._scaled_actual - measures.exact) / allowed)
        return jnp.where(MARGIN * spread >= size, 0, excess)

    def worst(self, measures: EntryMeasures) -> Accuracy:
        """The figures of each leaf's worst entry, without the scaling."""
        excess, furthest = self.excess(measures), measures.furthest
        columns = jnp.argmax(excess, axis=1)
        worst = np.arange(len(self._leaves)), columns
        index = jnp.where(self._is_long, furthest[:, 0].astype(columns.dtype), columns)
        sizes = jnp.stack([jnp.ravel(entry_scales(leaf))[index[i]] for i, leaf in enumerate(self._leaves)])
        actual = jnp.where(self._is_long, furthest[:, 1], self._scaled_actual[worst] / sizes)
        exact = jnp.where(self._is_long, furthest[:, 2], measures.exact[worst] / sizes)
        error = relative(jnp.abs(actual - exact), jnp.abs(exact))
        allowed = jnp.where(excess[worst] > 1, error / excess[worst], jnp.inf)
        return Accuracy(error, allowed, measures.spread[worst] / sizes, index, actual, exact, is_of_entry=True)
