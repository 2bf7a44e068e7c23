"""The slope of a function along one direction by finite differences, with an estimate of its uncertainty.

No single step size suits every function: a large step meets curvature, and a small one rounding. So central differences
are taken at twelve sizes, improved by Richardson extrapolation, and the one with the least uncertainty is chosen.
Arrays here have a row for each step size, from large to small, and a column for each output.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RATIO = 4
STEPS = 2.0**-5 * float(RATIO) ** -np.arange(12)
EVALUATIONS = 2 * len(STEPS)


class SlopeEstimate(NamedTuple):
    """One entry for each output of the function."""

    slope: jax.Array
    uncertainty: jax.Array  # infinite if too few steps stayed inside the domain
    kink: jax.Array  # the right slope less the left one, where they clearly differ; otherwise 0
    jump: jax.Array  # whether the smallest steps change the value about as much as larger ones
    size: jax.Array  # the function's largest finite magnitude over all steps
    coarse: jax.Array  # the slope from the largest steps, if the smallest change nothing at all; otherwise NaN
    wander: jax.Array  # how far the slopes over the larger steps are from `slope`


def _extrapolate(slopes: jax.Array, power: int) -> jax.Array:
    """Combine neighbouring step sizes so that the error term in `step**power` cancels."""
    return slopes[1:] + (slopes[1:] - slopes[:-1]) / (RATIO**power - 1)


def estimate_slope(along: Callable[[jax.Array], jax.Array], centre: jax.Array, precision: float) -> SlopeEstimate:
    """The slope at 0 of `along`, whose value there is the vector `centre`, computed to relative `precision`."""
    return slope_from_values(lax.map(along, jnp.concatenate([STEPS, -STEPS])), centre, precision, jnp)


def slope_from_values(values: Any, centre: Any, precision: float, xp: ModuleType) -> SlopeEstimate:
    """The same, from the values at all `STEPS` ahead and then at those behind. `xp` is `jax.numpy` or `numpy`."""

    def finite_or(x: Any, otherwise: float) -> Any:
        return xp.where(xp.isfinite(x), x, otherwise)

    above, below = xp.split(values, 2)
    steps = xp.asarray(STEPS)[:, None]
    central = (above - below) / (2 * steps)
    first = _extrapolate(central, 2)
    second = _extrapolate(first, 4)
    size = xp.max(finite_or(xp.abs(values), 0), axis=0)

    # At the smallest steps the slopes differ only by rounding, so their scatter measures the noise in the values.
    scatter = xp.max(finite_or(xp.abs(xp.diff(first[-3:], axis=0)) * steps[-2:], 0), axis=0)
    # An operation that can't run in 64 bits also rounds its inputs, which costs in proportion to the slope.
    local = xp.abs(centre) + xp.max(finite_or(xp.abs(central), 0)[:-4], axis=0) * (precision > 1e-10)
    noise = xp.maximum(scatter, precision * local) / steps

    # Coarse steps can agree with each other and be wrong, by stepping over a narrow feature of the function. So
    # an estimate gets more uncertain by as much as any finer step contradicts it.
    drift = xp.abs(xp.diff(central, axis=0))
    allowed = 10 * noise + 2 * xp.concatenate([drift, drift[-1:]])
    finer = (np.arange(len(STEPS)) > np.arange(len(second))[:, None] + 2)[..., None]
    excess = finite_or(xp.abs(second[:, None] - central) - allowed, 0)
    contradiction = xp.max(xp.where(finer, excess, 0), axis=1)
    change = xp.abs(xp.diff(second, axis=0))
    change = xp.maximum(xp.concatenate([change, change[-1:]]), xp.abs(second - first[1:]))
    uncertainties = finite_or(change + noise[2:] + contradiction, xp.inf)
    best = xp.argmin(uncertainties, axis=0)[None]
    slope, uncertainty = (xp.take_along_axis(x, best, axis=0)[0] for x in (second, uncertainties))

    # The gap between one-sided slopes shrinks with the step where the function is smooth, and stays at a kink.
    gap = (above - 2 * centre + below) / steps
    candidate = gap[:-2]
    later = (np.arange(len(STEPS)) > np.arange(len(candidate))[:, None])[..., None]
    stays = xp.abs(gap - candidate[:, None]) <= 0.3 * xp.abs(candidate[:, None]) + 10 * noise
    clear = xp.all(stays | ~later, axis=1) & (0.3 * xp.abs(candidate) > 10 * noise[2:])
    kink = xp.take_along_axis(xp.where(clear, candidate, 0), xp.argmax(clear, axis=0)[None], axis=0)[0]

    spread = xp.abs(above - centre) + xp.abs(below - centre)
    jump = (spread[-1] > 0.5 * spread[-4]) & (spread[-1] > max(1e-6, 1e3 * precision) * size)
    # A value that has lost most of its digits inside the function moves in stairs, and is flat between them.
    coarse = xp.where(central[-1] == 0, second[0], xp.nan)
    wander = xp.max(finite_or(xp.abs(central[: len(central) // 2] - slope), 0), axis=0)
    return SlopeEstimate(slope, uncertainty, kink, jump, size, coarse, wander)
