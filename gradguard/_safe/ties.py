"""Which eigenvalues or singular values are tied, and how far to move them apart. `linalg.py` says why they move.

Two values are tied if rounding alone could explain the gap between them. That depends on the matrix, and not only on
its largest value: in float32 `diag(1e8, 2, 1)` has three exact values, but rotated it has two that are only noise.

A run of tied values is spread evenly. The loss sees the step as that of a finite difference, so too small a step
drowns in rounding and too large a one changes the gradient. The best is `sqrt(precision)` times the distance over
which the loss changes. That is unknown: for `log` it is the value's own size, and for `exp` it may be the largest
value's. The step lies between the two, and stays small beside the value and its neighbours.

Zeros have no size of their own, and a loss such as `log(w + 1e-6)` changes over a distance that the matrix doesn't
show. So they move no further than rounding has already moved them. `quotients.py` copes with so short a step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array

# A gap of this many roundings of the values themselves leaves a difference quotient 3% off, so it counts as a tie.
# A decomposition's error is also taken to be at most this many roundings of its largest value.
TIE_ROUNDINGS = 32
# Each entry of a matrix has been rounded a few times by the products that made it.
ENTRY_ROUNDINGS = 4
# Independent errors stay within this many standard deviations. Up to this many rows, the worst case is no larger.
DEVIATIONS = 8
# A value moves by at most this share of the way to a neighbour or to zero, so that order and signs are kept.
MAX_SHARE = 0.1
# With a step of fewer roundings than this, the moved values would round to a tie again.
MIN_STEP_ROUNDINGS = 2
# A small tie is treated as at most `precision ** -power` times its size. In float32 that is 7 times, which changes the
# slope of a logarithm by 0.1%. If the caller gives an `eps`, zeros are treated as up to 14 times their neighbour.
SMALL_TIE_POWER, ZERO_TIE_POWER = 1 / 8, 1 / 6
# A run that is wider than this many ties is a dense stretch of the spectrum, whose vectors must not be mixed.
MAX_MIXED_WIDTH = 4


class Ties(NamedTuple):
    """For each value, the run of tied values that it is in.

    Attributes:
        run: A number that the values of one run share.
        at_zero: Whether rounding can't tell the run from zero.
    """

    run: Array
    at_zero: Array

    def pairs(self) -> Array:
        """A matrix that says which two values are tied. Its diagonal is false."""
        return (self.run[..., :, None] == self.run[..., None, :]) & ~jnp.eye(self.run.shape[-1], dtype=bool)


@jax.jit
def uncertainty(a: Array, left: Array, values: Array, right: Array) -> Array:
    """How far rounding may have moved each value of `a = left @ diag(values) @ right^H`."""
    precision = float(jnp.finfo(values.dtype).eps)

    def diagonal(left: Array, a: Array, right: Array) -> Array:
        return jnp.sum(jnp.conj(left) * jnp.matmul(a, right, precision="highest"), axis=-2).real

    # Rounding every entry of `a` moves a value by at most `worst`, to first order. In a large dense matrix the errors
    # mostly cancel, and their root sum of squares is the better measure.
    largest = jnp.max(jnp.abs(values), axis=-1, keepdims=True, initial=0)
    worst = diagonal(jnp.abs(left), jnp.abs(a), jnp.abs(right))
    squares = [jnp.abs(x) ** 2 for x in (left, a / largest[..., None].astype(a.dtype), right)]
    from_entries = precision * jnp.fmin(worst, DEVIATIONS * largest * jnp.sqrt(diagonal(*squares)))
    # The vectors give each value a second time, and the difference shows the solver's own error.
    from_solver = jnp.abs(diagonal(left, a, right) - values)
    # `fmin` also stands in for an estimate that overflowed.
    return jnp.fmin(ENTRY_ROUNDINGS * from_entries + 2 * from_solver, TIE_ROUNDINGS * precision * largest)


@functools.partial(jax.jit, static_argnames=("eps", "positive", "least"))
def separate(values: Array, noise: Array, eps: float | None, positive: bool, least: float) -> tuple[Array, Array, Ties]:
    """Move ascending `values` so that none is tied and, if `positive`, none is zero. The others stay as they are.

    Args:
        noise: The values' `uncertainty`.
        least: The smallest normal number of the dtype that the caller gets the values in.

    Returns:
        The new values, a matrix by which to multiply their vectors, and the ties.
    """
    info = jnp.finfo(values.dtype)
    precision = float(info.eps)
    # XLA may compute an expression once for each of its uses, and round each copy differently. The copies must not
    # disagree on what is tied, and the loss must see the very gaps that the derivative divides by.
    values, noise = lax.optimization_barrier((values, noise))
    axis, sizes = values.ndim - 1, jnp.abs(values)
    largest = jnp.max(sizes, axis=-1, keepdims=True)
    at = lambda x, index: jnp.take_along_axis(x, index, axis=-1)

    # Find the runs. From here on, each value holds the figures of the run that it is in.
    gaps = jnp.diff(values, axis=-1)
    unresolved = jnp.maximum(noise[..., :-1] + noise[..., 1:], TIE_ROUNDINGS * precision * sizes[..., 1:])
    tied = gaps <= unresolved
    edge = jnp.full_like(largest, jnp.inf)
    borders = jnp.concatenate([edge, jnp.where(tied, 0, gaps), edge], axis=-1)
    below, above = borders[..., :-1], borders[..., 1:]
    position = lax.broadcasted_iota(jnp.int32, values.shape, axis)
    start = lax.cummax(jnp.where(below > 0, position, 0), axis)
    end = lax.cummin(jnp.where(above > 0, position, values.shape[-1] - 1), axis, reverse=True)
    count, place = (end - start + 1).astype(values.dtype), (position - start).astype(values.dtype)
    size = jnp.minimum(at(sizes, start), at(sizes, end))
    to_neighbour = jnp.minimum(at(below, start), at(above, end))
    is_zero = (sizes <= noise).astype(jnp.int32)
    zeros_so_far = jnp.cumsum(is_zero, axis=-1)
    at_zero = at(zeros_so_far, end) > at(zeros_so_far - is_zero, start)

    # Choose the step. A longer run gets a smaller one, since its ends move by many steps.
    enlargement = jnp.maximum(precision**-SMALL_TIE_POWER * lax.rsqrt(jnp.maximum(count - 1, 1)), 1)
    scale = jnp.minimum(jnp.sqrt(size) * jnp.sqrt(largest), enlargement * size)
    run_noise = jnp.maximum(at(noise, start), at(noise, end))
    if eps is None:
        scatter = jnp.minimum(jnp.maximum(at(sizes, start), at(sizes, end)), run_noise)
        for_exact_zeros = jnp.where(largest == 0, info.tiny**0.5, precision**2 * jnp.minimum(to_neighbour, largest))
        zero_step = jnp.maximum(jnp.maximum(scatter, for_exact_zeros) / count, least)
    else:
        zero_scale = jnp.minimum(jnp.where(largest == 0, 1, largest), precision**-ZERO_TIE_POWER * to_neighbour)
        zero_step = eps * zero_scale * lax.rsqrt(count)
    step = jnp.where(at_zero, zero_step, (precision**0.5 if eps is None else eps) * scale * lax.rsqrt(count))

    # Zeros move up only, so that a root of them stays real. Any other run spreads to both sides.
    steps_moved = jnp.where(at_zero, place + (positive | (count > 1)), place - (count - 1) / 2)
    farthest = jnp.maximum(at(steps_moved, end), 0.5)
    room = MAX_SHARE * jnp.where(at_zero, to_neighbour, jnp.minimum(to_neighbour, size))
    moved = values + steps_moved * jnp.minimum(
        step, jnp.maximum(room / farthest, MIN_STEP_ROUNDINGS * precision * size)
    )

    ties = Ties(start, at_zero)
    width = at(values, end) - at(values, start)
    is_narrow = width <= MAX_MIXED_WIDTH * jnp.maximum(2 * run_noise, TIE_ROUNDINGS * precision * size)
    return lax.optimization_barrier((moved, _reflection(ties, place, is_narrow & (count > 1) & (eps != 0)), ties))


def _reflection(ties: Ties, place: Array, is_mixed: Array) -> Array:
    """An orthogonal matrix that turns the vectors of each run to an irregular basis of the same space.

    Any basis is as right as another. But `quotients.py` learns about the loss from the diagonal of its gradient, and
    in the basis that a solver picks for a diagonal matrix, that may be all zeros or all alike.
    """
    identity = jnp.eye(place.shape[-1], dtype=bool)
    normal = jnp.where(is_mixed, 0.3 + (0.618034 * place) % 1, 0)
    in_run = jnp.where(ties.pairs() | identity, normal[..., None, :], 0)
    square = jnp.where(is_mixed, jnp.sum(in_run**2, axis=-1), 1)
    return identity.astype(place.dtype) - (2 * normal / square)[..., None] * in_run
