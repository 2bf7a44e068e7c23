"""Whether rounding spoils the gradient that the user gets.

Its error is the gap to the same derivative in 64 bits, leaf by leaf. A large one is no fault if the inputs themselves
are too coarse to give a better gradient. So the inputs are perturbed by about their own rounding, and the gradient may
be off by a few times as much as that moves it:

    (1 - cos(x)) / x**2 at 0.01    off by 2,000%, and moved by 0.0001%    a fault
    a fit that has converged       off by 80%, and moved by far more      no fault

If a leaf passes as a whole, `entries.py` asks the same of each of its entries.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._float64.noise import signed, sketch
from .._float64.stepwise import always_jit, run_in_64_bits
from .._float64.widen import wide
from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph
from .actual import by_leaf
from .entries import EntryAccuracy, EntryMeasures, furthest_entry
from .problem import DerivativeProblem
from .result import Accuracy
from .rounding import (
    MARGIN,
    SMALLEST_PERTURBATION,
    coarsest_rounding,
    relative,
    rounding_before_use,
    tolerance,
    unit_roundoff,
)
from .trees import tree_where

PERTURBATIONS = 4  # a single one may happen to move a scalar's gradient very little
# One entry is more easily unlucky than a whole leaf, as when rounding flips a ReLU and no perturbation does. So before
# an entry is called inaccurate, this many pairs of opposite perturbations are added.
_PAIRS_FOR_ENTRIES = 4
# In data, whole numbers up to this are taken to be exact. A perturbed mask or label would mean something else.
_LARGEST_EXACT = 256


def _norms(vectors: Sequence[Any]) -> jax.Array:
    return jnp.stack([jnp.linalg.norm(vector) for vector in vectors])


def _distances(found: Sequence[Any], exact: Sequence[Any]) -> jax.Array:
    return _norms([a - b for a, b in zip(found, exact)])


def allowed_error(rounding: float, spread: Any, size: Any, xp: ModuleType = jnp) -> Any:
    """The relative error that a gradient of norm `size` may have, if perturbing the inputs moves it by `spread`.

    It is infinite if the spread is about as large as the gradient, as at a minimum. `xp` is NumPy or `jax.numpy`.
    """
    return xp.where(MARGIN * spread >= size, np.inf, xp.maximum(tolerance(rounding), MARGIN * spread / size))


@always_jit
def perturb(value: Any, share: Any, stream: Any, is_data: Any) -> jax.Array:
    """Change each entry at random by up to `share` of itself. A 16-bit array becomes float32, to hold the change."""
    exact = wide(value)
    is_whole = (exact == jnp.round(exact.real)) & (jnp.abs(exact) <= _LARGEST_EXACT)
    change = jnp.where(is_data & is_whole, 0, share * signed(0, stream, exact.shape))
    return (exact * (1 + change)).astype(jnp.promote_types(value.dtype, jnp.float32))


def is_harmless_cast(rounding: float, loss: Any, after: Any, moved: Any) -> Any:
    """Whether casting the weights to 16 bits does no harm, judged by two opposite perturbations of that size.

    If neither gives a better loss, a fit in mixed precision has converged, and what the cast does to the gradient is
    excused. Otherwise the cast is the fault, as when a decay of 0.999 becomes 1. It is also the fault if the minimum is
    too sharp for the format: the loss gets worse, and one perturbation moves the gradient far more than the other.

    Args:
        after: The loss after each perturbation.
        moved: How far each moves the whole gradient.
    """
    slack = tolerance(rounding) / 2 * jnp.abs(loss)
    is_sharp = (jnp.max(after) > loss + slack) & (jnp.max(moved) > MARGIN * jnp.min(moved))
    return (jnp.min(after) >= loss - slack) & ~is_sharp


class _RunsState(NamedTuple):
    """The carry of the loop over 64-bit runs. The lists have an entry for each leaf."""

    run: jax.Array  # the index of the next run
    exact: list[jax.Array]  # the first run's gradient, as a short vector with about the same norm
    furthest: list[jax.Array]  # `furthest_entry` of the user's gradient, against the first run's
    spread: jax.Array
    first_loss: jax.Array
    last_loss: jax.Array
    last_move: jax.Array  # how far the last run moved the whole gradient
    entries: EntryMeasures | None


class _PerturbedRuns:
    """Runs the derivative in 64 bits, in this order, for as long as some error is not yet excused:

    1. once at the inputs themselves;
    2. with the inputs perturbed by their own rounding;
    3. if the program casts its weights, in opposite pairs with the weights perturbed by the rounding of that cast;
    4. for single entries, in opposite pairs by their own rounding again.
    """

    def __init__(self, problem: DerivativeProblem) -> None:
        self._problem = problem
        self._rounding = coarsest_rounding(Graph(problem.derivative.jaxpr))
        graph = Graph(problem.value.jaxpr)
        slots = graph.inputs[len(problem.value.consts) :]
        self._floats = [i for i, slot in enumerate(slots) if is_inexact(graph.avals[slot])]

        own, cast = np.zeros((2, len(slots)))
        for i in self._floats:
            own[i] = cast[i] = max(unit_roundoff(graph.avals[slots[i]].dtype), SMALLEST_PERTURBATION)
        for i in problem.indices:
            cast[i] = max(own[i], rounding_before_use(graph, slots[i]))
        self._has_casts = bool(np.any(cast > own))

        # Each run has a relative change for each input, and a stream of random numbers, which a pair shares.
        runs = [(0 * own, 0), *((own, 1 + i) for i in range(PERTURBATIONS))]
        if self._has_casts:
            runs += [(sign * cast, i) for i in range(PERTURBATIONS) for sign in (1, -1)]
        self._runs_for_leaves = len(runs)
        runs += [(sign * own, 1 + PERTURBATIONS + i) for i in range(_PAIRS_FOR_ENTRIES) for sign in (1, -1)]
        self._shares, self._streams = map(np.array, zip(*runs))

    def _gradients(self, run: Any, iterations: Any, values: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Any]:
        """Each leaf's derivative, which is NaN if a loop doesn't end; and the loss, if there are casts to judge."""
        problem, values = self._problem, list(values)
        shares, stream = jnp.asarray(self._shares)[run], jnp.asarray(self._streams)[run]
        for i in self._floats:
            values[i] = perturb(values[i], shares[i], stream * len(values) + i, i not in problem.indices)

        def derivative(seeds: list[Any]) -> list[Any]:
            results, finished = problem.derivative(*values, *seeds, iterations=iterations)
            if not problem.derivative.may_run_away:
                return results
            return [jnp.where(finished, result, jnp.nan) for result in results]

        loss = jnp.zeros(())
        if self._has_casts:
            loss = sum(map(jnp.sum, problem.value(*values, iterations=iterations)[0]), loss)
        return by_leaf(problem, derivative, [wide(weight) for weight in weights]), loss

    def __call__(self, iterations: Any, values: Any, weights: Any, actual: Any, needs_spread: Any) -> Accuracy:
        problem, entries = self._problem, None
        actual_sketches = [sketch(leaf) for leaf in actual]
        if problem.has_slope_per_entry and problem.size > len(problem.shapes):  # not if all leaves are scalars
            entries = EntryAccuracy(problem.leaves_of(values), actual, self._rounding)

        def error_and_allowed(state: _RunsState) -> tuple[jax.Array, jax.Array]:
            size = _norms(state.exact)
            allowed = allowed_error(self._rounding, state.spread, size)
            # Before the first perturbation, a true gradient of 0 excuses nothing.
            allowed = jnp.where(state.run > 1, allowed, tolerance(self._rounding))
            return relative(_distances(actual_sketches, state.exact), size), allowed

        def goes_on(state: _RunsState) -> jax.Array:
            error, allowed = error_and_allowed(state)
            is_undecided = needs_spread | jnp.any(error > allowed)
            for_leaves = (state.run == 0) | (is_undecided & (state.run < self._runs_for_leaves))
            if not (entries and state.entries):
                return for_leaves
            has_bad_entry = jnp.any(entries.excess(state.entries) > 1, axis=1)
            return for_leaves | (jnp.any(has_bad_entry & (error <= allowed)) & (state.run < len(self._shares)))

        def step(state: _RunsState) -> _RunsState:
            gradients, loss = self._gradients(state.run, iterations, values, weights)
            sketches, is_first = [sketch(leaf) for leaf in gradients], state.run == 0
            new = sketches, list(map(furthest_entry, actual, gradients)), loss
            exact, furthest, first_loss = tree_where(is_first, new, (state.exact, state.furthest, state.first_loss))

            moved = _distances(sketches, exact)
            move = jnp.linalg.norm(moved)
            # A perturbation as large as a cast excuses an error only if its pair shows the cast to be harmless.
            pair = jnp.stack([state.last_loss, loss]), jnp.stack([state.last_move, move])
            ends_harmless_pair = ((state.run - PERTURBATIONS) % 2 == 0) & is_harmless_cast(
                self._rounding, first_loss, *pair
            )
            is_for_entries = state.run >= self._runs_for_leaves
            counts = ~is_for_entries & ((state.run <= PERTURBATIONS) | ends_harmless_pair)
            # A perturbation may leave the function's domain.
            spread = jnp.maximum(state.spread, jnp.where(counts & jnp.isfinite(moved), moved, 0))

            measures = state.entries
            if entries and measures:
                measures = entries.update(measures, gradients, is_first, counts | is_for_entries)
            return _RunsState(state.run + 1, exact, furthest, spread, first_loss, loss, move, measures)

        count, zero = len(actual), jnp.zeros(())
        per_leaf = [jnp.zeros_like(x) for x in actual_sketches], [jnp.zeros(3)] * count, jnp.zeros(count)
        start = _RunsState(jnp.int32(0), *per_leaf, zero, zero, zero, entries.start() if entries else None)
        end = lax.while_loop(goes_on, step, start)
        error, allowed = error_and_allowed(end)
        index, own, exact = jnp.stack(end.furthest, axis=1)
        of_leaves = Accuracy(error, allowed, end.spread, index, own, exact, is_of_entry=jnp.zeros(count, bool))
        if not (entries and end.entries):
            return of_leaves
        of_entries = entries.worst(end.entries)
        return tree_where((error <= allowed) & of_entries.is_spoiled, of_entries, of_leaves)


def accuracy_of(
    problem: DerivativeProblem, weights: Sequence[Any], actual: Sequence[Any], needs_spread: Any = False
) -> Accuracy:
    """The accuracy of the user's `actual` derivatives, which are as `by_leaf` gives them for `weights`.

    Mostly every error is small, and no perturbation is run. With `needs_spread` they are run anyway.
    """
    dtypes = jnp.result_type(float), jnp.int32, bool
    real, integer, flag = (jax.ShapeDtypeStruct((len(actual),), dtype) for dtype in dtypes)
    run: Callable[..., Accuracy] = _PerturbedRuns(problem)
    arguments, tree = jax.tree.flatten((problem.iterations, problem.values, list(weights), list(actual), needs_spread))
    shapes = Accuracy(real, real, real, integer, real, real, flag)
    return run_in_64_bits(
        lambda *arguments: run(*tree.unflatten(arguments)), shapes, arguments, problem.size, problem.is_quick
    )
