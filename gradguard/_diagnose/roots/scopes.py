"""Any value of a run, also inside its loops and branches.

    top = Scope.of(run)
    scope, node = top.find(site, iterations=(44,))   # winds the loop around `site` to that iteration
    scope.array(node.ins[0])

It uses the same tapes and loops as the walk to the culprit, so little more is compiled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.finiteness import to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, LOOPS, Path, Site, bodies
from ..._replay.loops import Loop
from ..._replay.run import Run
from ..._replay.tape import Plan, Tape


class Operand(NamedTuple):
    """An input of a body that is an operand of its loop or branch. Of a scanned one, it is the slice at `row`."""

    slot: int
    row: int | None = None


class Carry(NamedTuple):
    """An input of a body that is the loop's state at this position."""

    position: int


class Scope:
    """One run of the program, of a branch, or of a loop's body.

    Attributes:
        holder: The loop or branch of the `parent` that this is the body of.
        step: How many iterations of that loop came before, or the branch that was taken.
        iterations: The index in each enclosing loop, outermost first.
    """

    def __init__(self, tape: Tape, parent: "Scope | None" = None, holder: Node | None = None, step: int = 0) -> None:
        self.tape, self.graph, self.parent, self.holder, self.step = tape, tape.graph, parent, holder, step
        self.iterations: tuple[int, ...] = parent.iterations if parent else ()
        if parent and holder and holder.name in LOOPS:
            self.iterations += (parent.loop(holder).index(step),)
        self._plans: dict[tuple[Path, int], Plan] = parent._plans if parent else {}
        self._loops: dict[Path, Loop] = {}
        self._last_entered: Scope | None = None  # only one is kept, since a tape holds much memory

    @staticmethod
    def of(run: Run) -> "Scope | None":
        """The whole program, on a tape that shows the run's fault if it has one."""
        bad = run.bad_values or run.bad
        for tape in run.tapes(bad or list(run.allowed)):
            if not bad or any(tape.finiteness[tape.graph.outputs[i]] > run.allowed[i] for i in bad):
                return Scope(tape)
        return None

    def has(self, slot: int) -> bool:
        """Whether a value was computed. Those that no output needs are not."""
        return slot in self.tape.finiteness

    def array(self, slot: int) -> np.ndarray:
        return self.tape.array(slot)

    def maker(self, slot: int) -> Node | None:
        """The operation that made a value, or None for an input or a constant."""
        return next(iter(self.graph.producers.get(slot, ())), None)

    def loop(self, node: Node) -> Loop:
        if node.site.path not in self._loops:
            self._loops[node.site.path] = Loop(node.site, [self.tape.value(slot) for slot in node.ins])
        return self._loops[node.site.path]

    def length(self, node: Node) -> int:
        """How many iterations a loop took."""
        loop = self.loop(node)
        return loop.length if node.name == "scan" else int(loop.end().step)

    def carry(self, node: Node, position: int, step: int) -> np.ndarray:
        """One part of a loop's state, after `step` iterations."""
        return to_host(self.loop(node).at(step).carry[position])

    def first_carry(self, node: Node, position: int) -> int:
        """The slot that one part of a loop's state starts from."""
        loop = self.loop(node)
        return node.ins[loop.bodies[0].operands[loop.fixed + position]]

    def enter(self, node: Node, step: int = 0) -> "Scope":
        """A loop's body after `step` iterations, or the branch that was taken."""
        branch = 0
        if node.name not in LOOPS:
            step = branch = int(self.array(node.ins[0]))
        if (last := self._last_entered) and last.holder is node and last.step == step:
            return last
        if node.name in LOOPS:
            loop = self.loop(node)
            args = loop.body_inputs(loop.operands, loop.at(step))
        else:
            args = [self.tape.value(slot) for slot in node.ins[1:]]
        body, key = bodies(node.site.eqn)[branch], (node.site.path, branch)
        if key not in self._plans:
            graph = Graph(body.jaxpr, CONTROL, node.site, branch)
            self._plans[key] = Plan(graph, graph.outputs, self.tape.plan.fused)
        self._last_entered = Scope(Tape(self._plans[key], [*body.consts, *args]), self, node, step)
        return self._last_entered

    def source(self, slot: int) -> Operand | Carry | None:
        """What an input of this body is outside it. None for a constant, and for an input of the whole program."""
        if self.parent is None or self.holder is None or slot not in self.graph.inputs:
            return None
        is_loop = self.holder.name in LOOPS
        body = bodies(self.holder.site.eqn)[0 if is_loop else self.step]
        position = self.graph.inputs.index(slot) - len(body.consts)
        if position < 0:
            return None
        operand = self.holder.ins[body.operands[position]]
        if not is_loop:
            return Operand(operand)
        loop = self.parent.loop(self.holder)
        if position < loop.fixed:
            return Operand(operand)
        if position < loop.fixed + loop.carried:
            return Carry(position - loop.fixed)
        return Operand(operand, loop.index(self.step))

    def find(self, site: Site, iterations: Sequence[int] | None) -> "tuple[Scope, Node] | None":
        """An operation at some iterations or, without any, at the last ones. None if it didn't run there."""
        scope = self
        around = [outer for outer in reversed(site.lineage[1:]) if outer.name in CONTROL]
        if iterations is not None and len(iterations) != sum(outer.name in LOOPS for outer in around):
            return None
        for outer in around:
            if (node := scope._node_at(outer)) is None:
                return None
            step = 0
            if node.name in LOOPS:
                length = scope.length(node)
                step = length - 1 if iterations is None else scope.loop(node).index(iterations[len(scope.iterations)])
                if not 0 <= step < length:
                    return None
            scope = scope.enter(node, step)
        node = scope._node_at(site)
        return (scope, node) if node else None

    def _node_at(self, site: Site) -> Node | None:
        node = next((node for node in self.graph.nodes if node.site.path == site.path), None)
        return node if node and all(map(self.has, node.ins)) else None
