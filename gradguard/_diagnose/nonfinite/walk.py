"""The walk from non-finite output entries back to the operation that made them.

    y = jnp.log(x)        # [0.0, -inf]   the walk ends here: its operand is finite
    z = y * 0             # [0.0, nan]    here the infinity became NaN
    return jnp.sum(z)     # nan           the walk starts here

It follows one value at a time, with a mask of the entries that really reach the output. Where several operands are
causes, it takes the one whose fault began first. In a loop it jumps to the iteration at which a carried entry went bad.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jaxpr import finiteness
from ..._jaxpr.finiteness import FINITE, INF, NAN, Finiteness, to_host
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, ELEMENTWISE, LOOPS, Path, Site, bodies, loop_counts
from ..._replay.loops import Loop, State
from ..._replay.tape import Plan, Tape
from ..._report.evidence import Element, Scalar
from . import triggers
from .masks import Mask, first
from .reproduce import NotReproduced
from .sources import sources

# A value's *onset* is the position of the first operation that may have made it non-finite. Inputs have none, and
# are ranked like this: the state that an earlier iteration left comes before what is given from outside. An infinity
# that the user wrote or passed in is probably a mask or a bound, and so comes after every operation.
CARRIED, GIVEN, WRITTEN = -2, -1, math.inf


class Hop(NamedTuple):
    """An operation on the way, at the first of its entries that reach the output.

    Attributes:
        operands: At that entry, if the operation is elementwise.
    """

    site: Site
    iterations: tuple[int, ...]
    element: Element
    value: Scalar
    operands: list[Scalar]


class Enclosure(NamedTuple):
    """A loop or a branch that the walk has gone into, with the tape that it is on.

    Attributes:
        branch: Which of its sub-programs ran.
        iteration: For a loop, the position in its scanned inputs.
    """

    tape: Tape
    node: Node
    branch: int
    iteration: int | None


class Stop(NamedTuple):
    """A hop, with the tape to look around it. Only two are kept, since a tape holds much memory.

    Attributes:
        enclosures: The loops and branches around it, outermost first.
    """

    hop: Hop
    tape: Tape
    node: Node
    slot: int
    enclosures: tuple[Enclosure, ...] = ()


class Exit(NamedTuple):
    """The walk leaves an operation or a program through these entries of one of its inputs."""

    position: int
    mask: Mask


@dataclass
class Trail:
    """The way that a walk went.

    Attributes:
        hops: From the output backwards.
        last: The final one.
        converter: The last one to turn an infinity into NaN.
        ends_at_constant: The value was written down, and not computed.
        stopped_solver: The way leads through the test of this solver's loop.
    """

    hops: list[Hop] = field(default_factory=list)
    last: Stop | None = None
    converter: Stop | None = None
    ends_at_constant: bool = False
    stopped_solver: Site | None = None


def trace_back(tape: Tape, allowed: dict[int, Finiteness]) -> tuple[Trail, Exit | None]:
    """Walk back from one of some slots, each of which is worse than it is `allowed` to be.

    Returns:
        The trail and, if the value came in from outside, the input through which it did.
    """
    if not allowed:
        raise NotReproduced
    onsets = [WRITTEN if tape.finiteness[slot] == INF else GIVEN for slot in tape.graph.inputs]
    scope = _Scope(tape, onsets, iterations=())

    def priority(slot: int) -> tuple[float, int, int]:
        """The earliest fault; then NaN before inf; then the smallest array, which is the quickest to follow."""
        return scope.onset[slot], -tape.finiteness[slot], tape.graph.avals[slot].size

    slot = min(allowed, key=priority)
    walk = _Walk(tape.plan.fused)
    mask = np.asarray(finiteness.of_entries(tape.array(slot)) > allowed[slot])
    return walk.trail, walk.back(scope, slot, mask)


def operands_at(node: Node, tape: Tape, element: Element) -> list[Scalar]:
    """What an elementwise operation got at one entry. Any other gives nothing."""
    if node.name not in ELEMENTWISE:
        return []
    operands = []
    for slot in node.ins:
        array = tape.array(slot)
        operands.append(array[tuple(0 if size == 1 else i for i, size in zip(element, array.shape))])
    return operands


class _Scope:
    """One run of the program or of a sub-program, with the onset of each of its values."""

    def __init__(
        self, tape: Tape, input_onsets: list[float], iterations: tuple[int, ...], enclosures: tuple[Enclosure, ...] = ()
    ) -> None:
        self.tape, self.iterations, self.enclosures = tape, iterations, enclosures
        self.onset: dict[int, float] = dict.fromkeys(tape.graph.constants, WRITTEN)
        self.onset.update(zip(tape.graph.inputs, input_onsets))
        for position, node in enumerate(tape.plan.nodes):
            bad_operands = [self.onset[slot] for slot in node.ins if tape.finiteness[slot] != FINITE]
            inherited = min(bad_operands, default=position)
            for slot in node.outs:
                # A written infinity stays one as it is passed on, but not once it has turned into NaN.
                may_be_made_here = tape.finiteness[slot] == NAN or node.name in CONTROL
                self.onset[slot] = min(inherited, position) if may_be_made_here else inherited

    def is_written(self, slot: int) -> bool:
        return self.tape.finiteness[slot] == INF and self.onset[slot] == WRITTEN


class _Walk:
    def __init__(self, fused: bool) -> None:
        self.trail, self._fused = Trail(), fused
        self._plans: dict[tuple[Path, int, int], Plan] = {}

    def back(self, scope: _Scope, slot: int, mask: Mask) -> Exit | None:
        """Walk back within a scope. None means that the origin was found, and is the end of the trail."""
        tape = scope.tape
        while True:
            check_deadline()
            mask = _worst_entries(tape.array(slot), mask)
            if slot in tape.graph.constants:
                self.trail.ends_at_constant = True
                return None
            if slot not in tape.graph.producers:
                return Exit(tape.graph.inputs.index(slot), mask)

            (node,) = tape.graph.producers[slot]
            if node.name in LOOPS:
                way_in = self._through_loop(scope, node, node.outs.index(slot), mask)
            elif node.name in CONTROL:
                way_in = self._through_cond(scope, node, node.outs.index(slot), mask)
            else:
                way_in = self._through_operation(scope, node, slot, mask)
                if trigger := self._trigger(tape, node, way_in, mask):
                    self.trail.converter = None  # what came after the test is only a consequence
                    slot, mask = trigger
                    continue
            if way_in is None:
                return None
            slot, mask = node.ins[way_in.position], way_in.mask

    def _trigger(self, tape: Tape, node: Node, way_in: Exit | None, mask: Mask) -> triggers.Trigger | None:
        if way_in is not None:
            return triggers.of_selection(node, way_in.position, tape, mask)
        if trigger := triggers.of_solver(node, tape):
            self.trail.stopped_solver = node.site
        return trigger

    def _through_operation(self, scope: _Scope, node: Node, slot: int, mask: Mask) -> Exit | None:
        tape, element = scope.tape, first(mask)
        hop = Hop(node.site, scope.iterations, element, tape.array(slot)[element], operands_at(node, tape, element))
        self.trail.hops.append(hop)
        self.trail.last = Stop(hop, tape, node, slot, scope.enclosures)

        found = sources(node, tape, slot, mask)
        if not found:
            return None
        with_nan = [position for position in found if np.isnan(tape.array(node.ins[position])[found[position]]).any()]
        if np.isnan(hop.value) and not with_nan:
            self.trail.converter = self.trail.last
        position = min(with_nan or found, key=lambda position: scope.onset[node.ins[position]])
        return Exit(position, found[position])

    def _through_cond(self, scope: _Scope, node: Node, result: int, mask: Mask) -> Exit | None:
        branch, *args = [scope.tape.value(slot) for slot in node.ins]
        way_in = self._through_body(scope, node, int(to_host(branch)), args, result, mask, scope.iterations)
        return None if way_in is None else Exit(way_in.position + 1, way_in.mask)

    def _through_loop(self, scope: _Scope, node: Node, result: int, mask: Mask) -> Exit | None:
        loop = Loop(node.site, [scope.tape.value(slot) for slot in node.ins])
        operand_of = loop.bodies[0].operands
        state = loop.end() if result < loop.carried else None
        while True:
            if state is None:  # a scan's stacked output: take the earliest iteration that has a marked entry
                rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
                step = int(np.min(loop.index(rows)))
                mask = np.asarray(mask[loop.index(step)])
            else:
                step, mask = _first_bad_iteration(loop, state, result, mask)
                if step < 0:
                    return Exit(operand_of[loop.fixed + result], mask)

            state = loop.at(step)
            args, iterations = loop.body_inputs(loop.operands, state), (*scope.iterations, loop.index(step))
            way_in = self._through_body(scope, node, 0, args, result, mask, iterations)
            if way_in is None:
                return None
            result, mask = way_in.position - loop.fixed, way_in.mask
            if result < 0:  # one of the loop's constants
                return Exit(operand_of[way_in.position], mask)
            if result >= loop.carried:  # one slice of a scanned input
                stacked = np.zeros((loop.length, *mask.shape), bool)
                stacked[loop.index(step)] = mask
                return Exit(operand_of[way_in.position], stacked)

    def _through_body(
        self,
        scope: _Scope,
        node: Node,
        branch: int,
        args: list[Any],
        result: int,
        mask: Mask,
        iterations: tuple[int, ...],
    ) -> Exit | None:
        """Walk back through one run of a sub-program. An exit's position counts `args`."""
        body, key = bodies(node.site.eqn)[branch], (node.site.path, branch, result)
        if key not in self._plans:
            graph = Graph(body.jaxpr, CONTROL, node.site, branch)
            self._plans[key] = Plan(graph, [graph.outputs[result]], self._fused)
        tape = Tape(self._plans[key], [*body.consts, *args])

        fixed, carried = loop_counts(node.site.eqn) if node.name in LOOPS else (0, 0)
        onsets = [WRITTEN] * len(body.consts)
        for position, (operand, slot) in enumerate(zip(body.operands, tape.graph.inputs[len(body.consts) :])):
            if scope.is_written(node.ins[operand]) and tape.finiteness[slot] == INF:
                onsets.append(WRITTEN)
            elif fixed <= position < fixed + carried:
                onsets.append(CARRIED)
            else:
                onsets.append(GIVEN)

        enclosure = Enclosure(scope.tape, node, branch, iterations[-1] if node.name in LOOPS else None)
        inner = _Scope(tape, onsets, iterations, (*scope.enclosures, enclosure))
        way_in = self.back(inner, tape.graph.outputs[result], mask)
        if way_in is None:
            return None
        if way_in.position < len(body.consts):
            self.trail.ends_at_constant = True
            return None
        return Exit(way_in.position - len(body.consts), way_in.mask)


