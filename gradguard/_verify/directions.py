"""The directions in which finite differences step: vectors with an entry for every entry of the leaves.

Each entry is a power of two times a number of a few bits. So bfloat16 holds it exactly, in a quarter of the memory.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._float64.noise import signed
from .._float64.stepwise import always_jit
from .._float64.widen import wide

_LEVELS = 128  # random sizes are multiples of 1 / 128, and bfloat16 has 8 bits


class StepScale(enum.IntEnum):
    """How large the step of an entry is."""

    ENTRY = 0  # in proportion to the entry, which keeps its sign and suits any units
    LEAF = 1  # at least in proportion to the mean size in its leaf, so that the slope of a tiny entry shows
    UNIT = 2  # also at least 1, so that the slopes of a tiny leaf show


@always_jit
def typical_size(x: jax.Array) -> jax.Array:
    """The mean absolute value, or 1 if that is 0."""
    x = wide(x)
    mean = jnp.sum(jnp.where(jnp.isfinite(x), jnp.abs(x), 0)) / max(x.size, 1)
    return jnp.where(mean > 0, mean, 1.0)


def entry_scales(leaf: jax.Array, typical: jax.Array | None = None) -> jax.Array:
    """The size of each entry or, for a zero, the leaf's typical size."""
    size = jnp.abs(wide(leaf))
    return jnp.where(jnp.isfinite(size) & (size > 0), size, typical_size(leaf) if typical is None else typical)


def _power_of_two_below(size: jax.Array) -> jax.Array:
    exponent_bits = jax.lax.bitcast_convert_type(size, jnp.uint64) >> 52 << 52
    return jax.lax.bitcast_convert_type(exponent_bits, jnp.float64)


class Directions(NamedTuple):
    """Makes directions for some real leaves. A `scale` is a `StepScale`, and may be traced."""

    leaves: list[jax.Array]
    typical: list[jax.Array]
    seed: Any

    @staticmethod
    def of(leaves: Sequence[Any], seed: int) -> "Directions":
        return Directions(list(map(jnp.asarray, leaves)), list(map(typical_size, leaves)), np.uint64(seed))

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def dtype(self) -> Any:
        """float64 leaves may have sizes outside the range of bfloat16."""
        return jnp.float64 if any(leaf.dtype == jnp.float64 for leaf in self.leaves) else jnp.bfloat16

    def zero(self) -> jax.Array:
        return jnp.zeros(self.size, self.dtype)

    @always_jit
    def axis(self, i: Any, scale: Any) -> jax.Array:
        """A direction that moves only entry `i`."""
        return jnp.where(jnp.arange(self.size) == i, self._units(scale, None), 0)

    @always_jit
    def random(self, stream: Any, scale: Any, leaves: jax.Array | None = None) -> jax.Array:
        """A direction that moves every entry of the leaves for which the mask `leaves` is true, or of all leaves."""
        sizes = jnp.round(signed(self.seed, stream, (self.size,)) * _LEVELS) / _LEVELS
        return sizes.astype(self.dtype) * self._units(scale, leaves)

    def _units(self, scale: Any, leaves: jax.Array | None) -> jax.Array:
        """For each entry, the power of two that is just below its step at this `scale`."""
        parts = []
        for i, (leaf, typical) in enumerate(zip(self.leaves, self.typical)):
            size = entry_scales(leaf.ravel(), typical)
            least = jnp.maximum(typical, jnp.where(scale == StepScale.UNIT, 1, 0))
            least = jnp.where(scale == StepScale.ENTRY, 0, least)
            unit = _power_of_two_below(jnp.maximum(size, least))
            parts.append((unit if leaves is None else jnp.where(leaves[i], unit, 0)).astype(self.dtype))
        return jnp.concatenate(parts)
