"""Random numbers for 64-bit programs, and short random summaries of large arrays.

The numbers come from a hash of each entry's position. `jax.random` would take longer to compile than all the rest, and
a hash fuses with whatever uses it, so that no array of noise is ever stored. 64-bit types must be switched on.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .stepwise import always_jit
from .widen import wide

# The norm of a longer array is known from its sketch to about 2%.
SKETCH_SIZE = 1024

_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def _mixed(z: Any) -> jax.Array:
    """The SplitMix64 hash."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * np.uint64(factor)
    return z


def uniform(seed: Any, stream: Any, shape: tuple[int, ...]) -> jax.Array:
    """Numbers from 0 to 1. Each `seed` and `stream`, which may be traced, gives others."""
    start = _mixed(_mixed(jnp.asarray(seed, jnp.uint64) + _STRIDE) + jnp.asarray(stream, jnp.uint64) * _STRIDE)
    bits = _mixed(start + jnp.arange(math.prod(shape), dtype=jnp.uint64) * _STRIDE)
    return ((bits >> 11).astype(jnp.float64) * 2.0**-53).reshape(shape)


def signed(seed: Any, stream: Any, shape: tuple[int, ...]) -> jax.Array:
    """Numbers of either sign, with sizes from 0.5 to 1. None is so small that it would hide its entry."""
    centred = uniform(seed, stream, shape) - 0.5
    return centred + jnp.where(centred < 0, -0.5, 0.5)


@always_jit
def sketch(x: Any) -> jax.Array:
    """A count sketch of `x`: a short 64-bit vector that is linear in `x`, and has about its norm.

    The entries get random signs and are summed into a fixed number of bins. So two gradients of a large model can be
    compared without keeping either. A short array is its own sketch.
    """
    x = jnp.ravel(wide(x))
    if jnp.iscomplexobj(x):
        x = jnp.concatenate([x.real, x.imag])
    if x.size <= SKETCH_SIZE:
        return x
    x = jnp.where(uniform(0, 0, x.shape) < 0.5, x, -x)
    whole = x.size - x.size % SKETCH_SIZE
    rest = jnp.pad(x[whole:], (0, SKETCH_SIZE - x.size + whole))
    return x[:whole].reshape(-1, SKETCH_SIZE).sum(axis=0) + rest
