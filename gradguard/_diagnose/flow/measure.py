"""One run of a loss that measures every value going forward, and its gradient coming back.

flow = Flow(traced, wrt=[0])
(tanh,) = [node for node in flow.graph.nodes if node.name == "tanh"]
flow.extent(tanh.ins[0])                                  # (18.0, 31.5)
flow.gradient(tanh.ins[0]), flow.gradient(tanh.outs[0])   # (0.0, 1.7): this is where it stops
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _ops
from ..._calls.call import Traced
from ..._delivery.deadline import check_deadline
from ..._device import stats
from ..._jax.arrays import is_inexact
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.rewrite.local import quiet_rule
from ..._jaxpr.sites import SEALED, Site
from ..._replay.runner import is_quick_to_compile
from ..._report.evidence import Range
from .activations import is_activation, statistics_kind
from .taps import SINK_SIZE, Backflow, tap

MAX_POINTS = 256  # of a scan's gradient by iteration, which is about what a chart can show


class Flow:
    """The measurements, by slot of `graph`. Values inside custom functions, and gradients in while loops, have none.

    Args:
        detailed: Also keep `statistics`.

    Attributes:
        leaves: The slots of the differentiated inputs.
        perturbed: The slots that a derivative can reach from those.
        used: The slots that the loss depends on.
        nodes: The operations that are measured, by path.
        carried: For each value that a scan's body makes and carries, that scan.
        backflow: What came back to a value. For one that is carried, `by_iteration` has the same along the scan.
        statistics: For the last value of each line.
    """

    def __init__(self, traced: Traced, wrt: Sequence[int], detailed: bool = False) -> None:
        self.traced = traced
        self.graph = graph = Graph(traced.jaxpr, SEALED | {"shard_map"})
        self.leaves = [graph.inputs[i] for i in wrt]
        self.perturbed = graph.downstream(self.leaves, graph.smooth)
        self.used = graph.upstream(graph.outputs[:1])
        self.nodes = {node.site.path: node for node in graph.nodes if self._is_measured(node)}
        self.carried = self._find_carried()
        self._given = dict(zip(graph.inputs, traced.values)) | graph.constants
        self._ranges: dict[int, Range] = {}
        self.backflow: dict[int, Backflow] = {}
        self.by_iteration: dict[int, Backflow] = {}
        self.statistics: dict[int, stats.Sums] = {}
        self._measure(self.line_results() if detailed else [])

    def _is_measured(self, node: Node) -> bool:
        return not node.link and not quiet_rule(node.site) and not self.used.isdisjoint(self.floats_of(node))

    def floats_of(self, node: Node) -> list[int]:
        return [slot for slot in node.outs if is_inexact(self.graph.avals[slot])]

    def _find_carried(self) -> dict[int, Site]:
        graph, carried = self.graph, {}
        for link in graph.nodes:
            if not link.link or link.site.name != "scan" or not link.site.eqn.params["length"]:
                continue
            (source,), (target,) = link.ins, link.outs
            is_fed_back = len(graph.producers[target]) > 1  # from the first carry, and from the iteration before
            makers = [maker for maker in graph.producers.get(source, ()) if not maker.link]
            scans = [outer for maker in makers for outer in maker.site.lineage if outer.name == "scan"]
            if source in self.perturbed and is_fed_back and scans and scans[0].path == link.site.path:
                carried[source] = link.site
        return carried

    def line_results(self) -> list[Node]:
        """Nodes whose value is used on another line, and activation functions."""

        def leaves_its_line(node: Node) -> bool:
            users = [user for slot in node.outs for user in self.graph.consumers.get(slot, ())]
            return not users or any(user.link or user.site.line != node.site.line for user in users)

        nodes = [node for node in self.nodes.values() if node.outs[0] in self.perturbed and node.site.frames]
        return [node for node in nodes if leaves_its_line(node) or is_activation(self.graph, node)]

    def compiled_if_small(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that does something at each of the measured operations."""
        return shared_jit(fun) if is_quick_to_compile(len(self.nodes), cost_of_each=3.5) else fun

    def _measure(self, detailed: list[Node]) -> None:
        def loss(sinks: dict[int, jax.Array], values: list[Any]) -> tuple[jax.Array, Any]:
            program = Observed(self.traced.jaxpr, _Measures(self, sinks, detailed), differentiable=True, inline=True)
            outs, records = program(*values)
            return jnp.asarray(outs[0]), records

        results = self.compiled_if_small(jax.grad(loss, has_aux=True))(self._empty_sinks(), self.traced.values)
        sinks, records = jax.tree.map(to_host, results)
        for path, record in records.items():
            for slot, (least, largest) in record.ranges.items():
                self._ranges[slot] = float(least), float(largest)
            if record.statistics is not None:
                self.statistics[self.floats_of(self.nodes[path])[0]] = record.statistics
        for slot, sums in sinks.items():
            self.backflow[slot] = Backflow.from_sink(np.reshape(sums, (-1, SINK_SIZE)).sum(axis=0, dtype=np.float64))
            if slot in self.carried:
                self.by_iteration[slot] = Backflow.from_sink(sums)

    def _empty_sinks(self) -> dict[int, np.ndarray]:
        sinks = {}
        for node in self.nodes.values():
            if any(outer.name == "while" for outer in node.site.lineage):
                continue  # it has no reverse mode
            for slot in self.perturbed.intersection(self.floats_of(node)):
                points = (min(self.carried[slot].eqn.params["length"], MAX_POINTS),) if slot in self.carried else ()
                sinks[slot] = np.zeros((*points, SINK_SIZE), jnp.result_type(float))
        return sinks

    def gradient(self, slot: int) -> float | None:
        """The norm of a value's gradient."""
        return float(self.backflow[slot].norm) if slot in self.backflow else None

    def never_ran(self, slot: int) -> bool:
        """Whether a value is in a branch that was never taken."""
        return slot in self._ranges and self._ranges[slot][0] > self._ranges[slot][1]

    def extent(self, slot: int) -> Range | None:
        """The least and largest entry of a value. If it `never_ran`, the first is the larger."""
        if slot in self._ranges or slot in self._given:
            return self._own_extent(slot)
        # A value that enters or leaves control flow has the range of all that it can be a copy of.
        extents = []
        for maker in self.graph.producers.get(slot, ()):
            if not maker.link or (extent := self._own_extent(maker.ins[0])) is None:
                return None
            extents.append(extent)
        if not extents:
            return None
        return min(least for least, _ in extents), max(largest for _, largest in extents)

    def _own_extent(self, slot: int) -> Range | None:
        if slot not in self._given:
            return self._ranges.get(slot)
        array = to_host(self._given[slot])
        if np.iscomplexobj(array):
            array = np.abs(array)
        return (float(array.min()), float(array.max())) if array.size else None


