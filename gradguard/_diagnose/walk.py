"""The walk from non-finite output entries back to the operation that made them.

It follows one value at a time, with a mask of the entries that really reach the output. Where several operands are
causes, it takes the one whose fault began first.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._program.deadline import check_deadline
from .._program.finiteness import FINITE, INF, NAN, to_host
from .._program.finiteness import of_entries as grades
from .._program.graph import Graph, Node
from .._program.sites import CONTROL, ELEMENTWISE, LOOPS, Site, bodies, loop_counts
from .._program.tape import Plan, Tape
from .causes import is_direct
from .loops import Loop, State
from .sources import Sources, sources, trigger

# The births of inputs: from an earlier iteration, from outside, and an infinity that the user wrote or passed in.
CARRIED, GIVEN, WRITTEN = -2, -1, math.inf


class NotReproduced(Exception):
    """Looked at more closely, the value was finite after all."""


class Hop(NamedTuple):
    """An operation on the way, at the first of its entries that reach the output."""

    site: Site
    iterations: tuple[int, ...]
    element: tuple[int, ...]
    value: Any
    operands: list[Any]  # at that entry, for an elementwise operation


class Spot(NamedTuple):
    """A hop, with all that is needed to look around it."""

    hop: Hop
    tape: Tape
    node: Node
    slot: int


class Exit(NamedTuple):
    """The walk left a program through one of its inputs."""

    position: int
    mask: np.ndarray


@dataclass
class Trail:
    """`hops` run from the output backwards. `last` is the final one, and `converter` the last to turn inf into NaN."""

    hops: list[Hop] = field(default_factory=list)
    last: Spot | None = None
    converter: Spot | None = None
    written: bool = False  # it ended at a constant
    stopped: Site | None = None  # the way leads through the test of this solver's loop


def first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), mask.shape))


def operands_at(node: Node, tape: Tape, element: tuple[int, ...]) -> list[Any]:
    if node.name not in ELEMENTWISE:
        return []
    arrays = [tape.array(slot) for slot in node.ins]
    return [array[tuple(min(i, n - 1) for i, n in zip(element, array.shape))] for array in arrays]


class Scope:
    """One run of one sub-program. A slot's `birth` is the place of the first operation that may have spoiled it."""

    def __init__(self, tape: Tape, births: list[float], iterations: tuple[int, ...]) -> None:
        self.tape, self.iterations = tape, iterations
        self.birth = dict.fromkeys(tape.graph.constants, WRITTEN)
        self.birth.update(zip(tape.graph.inputs, births))
        for position, node in enumerate(node for segment in tape.plan.segments for node in segment):
            spoiled = [self.birth[slot] for slot in node.ins if tape.grade[slot] != FINITE]
            earliest = min(spoiled, default=position)
            for slot in node.outs:
                made = tape.grade[slot] == NAN or node.name in CONTROL
                self.birth[slot] = min(earliest, position) if made else earliest

    def is_written(self, slot: int) -> bool:
        return self.tape.grade[slot] == INF and self.birth[slot] == WRITTEN


def _stopper(tape: Tape, node: Node) -> int | None:
    """A NaN that ended a solver's loop before `node` ran. A test of NaN is false, so the loop's work is left undone."""
    for loop in tape.graph.search(node.ins, False):
        if loop.name == "while":
            test = Graph(bodies(loop.site.eqn)[1].jaxpr)
            read = test.upstream(test.outputs)
            for carry, slot in zip(test.inputs[-len(loop.outs) :], loop.outs):
                if carry in read and tape.grade[slot] == NAN:
                    return slot
    return None


