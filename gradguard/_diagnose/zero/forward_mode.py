"""Which values a change of one leaf reaches, measured in forward mode.

    both = jnp.concatenate([a, b])
    return jnp.sum(both * mask)      # the mask is zero on `a`'s part

Here `both` does get a gradient, so reverse mode suggests that the concatenation blocks `a`'s. A tangent that starts at
`a` alone shows that it is the product.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.flat import substituted
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.sites import Site
from ..flow.measure import GradientFlow

_Flags = dict[int, Any]  # by slot


@jax.custom_jvp
def _flag_tangent(x: jax.Array) -> jax.Array:
    """Returns 0. Its tangent is 1 if any entry of `x` has a tangent that isn't 0."""
    return jnp.zeros((), jnp.float32)


_flag_tangent.defjvp(lambda primals, tangents: (_flag_tangent(*primals), jnp.any(tangents[0] != 0).astype(jnp.float32)))


class _TangentFlags(Observer[_Flags]):
    """Applies `_flag_tangent` to each measured value. A record's tangent then counts how often that value changed."""

    def __init__(self, flow: GradientFlow) -> None:
        self._flow = flow

    def watches(self, site: Site) -> bool:
        return site.path in self._flow.nodes

    def start(self, site: Site) -> _Flags:
        return dict.fromkeys(self._flow.floats_of(self._flow.nodes[site.path]), np.float32(0))

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        check_deadline()
        if site.name == "custom_vjp_call":  # it has no forward mode, but its body has
            return interpreter.enter(site, operands)
        return interpreter.default(site, operands)

    def note(self, record: _Flags, visit: Visit) -> _Flags:
        results = dict(zip(self._flow.nodes[visit.site.path].outs, visit.results))
        return {slot: count + _flag_tangent(results[slot]) for slot, count in record.items()}


class ForwardMode:
    """Pushes tangents through a flow's program. It is compiled once for all leaves."""

    def __init__(self, flow: GradientFlow) -> None:
        self._flow = flow
        self._push = flow.compiled_if_small(self._push_forward)

    def _push_forward(self, values: list[Any], tangents: list[np.ndarray]) -> Any:
        flow = self._flow
        wrt = [flow.graph.inputs.index(slot) for slot in flow.leaves]
        program = Observed(flow.traced.jaxpr, _TangentFlags(flow), differentiable=True, inline=True)

        def flags(leaves: list[Any]) -> Any:
            return program.records(*substituted(values, wrt, leaves))

        return jax.jvp(flags, ([values[i] for i in wrt],), (tangents,))[1]

    def changed_by(self, leaf: int) -> set[int] | None:
        """The measured slots that the leaf at a slot changes, or None if the program has no forward mode."""
        flow, random = self._flow, np.random.default_rng(0)
        tangents = []
        for slot in flow.leaves:
            aval = flow.graph.avals[slot]
            # Equal entries would cancel in a difference, or in a normalisation.
            tangent = random.uniform(1, 2, aval.shape) if slot == leaf else np.zeros(aval.shape)
            tangents.append(np.asarray(tangent, aval.dtype))
        try:
            counts = self._push(flow.traced.values, tangents)
        except (TypeError, ValueError, NotImplementedError):  # such as a custom_vjp inside another custom function
            return None
        return {leaf} | {slot for flags in counts.values() for slot, count in flags.items() if to_host(count)}
