"""Reading any value of a run, also inside its loops and branches.

A tape treats a `scan`, `while_loop` or `cond` as one operation. `Scope.enter` runs one iteration, or the branch that
was taken, on a tape of its own:

    top = Scope.of(run)
    scope, node = top.find(site, iterations=(44,))   # runs the loop around `site` up to that iteration
    scope.array(node.ins[0])                         # the first operand that `site` got there
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.finiteness import to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, LOOPS, Path, Site, bodies, loop_counts
from ..._replay.loops import Loop
from ..._replay.run import Run
from ..._replay.tape import Plan, Tape


class BodyInput(NamedTuple):
    """Where an input of a loop's body or of a branch comes from: the operand `slot` of `node`, in the outer `scope`.

    Attributes:
        carry: If the input is carried, its position in the carry. `slot` is then only its initial value.
        row: If the input is a slice of an array that a scan runs over, the index of that slice.
    """

    scope: "Scope"
    node: Node
    slot: int
    carry: int | None = None
    row: int | None = None


class Scope:
    """The values of one run of the whole program, of a branch, or of a loop's body.

    Attributes:
        holder: The loop or `cond` in the `parent` scope whose body this is. Both are None for the whole program.
        step: How many iterations of that loop came before, or the number of the branch.
        iterations: The index in each enclosing loop, outermost first. A reversed scan counts down.
    """

    def __init__(self, tape: Tape, parent: "Scope | None" = None, holder: Node | None = None, step: int = 0) -> None:
        self.tape, self.graph, self.parent, self.holder, self.step = tape, tape.graph, parent, holder, step
        self.iterations: tuple[int, ...] = parent.iterations if parent else ()
        if parent and holder and holder.name in LOOPS:
            self.iterations += (parent.loop(holder).index(step),)
        # All scopes of a run share their plans, so that a body is compiled once and not at every iteration.
        self._plans: dict[tuple[Path, int, int | None], Plan] = parent._plans if parent else {}
        self._loops: dict[Path, Loop] = {}
        self._entered: dict[tuple[Path, int, int | None], Scope] = {}  # only the last, since a tape holds much memory

    @staticmethod
    def of(run: Run) -> "Scope | None":
        """The scope of the whole program. None if the run has a NaN or inf that no tape shows again."""
        bad = run.bad_values or run.bad
        for tape in run.tapes(bad or list(run.allowed)):
            if not bad or any(tape.finiteness[tape.graph.outputs[i]] > run.allowed[i] for i in bad):
                return Scope(tape)
        return None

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
        """One array of a loop's carry, after `step` iterations."""
        return to_host(self.loop(node).at(step).carry[position])

    def first_carry(self, node: Node, position: int) -> int:
        """The slot of the initial value of one array of a loop's carry."""
        loop = self.loop(node)
        return node.ins[loop.bodies[0].operands[loop.fixed + position]]

    def enter(self, node: Node, step: int = 0, result: int | None = None) -> "Scope":
        """Run a loop's body after `step` iterations, or the branch that a `cond` took.

        With `result`, compute only what the body's result at that position depends on.
        """
        branch = 0
        if node.name not in LOOPS:
            step = branch = int(self.array(node.ins[0]))
        visit = node.site.path, step, result
        if visit in self._entered:
            return self._entered[visit]

        if node.name in LOOPS:
            loop = self.loop(node)
            args = loop.body_inputs(loop.operands, loop.at(step))
        else:
            args = [self.tape.value(slot) for slot in node.ins[1:]]
        body, key = bodies(node.site.eqn)[branch], (node.site.path, branch, result)
        if key not in self._plans:
            graph = Graph(body.jaxpr, CONTROL, node.site, branch)
            wanted = graph.outputs if result is None else [graph.outputs[result]]
            self._plans[key] = Plan(graph, wanted, self.tape.plan.fused)
        self._entered.clear()
        self._entered[visit] = Scope(Tape(self._plans[key], [*body.consts, *args]), self, node, step)
        return self._entered[visit]

    def forget_bodies(self) -> None:
        """Free the carries and the tape that `loop` and `enter` keep for their next call."""
        self._loops.clear()
        self._entered.clear()

    def source(self, slot: int) -> BodyInput | None:
        """Where an input of this body comes from. None for any other value, and for an input of the whole program."""
        if self.parent is None or self.holder is None or slot not in self.graph.inputs:
            return None
        eqn, is_loop = self.holder.site.eqn, self.holder.name in LOOPS
        body = bodies(eqn)[0 if is_loop else self.step]
        position = self.graph.inputs.index(slot) - len(body.consts)
        if position < 0:  # a constant that the body's jaxpr closes over
            return None
        source = BodyInput(self.parent, self.holder, self.holder.ins[body.operands[position]])
        if not is_loop:
            return source
        fixed, carried = loop_counts(eqn)
        if position >= fixed + carried:
            return source._replace(row=self.iterations[-1])
        return source._replace(carry=position - fixed) if position >= fixed else source

    def find(self, site: Site, iterations: Sequence[int] | None) -> "tuple[Scope, Node] | None":
        """The scope and node of a site at the given iterations, or else at the last. None if it didn't run there."""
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

    def has_operands(self, node: Node) -> bool:
        """Whether a node is in this scope, and its operands were computed. Those that no output needs are not."""
        is_here = any(node is other for other in self.graph.nodes)
        return is_here and all(slot in self.tape.finiteness for slot in node.ins)

    def _node_at(self, site: Site) -> Node | None:
        node = next((node for node in self.graph.nodes if node.site.path == site.path), None)
        return node if node and self.has_operands(node) else None
