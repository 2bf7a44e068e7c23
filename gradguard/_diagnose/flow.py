"""One run of a loss with a tap on every value, which measures it going forward and its gradient coming back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program import compat
from .._program.calls import Traced
from .._program.deadline import check_deadline
from .._program.finiteness import to_host
from .._program.graph import Graph, Node, is_inexact
from .._program.interpreter import Interpreter
from .._program.local import quiet_rule
from .._program.sites import CUSTOM, SEALED, Site
from .._runtime import stats

MAX_POINTS = 256
MAX_COMPILED = 200  # taps; a larger model repeats its shapes, and runs sooner op by op
HALF_TINY, HALF_MAX = 2.0**-24, 65504.0


_SHIFT = 2.0**70  # squares are summed at three scales, so that one of them neither overflows nor underflows


class Back(NamedTuple):
    """A value's gradient over the times that it was computed: its root-mean-square norm, and counts of entries."""

    norm: Any
    runs: Any
    nonzero: Any
    below_half: Any  # those that float16 would round to 0
    above_half: Any

    @staticmethod
    def from_sums(sums: np.ndarray) -> "Back":
        runs, low, plain, high, *counts = np.moveaxis(sums.astype(np.float64), -1, 0)
        squares = np.where(plain > 2.0**100, low * _SHIFT**2, np.where(plain < 2.0**-60, high / _SHIFT**2, plain))
        return Back(np.sqrt(squares / np.maximum(runs, 1)), runs, *counts)


_SUMS = 7


@jax.jit
def _back(ct: jax.Array) -> jax.Array:
    """One reduction for all of the sums: compiling a tap takes time in proportion to its kernels."""
    size = jnp.abs(ct).astype(float)
    counted = size > 0, (size > 0) & (size < HALF_TINY), size > HALF_MAX
    # Without the minimum, XLA squares the scale of a scalar first, and that overflows.
    scaled = [jnp.minimum(size * scale, jnp.finfo(size.dtype).max) for scale in (1 / _SHIFT, 1, _SHIFT)]
    terms = [*map(jnp.square, scaled), *(x.astype(float) for x in counted)]
    add = lambda a, b: [x + y for x, y in zip(a, b)]
    return jnp.stack([1, *lax.reduce(terms, [np.zeros((), size.dtype)] * len(terms), add, tuple(range(size.ndim)))])


@jax.custom_vjp
def _tap(x: jax.Array, sink: jax.Array) -> jax.Array:
    return x


_tap.defvjp(lambda x, sink: (x, None), lambda _, ct: (ct, _back(ct)))


@jax.jit
def _extend(span: Any, x: jax.Array) -> Any:
    x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(span[0].dtype)
    widen = lambda a, b: (jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1]))
    return lax.reduce((x, x), span, widen, tuple(range(x.ndim)))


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
        self.traced = traced
        self.graph = graph = Graph(traced.jaxpr, SEALED | {"shard_map"})
        self.leaves = [graph.inputs[i] for i in indices]
        self.moving = graph.downstream(self.leaves, graph.smooth)
        self.used = graph.upstream(graph.outputs[:1])
        self.nodes = {
            node.site.path: node
            for node in graph.nodes
            if not node.link
            and not quiet_rule(node.site)
            and any(s in self.used and is_inexact(graph.avals[s]) for s in node.outs)
        }
        self._detailed = {node.site.path for node in self.line_results()} if detailed else set()
        self.carried = self._carried()
        self._measure(traced)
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

    def _measure(self, traced: Traced) -> None:
        graph, real = self.graph, jnp.result_type(float)
        floats = lambda node: [slot for slot in node.outs if is_inexact(graph.avals[slot])]
        points = {slot: min(site.eqn.params["length"], MAX_POINTS) for slot, site in self.carried.items()}
        sinks = {
            slot: np.zeros((points[slot], _SUMS) if slot in points else _SUMS, real)
            for node in self.nodes.values()
            if not any(outer.name == "while" for outer in node.site.lineage)
            for slot in floats(node)
            if slot in self.moving
        }

        def loss(sinks: dict[int, Any], values: list[Any]) -> Any:
            def tap(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
                check_deadline()
                node, outs = (
                    self.nodes[site.path],
                    dict(zip(self.nodes[site.path].outs, interpreter.default(site, args))),
                )
                spans, sums = interpreter.state[site.path]
                seen = {slot: lax.stop_gradient(outs[slot]) for slot in spans}
                if sums is not None:
                    sums = stats.merge(sums, stats.sums(seen[floats(node)[0]], function_of(site)))
                interpreter.state[site.path] = {slot: _extend(spans[slot], seen[slot]) for slot in spans}, sums
                for slot in filter(sinks.__contains__, node.outs):
                    sink = sinks[slot]
                    if slot in points:
                        per_point = math.ceil(self.carried[slot].eqn.params["length"] / points[slot])
                        sink = sink[interpreter.iterations[-1] // per_point]
                    outs[slot] = _tap(outs[slot], sink)
                return list(outs.values())

            choose = lambda site: tap if site.path in self.nodes else quiet_rule(site)
            interpreter = Interpreter(traced.jaxpr, choose, sealed=True, inline=True)
            empty = (np.array(np.inf, real), np.array(-np.inf, real))
            interpreter.state = {
                path: (dict.fromkeys(floats(node), empty), stats.empty() if path in self._detailed else None)
                for path, node in self.nodes.items()
            }
            return jnp.asarray(interpreter(*values)[0]), interpreter.state

        measure = jax.grad(loss, has_aux=True)
        backs, state = jax.tree.map(
            to_host, (jax.jit(measure) if len(self.nodes) <= MAX_COMPILED else measure)(sinks, traced.values)
        )
        self.span = {slot: span for spans, _ in state.values() for slot, span in spans.items()}
        self.detail = {floats(self.nodes[path])[0]: sums for path, (_, sums) in state.items() if sums is not None}
        self.back = {
            slot: Back.from_sums(np.reshape(back, (-1, _SUMS)).sum(axis=0, dtype=np.float64))
            for slot, back in backs.items()
        }
        self.series = {slot: Back.from_sums(backs[slot]) for slot in points if slot in backs}

    def gradient(self, slot: int) -> float | None:
        """The norm of a value's gradient."""
        back = self.back.get(slot)
        return None if back is None else float(back.norm)

    def extent(self, slot: int) -> tuple[float, float] | None:
        """The least and largest entry of any value that was measured or given."""
        if slot in self.span:
            return float(self.span[slot][0]), float(self.span[slot][1])
        if slot in self.given:
            array = to_host(self.given[slot])
            array = np.abs(array) if np.iscomplexobj(array) else array
            return (float(array.min()), float(array.max())) if array.size else None
        links = self.graph.producers.get(slot, ())
        parts = [self.extent(n.ins[0]) for n in links if n.link and (n.ins[0] in self.span or n.ins[0] in self.given)]
        known = [part for part in parts if part]
        return (min(p[0] for p in known), max(p[1] for p in known)) if known and len(known) == len(links) else None
