"""Whether a function has the same value while it is differentiated.

A custom rule returns a value beside its slope, and JAX goes on with that one. If it isn't the function's, `jax.grad`
differentiates another function than the one that a plain call runs, even where each rule has the right slope.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._float64.stepwise import run_in_64_bits
from .compare import RTOL, SOLVER_RTOL, outputs_after_step
from .directions import Directions, StepScale
from .problem import DerivativeProblem

_DIRECTIONS = 4  # along any one of them, the value may happen to stay as it is


class ValueComparison(NamedTuple):
    """Whether any entry of the outputs `differs`, and the worst one as a plain call and as the rules give it."""

    differs: Any
    plain: Any
    by_rules: Any


def compare_values(problem: DerivativeProblem) -> ValueComparison:
    """The two may differ by as much as the value changes if the inputs move by the relative tolerance of a slope."""
    slack = problem.limits.slack
    step = max(SOLVER_RTOL if problem.limits.has_solver else RTOL, slack)
    with_rules = problem.value_with_rules()

    def compare(iterations: Any, *values: Any) -> ValueComparison:
        directions = Directions.of(problem.leaves_of(values), seed=0)
        plain = outputs_after_step(problem, problem.value, iterations, values)

        def moved(stream: jax.Array) -> jax.Array:
            return plain(jnp.where(stream == 0, 0.0, step), directions.random(stream, StepScale.LEAF))[0]

        runs = lax.map(moved, jnp.arange(1 + _DIRECTIONS))  # the first is at the inputs themselves
        value, changes = runs[0], jnp.abs(runs[1:] - runs[0])
        allowed = jnp.max(jnp.where(jnp.isfinite(changes), changes, 0), axis=0) + slack * jnp.abs(value)

        other, finished = outputs_after_step(problem, with_rules, iterations, values)(jnp.zeros(()), directions.zero())
        gap = jnp.where(jnp.isnan(other), jnp.inf, jnp.abs(other - value))
        excess = jnp.where(finished & jnp.isfinite(value) & (gap > allowed), gap, 0)
        worst = jnp.argmax(excess)
        return ValueComparison(excess[worst] > 0, value[worst], other[worst])

    real = jax.ShapeDtypeStruct((), jnp.result_type(float))
    shapes = ValueComparison(jax.ShapeDtypeStruct((), bool), real, real)
    return run_in_64_bits(compare, shapes, [problem.iterations, *problem.values], problem.size, problem.is_quick)
