"""Whether a function has the same value while it is differentiated.

A custom rule returns a value beside its slope, and JAX goes on with that one. If it isn't the function's, `jax.grad`
differentiates another function than the one that a plain call runs, even where each rule has the right slope.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._float64.stepwise import fused, run_in_64_bits
from .compare import RTOL, SOLVER_RTOL, evaluate
from .directions import Directions, Scale
from .problem import Problem

_NUDGES = 4  # along any one direction, the value may happen to stay as it is


class Values(NamedTuple):
    """The output entry that `differs` most, by its flat `index`: as a plain call gives it, and as the rules do."""

    differs: Any
    index: Any
    plain: Any
    by_rules: Any


def compare_values(problem: Problem) -> Values:
    """The two may differ by as much as the value changes when the inputs move by the tolerance for a slope."""
    share = max(SOLVER_RTOL if problem.solver else RTOL, problem.slack)
    with_rules = problem.value_with_rules()

    def compare(iterations: Any, *values: Any) -> Values:
        directions = Directions.of([values[i] for i in problem.indices], seed=0)
        plain = fused(functools.partial(evaluate, problem, problem.value))

        def nudged(stream: jax.Array) -> jax.Array:
            step = jnp.where(stream == 0, 0.0, share)
            return plain(iterations, list(values), step, directions.random(stream, Scale.BROAD))[0]

        runs = lax.map(nudged, jnp.arange(1 + _NUDGES))
        value, moves = runs[0], jnp.abs(runs[1:] - runs[0])
        allowed = jnp.max(jnp.where(jnp.isfinite(moves), moves, 0), axis=0) + problem.slack * jnp.abs(value)

        at_the_inputs = iterations, list(values), jnp.zeros(()), directions.none()
        other, finished = fused(functools.partial(evaluate, problem, with_rules))(*at_the_inputs)
        gap = jnp.where(jnp.isnan(other), jnp.inf, jnp.abs(other - value))
        excess = jnp.where(finished & jnp.isfinite(value) & (gap > allowed), gap, 0)
        index = jnp.argmax(excess)
        return Values(excess[index] > 0, index, value[index], other[index])

    real = jax.ShapeDtypeStruct((), jnp.result_type(float))
    shapes = Values(jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), jnp.int32), real, real)
    return run_in_64_bits(compare, shapes, [problem.iterations, *problem.values], problem.size)
