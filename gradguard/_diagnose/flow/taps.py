"""A tap: an identity that measures the gradient which passes through it.

It gets the measurement out of the backward pass as a gradient itself, that of an extra argument, the *sink*:

    sums = jax.grad(lambda sink: rest_of_loss(tap(value, sink)))(np.zeros(SINK_SIZE))
    Backflow.from_sink(sums).norm    # of the gradient of `value`

Gradients add up over the iterations of a loop, and so a sink holds only sums.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOAT16_TINY, FLOAT16_MAX = 2.0**-24, 65504.0
SINK_SIZE = 7

# Squares are summed at three scales, so that one of the sums neither overflows nor underflows in float32. The plain
# one is trusted between these bounds, which leave room for many entries on either side.
_SHIFT = 2.0**70
_PLAIN_LEAST, _PLAIN_MOST = 2.0**-60, 2.0**100


class Backflow(NamedTuple):
    """A value's gradient, over all the times that the value was computed.

    Attributes:
        norm: Its root-mean-square norm.
        runs: How many times that was.
        nonzero: A count of entries, as are the next two.
        below_float16: Those that float16 would round to 0.
        above_float16: Those that it would round to infinity.
    """

    norm: np.ndarray
    runs: np.ndarray
    nonzero: np.ndarray
    below_float16: np.ndarray
    above_float16: np.ndarray

    @staticmethod
    def from_sink(sums: np.ndarray) -> "Backflow":
        runs, scaled_down, plain, scaled_up, *counts = np.moveaxis(sums.astype(np.float64), -1, 0)
        too_large, too_small = plain > _PLAIN_MOST, plain < _PLAIN_LEAST
        squares = np.select([too_large, too_small], [scaled_down * _SHIFT**2, scaled_up / _SHIFT**2], plain)
        return Backflow(np.sqrt(squares / np.maximum(runs, 1)), runs, *counts)


@jax.jit
def _sums(cotangent: jax.Array) -> jax.Array:
    """All in one reduction, since compiling a tap takes time in proportion to its kernels."""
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
def tap(value: jax.Array, sink: jax.Array) -> jax.Array:
    return value


tap.defvjp(lambda value, sink: (value, None), lambda _, cotangent: (cotangent, _sums(cotangent)))
