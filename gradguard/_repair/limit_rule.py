"""How the limit of a derivative at a singular point is taken, for NumPy and JAX arrays alike.

The derivative is sampled on a line through the inputs, along `inward_direction`, on both sides of the point. Each
sample is `SPACING` times as far out as the one before. Then `DistanceTrend` tells how a distance, such as that from
the samples to a proposed slope, changes as the point is neared: it goes to 0, it stays, or it grows.

`gg.stabilize` does this on the device (`limit_estimate.py`), and the proof of a fix on the host
(`_diagnose/fixes/limit_check.py`). They ask different questions, and so differ in three things:

- `stabilize` has to find the slope. It takes three samples a side, to extrapolate. A proof only checks the slope that a
  patch gives. Two are enough for that, and each is a whole gradient in 64 bits that the host has to hold.
- `stabilize` searches through many step lengths. A proof pays several runs of the step for each, and so starts with
  the one that suits most programs. It scales the step of a zero by the nonzero entries of its array alone: in a sparse
  array, that one step would otherwise be smaller than a usual epsilon.
- Where the samples grow without bound, as for `sqrt` at 0, `stabilize` leaves the NaN, since nobody would see that it
  had made up a slope. A proof accepts a finite slope, and the report calls it a convention.
"""

from types import ModuleType
from typing import Any, NamedTuple

SPACING = 4

# Bounds on the ratio of a distance at one sample to the same at the next one out. For `step ** p` that is `4 ** -p`.
SMOOTH = 0.3  # p = 1 gives 0.25
CONVERGING = 0.64  # a square root gives 0.5, and a cube root 0.63
SHRINKING = 0.8  # p = 0.2 gives 0.76
# A distance that changes by less than this share is constant. The epsilon in `angle + 1e-8` makes one drift by 3%, and
# the slowest common divergence, that of the slope of `x * log(x)`, by about 10%.
STEADY = 0.05


class DistanceTrend(NamedTuple):
    """A distance at a sample `near` the singular point, and at the next one, which is `SPACING` times as `far` out.

    Each property is an array of flags, one for each entry. The first three say that the distance goes to 0, from the
    strictest test to the mildest. A distance below `noise`, the samples' own rounding, passes all three.
    """

    near: Any
    far: Any
    noise: Any = 0.0

    @property
    def is_smooth(self) -> Any:
        return self.near <= SMOOTH * self.far + self.noise

    @property
    def converges(self) -> Any:
        return self.near <= CONVERGING * self.far + self.noise

    @property
    def shrinks(self) -> Any:
        return self.near <= SHRINKING * self.far + self.noise

    @property
    def grows(self) -> Any:
        return (1 - STEADY) * self.near > self.far


def finite_or_zero(x: Any, xp: ModuleType) -> Any:
    return xp.where(xp.isfinite(x), x, 0)


def inward_direction(x: Any, size: Any, xp: ModuleType) -> Any:
    """The direction in which an input moves: zeros go up by `size`, or else by 1, and other entries go toward 0.

    So a step forward stays inside the usual domains, however many entries are on their edges: those of `sqrt(x)` at 0,
    of `sqrt(1 - x)` at 1, and of `arccos` at both ends. Callers multiply each entry by its own factor between 0.5 and
    1.5, so that ties are broken too.
    """
    return xp.where(x == 0, xp.where(size > 0, size, 1), finite_or_zero(-x, xp))
