"""The second derivative, for an entry whose first derivative strong zeros have repaired.

Strong zeros can give the right slope and a wrong second derivative: for `norm(x) ** 2` at 0 they give 0, and it is 2.
So theirs is compared with the second derivative at points very close by, in one irregular direction.

| Nearby, the second derivative | Example at 0 | The result |
|---|---|---|
| tends to the strong zeros' own, on some side | `where(x > 0, sqrt(x), 0)` | that |
| has another limit, the same from all sides | `norm(x) ** 2` | that limit |
| has no limit | `norm(x)` | NaN |
| has a steady, other value further out | `arccos(cos(x)) ** 2`, whose cosine rounds to 1 very close by | NaN |

All of this is traced only if a repaired derivative is differentiated again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._float64.primitive import run_in_float64
from .._jax.custom_rules import is_missing_forward_rule
from .._jaxpr.flat import lower, substituted
from .._jaxpr.sites import all_sites
from .._replay.bounded import BoundedFunction
from .limit_rule import SPACING, DistanceTrend
from .limit_search import FLOAT64, STEEPER, steps_for
from .on_demand import on_demand
from .samples import Arrays, StrongDerivative, directions, promoted

# The first two are short enough for inputs in any units. Rounding may swallow them, which the long step then shows.
STEP, STEP_FROM_ZERO, LONG_STEP = 1e-9, 1e-30, 1e-4
AGREEMENT = 1e-3
# A sample sums a whole row of the Hessian. A looser tolerance would let a large entry hide a wrong small one.
ROUNDING_IN_64_BITS = 1e-7
# A point is three counts: short steps along one line, short steps along a second line, and long steps along the first.
_ON_BOTH_SIDES = (1, SPACING, -1, -SPACING)
_ASIDE = (0, 1, 0)
POINTS = ((0, 0, 0), _ASIDE, *((n, 0, 0) for n in _ON_BOTH_SIDES), *((0, 0, n) for n in _ON_BOTH_SIDES))


def checked_tangents(
    derivative: StrongDerivative, operands: Sequence[Any], moving: list[int], tangents: Arrays
) -> tuple[Arrays, Arrays]:
    """The tangents of the strong-zero derivative, and flags for where they are right.

    Args:
        moving: The positions of the operands that have `tangents`.
    """
    own = _push_forward(derivative.at, operands, moving, tangents)
    plan, _ = steps_for([*own, *tangents])
    run = run_in_float64 if plan is FLOAT64 else lambda fun, *args: fun(*args)
    steps = (STEP_FROM_ZERO, STEP) if plan is FLOAT64 else (plan.ordinary[0],) * 2

    def beside(operands: Sequence[Any], point: Any) -> list[Any]:
        fixed = lax.stop_gradient(list(operands))
        lines = [directions(fixed, derivative.wrt, line) for line in range(2)]
        shifts = [
            jnp.where(fixed[i] == 0, *steps) * (point[0] * first + point[1] * second) + LONG_STEP * point[2] * first
            for i, first, second in zip(derivative.wrt, *lines)
        ]
        moved = [(operands[i] + shift).astype(operands[i].dtype) for i, shift in zip(derivative.wrt, shifts)]
        return substituted(operands, derivative.wrt, moved)

    def probe(operands: Sequence[Any], point: jax.Array) -> Arrays:
        along = [d.astype(t.dtype) for d, t in zip(directions(operands, moving, line=2), tangents)]
        return list(map(promoted, _push_forward(derivative.at, beside(operands, point), moving, along)))

    constant = lax.stop_gradient(list(operands))
    bounded = BoundedFunction(probe, (constant, jnp.zeros(3, jnp.float32)), runs=len(POINTS))

    def compare() -> Arrays:
        rounding = ROUNDING_IN_64_BITS if plan is FLOAT64 else AGREEMENT
        samples, finished = lax.map(functools.partial(bounded, constant), jnp.asarray(POINTS, jnp.float32))
        return [flag & finished.all() for each in samples for flag in _compare_samples(jnp.unstack(each), rounding)]

    flags = on_demand(functools.partial(run, compare), work=derivative.work)
    is_own, has_limit = flags[::2], flags[1::2]
    if bounded.may_run_away:  # the nearby value would need a bounded loop, which can't be differentiated
        return own, is_own
    nearby = _push_forward(lambda at: run(lambda at: derivative.at(beside(at, _ASIDE)), at), operands, moving, tangents)
    chosen = [jnp.where(limit & ~same, new, old) for same, limit, new, old in zip(is_own, has_limit, nearby, own)]
    return chosen, [same | limit for same, limit in zip(is_own, has_limit)]


def _push_forward(
    fun: Callable[[Sequence[Any]], Arrays], operands: Sequence[Any], moving: list[int], tangents: Arrays
) -> Arrays:
    """`jax.jvp` in the operands `moving`. A `custom_vjp` has no forward mode, so there reverse mode is used twice."""

    def restricted(*chosen: Any) -> Arrays:
        return list(fun(substituted(operands, moving, chosen)))

    chosen = [operands[i] for i in moving]
    forward, _ = lower(lambda *chosen: jax.jvp(restricted, chosen, chosen)[1], chosen)
    if not any(is_missing_forward_rule(site.eqn) for site in all_sites(forward)):
        return jax.jvp(restricted, chosen, list(tangents))[1]
    outs, pull = jax.vjp(restricted, *chosen)
    return jax.vjp(pull, [jnp.zeros_like(out) for out in outs])[1](tuple(tangents))[0]


def _compare_samples(samples: Sequence[jax.Array], rounding: float) -> tuple[jax.Array, jax.Array]:
    """Whether the samples at the `POINTS` confirm the one at the centre, and whether they have a common limit."""
    centre, aside, ahead, far_ahead, behind, far_behind, *further_out = samples

    def agree(x: jax.Array, y: jax.Array, tolerance: float = AGREEMENT) -> jax.Array:
        return jnp.isfinite(x) & jnp.isfinite(y) & (jnp.abs(x - y) <= tolerance * jnp.abs(y))

    def tends_to_centre(near: jax.Array, far: jax.Array) -> jax.Array:
        comes_closer = jnp.isfinite(far) & DistanceTrend(jnp.abs(near - centre), jnp.abs(far - centre)).shrinks
        return comes_closer | agree(near, centre, rounding)

    holds_ahead, holds_behind = ~_lacks_a_term(ahead, *further_out[:2]), ~_lacks_a_term(behind, *further_out[2:])
    is_own = (tends_to_centre(ahead, far_ahead) & holds_ahead) | (tends_to_centre(behind, far_behind) & holds_behind)
    has_limit = agree(far_ahead, ahead) & agree(aside, ahead) & (agree(behind, ahead) | jnp.isnan(behind))
    return is_own, has_limit & holds_ahead


def _lacks_a_term(close: jax.Array, long: jax.Array, longer: jax.Array) -> jax.Array:
    """Whether the samples at the long steps have a term that the close one has lost to rounding.

    Two other reasons for a difference are ruled out. A smooth change would grow with the distance, and a function that
    changes on a tiny scale would be far steeper close by.
    """
    gap = jnp.abs(long - close)
    is_steady = jnp.abs(longer - long) < gap / SPACING
    return is_steady & (gap > 10 * AGREEMENT * jnp.abs(long)) & (jnp.abs(close) < STEEPER * jnp.abs(long))
