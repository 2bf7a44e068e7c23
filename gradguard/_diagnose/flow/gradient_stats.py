"""Measuring the gradient of an intermediate value, without a callback.

`measure_gradient` is an identity with an extra argument, the accumulator. Its backward rule returns some sums over the
value's cotangent as if they were the accumulator's gradient, and so `jax.grad` brings them out:

    sums = jax.grad(lambda accumulator: rest_of_loss(measure_gradient(value, accumulator)))(np.zeros(SUMS_SIZE))
    GradientStats.from_sums(sums).norm    # of the gradient of `value`

JAX adds up gradients over the iterations of a loop, so only sums can be measured in this way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.meshes import barrier

FLOAT16_TINY, FLOAT16_MAX = 2.0**-24, 65504.0
SUMS_SIZE = 7

# Squares are summed at three scales, so that one of the sums neither overflows nor underflows in float32. The plain
# one is trusted between these bounds, which leave room for many entries on either side.
_SHIFT = 2.0**70
_PLAIN_LEAST, _PLAIN_MOST = 2.0**-60, 2.0**100


class GradientStats(NamedTuple):
    """Statistics of a value's gradient, over all the times that the value was computed.

    Attributes:
        norm: The root mean square of its norms.
        runs: How many times that was.
        nonzero: The number of entries that weren't 0.
        below_float16: How many of those float16 would round to 0.
        above_float16: How many it would round to infinity.
    """

    norm: np.ndarray
    runs: np.ndarray
    nonzero: np.ndarray
    below_float16: np.ndarray
    above_float16: np.ndarray

    @property
    def typical(self) -> float:
        """The root mean square of the entries that weren't 0. There must be some."""
        return float(self.norm / np.sqrt(self.nonzero / self.runs))

    @staticmethod
    def from_sums(sums: np.ndarray) -> "GradientStats":
        runs, scaled_down, plain, scaled_up, *counts = np.moveaxis(sums.astype(np.float64), -1, 0)
        too_large, too_small = plain > _PLAIN_MOST, plain < _PLAIN_LEAST
        squares = np.select([too_large, too_small], [scaled_down * _SHIFT**2, scaled_up / _SHIFT**2], plain)
        return GradientStats(np.sqrt(squares / np.maximum(runs, 1)), runs, *counts)


@jax.jit
def _sums(cotangent: jax.Array) -> jax.Array:
    """The sums that `from_sums` reads. They come from one reduction, since each kernel adds to the compile time."""
    if cotangent.dtype.itemsize < 4:  # XLA's GPU compiler drops a cast to a narrow float and back, with its rounding
        cotangent = barrier(cotangent)
    size = jnp.abs(cotangent).astype(float)
    terms = []
    for scale in (1 / _SHIFT, 1, _SHIFT):
        # Without the minimum, XLA squares the scale of a scalar first, and that overflows.
        terms.append(jnp.square(jnp.minimum(size * scale, jnp.finfo(size.dtype).max)))
    for counted in (size > 0, (size > 0) & (size < FLOAT16_TINY), size > FLOAT16_MAX):
        terms.append(counted.astype(float))

    def add(left: list[jax.Array], right: list[jax.Array]) -> list[jax.Array]:
        return [a + b for a, b in zip(left, right)]

    zeros = [np.zeros((), size.dtype)] * len(terms)
    return jnp.stack([1, *lax.reduce(terms, zeros, add, tuple(range(size.ndim)))])


@jax.custom_vjp
def measure_gradient(value: jax.Array, accumulator: jax.Array) -> jax.Array:
    return value


measure_gradient.defvjp(lambda value, accumulator: (value, None), lambda _, cotangent: (cotangent, _sums(cotangent)))
