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
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter, Rule
from ..._jaxpr.sites import MOVES, Site
from ..._ops import Trait, has_trait
from ..._replay.bounded import Runaway
from ..._replay.run import Run
from ..._replay.runner import Runner
from ..._replay.sharded import in_parts, joined
from ..._report.evidence.place import Place
from ..._report.evidence.scale import Cancelled
from ..flow.forward_mode import ForwardMode
from ..flow.measure import GradientFlow
from ..flow.nearby import Nearby
from ..flow.noise import NOISE, noise_factors
from ..places import place_of

# A gradient is negligible if it is within this many rounding errors of its terms, which allows for long sums. As a
# share of the terms, that is clipped to two bounds: in float64 a gradient can be far above rounding and still mean
# nothing, and in 16 bits real gradients are often within it.
_ROUNDINGS, _LEAST_SHARE, _MOST_SHARE = 32, 1e-8, 1e-5
_IDLE_SHARE = 1e-4  # moving entries that have no effect may change the loss by this share of what moving all does
MAX_LISTED = 16  # entries of a leaf
# Most transformers have a bias that cancels, and following it would add half to the time of their diagnosis. So that is
# done only in programs of up to this many operations.
_MAX_FOLLOWED = 100


class _CancellingEntries(NamedTuple):
    """Which entries of a leaf's gradient cancel, and the size of the terms at each of those."""

    mask: np.ndarray
    terms: np.ndarray


class Cancellation:
    """Runs a gradient again with noise in its sums, here and at `nearby` parameters.

    Leaves are given by their position among the differentiated ones. If such a run makes a `while_loop` go on for too
    long, it shows nothing, and nothing is reported.
    """

    def __init__(self, run: Run) -> None:
        self._replay, self._gradients, self._compiled = run.replay, run.stored_gradients, run.compiled
        self.nearby = Nearby(run)

    def cancels(self, leaf: int) -> bool:
        """Whether terms cancel in any entry of a leaf's gradient, here and nearby."""
        return leaf in self._cancelling

    def evidence(self, flow: GradientFlow, skipped: set[str]) -> list[Cancelled]:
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
        place, is_located = _locate(flow, flow.leaves[leaf], mask)
        return [Cancelled([names[leaf] for leaf in found], elements, gradient, terms[0], place, is_located)]

    @cached_property
    def _noisy(self) -> tuple[Runner, list[Any]]:
        """The program with noise in its backward sums, and that noise, which it takes as its first inputs."""
        jaxpr, noise = lower(Interpreter(self._replay.jaxpr, _rule_for_noise, inline=True), self._replay.input_shapes)
        return Runner(jaxpr, self.nearby.wanted, self._compiled, original=self._replay), noise

    def _cancelling_at(self, values: Sequence[Any], gradients: Sequence[Any]) -> list[_CancellingEntries]:
        runner, noise = self._noisy
        found = []
        for position, stored, noisy in zip(self.nearby.positions, gradients, runner([*noise, *values])[1:]):
            rounding = float(jnp.finfo(jnp.result_type(values[position])).eps)
            share = float(np.clip(_ROUNDINGS * rounding, _LEAST_SHARE, _MOST_SHARE))
            masks, terms = zip(*(_cancelling_in(plain, other, share) for plain, other in in_parts(stored, noisy)))
            # In most leaves nothing cancels, and a mask for each would take a quarter of a model's memory.
            shape, terms = np.shape(stored), np.concatenate(terms)
            found.append(
                _CancellingEntries(joined(masks, shape) if terms.size else np.broadcast_to(False, shape), terms)
            )
        return found

    @cached_property
    def _cancelling(self) -> dict[int, _CancellingEntries]:
        """The entries that cancel here and nearby too, and so not by chance or at a minimum."""
        try:
            here = self._cancelling_at(self._replay.values, self._gradients)
            if not any(entries.mask.any() for entries in here) or self.nearby.gradients is None:
                return {}
            nearby = self._cancelling_at(self.nearby.inputs_with(self.nearby.moved), self.nearby.gradients)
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
        nearby = self.nearby
        these = {leaf: nearby.partly_moved(leaf, mask) for leaf, (mask, _) in entries.items()}
        try:
            loss, with_these, with_all = [nearby.at(leaves)[0] for leaves in ({}, these, nearby.moved)]
        except Runaway:
            return False
        return bool(abs(with_these - loss) <= max(nearby.rounding_of(loss), _IDLE_SHARE * abs(with_all - loss)))


def _cancelling_in(plain: np.ndarray, noisy: np.ndarray, share: float) -> _CancellingEntries:
    terms = np.asarray(np.abs(noisy - plain) / NOISE)
    mask = np.asarray((terms > 0) & (np.abs(plain) <= share * terms))
    return _CancellingEntries(mask, terms[mask])


def _readers(graph: Graph, leaf: int) -> list[Node]:
    """The first operations that compute with a leaf, and don't just move its entries."""
    return [node for node in graph.search([leaf], True, _moves) if not _moves(node)]


def _moves(node: Node) -> bool:
    return node.link or node.name in MOVES


def is_bias(graph: Graph, leaf: int) -> bool:
    """Whether the leaf at a slot is only ever added to other values."""
    copies = graph.downstream([leaf], _moves)
    return all(node.name == "add" and not copies.issuperset(node.ins) for node in _readers(graph, leaf))


def _locate(flow: GradientFlow, leaf: int, entries: np.ndarray) -> tuple[Place | None, bool]:
    """Where a change of some entries of a leaf cancels, and True; or else where that leaf is first used, and False."""
    if len(flow.nodes) <= _MAX_FOLLOWED or not is_bias(flow.graph, leaf):
        tangents = ForwardMode(flow).from_leaf(leaf, entries)
        if tangents and tangents.cancels_at:
            return place_of(tangents.cancels_at), True
    readers = _readers(flow.graph, leaf)
    return place_of(readers[0].site) if readers else None, False


def _rule_for_noise(site: Site) -> Rule | None:
    is_backward_sum = has_trait(site.name, Trait.SUMS) and site.transposed
    return _with_noise if is_backward_sum and is_inexact(site.eqn.outvars[0].aval) else None


def _with_noise(interpreter: Interpreter, site: Site, terms: list[Any]) -> list[jax.Array]:
    factors = noise_factors(site, terms)
    noisy = [term * jnp.asarray(factor, jnp.result_type(term)) for term, factor in zip(terms, factors)]
    return interpreter.default(site, noisy)