class _Record(NamedTuple):
    ranges: dict[int, tuple[Any, Any]]  # by slot
    statistics: stats.Sums | None


class _Measures(Observer[_Record]):
    """Keeps the range of each value, and puts a tap on each that has a sink."""

    def __init__(self, flow: Flow, sinks: dict[int, jax.Array], detailed: list[Node]) -> None:
        self._flow, self._sinks = flow, sinks
        self._detailed = {node.site.path for node in detailed}

    def watches(self, site: Site) -> bool:
        return site.path in self._flow.nodes

    def start(self, site: Site) -> _Record:
        real = jnp.result_type(float)
        empty = np.array(np.inf, real), np.array(-np.inf, real)
        ranges = dict.fromkeys(self._flow.floats_of(self._flow.nodes[site.path]), empty)
        return _Record(ranges, stats.empty() if site.path in self._detailed else None)

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        check_deadline()
        if _ops.has_trait(site.name, _ops.Trait.REFUSES_COTANGENTS):
            operands = lax.stop_gradient(operands)  # a tap further on would send it one
        results = interpreter.default(site, operands)
        for i, slot in enumerate(self._flow.nodes[site.path].outs):
            if slot not in self._sinks:
                continue
            sink = self._sinks[slot]
            if slot in self._flow.carried:
                iterations_per_point = math.ceil(self._flow.carried[slot].eqn.params["length"] / len(sink))
                sink = sink[interpreter.iterations[-1] // iterations_per_point]
            results[i] = tap(results[i], sink)
        return results

    def note(self, record: _Record, visit: Visit) -> _Record:
        node = self._flow.nodes[visit.site.path]
        values = {slot: lax.stop_gradient(x) for slot, x in zip(node.outs, visit.results) if slot in record.ranges}
        ranges = {slot: _widened(record.ranges[slot], value) for slot, value in values.items()}
        if record.statistics is None:
            return _Record(ranges, None)
        now = stats.sums(values[self._flow.floats_of(node)[0]], statistics_kind(visit.site))
        return _Record(ranges, stats.merge(record.statistics, now))


@jax.jit
def _widened(extent: tuple[jax.Array, jax.Array], value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A range, widened to hold a value. Both ends come from one reduction."""
    value = (jnp.abs(value) if jnp.iscomplexobj(value) else value).astype(extent[0].dtype)

    def union(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(left[0], right[0]), jnp.maximum(left[1], right[1])

    return lax.reduce((value, value), extent, union, tuple(range(value.ndim)))
