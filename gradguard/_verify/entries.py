"""Rounding error entry by entry, so that a small entry of a leaf can't hide behind a large one.

A leaf may hold parameters in different units. So each slope is taken times the size of its own parameter, which makes
it the change of the loss for a change of that parameter by its own size:

    amounts = [1030, 3e-4]     gradient = [2.8e-10, -9.7e-4]     scaled = [2.9e-7, -2.9e-7]

A long leaf is judged on the bins of its scaled gradient's fingerprint, which stand in for its entries.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._float64.noise import FINGERPRINT_SIZE, fingerprint
from .._float64.stepwise import fused
from .._float64.widen import wide
from .directions import own_sizes
from .own import SMALL_INPUTS
from .rounding import MARGIN, SMALLEST_NUDGE, UNDERFLOW, tolerance, unit_roundoff

# Among many entries, some are further off than the leaf as a whole. So one entry may be off by more than a leaf.
_LEAST_TOLERANCE = 0.03
_NEGLIGIBLE_ROUNDINGS = 1700  # 1e-4 in float32
_OTHER_UNITS = 1000  # two parameters whose sizes differ by this factor


def negligible_error(sizes: Any, scaled: Any, rounding: float, xp: ModuleType = jnp) -> Any:
    """For each entry of a leaf's `scaled` gradient, an error that is no fault, however much of that entry it is.

    The slope of a saturated `tanh` is off by all of itself, and a healthy network has many such entries. What excuses
    them is the larger slopes of their kind. In a short vector, parameters of very different `sizes` are no one kind.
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
        allowed = np.maximum(negligible_error(sizes, reference, rounding, np), tolerance(rounding) * np.abs(reference))
        return not np.any(np.abs(found - reference) > allowed)


class WorstEntries(NamedTuple):
    """One entry for each leaf, with the fields of `Accuracy`. If none is spoiled, `error` is at most `allowed`."""

    error: Any
    allowed: Any
    spread: Any
    index: Any
    own: Any
    exact: Any


@fused
def _scaled_print(value: jax.Array, gradient: jax.Array) -> jax.Array:
    return fingerprint(own_sizes(value) * wide(gradient))


@fused
def furthest_entry(own: jax.Array, exact: jax.Array, value: jax.Array | None = None) -> jax.Array:
    """The index of the entry that is furthest off, and its two values. With the leaf's `value`, on its own scale."""
    own, exact = jnp.ravel(own), jnp.ravel(exact)
    gaps = jnp.abs(wide(own) - exact)
    index = jnp.argmax(gaps if value is None else gaps * jnp.ravel(own_sizes(value)))
    return jnp.stack([index.astype(exact.dtype), wide(own[index]), exact[index]])


def _stacked(rows: Sequence[jax.Array]) -> jax.Array:
    longest = max(row.size for row in rows)
    return jnp.stack([jnp.pad(row, (0, longest - row.size)) for row in rows])


class Entries:
    """The user's `own` gradients of some `leaves`. Fingerprints are stacked here, with a row for each leaf."""

    def __init__(self, leaves: Sequence[Any], own: Sequence[Any], rounding: float) -> None:
        self._leaves, self._own, self._rounding = list(map(jnp.asarray, leaves)), own, rounding
        self._found = self.prints(own)
        # The user's own gradient is good enough for a bound, and is known before the loop over nudges.
        rows = [
            negligible_error(own_sizes(leaf), row[: leaf.size], rounding)
            for leaf, row in zip(self._leaves, self._found)
        ]
        self._negligible = _stacked(rows)

    def blank(self) -> list[jax.Array]:
        """Zeros in the shapes of the arguments of `worst`."""
        return [jnp.zeros_like(self._found), jnp.zeros_like(self._found), jnp.zeros((len(self._leaves), 3))]

    def prints(self, gradients: Sequence[Any]) -> jax.Array:
        return _stacked(list(map(_scaled_print, self._leaves, gradients)))

    def furthest(self, gradients: Sequence[Any]) -> jax.Array:
        """What `worst` needs to know of the exact gradients besides their fingerprints, which only a long leaf does."""
        rows = []
        for leaf, own, exact in zip(self._leaves, self._own, gradients):
            rows.append(furthest_entry(own, exact, leaf) if leaf.size > FINGERPRINT_SIZE else jnp.zeros(3))
        return jnp.stack(rows)

    def _allowed(self, exact: jax.Array, spread: jax.Array) -> jax.Array:
        """The absolute error that each entry may have, if nudges of the inputs move it by `spread`."""
        # An entry may be small by chance, as a sum of large terms. A nudge shows how large those are.
        terms = jnp.minimum(spread / (MARGIN * SMALLEST_NUDGE), jnp.max(jnp.abs(exact), axis=1, keepdims=True))
        allowed = max(_LEAST_TOLERANCE, tolerance(self._rounding)) * jnp.maximum(jnp.abs(exact), terms)
        return jnp.maximum(jnp.maximum(allowed, MARGIN * spread), self._negligible)

    def excess(self, exact: jax.Array, spread: jax.Array) -> jax.Array:
        """Above 1 for an entry that is spoiled. One that a nudge changes entirely is only noise."""
        excess = jnp.nan_to_num(jnp.abs(self._found - exact) / self._allowed(exact, spread))
        return jnp.where(MARGIN * spread >= jnp.abs(exact), 0, excess)

    def worst(self, exact: jax.Array, spread: jax.Array, furthest: jax.Array) -> WorstEntries:
        excess, rows = self.excess(exact, spread), np.arange(len(self._leaves))
        bins = jnp.argmax(excess, axis=1)
        is_long = np.array([leaf.size > FINGERPRINT_SIZE for leaf in self._leaves])
        index = jnp.where(is_long, furthest[:, 0].astype(bins.dtype), bins)
        sizes = jnp.stack([jnp.ravel(own_sizes(leaf))[index[i]] for i, leaf in enumerate(self._leaves)])
        own = jnp.where(is_long, furthest[:, 1], self._found[rows, bins] / sizes)
        true = jnp.where(is_long, furthest[:, 2], exact[rows, bins] / sizes)
        gap = jnp.abs(own - true)
        error = jnp.where(gap <= UNDERFLOW, 0, gap / jnp.maximum(jnp.abs(true), UNDERFLOW))
        allowed = jnp.where(excess[rows, bins] > 1, error / excess[rows, bins], jnp.inf)
        return WorstEntries(error, allowed, spread[rows, bins] / sizes, index, own, true)
