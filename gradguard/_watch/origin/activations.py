"""Finds the activation that a leaf has made large, and reads from the step's program what kind of value that is.

The values that are looked at are those that can saturate: the inputs of each softmax, tanh and sigmoid.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._diagnose.values.largest import largest_at
from ..._jax.tracebacks import RECOMPUTED
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.identify.functions import is_inside
from ..._jaxpr.observe import Visit
from ..._jaxpr.sites import MOVES, PRODUCTS
from ..._report.evidence.origin import ActivationKind, GrownActivation
from .history_replay import HistoryReplay, State
from .loss_graph import LossGraph

MIN_GROWTH = 1.25  # of a leaf or an activation; a smaller factor is no growth
SATURATED = 2  # a tanh or a sigmoid is far from flat on smaller inputs, as in a soft cap on logits
MASKED = -9e3  # a row's largest logit is below this only if the whole row is masked, with -1e4 or less
_SCALING = frozenset({"mul", "div", "convert_element_type"})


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
        self._readers = [node for node in forward if self._saturates(node) or _starts_softmax(graph, node)]
        draws = [node for node in forward if node.name == "argmax" and is_inside(node.site, "jax", "categorical")]
        policies_and_players = [*draws, *_probability_ratios(graph, forward), *_second_passes(graph, self._used)]
        self._meant_to_sharpen = graph.upstream(slot for node in policies_and_players for slot in node.ins)
        products = [slot for node in forward if node.name in PRODUCTS for slot in node.outs]
        self._after_a_product = graph.downstream(products, _is_between_products)

    def kinds(self, leaf: int) -> set[ActivationKind]:
        return {activation.kind for activation in self._fed_by(leaf)}

    def sets_sharpness(self, leaf: int) -> bool:
        """Whether a leaf is a temperature, or is at most one product away from the queries or the keys of attention."""
        if not (activations := list(self._fed_by(leaf))):
            return False
        graph, source = self._graph, self._inputs[leaf]
        projected = [slot for node in graph.search([source], True, _is_between_products) for slot in node.outs]
        near = graph.downstream(projected, _is_between_products)
        return any(
            kind is ActivationKind.TEMPERATURE or (kind is ActivationKind.ATTENTION and not near.isdisjoint(maker.ins))
            for kind, _, maker in activations
        )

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
            if size > MIN_GROWTH * held and (kind is not ActivationKind.SATURATING or size > SATURATED):
                return GrownActivation(kind, maker.site.frames or reader.site.frames, size, held)
        return None

    def _fed_by(self, leaf: int) -> Iterator[_Activation]:
        """The activations that depend on a leaf, in the program's order.

        There are none for a leaf of a policy, which the step samples from or takes a ratio of probabilities of. Nor are
        there for a network that it also trains on another loss, as in a GAN. Those are meant to sharpen, whatever the
        first loss does.
        """
        graph, source = self._graph, self._inputs.get(leaf)
        if source is None or source in self._meant_to_sharpen:
            return
        fed = graph.downstream([source]) & self._used
        for reader in self._readers:
            if reader.ins[0] in fed:
                yield self._classified(reader, fed, graph.avals[source].shape)

    def _classified(self, reader: Node, fed: set[int], shape: tuple[int, ...]) -> _Activation:
        """`fed` has the slots that depend on a leaf of this `shape`."""
        before = self._since_a_product(reader, fed)
        product = next((node for node in before if node.name in PRODUCTS), None)
        maker = product or [reader, *before][-1]  # a bias comes in after the product
        if reader.name != "reduce_max":
            kind, may_be_a_temperature = ActivationKind.SATURATING, math.prod(shape) == 1
        else:
            kind, may_be_a_temperature = ActivationKind.SOFTMAX, math.prod(shape) in (1, *shape)
            if product and self._is_attention(product, reader):
                kind = ActivationKind.ATTENTION
                before += self._since_a_product(product, fed)  # the gain of normalised queries is a temperature too
            elif product and math.prod(shape) == 1:  # as in CLIP's `scale * images @ texts.T`
                before += self._graph.search(product.ins, False, lambda node: node.name in _SCALING | MOVES)
        scaling = next((node for node in before if self._scales_an_activation(node, fed)), None)
        if scaling and may_be_a_temperature:
            return _Activation(ActivationKind.TEMPERATURE, reader, scaling)
        return _Activation(kind, reader, maker)

    def _since_a_product(self, last: Node, fed: set[int]) -> list[Node]:
        """The nodes that lead to `last` and depend on the leaf, nearest first, as far back as a product."""
        return [node for node in self._graph.search(last.ins, False, _is_between_products) if node.outs[0] in fed]

    def _scales_an_activation(self, node: Node, fed: set[int]) -> bool:
        factors = [slot for slot in node.ins if slot not in self._after_a_product]
        return node.name in ("mul", "div") and len(factors) == 1 and factors[0] in fed

    def _is_attention(self, product: Node, softmax: Node) -> bool:
        """Unlike a router, attention multiplies two activations. Unlike a contrastive loss, it then weights a third."""
        return self._goes_into_a_product(softmax) and self._after_a_product.issuperset(product.ins)

    def _goes_into_a_product(self, node: Node) -> bool:
        after = self._graph.search(node.outs, True, _is_between_products)
        return any(each.name in PRODUCTS and each.outs[0] in self._used for each in after)

    def _saturates(self, node: Node) -> bool:
        """Whether a node is a tanh, a sigmoid, or the `exp(-abs(x))` inside a binary cross-entropy.

        GELU, SiLU and a hidden layer's softplus are made of those too, but pass large values on as a ReLU does.
        """
        if node.name == "exp":
            made = self._graph.origin(node.ins[0], {"neg"})
            return made is not None and made.name == "abs" and not self._goes_into_a_product(node)
        return node.name in ("tanh", "logistic") and not _gates_its_input(self._graph, node)


def _is_between_products(node: Node) -> bool:
    return node.name not in PRODUCTS and not node.site.transposed


def _second_passes(graph: Graph, used: set[int]) -> list[Node]:
    """The products that repeat a line of the loss's own forward pass, for the gradient of something else."""
    products = [node for node in graph.nodes if node.name in PRODUCTS and node.site.differentiated]
    forward = [node for node in products if not node.site.transposed and RECOMPUTED not in node.site.transforms]
    lines = {node.site.line for node in forward if node.outs[0] in used}
    return [node for node in forward if node.outs[0] not in used and node.site.line in lines]


