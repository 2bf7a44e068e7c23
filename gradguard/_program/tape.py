"""One run of a program, in which any intermediate value can be looked at, in bounded memory."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from . import compat
from .deadline import check_deadline
from .finiteness import to_host, worst
from .graph import Graph, Node

SEGMENT_BYTES = 128 << 20


class Plan:
    """The nodes that some outputs need, cut into segments that each make a bounded number of bytes.

    Run one operation at a time, a deep model compiles each distinct operation only once. `fused` compiles whole
    segments instead, which rounds as `jit` does.
    """

    def __init__(self, graph: Graph, wanted: Sequence[int], fused: bool) -> None:
        self.graph, self.fused = graph, fused
        needed = graph.upstream(wanted)
        self.segments: list[list[Node]] = [[]]
        self.segment_of: dict[int, int] = {}
        self.kept = set(wanted)
        size = 0
        for node in graph.nodes:
            if needed.isdisjoint(node.outs):
                continue
            if size > SEGMENT_BYTES:
                self.segments.append([])
                size = 0
            here = len(self.segments) - 1
            self.segments[here].append(node)
            self.kept.update(slot for slot in node.ins if self.segment_of.get(slot, here) != here)
            self.segment_of.update(dict.fromkeys(node.outs, here))
            size += sum(graph.avals[slot].size * graph.avals[slot].dtype.itemsize for slot in node.outs)
        self._runners = [functools.partial(self._run, nodes) for nodes in self.segments]
        if fused:
            self._runners = [jax.jit(runner) for runner in self._runners]

    def _run(self, nodes: list[Node], inputs: dict[int, Any]) -> dict[int, Any]:
        env, made = {**self.graph.constants, **inputs}, {}
        for node in nodes:
            check_deadline()
            with node.site.eqn.ctx.manager:
                args = [env[slot] for slot in node.ins]
                env |= (outs := dict(zip(node.outs, compat.bind(node.site.eqn, args))))
                if self.fused and node.name == "mul" and not self.kept.intersection(node.outs):
                    # A product that is stored is rounded. Store a copy, so that the sum after it can still be fused.
                    outs = dict(zip(node.outs, compat.bind(node.site.eqn, jax.lax.optimization_barrier(args))))
            made |= outs
        return made

    def run(self, index: int, env: dict[int, Any]) -> dict[int, Any]:
        reads = {slot for node in self.segments[index] for slot in node.ins if self.segment_of.get(slot) != index}
        return self._runners[index]({slot: env[slot] for slot in reads if slot not in self.graph.constants})


class Tape:
    """A finished run. It holds the values that cross segments, and computes a segment again to show the others.

    Attributes:
        grade: For each slot, the worst of its entries: FINITE, INF or NAN.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Any]) -> None:
        self.plan, self.graph = plan, plan.graph
        self._kept = {**self.graph.constants, **dict(zip(self.graph.inputs, inputs, strict=True))}
        self.grade = {slot: worst(value) for slot, value in self._kept.items()}
        self._segment: dict[int, Any] = {}
        for index in range(len(plan.segments)):
            self._load(index)
            self.grade.update((slot, worst(value)) for slot, value in self._segment.items())
            self._kept.update((slot, value) for slot, value in self._segment.items() if slot in plan.kept)

    def _load(self, index: int) -> None:
        self._segment = {}
        self._segment = self.plan.run(index, self._kept)

    def value(self, slot: int) -> Any:
        if slot in self._kept:
            return self._kept[slot]
        if slot not in self._segment:
            self._load(self.plan.segment_of[slot])
        return self._segment[slot]

    def array(self, slot: int) -> np.ndarray:
        return to_host(self.value(slot))
