"""Gradients that are negligible beside the terms that cancel in them.

    jax.nn.softmax(scores + bias)    # a scalar bias has no effect, and its gradient is rounding error: say 3e-9

Whether 3e-9 is small depends on the terms that it is the sum of. To measure those, each term of every sum in the
backward pass is multiplied by a random factor of about `1 ± NOISE`. Terms of size 1 then fail to cancel, and change the
gradient by about `NOISE`.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.flat import lower
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import Site
from ..._ops import Trait, has_trait
from ..._replay.bounded import Runaway
from ..._replay.run import Run
from ..._replay.runner import Runner
from ..._report.evidence.scale import Cancelled

NOISE = 2.0**-6  # the smallest power of two that still shows in bfloat16, with its 8 bits
# A gradient is negligible if it is within this many rounding errors of its terms, which allows for long sums. As a
# share of the terms, that is clipped to two bounds: in float64 a gradient can be far above rounding and still mean
# nothing, and in 16 bits real gradients are often within it.
_ROUNDINGS, _LEAST_SHARE, _MOST_SHARE = 32, 1e-8, 1e-5
# For a nearby point, each parameter is moved by a share of itself in this range. That is enough to leave a minimum, and
# too little to leave a flat region.
_MOVE = (0.02, 0.05)
_SIZE_OF_ZERO = 0.1  # a parameter that is 0 is moved as if it were this, a usual size for a weight
# Moving entries that have no effect may change the loss by this many rounding errors, or by this share of what moving
# all entries does.
_LOSS_ROUNDINGS, _IDLE_SHARE = 64, 1e-4
MAX_LISTED = 16  # entries of a leaf


class _CancellingEntries(NamedTuple):
    """Which entries of a leaf's gradient cancel, and the size of the terms at each of those."""

    mask: np.ndarray
    terms: np.ndarray


