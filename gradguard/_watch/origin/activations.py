"""Finds the activation that a leaf has made large, and reads from the step's program what kind of value that is.

The values that are looked at are those that can saturate: the inputs of each softmax, tanh and sigmoid.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._diagnose.values.largest import largest_at
from ..._jax.tracebacks import RECOMPUTED
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.identify.functions import is_inside
from ..._jaxpr.observe import Visit
from ..._jaxpr.sites import PRODUCTS
from ..._report.evidence.origin import ActivationKind, GrownActivation
from .history_replay import HistoryReplay, State
from .loss_graph import LossGraph

MIN_GROWTH = 1.25  # of a leaf or an activation; a smaller factor is no growth
MASKED = -9e3  # a row's largest logit is below this only if the whole row is masked, with -1e4 or less


class _Activation(NamedTuple):
    """The input of `reader`. `maker` is the operation that brings the leaf into it, such as a product."""

    kind: ActivationKind
    reader: Node
    maker: Node


class Activations:
    """The activations on the way to a step's first loss."""

    def __init__(self, loss: LossGraph) -> None:
        graph = loss.graph
        self._graph, self._inputs = graph, loss.inputs
        self._used = graph.upstream(loss.slots[:1])
        forward = [node for node in graph.nodes if not self._used.isdisjoint(node.outs) and not node.site.transposed]
        self._readers = [node for node in forward if _saturates(graph, node) or _starts_softmax(graph, node)]
        draws = [node for node in forward if node.name == "argmax" and is_inside(node.site, "jax", "categorical")]
        self._meant_to_sharpen = graph.upstream(
            slot for node in [*draws, *_second_passes(graph, self._used)] for slot in node.ins
        )
        products = [slot for node in forward if node.name in PRODUCTS for slot in node.outs]
        self._after_a_product = graph.downstream(products, _is_between_products)

    def kinds(self, leaf: int) -> set[ActivationKind]:
        return {activation.kind for activation in self._fed_by(leaf)}

    def grown(
        self, replay: HistoryReplay, index: int, leaf: int, state: State, scaled_back: State
    ) -> GrownActivation | None:
        """The first activation that depends on `leaf`, and is larger on `state` than with some leaves `scaled_back`."""
        if not (activations := list(self._fed_by(leaf))):
            return None
        sites = [activation.reader.site for activation in activations]

        def sizes_on(state: State) -> list[float]:
            traced, _ = replay.traced(index, state)
            largest = largest_at(sites, _size, traced.jaxpr, traced.values)
            return [float(largest[site.path]) for site in sites]

        for (kind, reader, maker), size, held in zip(activations, sizes_on(state), sizes_on(scaled_back)):
            if size > MIN_GROWTH * held:
                return GrownActivation(kind, maker.site.frames or reader.site.frames, size, held)
        return None

    def _fed_by(self, leaf: int) -> Iterator[_Activation]:
        """The activations that depend on a leaf, in the program's order.

        There are none for a leaf of a policy that the step samples from, or of a network that it also trains on another
        loss, as in a GAN. Those are meant to sharpen, whatever the first loss does.
        """
        graph, source = self._graph, self._inputs.get(leaf)
        if source is None or source in self._meant_to_sharpen:
            return
        fed = graph.downstream([source]) & self._used
        is_vector = graph.avals[source].size in (1, *graph.avals[source].shape)
        for reader in self._readers:
            if reader.ins[0] in fed:
                yield self._classified(reader, fed, is_vector)

    def _classified(self, reader: Node, fed: set[int], is_vector: bool) -> _Activation:
        """`fed` has the slots that depend on the leaf, which `is_vector` if it has at most one axis to speak of."""
        graph, activations = self._graph, self._after_a_product
        before = [node for node in graph.search(reader.ins, False, _is_between_products) if node.outs[0] in fed]
        for node in before:
            is_scaling = node.name in ("mul", "div") and not activations.isdisjoint(node.ins)
            if is_scaling and is_vector and any(slot in fed and slot not in activations for slot in node.ins):
                return _Activation(ActivationKind.TEMPERATURE, reader, node)
        product = next((node for node in before if node.name in PRODUCTS), None)
        maker = product or [reader, *before][-1]  # a bias comes in after the product
        if reader.name != "reduce_max":
            return _Activation(ActivationKind.SATURATING, reader, maker)
        # Attention multiplies two activations, unlike a router. Its weights go into a product, unlike a contrastive
        # loss's.
        after = graph.search(reader.outs, True, _is_between_products)
        weights_a_product = any(node.name in PRODUCTS and node.outs[0] in fed for node in after)
        if product and activations.issuperset(product.ins) and weights_a_product:
            return _Activation(ActivationKind.ATTENTION, reader, product)
        return _Activation(ActivationKind.SOFTMAX, reader, maker)


def _is_between_products(node: Node) -> bool:
    return node.name not in PRODUCTS and not node.site.transposed


def _second_passes(graph: Graph, used: set[int]) -> list[Node]:
    """The products that repeat a line of the loss's own forward pass, for the gradient of something else."""
    products = [node for node in graph.nodes if node.name in PRODUCTS and node.site.differentiated]
    forward = [node for node in products if not node.site.transposed and RECOMPUTED not in node.site.transforms]
    lines = {node.site.line for node in forward if node.outs[0] in used}
    return [node for node in forward if node.outs[0] not in used and node.site.line in lines]


def _saturates(graph: Graph, node: Node) -> bool:
    """Whether a node is a tanh, a sigmoid, or the `exp(-abs(x))` inside a `log_sigmoid` or a `softplus`."""
    if node.name == "exp":
        made = graph.origin(node.ins[0], {"neg"})
        return made is not None and made.name == "abs"
    return node.name in ("tanh", "logistic")


def _starts_softmax(graph: Graph, node: Node) -> bool:
    """Whether a node takes the maximum that a softmax or a logsumexp subtracts before its `exp`."""
    if node.name != "reduce_max":
        return False
    nearby = graph.search(node.outs, True, lambda each: each.name != "sub" and _is_between_products(each))
    differences = [each.outs[0] for each in nearby if each.name == "sub" and each.ins[0] == node.ins[0]]
    return any(user.name == "exp" for slot in differences for user in graph.consumers.get(slot, ()))


def _size(visit: Visit) -> jax.Array:
    if visit.site.name != "reduce_max":
        return jnp.max(jnp.abs(visit.operands[0]))
    maxima = visit.results[0].astype(jnp.float32)  # unlike the logits themselves, these don't show a mask
    return jnp.max(jnp.where(maxima > MASKED, jnp.abs(maxima), 0))