def _worst_entries(value: np.ndarray, mask: Mask) -> Mask:
    """Of the marked entries, those that are NaN or, if there are none, infinite."""
    for worst in (np.isnan, np.isinf):
        if (entries := np.asarray(mask & worst(value))).any():
            return entries
    raise NotReproduced


def _first_bad_iteration(loop: Loop, state: State, result: int, mask: Mask) -> tuple[int, Mask]:
    """The first iteration that spoiled any of some carried entries, and those. It is -1 if they came in that way."""
    value, since = to_host(state.carry[result]), to_host(state.since[result])
    mask = mask & ~np.isfinite(value)
    if not mask.any():
        raise NotReproduced

    # A buffer that starts out as NaN or inf may since have been overwritten with more of the same. A run that starts
    # with ones there shows whether, and when.
    if (bad_from_the_start := mask & (since == 0)).any():
        carry = list(loop.at(0).carry)
        carry[result] = jnp.where(bad_from_the_start, 1, carry[result])
        if restarted := loop.restarted(carry, int(state.step)):
            overwritten = bad_from_the_start & ~np.isfinite(to_host(restarted.carry[result]))
            since = np.where(overwritten, to_host(restarted.since[result]), since)
            # An infinity that was never overwritten is padding, and less suspect than anything that the loop made.
            made_by_the_loop = mask & (since > 0)
            if made_by_the_loop.any() and not np.isnan(value[bad_from_the_start & ~overwritten]).any():
                mask = made_by_the_loop

    earliest = int(since[mask].min())
    return earliest - 1, np.asarray(mask & (since == earliest))
