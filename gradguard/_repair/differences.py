"""Whether the sampled derivatives are the function's real slope, by finite differences of its values.

Under `stop_gradient` or a surrogate rule they aren't. Their limit would then be a number that nothing confirms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .samples import LineSums

# Between two samples, the trapezoid rule is 4% off for a slope that goes as a square root.
MAX_CURVATURE_ERROR = 0.05
SAME_MISMATCH = 0.1  # a mismatch that comes from rounding or curvature changes several times over between intervals
FLOAT64_EPS, BEYOND_NOISE = 2.0**-52, 100
FROZEN = 1e-3  # a value that changes by less than this share of what its slope predicts has been rounded away


class DifferenceCheck(NamedTuple):
    """What the function's values on a line say of its derivatives there. Each is a single flag.

    Attributes:
        confirm: They agree, on at least one side.
        refute: They don't. If rounding spoils the test, they neither confirm nor refute.
        are_frozen: The values don't change in spite of their slope, since the step is too short.
        skip_something: The values don't lead back to the one at the inputs, so the function changes between the inputs
            and the nearest sample.
    """

    confirm: jax.Array
    refute: jax.Array
    are_frozen: jax.Array
    skip_something: jax.Array


def check_differences(sums: LineSums, offsets: jax.Array, tolerance: float) -> DifferenceCheck:
    """Compare the values with the slopes at seven points: three ahead, three behind, and the inputs themselves."""
    # Each of these has the nearest, the middle and the furthest point along axis 0, and the two sides along axis 1.
    value, slope, spread, offset = (x[:6].reshape(2, 3).T for x in (*sums, offsets))

    # For each of the two intervals, the slope according to the values, less that according to the derivatives.
    inner, outer = jnp.unstack(jnp.diff(value, axis=0) / jnp.diff(offset, axis=0) - (slope[:-1] + slope[1:]) / 2)
    size = (jnp.abs(slope[0] + slope[1]) + spread[0] + spread[1]) / 2
    # A wrong slope could pass a fixed tolerance by chance, so curvature is allowed for only as far as the slope varies.
    curvature = jnp.minimum(jnp.abs(slope[1] - slope[0]) / 2, MAX_CURVATURE_ERROR * size)
    confirm = jnp.any(jnp.isfinite(size) & (jnp.abs(inner) <= curvature + tolerance * size))
    # A surrogate rule gives the same mismatch in both intervals, and rounding doesn't.
    refutes = jnp.abs(inner - outer) < SAME_MISMATCH * jnp.abs(inner)
    stands_still = jnp.abs(value[2] - value[0]) < FROZEN * jnp.abs(slope[2] * offset[2])

    slope_halfway = slope[0] - (slope[1] - slope[0]) * offset[0] / (offset[1] - offset[0]) / 2
    skipped = jnp.abs((value[0] - sums.value[-1]) / offset[0] - slope_halfway)
    noise = jnp.abs(inner) + jnp.abs(outer) + FLOAT64_EPS * (size + jnp.abs(value[0]))
    return DifferenceCheck(
        confirm,
        refute=jnp.any(refutes) & ~confirm,
        are_frozen=jnp.any(stands_still & ~refutes) & ~confirm,
        skip_something=jnp.any(skipped > BEYOND_NOISE * noise),
    )
