"""Whether a derivative's formula is right: it is compared with finite differences, both in 64 bits."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._delivery.deadline import check_deadline, current_deadline, with_progress
from .._float64.primitive import with_x64
from .._float64.stepwise import is_stepwise, run_in_64_bits
from .._jax.arrays import is_traced
from .._jax.tracing import is_staging
from .._report.display.progress import track
from .actual import actual_jacobian
from .compare import SlopeComparison, worst_of
from .differences import EVALUATIONS
from .problem import SMALL_INPUTS, SMALL_OUTPUTS, DerivativeProblem
from .result import LeafCheck
from .sampling import check_random_directions
from .trees import tree_index, tree_stack

CHUNK = 128  # entries; between two chunks, progress is shown and the time budget is checked


class StackedChecks(NamedTuple):
    """The results of a comparison, with arrays in place of a `Verification`'s dicts."""

    leaves: LeafCheck  # of shape (leaves,)
    evaluations: Any
    entries: LeafCheck | None  # of shape (inputs, outputs), if every entry was checked


def check_formula(
    problem: DerivativeProblem, exhaustive: bool | None, seed: int, actual: Sequence[Any] = ()
) -> StackedChecks:
    """If the user's `actual` derivatives are given, the results show those as `analytic`. The verdicts are the same."""
    arguments = [problem.iterations, *problem.values, *(actual if problem.is_gradient else ())]
    entries = None
    if exhaustive or (exhaustive is None and problem.size <= SMALL_INPUTS and problem.out_size <= SMALL_OUTPUTS):
        found = entries = _every_entry(problem, seed, arguments)
        evaluations = np.int32(2 * EVALUATIONS * problem.size)
        if actual and not problem.is_gradient:
            found = entries = dataclasses.replace(entries, analytic=actual_jacobian(problem))
    else:
        found, evaluations = _random_directions(problem, seed, arguments)

    @jax.jit
    def by_leaf(found: LeafCheck) -> LeafCheck:
        if entries:
            spans = map(slice, problem.bounds, problem.bounds[1:])
            found = tree_stack([worst_of(tree_index(found, span)) for span in spans])
        index_in_leaf = found.index - problem.bounds[:-1].astype(np.int32)
        return dataclasses.replace(found, index=jnp.where(found.index < 0, -1, index_in_leaf))

    return StackedChecks(by_leaf(found), evaluations, entries)


def _shapes(*shape: int) -> LeafCheck:
    """The types of a `LeafCheck` once it has left the 64-bit call."""
    integer: Any = jax.ShapeDtypeStruct(shape, jnp.int32)
    real: Any = jax.ShapeDtypeStruct(shape, jnp.result_type(float))
    return LeafCheck(integer, real, integer, real, real, real)


def _comparison(problem: DerivativeProblem, arguments: Sequence[Any], seed: int, every_row: bool) -> SlopeComparison:
    """A 64-bit call can't close over tracers, so it gets all that it needs as the flat `arguments` made above."""
    iterations, *rest = arguments
    count = len(problem.values)
    return SlopeComparison(problem, rest[:count], rest[count:], iterations, seed, every_row)


def _every_entry(problem: DerivativeProblem, seed: int, arguments: list[Any]) -> LeafCheck:
    size = min(CHUNK, problem.size)

    def chunk(start: jax.Array, *arguments: Any) -> LeafCheck:
        comparison = _comparison(problem, arguments, seed, every_row=True)
        return lax.map(comparison.check_entry, jnp.minimum(start + jnp.arange(size), problem.size - 1))

    run = with_x64(chunk, _shapes(size, problem.out_size))
    starts = np.arange(0, problem.size, size, dtype=np.int32)
    if is_traced(problem.values) or is_staging():
        found = jax.tree.map(jnp.concatenate, lax.map(lambda start: run(start, *arguments), starts))
    else:
        # Only a diagnosis has a deadline, and it has a progress line of its own.
        shows_bar = len(starts) > 1 and sys.stderr.isatty()
        parts = []
        for start in with_progress(starts, "part") if current_deadline() else track(starts, "Verifying", shows_bar):
            check_deadline()
            parts.append(jax.block_until_ready(run(start, *arguments)))
        found = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
    return tree_index(found, slice(problem.size))  # the last chunk was filled up with repeats


def _random_directions(problem: DerivativeProblem, seed: int, arguments: list[Any]) -> tuple[LeafCheck, jax.Array]:
    def run(locate: bool) -> tuple[LeafCheck, jax.Array]:
        check_deadline()
        check = lambda *args: check_random_directions(_comparison(problem, args, seed, every_row=False), locate)
        shapes = _shapes(len(problem.shapes)), jax.ShapeDtypeStruct((), jnp.int32)
        return run_in_64_bits(check, shapes, arguments, problem.size, problem.is_quick)

    # Most gradients are right, and then the search for the wrong entry need not be compiled.
    if not (is_traced(problem.values) or is_staging() or is_stepwise(problem.size, arguments)):
        checks, evaluations = run(locate=False)
        if evaluations:
            return checks, evaluations
    return run(locate=True)
