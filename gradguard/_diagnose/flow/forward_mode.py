"""Which values a change of one leaf reaches, and where it cancels, measured in forward mode.

    both = jnp.concatenate([a, b])
    return jnp.sum(both * mask)      # the mask is zero on `a`'s part

Here `both` does get a gradient, so reverse mode suggests that the concatenation blocks `a`'s. A tangent that starts at
`a` alone shows that it is the product.

    return jnp.sum(jax.nn.softmax(scores + bias) * v)

Here the gradient's terms cancel where `bias` is broadcast, but its tangent cancels at the cause: in the softmax.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.flat import substituted
from ..._jaxpr.graph import Node
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site
from ..._ops import Trait, has_trait
from .measure import GradientFlow
from .noise import noise_factors

_CANCELLED = 1e-2  # a tangent has cancelled if it is below this share of what it is with noise in its terms


class _Sizes(NamedTuple):
    """The size of a value's tangent: as it is, and with noise in the tangents of its operands."""

    plain: Any
    noisy: Any


_Record = dict[int, _Sizes]  # by slot


@jax.custom_jvp
def _tangent_size(x: jax.Array) -> jax.Array:
    """Returns 0. Its tangent is the largest entry of the tangent of `x`."""
    return jnp.zeros((), float)


@_tangent_size.defjvp
def _tangent_size_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _tangent_size(*primals), jnp.max(jnp.abs(tangents[0]).astype(float), initial=0)


def _has_terms(site: Site) -> bool:
    """Whether an operation's tangent is a sum. That of a product or a quotient has a term for each operand."""
    is_arithmetic = has_trait(site.name, Trait.SUMS) or has_trait(site.name, Trait.SCALES)
    return is_arithmetic or site.name in ("cumsum", "scatter-add", "custom_jvp_call")


@jax.custom_jvp
def _scale_tangent(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x


_scale_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[0] * primals[1]))


def _with_noisy_tangents(site: Site, operands: list[jax.Array]) -> list[jax.Array]:
    noisy = []
    for x, factor in zip(operands, noise_factors(site, operands)):
        noisy.append(_scale_tangent(x, jnp.asarray(factor, jnp.result_type(x))) if is_inexact(jax.typeof(x)) else x)
    return noisy


class _TangentSizes(Observer[_Record]):
    """Applies `_tangent_size` to each measured value. A record's tangent is then the sum over all its visits."""

    def __init__(self, flow: GradientFlow) -> None:
        self._flow = flow
        self._noisy: list[jax.Array] | None = None  # the results with noise, from `run` for the `note` that follows

    def watches(self, site: Site) -> bool:
        return site.path in self._flow.nodes

    def start(self, site: Site) -> _Record:
        zero = np.zeros((), jnp.result_type(float))
        return dict.fromkeys(self._flow.floats_of(self._flow.nodes[site.path]), _Sizes(zero, zero))

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        check_deadline()
        self._noisy = interpreter.default(site, _with_noisy_tangents(site, operands)) if _has_terms(site) else None
        if site.name == "custom_vjp_call":  # it has no forward mode, but its body has
            return interpreter.enter(site, operands)
        return interpreter.default(site, operands)

    def note(self, record: _Record, visit: Visit) -> _Record:
        slots, noisy, self._noisy = self._flow.nodes[visit.site.path].outs, self._noisy, None
        updated = {}
        for slot, sizes in record.items():
            i = slots.index(slot)
            with_noise = sizes.noisy + _tangent_size(noisy[i]) if noisy else sizes.noisy
            updated[slot] = _Sizes(sizes.plain + _tangent_size(visit.results[i]), with_noise)
        return updated


class Tangents(NamedTuple):
    """What became of a tangent that started at a leaf.

    Attributes:
        reached: The measured slots whose tangent is not 0, and that of the leaf.
        cancels_at: The operation in which its terms cancel, if it gets to the loss in no other way.
    """

    reached: set[int]
    cancels_at: Site | None


class ForwardMode:
    """Pushes tangents through a flow's program. It is compiled once for all leaves."""

    def __init__(self, flow: GradientFlow) -> None:
        self._flow = flow
        self._push = flow.compiled_if_small(self._push_forward)

    def _push_forward(self, values: list[Any], tangents: list[np.ndarray]) -> Any:
        flow = self._flow
        wrt = [flow.graph.inputs.index(slot) for slot in flow.leaves]
        program = Observed(flow.traced.jaxpr, _TangentSizes(flow), differentiable=True, inline=True)

        def sizes(leaves: list[Any]) -> Any:
            return program.records(*substituted(values, wrt, leaves))

        return jax.jvp(sizes, ([values[i] for i in wrt],), (tangents,))[1]

    def from_leaf(self, leaf: int, entries: np.ndarray | bool = True) -> Tangents | None:
        """Change some `entries` of the leaf at a slot. Returns None if the program has no forward mode."""
        flow, random = self._flow, np.random.default_rng(0)
        tangents = []
        for slot in flow.leaves:
            aval = flow.graph.avals[slot]
            # Equal entries would cancel in a difference, or in a normalisation.
            tangent = random.uniform(1, 2, aval.shape) * entries if slot == leaf else np.zeros(aval.shape)
            tangents.append(np.asarray(tangent, aval.dtype))
        try:
            records = jax.tree.map(to_host, self._push(flow.traced.values, tangents))
        except (TypeError, ValueError, NotImplementedError, AssertionError):
            return None  # such as for a kernel, or a custom_vjp inside another custom function
        sizes = {slot: size for record in records.values() for slot, size in record.items()}
        reached = {leaf} | {slot for slot, size in sizes.items() if size.plain}
        cancelled = {slot for slot, size in sizes.items() if size.plain < _CANCELLED * size.noisy}
        return Tangents(reached, self._end_of_all_paths(leaf, reached - cancelled, cancelled))

    def _end_of_all_paths(self, leaf: int, changed: set[int], cancelled: set[int]) -> Site | None:
        graph = self._flow.graph

        def passes(node: Node) -> bool:
            return node.link or not changed.isdisjoint(node.outs)

        if graph.outputs[0] in graph.downstream([leaf], passes):
            return None
        ends = [node.site for node in graph.search([leaf], True, passes) if not cancelled.isdisjoint(node.outs)]
        return max(ends, key=lambda site: site.path, default=None)
