"""The worst gradient since a monitor's last record, kept without a new array in its state.

A checkpoint is restored into the structure that `init` gives, by Orbax, Flax and Equinox alike. A further field, or
another shape, would make every stored `MonitorState` unreadable. But its `version` is a 32-bit integer, of which the
number of the format needs 8. So the rest hold what there is to remember:

    bits 0-7    the number of the format
    bit  8      whether a gradient was not finite
    bits 9-30   the largest finite norm: a float32, without its sign and the last 9 bits of its mantissa

Those are all zero after a record, and in a state that was stored without them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._device.shards import gathered
from ..._jax.meshes import manual_axes
from ..._jax.placement import expects_accelerator
from ..wrapping import max_over_shards
from . import sharded

FORMAT_BITS, _NONFINITE_BIT, _NORM_BITS = 0xFF, 0x100, 0x7FFFFE00
_HALF_OF_LAST_PLACE = 0x100  # added to round a norm to the nearest, which leaves it within 3.1e-5 of itself
_LARGEST_NORM = 3.4e38  # just under float32's largest, so that rounding can't make it infinite
# Divided by the largest float to this power, all entries have squares whose sum is far from overflowing. And those of a
# gradient whose plain sum overflows still have squares that are far from underflowing.
_SHRINK_POWER = 0.7


def _norm(grads: list[jax.Array]) -> jax.Array:
    """The global norm, in one pass over the gradients unless that overflows. It is finite if all their entries are."""
    dtype = jnp.float64 if any(jnp.finfo(x.dtype).bits == 64 for x in grads) else jnp.float32
    shrink = 2.0 ** -int(_SHRINK_POWER * jnp.finfo(dtype).maxexp)

    def scaled_by(factor: float) -> jax.Array:
        sizes = [(jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(dtype) for x in grads]
        return jnp.sqrt(sum(jnp.sum(jnp.square(x * factor)) for x in sizes))

    def capped() -> jax.Array:
        shrunk = scaled_by(shrink)
        return jnp.where(jnp.isfinite(shrunk), jnp.minimum(shrunk, _LARGEST_NORM * shrink) / shrink, shrunk)

    plain = scaled_by(1.0)
    if expects_accelerator() or jax.device_count() > 1:  # a branch may cost a wait, and a GPU fuses the two sums
        return jnp.where(jnp.isfinite(plain), plain, capped())
    return lax.cond(jnp.isfinite(plain), lambda: plain, capped)


def _norms_of_blocks(grads: list[jax.Array], splits: Sequence[sharded.Split], axes: list[Any]) -> jax.Array:
    """Inside `shard_map` or `pmap`, the norm of each leaf on each shard. It is 0 for a shard that copies another."""
    norms = gathered(jnp.stack([_norm([x]).astype(float) for x in grads]), axes)
    checksums = sharded.bits(norms)
    counts = [sharded.distinct_shards(checksums[..., i], axes, split) for i, split in enumerate(splits)]
    return jnp.where(jnp.stack(counts, axis=-1), norms, 0)


@functools.partial(jax.jit, static_argnums=1)
def of_step(grads: list[jax.Array], splits: tuple[sharded.Split, ...]) -> tuple[jax.Array, jax.Array]:
    """The global norm of one step's gradient, or 0 if that isn't finite, and a flag that is set if it isn't."""
    grads = lax.stop_gradient(grads)
    norm = _norm([_norms_of_blocks(grads, splits, axes)] if (axes := list(manual_axes())) else grads)
    is_finite = jnp.isfinite(norm)
    size = jnp.where(is_finite, jnp.minimum(norm, _LARGEST_NORM), 0).astype(jnp.float32)
    size, is_bad = max_over_shards(jnp.stack([size, (~is_finite).astype(jnp.float32)]))
    return size, is_bad > 0


@jax.jit
def with_step(version: jax.Array, size: jax.Array, is_bad: jax.Array, is_recorded: jax.Array) -> jax.Array:
    """A state's `version`, updated with what `of_step` gave.

    After a recorded step, only the format's number is left.
    """
    # Positive floats are ordered as their bits are.
    bits = (lax.bitcast_convert_type(size, jnp.int32) + _HALF_OF_LAST_PLACE).astype(version.dtype) & _NORM_BITS
    largest = jnp.maximum(version & _NORM_BITS, bits)
    nonfinite = (version & _NONFINITE_BIT) | jnp.where(is_bad, _NONFINITE_BIT, 0).astype(version.dtype)
    return (version & FORMAT_BITS) | jnp.where(is_recorded, 0, largest | nonfinite)


def unpacked(version: Any) -> tuple[np.ndarray, np.ndarray]:
    """On the host: the largest finite norm since the last record, and whether any gradient was not finite."""
    version = np.asarray(version, np.int32)
    return np.asarray(version & _NORM_BITS, np.int32).view(np.float32), (version & _NONFINITE_BIT) != 0