def _probability_ratios(graph: Graph, forward: list[Node]) -> list[Node]:
    """The nodes like `exp(log_prob - old_log_prob)`, as in PPO. A softmax differs: it subtracts one number per row."""
    logs = [slot for node in forward if node.name == "log" for slot in node.outs]
    log_probs = graph.downstream(logs, _is_between_products)

    def is_a_log_ratio(node: Node) -> bool:
        if node.name != "sub":
            return False
        new, old = node.ins
        return new in log_probs and graph.avals[new].shape == graph.avals[old].shape

    clipping = {"max", "min", "convert_element_type"}
    made = lambda node: graph.search(node.ins, False, lambda each: each.name in clipping)
    return [node for node in forward if node.name == "exp" and any(map(is_a_log_ratio, made(node)))]


def _gates_its_input(graph: Graph, gate: Node) -> bool:
    """Whether a function of `x` is multiplied by `x` again, as in `x * sigmoid(x)`."""
    is_arithmetic = lambda node: node.name in _SCALING | {"add", "integer_pow"} and not node.site.transposed
    inputs = {slot for slot in graph.upstream(gate.ins, is_arithmetic) if graph.avals[slot].shape}
    gated = graph.downstream(gate.outs, is_arithmetic)
    products = [node for node in graph.search(gate.outs, True, is_arithmetic) if node.name == "mul"]
    factors = {slot for node in products for slot in node.ins} - gated
    return not inputs.isdisjoint(graph.upstream(factors, lambda node: node.name in _SCALING))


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
