"""One run of a loss that measures the range of every value in the forward pass, and its gradient in the backward pass.

    flow = Flow(traced, wrt=[0])
    (tanh,) = [node for node in flow.graph.nodes if node.name == "tanh"]
    flow.extent(tanh.ins[0])                                  # (18.0, 31.5)
    flow.gradient(tanh.ins[0]), flow.gradient(tanh.outs[0])   # (0.0, 1.7): the gradient stops at this tanh

The measurements are given by the slots of `flow.graph`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _ops
from ..._calls.call import TracedCall
from ..._delivery.deadline import check_deadline
from ..._device import stats
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Interpreter
from ..._jaxpr.observe import Observed, Observer, Visit
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import SEALED, Site
from ..._replay.runner import compiled_if_small
from ..._report.evidence.place import Range
from .activations import is_activation, statistics_kind
from .gradient_stats import SUMS_SIZE, GradientStats, measure_gradient

MAX_POINTS = 256  # of a scan's gradient by iteration, which is about what a chart can show


class GradientFlow:
    """The range of each value of a loss, and the size of its gradient.

    Values inside functions with a custom derivative aren't measured, and neither are gradients inside a `while_loop`.

    Args:
        detailed: Also keep `statistics`.

    Attributes:
        leaves: The slots of the differentiated inputs.
        perturbed: The slots that depend on those differentiably.
        used: The slots that the loss depends on.
        nodes: The operations that are measured, by path.
        carried: For each value that a scan's body computes as its next carry, that scan.
        backflow: The statistics of each value's gradient.
        by_iteration: The same for each value in `carried`, as arrays along the scan.
        statistics: The sums for the mean, the share of zeros and so on, of each of the `line_results`.
    """

    def __init__(self, traced: TracedCall, wrt: Sequence[int], detailed: bool = False) -> None:
        self.traced = traced
        self.graph = graph = Graph(traced.jaxpr, SEALED | {"shard_map"})
        self.leaves = [graph.inputs[i] for i in wrt]
        self.perturbed = graph.downstream(self.leaves, graph.smooth)
        self.used = graph.upstream(graph.outputs[:1])
        self.nodes = {node.site.path: node for node in graph.nodes if self._is_measured(node)}
        self.carried = self._find_carried()
        self._given = dict(zip(graph.inputs, traced.values)) | graph.constants
        self._ranges: dict[int, Range] = {}
        self.gradient_stats: dict[int, GradientStats] = {}
        self.by_iteration: dict[int, GradientStats] = {}
        self.statistics: dict[int, stats.ArrayStatistics] = {}
        self._measure(self.line_results() if detailed else [])

    def _is_measured(self, node: Node) -> bool:
        return not node.link and not quiet_rule(node.site) and not self.used.isdisjoint(self.floats_of(node))

    def floats_of(self, node: Node) -> list[int]:
        """The slots of a node's floating-point and complex results."""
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
        """The nodes that get a row in the table: those whose value is used on another line, and activations."""

        def leaves_its_line(node: Node) -> bool:
            users = [user for slot in node.outs for user in self.graph.consumers.get(slot, ())]
            return not users or any(user.link or user.site.line != node.site.line for user in users)

        nodes = [node for node in self.nodes.values() if node.outs[0] in self.perturbed and node.site.frames]
        return [node for node in nodes if leaves_its_line(node) or is_activation(self.graph, node)]

    def compiled_if_small(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """`fun`, compiled unless the program is large. It is for one that adds work to each measured operation."""
        return compiled_if_small(fun, len(self.nodes), cost_of_each=3.5)

    def _measure(self, detailed: list[Node]) -> None:
        def loss(accumulators: dict[int, jax.Array], values: list[Any]) -> tuple[jax.Array, Any]:
            observer = _MeasureValues(self, accumulators, detailed)
            outs, records = Observed(self.traced.jaxpr, observer, differentiable=True, inline=True)(*values)
            return jnp.asarray(outs[0]), records

        results = self.compiled_if_small(jax.grad(loss, has_aux=True))(self._empty_accumulators(), self.traced.values)
        accumulators, records = jax.tree.map(to_host, results)
        for path, record in records.items():
            for slot, (least, largest) in record.ranges.items():
                self._ranges[slot] = float(least), float(largest)
            if record.statistics is not None:
                self.statistics[self.floats_of(self.nodes[path])[0]] = record.statistics
        for slot, sums in accumulators.items():
            total = np.reshape(sums, (-1, SUMS_SIZE)).sum(axis=0, dtype=np.float64)
            self.gradient_stats[slot] = GradientStats.from_sums(total)
            if slot in self.carried:
                self.by_iteration[slot] = GradientStats.from_sums(sums)

    def _empty_accumulators(self) -> dict[int, np.ndarray]:
        accumulators = {}
        for node in self.nodes.values():
            if any(outer.name == "while" for outer in node.site.lineage):
                continue  # a `while_loop` has no reverse mode
            for slot in self.perturbed.intersection(self.floats_of(node)):
                # A carry has one row of sums for each group of iterations.
                points = (min(self.carried[slot].eqn.params["length"], MAX_POINTS),) if slot in self.carried else ()
                accumulators[slot] = np.zeros((*points, SUMS_SIZE), jnp.result_type(float))
        return accumulators

    def gradient(self, slot: int) -> float | None:
        """The norm of a value's gradient, or None if that wasn't measured."""
        return float(self.gradient_stats[slot].norm) if slot in self.gradient_stats else None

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


class _ValueRecord(NamedTuple):
    ranges: dict[int, tuple[Any, Any]]  # by slot
    statistics: stats.ArrayStatistics | None


class _MeasureValues(Observer[_ValueRecord]):
    """Keeps the range of each value, and applies `measure_gradient` to each that has an accumulator."""

    def __init__(self, flow: GradientFlow, accumulators: dict[int, jax.Array], detailed: list[Node]) -> None:
        self._flow, self._accumulators = flow, accumulators
        self._detailed = {node.site.path for node in detailed}

    def watches(self, site: Site) -> bool:
        return site.path in self._flow.nodes

    def start(self, site: Site) -> _ValueRecord:
        real = jnp.result_type(float)
        empty = np.array(np.inf, real), np.array(-np.inf, real)
        ranges = dict.fromkeys(self._flow.floats_of(self._flow.nodes[site.path]), empty)
        return _ValueRecord(ranges, stats.empty() if site.path in self._detailed else None)

    def run(self, interpreter: Interpreter, site: Site, operands: list[jax.Array]) -> list[jax.Array]:
        check_deadline()
        if _ops.has_trait(site.name, _ops.Trait.REFUSES_COTANGENTS):
            operands = lax.stop_gradient(operands)  # a measurement further on would send it a cotangent
        results = interpreter.default(site, operands)
        for i, slot in enumerate(self._flow.nodes[site.path].outs):
            if slot not in self._accumulators:
                continue
            accumulator = self._accumulators[slot]
            if slot in self._flow.carried:
                iterations_per_point = math.ceil(self._flow.carried[slot].eqn.params["length"] / len(accumulator))
                accumulator = accumulator[interpreter.iterations[-1] // iterations_per_point]
            results[i] = measure_gradient(results[i], accumulator)
        return results

    def note(self, record: _ValueRecord, visit: Visit) -> _ValueRecord:
        node = self._flow.nodes[visit.site.path]
        values = {slot: lax.stop_gradient(x) for slot, x in zip(node.outs, visit.results) if slot in record.ranges}
        ranges = {slot: _extended(record.ranges[slot], value) for slot, value in values.items()}
        if record.statistics is None:
            return _ValueRecord(ranges, None)
        now = stats.sums(values[self._flow.floats_of(node)[0]], statistics_kind(visit.site))
        return _ValueRecord(ranges, stats.merge(record.statistics, now))


@jax.jit
def _extended(extent: tuple[jax.Array, jax.Array], value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A range, extended to hold all entries of a value. Both ends come from one reduction."""
    value = (jnp.abs(value) if jnp.iscomplexobj(value) else value).astype(extent[0].dtype)

    def union(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(left[0], right[0]), jnp.maximum(left[1], right[1])

    return lax.reduce((value, value), extent, union, tuple(range(value.ndim)))