class Cancellation:
    """Runs a gradient again: with noise in its sums, and at nearby parameters.

    Leaves are given by their position among the differentiated ones. If such a run makes a `while_loop` go on for too
    long, it shows nothing, and nothing is reported.
    """

    def __init__(self, run: Run) -> None:
        self._replay, self._gradients, self._compiled = run.replay, run.stored_gradients, run.compiled
        self._positions = [len(run.replay.constants) + i for i in run.replay.subject.wrt]

    def stays_flat(self, leaf: int) -> bool:
        """Whether a gradient that is zero is so at nearby parameters too, and not because its terms cancel."""
        moved = self._nearby_gradients
        return moved is not None and leaf not in self._cancelling and not to_host(moved[leaf]).any()

    def evidence(self, skipped: set[str]) -> list[Cancelled]:
        """The evidence for all leaves but the `skipped` that have entries with no effect on the loss."""
        names = self._replay.subject.leaves
        found = {leaf: entries for leaf, entries in self._cancelling.items() if names[leaf] not in skipped}
        if not found or not self._loss_ignores(found):
            return []
        elements = {}
        for leaf, (mask, _) in found.items():
            if not mask.all():
                elements[names[leaf]] = np.argwhere(mask)[:MAX_LISTED].tolist()
        leaf, (mask, terms) = next(iter(found.items()))
        gradient = to_host(self._gradients[leaf])[mask][0]
        return [Cancelled([names[leaf] for leaf in found], elements, gradient, terms[0])]

    @cached_property
    def _wanted(self) -> list[int]:
        """The positions of the loss and of the gradients among the replay's outputs."""
        return [0, *range(self._replay.output_count, len(self._replay.jaxpr.outvars))]

    @cached_property
    def _plain(self) -> Runner:
        return Runner(self._replay.jaxpr, self._wanted, self._compiled, original=self._replay)

    @cached_property
    def _noisy(self) -> tuple[Runner, list[Any]]:
        """The program with noise in its backward sums, and that noise, which it takes as its first inputs."""
        jaxpr, noise = lower(Interpreter(self._replay.jaxpr, _rule_for_noise, inline=True), self._replay.input_shapes)
        return Runner(jaxpr, self._wanted, self._compiled, original=self._replay), noise

    @cached_property
    def _nearby_values(self) -> list[Any]:
        values, random = self._replay.values, np.random.default_rng(0)
        for position in self._positions:
            values[position] = _moved(to_host(values[position]), random).astype(jnp.result_type(values[position]))
        return values

    @cached_property
    def _nearby_gradients(self) -> list[Any] | None:
        try:
            return self._plain(self._nearby_values)[1:]
        except Runaway:
            return None

    def _cancelling_at(self, values: Sequence[Any], gradients: Sequence[Any]) -> list[_CancellingEntries]:
        runner, noise = self._noisy
        found = []
        for position, stored, noisy in zip(self._positions, gradients, runner([*noise, *values])[1:]):
            rounding = float(jnp.finfo(jnp.result_type(values[position])).eps)
            share = float(np.clip(_ROUNDINGS * rounding, _LEAST_SHARE, _MOST_SHARE))
            plain = to_host(stored)
            terms = np.asarray(np.abs(to_host(noisy) - plain) / NOISE)
            mask = np.asarray((terms > 0) & (np.abs(plain) <= share * terms))
            found.append(_CancellingEntries(mask, terms[mask]))
        return found

    @cached_property
    def _cancelling(self) -> dict[int, _CancellingEntries]:
        """The entries that cancel here and nearby too, and so not by chance or at a minimum."""
        try:
            here = self._cancelling_at(self._replay.values, self._gradients)
            if not any(entries.mask.any() for entries in here) or self._nearby_gradients is None:
                return {}
            nearby = self._cancelling_at(self._nearby_values, self._nearby_gradients)
        except Runaway:
            return {}
        found = {}
        for leaf, (first, second) in enumerate(zip(here, nearby)):
            if (both := first.mask & second.mask).any():
                found[leaf] = _CancellingEntries(both, first.terms[both[first.mask]])
        return found

    def _loss_ignores(self, entries: dict[int, _CancellingEntries]) -> bool:
        """Whether the loss stays the same when just these entries are moved.

        This rules out a chaotic program, in which noise changes any gradient greatly.
        """
        partly_moved = self._replay.values
        for leaf, (mask, _) in entries.items():
            position = self._positions[leaf]
            moved = self._nearby_values[position]
            partly_moved[position] = np.where(mask, moved, np.asarray(partly_moved[position], moved.dtype))
        try:
            points = self._replay.values, partly_moved, self._nearby_values
            loss, with_these, with_all = [to_host(self._plain(values)[0]) for values in points]
        except Runaway:
            return False
        loss_type: Any = self._replay.subject.traced.jaxpr.outvars[0].aval
        rounding = _LOSS_ROUNDINGS * float(jnp.finfo(loss_type.dtype).eps) * abs(loss)
        return bool(abs(with_these - loss) <= max(rounding, _IDLE_SHARE * abs(with_all - loss)))


def _moved(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A leaf with each entry moved a little. It stays in its own precision, since it may be half of a large model."""
    least, most = _MOVE
    share = random.random(leaf.shape, np.float32) * 2 - 1
    share = np.copysign(least + (most - least) * np.abs(share), share)
    return leaf + np.where(leaf == 0, _SIZE_OF_ZERO, leaf) * share


def _rule_for_noise(site: Site) -> Rule | None:
    is_backward_sum = has_trait(site.name, Trait.SUMS) and site.transposed
    return _with_noise if is_backward_sum and is_inexact(site.eqn.outvars[0].aval) else None


def _with_noise(interpreter: Interpreter, site: Site, terms: list[Any]) -> list[jax.Array]:
    random, noisy = np.random.default_rng(site.path), []
    for position, term in enumerate(terms):
        # Opposite signs keep two equal terms from getting nearly the same noise.
        size = NOISE * (-1) ** position * random.uniform(0.5, 1)
        # Noise along each axis in turn keeps the constants small, and still differs between any two entries.
        factor = 1 + size
        for trailing, length in enumerate(reversed(jnp.shape(term))):
            factor = factor + np.reshape(size * random.uniform(-1, 1, length) / 4, (length, *[1] * trailing))
        noisy.append(term * jnp.asarray(factor, jnp.result_type(term)))
    return interpreter.default(site, noisy)
