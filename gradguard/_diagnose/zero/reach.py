"""How far a change of one input gets through a program, in forward mode.

    both = jnp.concatenate([a, b])
    return jnp.sum(both * mask)      # the mask is zero on `a`'s part

Here `both` does get a gradient, so the way back suggests that the concatenation cuts off `a`. A tangent that starts at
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
from ..flow.measure import Flow

_Sensors = dict[int, Any]  # by slot


@jax.custom_jvp
def _sense(x: jax.Array) -> jax.Array:
    """Zero, with a tangent of 1 if any entry of `x` has one."""
    return jnp.zeros((), jnp.float32)


_sense.defjvp(lambda primals, tangents: (_sense(*primals), jnp.any(tangents[0] != 0).astype(jnp.float32)))


class _Senses(Observer[_Sensors]):
    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def watches(self, site: Site) -> bool:
        return site.path in self._flow.nodes

    def start(self, site: Site) -> _Sensors:
        return dict.fromkeys(self._flow.floats_of(self._flow.nodes[site.path]), np.float32(0))

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        check_deadline()
        if site.name == "custom_vjp_call":  # it has no forward mode, but its body has
            return interpreter.enter(site, operands)
        return interpreter.default(site, operands)

    def note(self, record: _Sensors, visit: Visit) -> _Sensors:
        results = dict(zip(self._flow.nodes[visit.site.path].outs, visit.results))
        return {slot: sensed + _sense(results[slot]) for slot, sensed in record.items()}


class Reach:
    """Compiled once, for all leaves of a flow."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._push = flow.compiled_if_small(self._push_forward)

    def _push_forward(self, values: list[Any], tangents: list[np.ndarray]) -> Any:
        flow = self._flow
        wrt = [flow.graph.inputs.index(slot) for slot in flow.leaves]
        program = Observed(flow.traced.jaxpr, _Senses(flow), differentiable=True, inline=True)

        def sensors(leaves: list[Any]) -> Any:
            return program.records(*substituted(values, wrt, leaves))

        return jax.jvp(sensors, ([values[i] for i in wrt],), (tangents,))[1]

    def of(self, leaf: int) -> set[int] | None:
        """The measured slots that a leaf changes, or None if the program has no forward mode."""
        flow, random = self._flow, np.random.default_rng(0)
        tangents = []
        for slot in flow.leaves:
            aval = flow.graph.avals[slot]
            # Equal entries would cancel in a difference, or in a normalisation.
            tangent = random.uniform(1, 2, aval.shape) if slot == leaf else np.zeros(aval.shape)
            tangents.append(np.asarray(tangent, aval.dtype))
        try:
            sensed = self._push(flow.traced.values, tangents)
        except (TypeError, ValueError, NotImplementedError):  # such as a custom_vjp inside another custom function
            return None
        return {leaf} | {slot for sensors in sensed.values() for slot, count in sensors.items() if to_host(count)}
