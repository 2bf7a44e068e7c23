"""The derivative that the user actually gets: in their own dtypes, and compiled only if their call is under `jit`.

A whole Jacobian may be too large to compute. So the outputs are combined with random weights into one number, whose
gradient has an array for each leaf. In forward mode with many inputs even that is too dear. There each leaf gets random
tangents in turn, and its array is what those do to the outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.meshes import barrier
from .._replay.bounded import BoundedFunction
from .problem import DerivativeProblem

Linear = Callable[[list[Any]], list[Any]]  # a JVP or VJP at one point


def _as_traced(problem: DerivativeProblem, program: BoundedFunction) -> Linear:
    """One of the problem's programs at its inputs, without the change to 64 bits. It takes any further arguments."""
    values = lax.stop_gradient(problem.values)
    return lambda seeds: jax.core.eval_jaxpr(program.jaxpr, program.consts, *values, *seeds)


def random_weights(problem: DerivativeProblem) -> list[Any]:
    """The weights of the outputs, or else the tangents of the leaves. For a scalar loss, the weight is just 1."""
    avals = problem.out_avals if problem.has_slope_per_entry else problem.seed_avals
    if sum(aval.size for aval in avals) == 1:
        return [np.ones(aval.shape, aval.dtype) for aval in avals]
    random = np.random.default_rng(0)
    weights = [(random.uniform(0.5, 1, a.shape) * random.choice([-1, 1], a.shape)).astype(a.dtype) for a in avals]
    if not problem.has_slope_per_entry or len(avals) == 1:
        return weights
    # Each output is divided by its size, or an error in a small one would be lost beside a large one.
    outputs = _as_traced(problem, problem.value)([])
    scaled = [weight / jnp.max(jnp.abs(output), initial=0) for weight, output in zip(weights, outputs)]
    return [jnp.where(jnp.isfinite(new) & (new != 0), new, old) for new, old in zip(scaled, weights)]


def by_leaf(problem: DerivativeProblem, derivative: Linear, weights: Sequence[Any]) -> list[jax.Array]:
    """The array for each leaf that the top of this file describes."""
    if not problem.forward:
        return derivative(list(weights))
    if problem.has_slope_per_entry:
        return problem.split_leaves(jnp.sum(_on_unit_vectors(problem, derivative) * _joined(weights), axis=1))

    def output_tangents(leaf: Any) -> jax.Array:
        return _joined(derivative([jnp.where(leaf == i, weight, 0) for i, weight in enumerate(weights)]))

    return [output_tangents(0)] if len(weights) == 1 else list(lax.map(output_tangents, jnp.arange(len(weights))))


def actual_derivatives(problem: DerivativeProblem, weights: Sequence[Any]) -> list[jax.Array]:
    # The barrier keeps XLA from skipping the last rounding, which the user's results have.
    return barrier(by_leaf(problem, _as_traced(problem, problem.derivative), weights))


def actual_jacobian(problem: DerivativeProblem) -> jax.Array:
    """Of shape (inputs, outputs)."""
    rows = _on_unit_vectors(problem, _as_traced(problem, problem.derivative))
    return rows if problem.forward else rows.T


def _on_unit_vectors(problem: DerivativeProblem, derivative: Linear) -> jax.Array:
    """The Jacobian, with a row for each entry of the tangents or cotangents."""
    avals = problem.seed_avals
    split, size = (problem.split_leaves, problem.size) if problem.forward else (problem.split_outputs, problem.out_size)

    def row(i: jax.Array) -> jax.Array:
        parts = split(jnp.arange(size) == i)
        return _joined(derivative([part.astype(aval.dtype) for part, aval in zip(parts, avals)]))

    return lax.map(row, jnp.arange(size))


def _joined(arrays: Sequence[Any]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.result_type(float)) for x in arrays])
