"""How far a change of one input gets through a program, in forward mode.

Once a leaf is one part of a larger array, that array's gradient no longer says whether the leaf's part gets any.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._program.deadline import check_deadline
from .._program.derivative import substituted
from .._program.finiteness import to_host
from .._program.graph import is_inexact
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import Site
from .flow import MAX_COMPILED, Flow


@jax.custom_jvp
def _sense(x: jax.Array) -> jax.Array:
    """Zero, with a tangent of 1 if any entry of `x` has one."""
    return jnp.zeros((), jnp.float32)


_sense.defjvp(lambda xs, ts: (_sense(*xs), jnp.any(ts[0] != 0).astype(jnp.float32)))


def reacher(flow: Flow) -> Callable[[int], set[int] | None]:
    """A function from a leaf's slot to the measured slots that it moves, or None if there is no forward mode."""
    graph, values = flow.graph, flow.traced.values
    indices = [graph.inputs.index(slot) for slot in flow.leaves]

    def tap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        check_deadline()
        run = interpreter.enter if site.name == "custom_vjp_call" else interpreter.default  # it has no forward mode
        outs = dict(zip(flow.nodes[site.path].outs, run(site, args)))
        interpreter.state[site.path] = {s: seen + _sense(outs[s]) for s, seen in interpreter.state[site.path].items()}
        return list(outs.values())

    def sensed(values: list[Any]) -> Any:
        choose = lambda site: tap if site.path in flow.nodes else quiet_rule(site)
        interpreter = Interpreter(flow.traced.jaxpr, choose, sealed=True, inline=True)
        interpreter.state = {
            path: {slot: np.float32(0) for slot in node.outs if is_inexact(graph.avals[slot])}
            for path, node in flow.nodes.items()
        }
        interpreter(*values)
        return {slot: seen for slots in interpreter.state.values() for slot, seen in slots.items()}

    def push(values: list[Any], tangents: list[Any]) -> Any:
        return jax.jvp(
            lambda xs: sensed(substituted(values, indices, xs)), ([values[i] for i in indices],), (tangents,)
        )[1]

    run = jax.jit(push) if len(flow.nodes) <= MAX_COMPILED else push

    def reached(leaf: int) -> set[int] | None:
        random, avals = np.random.default_rng(0), [graph.avals[slot] for slot in flow.leaves]
        tangents = [(random.uniform(1, 2, a.shape) * (s == leaf)) for s, a in zip(flow.leaves, avals)]
        try:
            found = run(values, [np.asarray(tangent, aval.dtype) for tangent, aval in zip(tangents, avals)])
        except (TypeError, ValueError, NotImplementedError):  # such as a custom_vjp inside another custom function
            return None
        return {leaf, *(slot for slot, seen in found.items() if to_host(seen))}

    return reached
