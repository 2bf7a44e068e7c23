"""The derivative that the user gets: in their own dtypes, and compiled only if their call of the verifier is."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.meshes import barrier
from .problem import Problem

SMALL_INPUTS, SMALL_OUTPUTS = 32, 64  # up to here, checking every entry is the default

Linear = Callable[[list[Any]], list[Any]]  # a derivative at one point: from tangents or cotangents to the others


def _derivative(problem: Problem) -> Linear:
    program, values = problem.derivative, lax.stop_gradient(problem.values)
    return lambda seeds: jax.core.eval_jaxpr(program.jaxpr, program.consts, *values, *seeds)


def is_by_entry(problem: Problem) -> bool:
    """Whether a slope is taken for each input. In forward mode that takes a run for each, and so they must be few."""
    return not problem.forward or problem.size <= SMALL_INPUTS


def mixing_weights(problem: Problem) -> list[Any]:
    """The cotangents of the outputs or, unless `is_by_entry`, the tangents of the leaves. For a loss it is just 1."""
    avals = problem.out_avals if is_by_entry(problem) else problem.seed_avals
    if sum(aval.size for aval in avals) == 1:
        return [np.ones(aval.shape, aval.dtype) for aval in avals]
    random = np.random.default_rng(0)
    weights = [random.uniform(0.5, 1, aval.shape) * random.choice([-1, 1], aval.shape) for aval in avals]
    weights = [weight.astype(aval.dtype) for weight, aval in zip(weights, avals)]
    if not is_by_entry(problem) or len(avals) == 1:
        return weights
    # No output may hide behind a larger one.
    outputs = jax.core.eval_jaxpr(problem.value.jaxpr, problem.value.consts, *lax.stop_gradient(problem.values))
    sizes = [jnp.max(jnp.abs(output), initial=0) for output in outputs]
    scaled = [weight / size for weight, size in zip(weights, sizes)]
    return [jnp.where(jnp.isfinite(new) & (new != 0), new, old) for new, old in zip(scaled, weights)]


def by_leaf(problem: Problem, derivative: Linear, weights: Sequence[Any]) -> list[jax.Array]:
    """An array for each leaf: its gradient or, unless `is_by_entry`, what its tangent alone does to the outputs."""
    if not problem.forward:
        return derivative(list(weights))
    if is_by_entry(problem):
        return problem.leaves(jnp.sum(_lines(problem, derivative) * _joined(weights), axis=1))

    def pushed(leaf: Any) -> jax.Array:
        tangents = derivative([jnp.where(leaf == i, weight, 0) for i, weight in enumerate(weights)])
        return _joined(tangents)

    return [pushed(0)] if len(weights) == 1 else list(lax.map(pushed, jnp.arange(len(weights))))


def own_derivatives(problem: Problem, weights: Sequence[Any]) -> list[jax.Array]:
    """As for `by_leaf`. The barrier keeps XLA from skipping their last rounding, which the user's results have."""
    return barrier(by_leaf(problem, _derivative(problem), weights))


def own_jacobian(problem: Problem) -> jax.Array:
    """Of shape (inputs, outputs)."""
    lines = _lines(problem, _derivative(problem))
    return lines if problem.forward else lines.T


def _lines(problem: Problem, derivative: Linear) -> jax.Array:
    """The Jacobian, with a row for each entry of the tangents or cotangents."""
    avals = problem.seed_avals
    split, size = (problem.leaves, problem.size) if problem.forward else (problem.outputs, problem.out_size)

    def line(i: jax.Array) -> jax.Array:
        parts = split(jnp.arange(size) == i)
        return _joined(derivative([part.astype(aval.dtype) for part, aval in zip(parts, avals)]))

    return lax.map(line, jnp.arange(size))


def _joined(arrays: Sequence[Any]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.result_type(float)) for x in arrays])
