"""The rule for a limit that `stabilize` and the proof of a fix share."""

import jax.numpy as jnp
import numpy as np
import pytest

from gradguard._repair.limit_rule import SPACING, DistanceTrend, inward_direction


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_step_inward_stays_inside_the_usual_domains(xp):
    x = xp.asarray([0.0, 1.0, -3.0, np.inf, np.nan])
    assert inward_direction(x, 2.0, xp).tolist() == [2, -1, 3, 0, 0]
    assert inward_direction(xp.zeros(2), 0.0, xp).tolist() == [1, 1]


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("distance", "holds"),
    [
        (lambda step: step, {"is_smooth", "converges", "shrinks"}),
        (lambda step: step ** (1 / 3), {"converges", "shrinks"}),
        (lambda step: step**0.2, {"shrinks"}),
        (lambda step: 1 + step, set()),
        (lambda step: (step + 1e-8) / step, set()),
        (lambda step: -np.log(step), {"grows"}),
        (lambda step: step**-0.5, {"grows"}),
    ],
)
@pytest.mark.parametrize("step", [1e-6, 1e-5])
def test_the_trend_of_a_distance(xp, distance, holds, step):
    trend = DistanceTrend(xp.asarray(distance(step)), xp.asarray(distance(SPACING * step)))
    assert {name for name in ("is_smooth", "converges", "shrinks", "grows") if getattr(trend, name)} == holds
