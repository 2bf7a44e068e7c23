"""The derivative at a singular point, estimated entry by entry from three samples on each side of it.

| The samples | Example at 0 | The result |
|---|---|---|
| tend to the strong-zero derivative | `norm(x) ** 2` | that derivative |
| tend to another value | `sqrt(x) ** 2` | that limit |
| tend to one value on each side | `norm(x)` | the strong-zero derivative if it is one of them, or else their mean |
| show a jump or a cusp | `where(x > 0, sqrt(x), 0)` | the strong-zero derivative, by convention |
| grow, on the only side or on both alike | `sqrt(x)` | NaN |
| are erratic, since they are all rounding | `(exp(x) - 1) / x`, from too close | NaN |

The tests look at a sample's *gap*, its distance from the strong-zero derivative, and at its *drift*, the distance to
the next sample. They don't look at its size: the singular point may be in one row of a batch of thousands, which adds
only a tiny share to an entry of the gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .differences import DifferenceCheck
from .limit_rule import STEADY, DistanceTrend

# Towards a jump, the drift grows 4 times from sample to sample. Growth below this factor is a vertical tangent.
JUMP = 3
REGULAR = 0.15  # beside a jump or a cusp the samples follow a power or a logarithm, to within this share


class LimitTolerances(NamedTuple):
    """How small a difference between two derivatives must be to count as rounding.

    Attributes:
        noise: The samples' own rounding, relative to the size of an entry plus the typical size in its leaf.
        negligible: What the program's rounding may do to its derivative, relative to the same.
        floor: What it may do to a leaf whose true derivative is zero, in absolute terms.
    """

    noise: float
    negligible: float
    floor: jax.Array

    def around(self, value: jax.Array, typical: jax.Array) -> jax.Array:
        """The difference from a value that is negligible, given the typical size in its leaf."""
        return self.negligible * (jnp.abs(value) + typical) + self.floor


class LimitEstimate(NamedTuple):
    """What the samples at one step length say about each entry.

    Attributes:
        value: The derivative, or NaN.
        is_limit: The value is a limit that the strong-zero derivative misses.
        is_clear: The value is a limit of all finite samples, and not a convention.
        is_bounded: The value is a limit, or lies between the two limits at a kink.
        is_steady: On each side, the samples' drift is small beside their gap.
        diverges: The samples grow as a power or a logarithm does.
        is_regular: They follow such a curve closely, or have a limit. Rounding noise does neither.
        is_strong: The value is the strong-zero derivative's own, to rounding.
    """

    value: jax.Array
    is_limit: jax.Array
    is_clear: jax.Array
    is_bounded: jax.Array
    is_steady: jax.Array
    diverges: jax.Array
    is_regular: jax.Array
    is_strong: jax.Array


class _SampledSide:
    """Three samples, nearest first, compared with the strong-zero derivative at the `centre`, which may be NaN."""

    def __init__(
        self, samples: Sequence[jax.Array], centre: jax.Array, typical: jax.Array, tolerances: LimitTolerances
    ) -> None:
        near, middle, far = samples
        noise, negligible = tolerances.noise * (jnp.abs(near) + typical), tolerances.around(near, typical)
        gap = DistanceTrend(jnp.abs(near - centre), jnp.abs(middle - centre), noise)
        drift = DistanceTrend(jnp.abs(near - middle), jnp.abs(middle - far), noise)
        self.near, self.gap, self.drift, self.noise = near, gap.near, drift.near, noise
        self.exists = jnp.isfinite(near) & jnp.isfinite(middle)

        has_centre = jnp.isfinite(centre)
        self.meets_centre = has_centre & gap.is_smooth
        self.tends_to_centre = has_centre & gap.shrinks
        self.is_near_centre = self.tends_to_centre | (gap.near <= negligible)
        self.is_steady = jnp.where(has_centre, drift.near <= STEADY * gap.near, drift.shrinks)
        # A ReLU that switches between two samples moves them apart, but by little.
        self.is_bounded = self.is_steady | drift.shrinks | (has_centre & (drift.near <= negligible))

        is_monotonic = jnp.abs(near - far) > jnp.maximum(drift.near, drift.far)
        self.diverges = self.exists & is_monotonic & ~drift.shrinks & (drift.near < JUMP * drift.far)
        sizes = [jnp.abs(sample - jnp.where(has_centre, centre, 0)) for sample in samples]
        is_power = jnp.abs((sizes[0] / sizes[1]) * (sizes[2] / sizes[1]) - 1) <= REGULAR
        is_logarithm = jnp.abs(drift.near - drift.far) <= REGULAR * drift.near
        self.is_regular = self.is_bounded | self.is_near_centre | (is_monotonic & (is_power | is_logarithm))

        # Samples that drift more as they go out are extrapolated, as a geometric series. Otherwise the drift comes from
        # an epsilon or from cancellation, from which the further ones suffer less.
        can_extrapolate = is_monotonic & DistanceTrend(drift.near, drift.far).converges
        extrapolated = near + (near - middle) * (drift.near / (drift.far - drift.near))
        self.limit = jnp.where(has_centre, jnp.where(can_extrapolate, extrapolated, middle), near)


def estimate_limit(
    strong: jax.Array,
    typical: jax.Array,
    centre: jax.Array,
    ahead: Sequence[jax.Array],
    behind: Sequence[jax.Array],
    differences: DifferenceCheck,
    tolerances: LimitTolerances,
) -> LimitEstimate:
    """Apply the table above to one array of a derivative.

    Args:
        strong: The strong-zero derivative in the program's own precision.
        typical: For each entry, the typical size of that in its leaf.
        centre: The strong-zero derivative in the samples' precision.
        ahead: Three samples on one side, nearest first.
        behind: Those on the other.
        differences: Unless finite differences confirm the samples, only `strong` can be the value.
    """
    has_slope = jnp.isfinite(centre)  # false at a pole, as in `1 / norm(x)`, which gets no value by convention
    centre = jnp.where(has_slope, centre, strong)
    has_centre = jnp.isfinite(centre)
    a, b = _SampledSide(ahead, centre, typical, tolerances), _SampledSide(behind, centre, typical, tolerances)
    is_two_sided = a.exists & b.exists

    def on_every_side(holds_ahead: jax.Array, holds_behind: jax.Array) -> jax.Array:
        return (a.exists | b.exists) & (holds_ahead | ~a.exists) & (holds_behind | ~b.exists)

    def mean(of_ahead: jax.Array, of_behind: jax.Array) -> jax.Array:
        return jnp.where(is_two_sided, (of_ahead + of_behind) / 2, jnp.where(a.exists, of_ahead, of_behind))

    spread, drift = jnp.abs(a.near - b.near), a.drift + b.drift + a.noise
    sides_agree = ~is_two_sided | (spread <= jnp.where(has_centre, STEADY * (a.gap + b.gap), 2 * drift))
    is_centre = on_every_side(a.meets_centre, b.meets_centre)
    is_steady = on_every_side(a.is_steady, b.is_steady)
    is_limit = is_steady & sides_agree & ~is_centre
    near = mean(a.near, b.near)

    is_kink = is_two_sided & a.is_bounded & b.is_bounded
    centre_is_a_slope = a.tends_to_centre | b.tends_to_centre | (jnp.abs(near - centre) <= drift)
    is_vertical = a.diverges & b.diverges & (spread <= STEADY * drift) & ~a.is_near_centre
    is_regular = on_every_side(a.is_regular, b.is_regular)
    is_jump_or_cusp = has_slope & is_two_sided & is_regular & ~is_vertical & ~differences.are_frozen
    convention = jnp.where(is_jump_or_cusp, strong, jnp.nan)

    # Each line overrules those above it.
    value = jnp.where(on_every_side(a.is_near_centre, b.is_near_centre), centre, convention)
    value = jnp.where(is_kink, jnp.where(has_centre & centre_is_a_slope, centre, near), value)
    value = jnp.where(is_centre, centre, value)
    value = jnp.where(is_limit, mean(a.limit, b.limit), value)

    is_clear = is_limit | is_centre
    is_near_strong = jnp.abs(value - strong) <= tolerances.around(value, typical)
    unconfirmed = jnp.where(is_near_strong, strong, jnp.where(is_clear | is_kink, jnp.nan, convention))
    value = jnp.where(differences.confirm, value, unconfirmed)
    return LimitEstimate(
        value,
        is_limit=is_limit & differences.confirm,
        is_clear=is_clear & jnp.isfinite(value),
        is_bounded=(is_clear | is_kink) & jnp.isfinite(value),
        is_steady=is_steady,
        diverges=a.diverges | b.diverges,
        is_regular=is_regular,
        is_strong=(value == strong) | ((value == centre) & is_near_strong),
    )
