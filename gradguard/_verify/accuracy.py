"""How much of the user's gradient is rounding error, and how much of that the problem itself excuses.

The error is the gap to the same derivative in 64 bits, leaf by leaf. A large one is no fault if the inputs don't pin
the gradient down any better. So the inputs are nudged by about their own rounding, and the gradient may be off by as
much as that moves it:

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

from .._float64.noise import fingerprint, signed
from .._float64.stepwise import fused, run_in_64_bits
from .._float64.widen import wide
from .._jax.arrays import is_inexact
from .._jaxpr.graph import Graph
from .entries import Entries, furthest_entry
from .own import by_leaf, is_by_entry
from .problem import Problem
from .rounding import (
    MARGIN,
    SMALLEST_NUDGE,
    UNDERFLOW,
    coarsest_rounding,
    rounding_before_use,
    tolerance,
    unit_roundoff,
)

NUDGES = 4  # for a scalar, any one of them may happen to move it very little
# One entry is more easily unlucky than a whole leaf, as when rounding flips a ReLU and no nudge does. So before an
# entry is called spoiled, this many pairs of opposite nudges are added.
_PAIRS_FOR_ENTRIES = 4
# Whole numbers up to this are taken to be exact in data. A nudge would turn a mask or a label into something else.
_LARGEST_EXACT = 256


class Accuracy(NamedTuple):
    """An entry for each leaf. Errors are in norm, relative to the true gradient's.

    Attributes:
        error: That of the user's gradient.
        allowed: What a healthy one may have. It is infinite if a nudge changes the true gradient entirely.
        spread: How far a nudge moves the true gradient, in its own units. It is 0 if none was needed.
        index: The flat index of the entry that is furthest off. `own` and `exact` are its two values.
        is_of_entry: Whether the leaf passes as a whole, and that entry doesn't. All figures are then the entry's.
    """

    error: Any
    allowed: Any
    spread: Any
    index: Any
    own: Any
    exact: Any
    is_of_entry: Any

    @property
    def is_spoiled(self) -> Any:
        return self.error > self.allowed


def norms(vectors: Sequence[Any]) -> jax.Array:
    return jnp.stack([jnp.linalg.norm(vector) for vector in vectors])


def distances(found: Sequence[Any], exact: Sequence[Any]) -> jax.Array:
    return norms([a - b for a, b in zip(found, exact)])


def relative(distance: Any, size: Any, xp: ModuleType = jnp) -> Any:
    """`xp` is NumPy or `jax.numpy`."""
    return xp.where(distance <= UNDERFLOW, 0, distance / xp.maximum(size, UNDERFLOW))


def allowed_error(rounding: float, spread: Any, size: Any, xp: ModuleType = jnp) -> Any:
    """For a gradient of norm `size`, which nudges move by `spread`. One that is zero by cancellation is all noise."""
    return xp.where(MARGIN * spread >= size, np.inf, xp.maximum(tolerance(rounding), MARGIN * spread / size))


@fused
def nudged(value: Any, share: Any, stream: Any, is_data: Any) -> jax.Array:
    """With each entry changed by up to `share` of itself. A 16-bit array becomes float32, so that this shows."""
    exact = wide(value)
    is_whole = (exact == jnp.round(exact.real)) & (jnp.abs(exact) <= _LARGEST_EXACT)
    change = jnp.where(is_data & is_whole, 0, share * signed(0, stream, exact.shape))
    return (exact * (1 + change)).astype(jnp.promote_types(value.dtype, jnp.float32))


def is_harmless_cast(rounding: float, loss: Any, after: Any, moved: Any) -> Any:
    """Whether casting the weights does no harm, judged by two opposite nudges that are as large as its rounding.

    If neither gives a better loss, a fit in mixed precision has converged, and what the cast does to the gradient is
    excused. Otherwise the cast is the fault, as when a decay of 0.999 becomes 1. So it is if the minimum is too sharp
    for the format: the loss gets worse, and one nudge moves the gradient far more than the other.

    Args:
        after: The loss after each nudge.
        moved: How far each moves the whole gradient.
    """
    slack = tolerance(rounding) / 2 * jnp.abs(loss)
    is_sharp = (jnp.max(after) > loss + slack) & (jnp.max(moved) > MARGIN * jnp.min(moved))
    return (jnp.min(after) >= loss - slack) & ~is_sharp


class _Search(NamedTuple):
    """The state of the loop over runs. The first run is at the inputs themselves, and gives `exact` and `worst`."""

    run: jax.Array
    exact: list[jax.Array]
    worst: list[jax.Array]
    spread: jax.Array
    losses: jax.Array  # of the first run, and of the last
    last_move: jax.Array  # how far the last run moved the whole gradient
    by_entry: list[jax.Array]  # the arguments of `Entries.worst`, if entries are judged


class _Runs:
    """The derivative in 64 bits: at the inputs, then nudged by their own rounding, then by that of their casts."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._rounding = coarsest_rounding(Graph(problem.derivative.jaxpr))
        graph = Graph(problem.value.jaxpr)
        slots = graph.inputs[len(problem.value.consts) :]
        self._floats = [i for i, slot in enumerate(slots) if is_inexact(graph.avals[slot])]

        own, cast = np.zeros((2, len(slots)))
        for i in self._floats:
            own[i] = cast[i] = max(unit_roundoff(graph.avals[slots[i]].dtype), SMALLEST_NUDGE)
        for i in problem.indices:
            cast[i] = max(own[i], rounding_before_use(graph, slots[i]))
        self._has_casts = bool(np.any(cast > own))
        pairs = [cast, -cast] * NUDGES if self._has_casts else []
        self._runs_for_leaves = 1 + NUDGES + len(pairs)
        self._shares = np.stack([0 * own, *[own] * NUDGES, *pairs, *[own, -own] * _PAIRS_FOR_ENTRIES])
        paired = [*range(len(pairs) // 2), *range(1 + NUDGES, 1 + NUDGES + _PAIRS_FOR_ENTRIES)]
        self._streams = np.array([*range(1 + NUDGES), *np.repeat(paired, 2)])

    def _at(self, run: Any, iterations: Any, values: Sequence[Any], weights: Sequence[Any]) -> tuple[Any, Any]:
        """Each leaf's derivative, and the loss. Both are NaN if a loop runs away."""
        problem, values = self._problem, list(values)
        shares, stream = jnp.asarray(self._shares)[run], jnp.asarray(self._streams)[run]
        for i in self._floats:
            values[i] = nudged(values[i], shares[i], stream * len(values) + i, i not in problem.indices)

        def derivative(seeds: list[Any]) -> list[Any]:
            results, finished = problem.derivative(*values, *seeds, iterations=iterations)
            return (
                [jnp.where(finished, result, jnp.nan) for result in results]
                if problem.derivative.may_run_away
                else results
            )

        loss = jnp.zeros(())
        if self._has_casts:
            loss = sum(map(jnp.sum, problem.value(*values, iterations=iterations)[0]), loss)
        return by_leaf(problem, derivative, [wide(weight) for weight in weights]), loss

    def __call__(self, iterations: Any, values: Any, weights: Any, own: Any, always: Any) -> Accuracy:
        """The nudges end as soon as every error is excused, and mostly none is needed. With `always`, all are run."""
        found = [fingerprint(leaf) for leaf in own]
        problem, entries = self._problem, None
        if is_by_entry(problem) and problem.size > len(problem.shapes):
            entries = Entries([values[i] for i in problem.indices], own, self._rounding)

        def judged(state: _Search) -> tuple[jax.Array, jax.Array]:
            size = norms(state.exact)
            allowed = allowed_error(self._rounding, state.spread, size)
            # Before the first nudge, a true gradient of 0 excuses nothing.
            allowed = jnp.where(state.run > 1, allowed, tolerance(self._rounding))
            return relative(distances(found, state.exact), size), allowed

        def goes_on(state: _Search) -> jax.Array:
            error, allowed = judged(state)
            for_leaves = (state.run == 0) | ((always | jnp.any(error > allowed)) & (state.run < self._runs_for_leaves))
            if entries is None:
                return for_leaves
            has_bad_entry = jnp.any(entries.excess(*state.by_entry[:2]) > 1, axis=1)
            return for_leaves | (jnp.any(has_bad_entry & (error <= allowed)) & (state.run < len(self._shares)))

        def step(state: _Search) -> _Search:
            leaves, loss = self._at(state.run, iterations, values, weights)
            prints, is_first = [fingerprint(leaf) for leaf in leaves], state.run == 0
            first = (prints, list(map(furthest_entry, own, leaves)), loss)
            kept = (state.exact, state.worst, state.losses[0])
            exact, worst, first_loss = jax.tree.map(lambda new, old: jnp.where(is_first, new, old), first, kept)

            moved, ends_a_pair = distances(prints, exact), (state.run - NUDGES) % 2 == 0
            move = jnp.linalg.norm(moved)
            pair = jnp.stack([state.losses[1], loss]), jnp.stack([state.last_move, move])
            is_for_entries = state.run >= self._runs_for_leaves
            is_harmless = ends_a_pair & is_harmless_cast(self._rounding, first_loss, *pair)
            counts = ~is_for_entries & ((state.run <= NUDGES) | is_harmless)
            # A nudge may leave the function's domain.
            spread = jnp.maximum(state.spread, jnp.where(counts & jnp.isfinite(moved), moved, 0))

            by_entry = []
            if entries:
                scaled, (centre, most, furthest) = entries.prints(leaves), state.by_entry
                centre = jnp.where(is_first, scaled, centre)
                change = jnp.abs(scaled - centre)
                most = jnp.maximum(most, jnp.where((counts | is_for_entries) & jnp.isfinite(change), change, 0))
                by_entry = [centre, most, jnp.where(is_first, entries.furthest(leaves), furthest)]
            return _Search(state.run + 1, exact, worst, spread, jnp.stack([first_loss, loss]), move, by_entry)

        exact, worst = [jnp.zeros_like(x) for x in found], [jnp.zeros(3)] * len(own)
        by_entry = entries.blank() if entries else []
        start = _Search(jnp.int32(0), exact, worst, jnp.zeros(len(own)), jnp.zeros(2), jnp.zeros(()), by_entry)
        end = lax.while_loop(goes_on, step, start)
        error, allowed = judged(end)
        of_leaves = [error, allowed, end.spread, *jnp.stack(end.worst, axis=1)]
        if entries is None:
            return Accuracy(*of_leaves, is_of_entry=jnp.zeros(len(own), bool))
        of_entries = entries.worst(*end.by_entry)
        is_of_entry = (error <= allowed) & (of_entries.error > of_entries.allowed)
        return Accuracy._make([*(jnp.where(is_of_entry, *pair) for pair in zip(of_entries, of_leaves)), is_of_entry])


def accuracy_of(problem: Problem, weights: Sequence[Any], own: Sequence[Any], needs_spread: Any = False) -> Accuracy:
    """That of the user's `own` derivatives, which are as `by_leaf` gives them for `weights`."""
    real, whole = (jax.ShapeDtypeStruct((len(own),), dtype) for dtype in (jnp.result_type(float), jnp.int32))
    run: Callable[..., Accuracy] = _Runs(problem)
    arguments, tree = jax.tree.flatten((problem.iterations, problem.values, list(weights), list(own), needs_spread))
    shapes = Accuracy(real, real, real, whole, real, real, jax.ShapeDtypeStruct((len(own),), bool))
    return run_in_64_bits(lambda *arguments: run(*tree.unflatten(arguments)), shapes, arguments, problem.size)