class Walk:
    def __init__(self, fused: bool) -> None:
        self.fused, self.trail = fused, Trail()
        self._plans: dict[Any, Plan] = {}

    def back(self, scope: Scope, slot: int, mask: np.ndarray) -> Exit | None:
        """Walk back within a scope. None means that the origin was found, and is the end of the trail."""
        tape = scope.tape
        while True:
            check_deadline()
            value = tape.array(slot)
            mask = mask & ~np.isfinite(value)
            if not mask.any():
                raise NotReproduced
            is_nan = np.isnan(value) & mask
            mask = np.asarray(is_nan if is_nan.any() else mask)
            if slot in tape.graph.constants:
                self.trail.written = True
                return None
            if slot not in tape.graph.producers:
                return Exit(tape.graph.inputs.index(slot), mask)
            (node,) = tape.graph.producers[slot]
            if node.name in CONTROL:
                left = (self._loop if node.name in LOOPS else self._cond)(scope, node, node.outs.index(slot), mask)
            else:
                left = self._operation(scope, node, slot, mask)
                if left and (cause := trigger(node, left.position, tape, mask)):
                    self.trail.converter, (slot, mask) = None, cause
                    continue
                if (
                    left is None
                    and not is_direct(node.site.operation)
                    and (stopper := _stopper(tape, node)) is not None
                ):
                    self.trail.stopped, self.trail.converter = node.site, None
                    slot, mask = stopper, np.isnan(tape.array(stopper))
                    continue
            if left is None:
                return None
            slot, mask = node.ins[left.position], left.mask

    def _operation(self, scope: Scope, node: Node, slot: int, mask: np.ndarray) -> Exit | None:
        tape, element = scope.tape, first(mask)
        hop = Hop(node.site, scope.iterations, element, tape.array(slot)[element], operands_at(node, tape, element))
        self.trail.hops.append(hop)
        self.trail.last = Spot(hop, tape, node, slot)
        found = sources(node, tape, slot, mask)
        if not found:
            return None
        nans: Sources = {i: entries for i, entries in found.items() if np.isnan(tape.array(node.ins[i]))[entries].any()}
        if np.isnan(hop.value) and not nans:
            self.trail.converter = self.trail.last
        found = nans or found
        position = min(found, key=lambda i: scope.birth[node.ins[i]])
        return Exit(position, found[position])

    def _open(
        self, scope: Scope, node: Node, branch: int, args: list[Any], result: int, mask: np.ndarray, index: int | None
    ) -> Exit | None:
        """Walk back through one run of a sub-program. An exit's position counts the body's inputs."""
        body, key = bodies(node.site.eqn)[branch], (node.site.path, branch, result)
        if key not in self._plans:
            graph = Graph(body.jaxpr, CONTROL, node.site, branch)
            self._plans[key] = Plan(graph, [graph.outputs[result]], self.fused)
        tape = Tape(self._plans[key], [*body.consts, *args])
        fixed, carried = loop_counts(node.site.eqn) if node.name in LOOPS else (0, 0)
        births = [WRITTEN] * len(body.consts)
        for position, i in enumerate(body.operands):
            unchanged = scope.is_written(node.ins[i]) and tape.grade[tape.graph.inputs[len(births)]] == INF
            births.append(WRITTEN if unchanged else CARRIED if 0 <= position - fixed < carried else GIVEN)
        inner = Scope(tape, births, scope.iterations if index is None else (*scope.iterations, index))
        left = self.back(inner, tape.graph.outputs[result], mask)
        if left and left.position < len(body.consts):
            self.trail.written = True
            return None
        return left and Exit(left.position - len(body.consts), left.mask)

    def _cond(self, scope: Scope, node: Node, result: int, mask: np.ndarray) -> Exit | None:
        index, *args = (scope.tape.value(slot) for slot in node.ins)
        left = self._open(scope, node, int(to_host(index)), args, result, mask, None)
        return left and Exit(left.position + 1, left.mask)

    def _loop(self, scope: Scope, node: Node, result: int, mask: np.ndarray) -> Exit | None:
        loop = Loop(node.site, [scope.tape.value(slot) for slot in node.ins])
        operands = loop.bodies[0].operands
        state = loop.end() if result < loop.carried else None
        while True:
            if state is None:
                rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
                step = int(np.min(loop.index(rows)))
                mask = np.asarray(mask[loop.index(step)])
            else:
                step, mask = self._onset(loop, state, result, mask)
                if step < 0:
                    return Exit(operands[loop.fixed + result], mask)
            state = loop.at(step)
            left = self._open(scope, node, 0, loop.body_inputs(loop.operands, state), result, mask, loop.index(step))
            if left is None:
                return None
            result, mask = left.position - loop.fixed, left.mask
            if result >= loop.carried:
                stacked = np.zeros((loop.length, *mask.shape), bool)
                stacked[loop.index(step)] = mask
                return Exit(operands[left.position], stacked)
            if result < 0:
                return Exit(operands[left.position], mask)

    @staticmethod
    def _onset(loop: Loop, state: State, result: int, mask: np.ndarray) -> tuple[int, np.ndarray]:
        """The first iteration that spoiled any of some carried entries, and those; -1 if they came in that way."""
        value, since = to_host(state.carry[result]), to_host(state.since[result])
        mask = mask & ~np.isfinite(value)
        if not mask.any():
            raise NotReproduced
        if (initial := mask & (since == 0)).any():
            # A buffer that starts out as NaN or inf may since have been overwritten with more of the same.
            carry = list(loop.at(0).carry)
            carry[result] = jnp.where(initial, 1, carry[result])
            if healed := loop.restarted(carry, int(state.step)):
                again = initial & ~np.isfinite(to_host(healed.carry[result]))
                since = np.where(again, to_host(healed.since[result]), since)
                if (mask & (since > 0)).any() and not np.isnan(value[initial & ~again]).any():
                    mask = mask & (since > 0)
        earliest = int(since[mask].min())
        return earliest - 1, np.asarray(mask & (since == earliest))


def trace_back(tape: Tape, allowed: dict[int, int]) -> tuple[Trail, Exit | None]:
    """Walk back from the output whose fault began first, among slots that are worse than their `allowed` grade."""
    if not allowed:
        raise NotReproduced
    scope = Scope(tape, [WRITTEN if tape.grade[slot] == INF else GIVEN for slot in tape.graph.inputs], ())
    slot = min(allowed, key=lambda slot: (scope.birth[slot], -tape.grade[slot], tape.graph.avals[slot].size))
    walk = Walk(tape.plan.fused)
    return walk.trail, walk.back(scope, slot, np.asarray(grades(tape.array(slot)) > allowed[slot]))
