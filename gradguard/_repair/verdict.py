"""What the derivative on both sides of a singular point says about the derivative at it, entry by entry.

| The samples | Example at 0 | The result |
|---|---|---|
| tend to the strong-zero derivative | `norm(x) ** 2` | that derivative |
| tend to another value | `sqrt(x) ** 2` | that limit |
| tend to one value on each side | `norm(x)` | the strong-zero derivative if it is one of them, or else their mean |
| show a jump or a cusp | `where(x > 0, sqrt(x), 0)` | the strong-zero derivative, by convention |
| grow, on the only side or on both alike | `sqrt(x)` | NaN |
| follow no law, since they are all rounding | `(exp(x) - 1) / x`, from too close | NaN |

Samples are judged by their *gap*, the distance from the strong-zero derivative, and not by their size. The singular
point may be one row among thousands, whose share of an entry is tiny.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

SPACING = 4  # each of a side's three samples is this many times as far out as the one before
SMOOTH = 0.3  # the ratio of successive gaps is 1/4 where the derivative is smooth
SHRINKING = 0.8  # it is 1/2 for a square root, and this lets x ** 0.2 pass
STEADY = 0.05  # the share of the gap by which a limit may drift: `angle + 1e-8` makes it drift by 3%
JUMP = 3  # beside a jump the derivative grows 4 times from sample to sample, and beside a vertical tangent less
LAWFUL = 0.15  # beside a jump or a cusp the samples follow a power or a logarithm, to within this share


class Tolerances(NamedTuple):
    """Differences that don't count.

    Attributes:
        noise: The samples' own rounding, relative to an entry and its leaf.
        negligible: What the program's rounding may do to its derivative, likewise.
        floor: The same for a leaf whose true derivative is zero, in absolute terms.
    """

    noise: float
    negligible: float
    floor: jax.Array

    def around(self, value: jax.Array, typical: jax.Array) -> jax.Array:
        """The difference from a value that is negligible, given the typical size in its leaf."""
        return self.negligible * (jnp.abs(value) + typical) + self.floor


class Verdict(NamedTuple):
    """What the samples at one step say about each entry.

    Attributes:
        value: The derivative, or NaN.
        is_limit: The value is a limit that the strong-zero derivative misses.
        is_clear: The value is a limit of all finite samples, and not a convention.
        is_bounded: The value is a limit, or lies between the limits of a kink.
        is_steady: On each side the samples hardly differ from each other, for all their gap.
        diverges: The samples grow as a power or a logarithm does.
        is_lawful: They follow such a law closely, or have a limit. Rounding noise does neither.
        is_strong: The value is the strong-zero derivative's own, to rounding.
    """

    value: jax.Array
    is_limit: jax.Array
    is_clear: jax.Array
    is_bounded: jax.Array
    is_steady: jax.Array
    diverges: jax.Array
    is_lawful: jax.Array
    is_strong: jax.Array


class _Side:
    """Three samples, nearest first, compared with the strong-zero derivative at the `centre`, which may be NaN."""

    def __init__(
        self, samples: Sequence[jax.Array], centre: jax.Array, typical: jax.Array, tolerances: Tolerances
    ) -> None:
        self.near, self.middle, far = samples
        self.exists = jnp.isfinite(self.near) & jnp.isfinite(self.middle)
        self.gap, self.drift = jnp.abs(self.near - centre), jnp.abs(self.near - self.middle)
        size = jnp.abs(self.near) + typical
        self.noise = tolerances.noise * size
        negligible = tolerances.around(self.near, typical)
        middle_gap, far_drift = jnp.abs(self.middle - centre), jnp.abs(self.middle - far)

        has_centre = jnp.isfinite(centre)
        self.meets_centre = has_centre & (self.gap <= SMOOTH * middle_gap + self.noise)
        self.tends_to_centre = has_centre & (self.gap <= SHRINKING * middle_gap + self.noise)
        self.is_near_centre = self.tends_to_centre | (self.gap <= negligible)
        slows_down = self.drift <= SHRINKING * far_drift + self.noise
        self.converges = jnp.where(has_centre, self.drift <= STEADY * self.gap, slows_down)
        # A ReLU that switches between two samples moves them apart, but by little.
        self.is_bounded = self.converges | slows_down | (has_centre & (self.drift <= negligible))
        is_monotonic = jnp.abs(self.near - far) > jnp.maximum(self.drift, far_drift)
        self.diverges = self.exists & is_monotonic & ~slows_down & (self.drift < JUMP * far_drift)
        sizes = [jnp.abs(sample - jnp.where(has_centre, centre, 0)) for sample in samples]
        is_power = jnp.abs((sizes[0] / sizes[1]) * (sizes[2] / sizes[1]) - 1) <= LAWFUL
        is_logarithm = jnp.abs(self.drift - far_drift) <= LAWFUL * self.drift
        self.is_lawful = self.is_bounded | self.is_near_centre | (is_monotonic & (is_power | is_logarithm))
        # Samples that drift more as they go out are extrapolated. Otherwise the drift comes from an epsilon or from
        # cancellation, from which the further ones suffer less.
        is_smooth = is_monotonic & (self.drift < SHRINKING**2 * far_drift)
        extrapolated = self.near + (self.near - self.middle) * (self.drift / (far_drift - self.drift))
        self.limit = jnp.where(has_centre, jnp.where(is_smooth, extrapolated, self.middle), self.near)


def judge(
    strong: jax.Array,
    typical: jax.Array,
    centre: jax.Array,
    ahead: Sequence[jax.Array],
    behind: Sequence[jax.Array],
    is_confirmed: jax.Array,
    is_frozen: jax.Array,
    tolerances: Tolerances,
) -> Verdict:
    """The verdict on one array of a derivative.

    Args:
        strong: The strong-zero derivative in the program's own precision.
        typical: For each entry, the typical size of that in its leaf.
        centre: The strong-zero derivative in the samples' precision.
        ahead: Three samples on one side, nearest first.
        behind: Those on the other.
        is_confirmed: Whether the function's differences bear the samples out. If not, only `strong` can be the value.
        is_frozen: Whether the function's value stands still in spite of its slope, as it does if the step is too short.
    """
    has_slope = jnp.isfinite(centre)  # at a pole, as of `1 / norm(x)`, the samples have none, and no convention holds
    centre = jnp.where(has_slope, centre, strong)
    has_centre = jnp.isfinite(centre)
    a, b = _Side(ahead, centre, typical, tolerances), _Side(behind, centre, typical, tolerances)
    is_two_sided = a.exists & b.exists

    def on_every_side(holds_ahead: jax.Array, holds_behind: jax.Array) -> jax.Array:
        return (a.exists | b.exists) & (holds_ahead | ~a.exists) & (holds_behind | ~b.exists)

    def mean(of_ahead: jax.Array, of_behind: jax.Array) -> jax.Array:
        return jnp.where(is_two_sided, (of_ahead + of_behind) / 2, jnp.where(a.exists, of_ahead, of_behind))

    spread, drift = jnp.abs(a.near - b.near), a.drift + b.drift + a.noise
    sides_agree = ~is_two_sided | (spread <= jnp.where(has_centre, STEADY * (a.gap + b.gap), 2 * drift))
    is_centre = on_every_side(a.meets_centre, b.meets_centre)
    is_steady = on_every_side(a.converges, b.converges)
    is_limit = is_steady & sides_agree & ~is_centre
    near = mean(a.near, b.near)

    is_kink = is_two_sided & a.is_bounded & b.is_bounded
    centre_is_a_slope = a.tends_to_centre | b.tends_to_centre | (jnp.abs(near - centre) <= drift)
    is_vertical = a.diverges & b.diverges & (spread <= STEADY * drift) & ~a.is_near_centre
    is_lawful = on_every_side(a.is_lawful, b.is_lawful)
    convention = jnp.where(has_slope & is_two_sided & is_lawful & ~is_vertical & ~is_frozen, strong, jnp.nan)
    cases = [
        (is_limit, mean(a.limit, b.limit)),
        (is_centre, centre),
        (is_kink, jnp.where(has_centre & centre_is_a_slope, centre, near)),
        (on_every_side(a.is_near_centre, b.is_near_centre), centre),
    ]
    value = convention
    for holds, then in reversed(cases):
        value = jnp.where(holds, then, value)

    is_clear = is_limit | is_centre
    is_near_strong = jnp.abs(value - strong) <= tolerances.around(value, typical)
    unconfirmed = jnp.where(is_near_strong, strong, jnp.where(is_clear | is_kink, jnp.nan, convention))
    value = jnp.where(is_confirmed, value, unconfirmed)
    is_strong = (value == strong) | ((value == centre) & is_near_strong)
    return Verdict(
        value,
        is_limit=is_limit & is_confirmed,
        is_clear=is_clear & jnp.isfinite(value),
        is_bounded=(is_clear | is_kink) & jnp.isfinite(value),
        is_steady=is_steady,
        diverges=a.diverges | b.diverges,
        is_lawful=is_lawful,
        is_strong=is_strong,
    )
