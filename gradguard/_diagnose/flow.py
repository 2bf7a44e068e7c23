"""One run of a loss with a tap on every value, which measures it going forward and its gradient coming back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._program import compat
from .._program.calls import Traced
from .._program.graph import Graph, Node, is_inexact
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import CUSTOM, SEALED, Site
from .._program.tape import check_deadline, to_host
from .._safe import global_norm
from . import stats

MAX_POINTS = 256
HALF_TINY, HALF_MAX = 2.0**-24, 65504.0


class Back(NamedTuple):
    """A value's gradient, summed over the times that it was computed."""

    norm: Any
    runs: Any
    nonzero: Any
    below_half: Any  # entries that float16 would round to 0
    above_half: Any


@jax.jit
def _back(ct: jax.Array) -> jax.Array:
    size = jnp.abs(ct).astype(float)
    counts = [jnp.sum(x, dtype=float) for x in (size > 0, (size > 0) & (size < HALF_TINY), size > HALF_MAX)]
    return jnp.stack([global_norm([size]), 1, *counts])


@jax.custom_vjp
def _tap(x: jax.Array, sink: jax.Array) -> jax.Array:
    return x


_tap.defvjp(lambda x, sink: (x, None), lambda _, ct: (ct, _back(ct)))


@jax.jit
def _extend(span: jax.Array, x: jax.Array) -> jax.Array:
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(span.dtype)
    return jnp.stack([jnp.minimum(span[0], jnp.min(x, initial=jnp.inf)), jnp.maximum(span[1], jnp.max(x, initial=-jnp.inf))])


def function_of(site: Site) -> str:
    """A custom function's name, or else the primitive's."""
    return compat.custom_name(site.eqn) if site.name in CUSTOM else site.name


class Flow:
    """The measurements, by slot of `graph`. Values inside custom functions, and gradients in while loops, have none.

    Attributes:
        moving: The slots that a derivative can reach from the differentiated inputs.
        span: The least and largest entry of a value. If it was never computed, the first is the larger.
        back: What came back to a value. For one that a scan carries, `series` has the same by iteration.
        detail: `stats.Sums` for the last value of each line, if `detailed`.
    """

    def __init__(self, traced: Traced, indices: Sequence[int], detailed: bool = False) -> None:
        self.graph = graph = Graph(traced.jaxpr, SEALED | {"shard_map"})
        self.leaves = [graph.inputs[i] for i in indices]
        self.moving = graph.downstream(self.leaves, graph.smooth)
        self.used = graph.upstream(graph.outputs[:1])
        self.nodes = {
            node.site.path: node
            for node in graph.nodes
            if not node.link and not quiet_rule(node.site) and any(s in self.used and is_inexact(graph.avals[s]) for s in node.outs)
        }
        self._detailed = {node.site.path for node in self.line_results()} if detailed else set()
        self.carried = self._carried()
        self._measure(traced, indices)
        self.given = dict(zip(graph.inputs, traced.values)) | graph.constants

    def line_results(self) -> list[Node]:
        """Nodes whose value is used on another line, and activation functions."""

        def leaves_line(node: Node) -> bool:
            users = [user for slot in node.outs for user in self.graph.consumers.get(slot, ())]
            return not users or any(user.link or user.site.line != node.site.line for user in users)

        nodes = [node for node in self.nodes.values() if node.outs[0] in self.moving and node.site.frames]
        return [node for node in nodes if leaves_line(node) or function_of(node.site) in stats.ACTIVATIONS]

    def _carried(self) -> dict[int, Site]:
        """The scan that carries each value, for values computed directly in its body."""
        carried = {}
        for node in self.graph.nodes:
            if node.link and node.site.name == "scan" and node.ins[0] in self.moving:
                makers = [m for m in self.graph.producers.get(node.ins[0], ()) if not m.link]
                loops = [s for maker in makers for s in maker.site.lineage if s.name == "scan"]
                fed_back = len(self.graph.producers[node.outs[0]]) > 1
                if fed_back and loops and loops[0].path == node.site.path and node.site.eqn.params["length"]:
                    carried[node.ins[0]] = node.site
        return carried

    def _measure(self, traced: Traced, indices: Sequence[int]) -> None:
        graph, real = self.graph, jnp.result_type(float)
        floats = lambda node: [slot for slot in node.outs if is_inexact(graph.avals[slot])]
        points = {slot: min(site.eqn.params["length"], MAX_POINTS) for slot, site in self.carried.items()}
        sinks = {
            slot: np.zeros((points[slot], 5) if slot in points else 5, real)
            for node in self.nodes.values()
            if not any(outer.name == "while" for outer in node.site.lineage)
            for slot in floats(node)
            if slot in self.moving
        }

        def loss(sinks: dict[int, Any]) -> Any:
            def tap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
                check_deadline()
                node, outs = self.nodes[site.path], dict(zip(self.nodes[site.path].outs, interpreter.default(site, args)))
                spans, sums = interpreter.state[site.path]
                values = {slot: jax.lax.stop_gradient(outs[slot]) for slot in spans}
                if sums is not None:
                    sums = stats.merge(sums, stats.sums(values[floats(node)[0]], function_of(site)))
                interpreter.state[site.path] = {slot: _extend(spans[slot], values[slot]) for slot in spans}, sums
                for slot in filter(sinks.__contains__, node.outs):
                    sink = sinks[slot]
                    if slot in points:
                        per_point = math.ceil(self.carried[slot].eqn.params["length"] / points[slot])
                        sink = sink[interpreter.iterations[-1] // per_point]
                    outs[slot] = _tap(outs[slot], sink)
                return list(outs.values())

            choose = lambda site: tap if site.path in self.nodes else quiet_rule(site)
            interpreter = Interpreter(traced.jaxpr, choose, sealed=True, inline=True)
            empty = np.array([np.inf, -np.inf], real)
            interpreter.state = {
                path: (dict.fromkeys(floats(node), empty), stats.empty() if path in self._detailed else None)
                for path, node in self.nodes.items()
            }
            return jnp.asarray(interpreter(*traced.values)[0]), interpreter.state

        backs, state = jax.tree.map(to_host, jax.grad(loss, has_aux=True)(sinks))
        self.span = {slot: span for spans, _ in state.values() for slot, span in spans.items()}
        self.detail = {floats(self.nodes[path])[0]: sums for path, (_, sums) in state.items() if sums is not None}
        self.back = {slot: Back(*np.reshape(back, (-1, 5)).astype(np.float64).sum(axis=0)) for slot, back in backs.items()}
        self.series = {slot: Back(*backs[slot].T.astype(np.float64)) for slot in points if slot in backs}

    def gradient(self, slot: int) -> float | None:
        """The mean norm of a value's gradient."""
        back = self.back.get(slot)
        return None if back is None else float(back.norm / max(back.runs, 1))

    def extent(self, slot: int) -> tuple[float, float] | None:
        """The least and largest entry of any value that was measured or given."""
        if slot in self.span:
            return tuple(self.span[slot])
        if slot in self.given:
            array = to_host(self.given[slot])
            return (float(array.real.min()), float(array.real.max())) if array.size else None
        links = self.graph.producers.get(slot, ())
        parts = [self.extent(n.ins[0]) for n in links if n.link and (n.ins[0] in self.span or n.ins[0] in self.given)]
        known = [part for part in parts if part]
        return (min(p[0] for p in known), max(p[1] for p in known)) if known and len(known) == len(links) else None
