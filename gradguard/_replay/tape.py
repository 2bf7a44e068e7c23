"""One run of a program, in which any intermediate value can be looked at, in bounded memory.

The program is cut into segments. Only the values that cross from one segment to a later one are kept, and a segment is
computed again when one of its other values is asked for:

    graph = Graph(jaxpr, CONTROL)
    tape = Tape(Plan(graph, graph.outputs, fused=False), inputs)
    tape.finiteness[slot]   # known for every value
    tape.array(slot)        # may run one segment

A loop or a branch is a single operation here. To look inside one, make a tape of its body; `loops.py` gives
the body's inputs at any iteration.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._delivery.deadline import check_deadline, with_progress
from .._float64.primitive import as_plain_function
from .._float64.widen import FLOAT64_CALL
from .._jax.arrays import is_inexact, shape_and_dtype
from .._jax.config import allow_promotion, enable_x64
from .._jax.equations import bind, settings_of
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.devices import is_split
from .._jaxpr.finiteness import to_host, worst
from .._jaxpr.flat import lower
from .._jaxpr.graph import Graph, Node
from .._jaxpr.identify.kernels import is_foreign
from .._jaxpr.sites import CONTROL, Path, Site, bodies
from .._process.memory import release_freed_memory
from . import host
from .sharded import Layout

# All values of one segment are alive together. Smaller segments would mean more values that cross them.
SEGMENT_BYTES = 128 << 20
MANY_SEGMENTS = 16
# A value of this size crosses a segment almost wherever it is made. So it is freed after its last use, unless more than
# this many segments would have to run to get it back.
LARGE_VALUE_BYTES, MAX_REPEATED_SEGMENTS = 16 << 20, 8
MAX_IN_COMPILED_CALL = 100  # equations of a 64-bit call
GATHERED_VALUES = 3  # that a tape keeps on the host: a search reads an operation's operands and result again and again

Values = dict[int, Any]  # by slot


class Plan:
    """How to record a tape: the nodes that the `wanted` slots need, cut into segments of a bounded size in bytes.

    A plan keeps its compiled code, so make one for a program and use it for all of that program's tapes.

    Args:
        fused: Compile each segment as a whole, which rounds as `jit` does. Otherwise run one operation at a time.

    Attributes:
        reads: For each segment, the slots of earlier ones that it reads.
    """

    def __init__(self, graph: Graph, wanted: Sequence[int], fused: bool) -> None:
        self.graph, self.wanted, self.fused = graph, wanted, fused
        self.segments: list[list[Node]] = [[]]
        self.segment_of: dict[int, int] = {}
        self.reads = [set[int]()]
        self._cut()
        self._compiled_segments = [shared_jit(functools.partial(self._fused, nodes)) for nodes in self.segments]
        self._programs: dict[Path, Callable[[list[Any]], list[Any]]] = {}  # of nodes that hold one

    def _cut(self) -> None:
        graph, size = self.graph, 0
        needed = graph.upstream(self.wanted)
        for node in graph.nodes:
            if needed.isdisjoint(node.outs):
                continue
            if size > SEGMENT_BYTES:
                self.segments.append([])
                self.reads.append(set())
                size = 0
            index = len(self.segments) - 1
            self.segments[index].append(node)
            for slot in node.ins:
                if self.segment_of.get(slot, index) != index:
                    self.reads[index].add(slot)
            for slot in node.outs:
                self.segment_of[slot] = index
                size += self._bytes(slot)

    def _bytes(self, slot: int) -> int:
        return self.graph.avals[slot].size * self.graph.avals[slot].dtype.itemsize

    @functools.cached_property
    def kept(self) -> set[int]:
        """The slots that are wanted, or that a later segment reads."""
        return set(self.wanted).union(*self.reads)

    @functools.cached_property
    def freed_after(self) -> dict[int, list[int]]:
        """For some segments, the large values that no later one reads, and that are cheap to compute again."""
        last_reader = {slot: index for index, slots in enumerate(self.reads) for slot in slots}
        repeated: dict[int, int] = {}  # for each value that is freed, how many segments give it back
        freed = collections.defaultdict(list)
        for slot in sorted(last_reader.keys() - set(self.wanted)):
            cost = 1 + sum(repeated.get(other, 0) for other in self.reads[self.segment_of[slot]])
            if self._bytes(slot) >= LARGE_VALUE_BYTES and cost <= MAX_REPEATED_SEGMENTS:
                repeated[slot] = cost
                freed[last_reader[slot]].append(slot)
        return dict(freed)

    @property
    def nodes(self) -> list[Node]:
        return [node for segment in self.segments for node in segment]

    @property
    def is_large(self) -> bool:
        return len(self.segments) > MANY_SEGMENTS

    def make_room(self) -> None:
        """Before a large run, give back to the system what the earlier ones have freed."""
        if self.is_large:
            release_freed_memory()

    def given(self, inputs: Sequence[Any]) -> Values:
        """The values of the inputs and the constants, by slot."""
        return {**self.graph.constants, **dict(zip(self.graph.inputs, inputs, strict=True))}

    def results(
        self, inputs: Sequence[Any], ready: Values | None = None, store: Callable[[Any], Any] = lambda value: value
    ) -> list[Any]:
        """Compute just the wanted values, one operation at a time. Each other value is freed after its last use.

        Args:
            inputs: A float may have fewer bits than the program takes. It is then widened anew for each use.
            ready: Values that are already known, and need not be computed.
            store: Gives what to keep of a wanted value, as soon as no operation needs it any more.
        """
        self.make_room()
        known, avals = self.given(inputs), self.graph.avals
        narrow = {slot for slot, x in zip(self.graph.inputs, inputs) if is_inexact(x) and x.dtype != avals[slot].dtype}
        read = lambda slot: with_dtype(known[slot], avals[slot].dtype) if slot in narrow else known[slot]
        use_numpy, layout = host.can_stand_in(known.values()), Layout(inputs)
        known.update(ready or {})
        nodes = self._nodes_needed_with(known)
        last_user = {slot: node for node in nodes for slot in (*node.ins, *node.outs)}
        wanted = set(self.wanted)
        stored = {slot: store(read(slot)) for slot in wanted.intersection(known)}
        for node in with_progress(nodes, "operation") if self.is_large else nodes:
            known.update(zip(node.outs, map(layout.placed, self._step(node, list(map(read, node.ins)), use_numpy))))
            for slot in {*node.ins, *node.outs}:
                if last_user[slot] is node:
                    value = known.pop(slot)
                    if slot in wanted and slot not in stored:
                        stored[slot] = store(value)
        return [stored[slot] for slot in self.wanted]

    def _nodes_needed_with(self, known: Values) -> list[Node]:
        missing, nodes = set(self.wanted) - known.keys(), []
        for node in reversed(self.nodes):
            if not missing.isdisjoint(node.outs):
                nodes.append(node)
                missing.update(slot for slot in node.ins if slot not in known)
        return nodes[::-1]

    def run(self, index: int, known: Values, use_numpy: bool, layout: Layout) -> Values:
        """Run segment `index`, and give all the values that it makes."""
        nodes = self.segments[index]
        if not self.fused:
            return self._one_at_a_time(nodes, known, use_numpy, layout)
        read = {slot for node in nodes for slot in node.ins if self.segment_of.get(slot) != index}
        made = self._compiled_segments[index]({slot: known[slot] for slot in read - self.graph.constants.keys()})
        return {slot: layout.placed(value) for slot, value in made.items()}

    def _fused(self, nodes: list[Node], inputs: Values) -> Values:
        known, made = {**self.graph.constants, **inputs}, {}
        for node in nodes:
            check_deadline()
            operands = [known[slot] for slot in node.ins]
            results = run_node(node, operands)
            known.update(zip(node.outs, results))
            if node.name == "mul" and self.kept.isdisjoint(node.outs):
                # XLA fuses `a * b + c` into one instruction with one rounding, but not if the product is an output too.
                # So the output is a second copy of the product, and the sum rounds as in the user's program.
                results = run_node(node, jax.lax.optimization_barrier(operands))
            made.update(zip(node.outs, results))
        return made

    def _one_at_a_time(self, nodes: list[Node], known: Values, use_numpy: bool, layout: Layout) -> Values:
        made: Values = {}
        for node in nodes:
            operands = [made[slot] if slot in made else known[slot] for slot in node.ins]
            made.update(zip(node.outs, map(layout.placed, self._step(node, operands, use_numpy))))
        return made

    def _step(self, node: Node, operands: list[Any], use_numpy: bool) -> list[Any]:
        is_opened = use_numpy and _is_long_float64_call(node.site)
        if not (is_opened or bodies(node.site.eqn)):
            return run_by_itself(node.site, operands, use_numpy)
        check_deadline()
        if (path := node.site.path) not in self._programs:
            self._programs[path] = _opened(node.site) if is_opened else shared_jit(functools.partial(run_node, node))
        return self._programs[path](operands)


def _is_long_float64_call(site: Site) -> bool:
    return site.name == FLOAT64_CALL and len(site.eqn.params["jaxpr"].eqns) > MAX_IN_COMPILED_CALL


def _opened(site: Site) -> Callable[[list[Any]], list[Any]]:
    """A call of `gg.in_float64` that runs one operation at a time. Around a model, it would compile all its layers."""
    avals_in, avals_out = ([var.aval for var in variables] for variables in (site.eqn.invars, site.eqn.outvars))
    fun = as_plain_function(avals_in, avals_out, **site.eqn.params)
    with enable_x64(True), allow_promotion():
        jaxpr, constants = lower(fun, list(map(shape_and_dtype, avals_in)))
    graph = Graph(jaxpr, CONTROL)
    plan = Plan(graph, graph.outputs, fused=False)

    def run(operands: list[Any]) -> list[Any]:
        with enable_x64(True), allow_promotion():
            return plan.results([*constants, *operands])

    return run


def with_dtype(value: Any, dtype: Any) -> Any:
    """A value converted by NumPy or, if it is sharded, by its own devices."""
    return value.astype(dtype) if is_split(value) else np.asarray(value, dtype)


def run_node(node: Node, operands: Sequence[Any]) -> list[jax.Array]:
    """Run one operation."""
    with settings_of(node.site.eqn):
        return bind(node.site.eqn, operands)


def run_by_itself(site: Site, operands: Sequence[Any], use_numpy: bool) -> list[Any]:
    """Run one operation that has no body, outside any compiled program. JAX remembers its executable."""
    check_deadline()
    if use_numpy and (results := host.compute(site.eqn, operands)) is not None:
        return results
    if is_foreign(site):  # its Python code gets the operands as they are, and may expect JAX's arrays
        operands = [jax.device_put(x) if isinstance(x, np.ndarray | np.generic) else x for x in operands]
    with settings_of(site.eqn):
        return bind(site.eqn, operands)


class Tape:
    """A finished run, in which the value of any slot can be looked at.

    Attributes:
        finiteness: For each slot, whether its value is finite, holds an infinity, or holds a NaN.
        kept: The values that are there without running anything.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Any]) -> None:
        plan.make_room()
        self.plan, self.graph = plan, plan.graph
        self.kept = plan.given(inputs)
        self._use_numpy = not plan.fused and host.can_stand_in(self.kept.values())
        self._layout = Layout(inputs)
        self._segment: Values = {}
        self._gathered: dict[int, np.ndarray] = {}  # the latest last
        self.finiteness = {slot: worst(value) for slot, value in self.kept.items()}
        indices = range(len(plan.segments))
        for index in with_progress(indices, "part") if plan.is_large else indices:
            self._load(index)
            for slot, value in self._segment.items():
                self.finiteness[slot] = worst(value)
                if slot in plan.kept:
                    self.kept[slot] = value
            for slot in plan.freed_after.get(index, ()):
                del self.kept[slot]

    def _load(self, index: int) -> None:
        self._segment = {}  # free the last one first
        self._segment = self._run(index)

    def _run(self, index: int) -> Values:
        plan = self.plan
        freed = {slot: self._run(plan.segment_of[slot])[slot] for slot in plan.reads[index] if slot not in self.kept}
        return plan.run(index, self.kept | freed, self._use_numpy, self._layout)

    def value(self, slot: int) -> Any:
        """The value of a slot, in its own dtype. It may be on a device."""
        if slot in self.kept:
            return self.kept[slot]
        if slot not in self._segment:
            self._load(self.plan.segment_of[slot])
        return self._segment[slot]

    def array(self, slot: int) -> np.ndarray:
        """The value of a slot as a NumPy array."""
        if slot in self._gathered:
            return self._gathered[slot]
        if not is_split(value := self.value(slot)):
            return to_host(value)
        if len(self._gathered) == GATHERED_VALUES:
            del self._gathered[next(iter(self._gathered))]
        return self._gathered.setdefault(slot, to_host(value))
