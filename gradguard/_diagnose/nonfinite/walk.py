"""The walk from non-finite output entries back to the operation that made them.

    y = jnp.log(x)        # [0.0, -inf]   the walk ends here: its operand is finite
    z = y * 0             # [0.0, nan]    here the infinity became NaN
    return jnp.sum(z)     # nan           the walk starts here

It follows one value at a time, with a mask of the entries that really reach the output. If several operands are bad, it
takes the one that went bad first. In a loop it jumps to the iteration at which a carried entry went bad.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jaxpr import finiteness
from ..._jaxpr.finiteness import FINITE, INF, NAN, Finiteness, to_host
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import CONTROL, ELEMENTWISE, LOOPS, Site
from ..._ops import Trait, has_trait
from ..._replay.loops import Loop, LoopState
from ..._replay.tape import Tape
from ..._report.evidence.place import Element, Scalar
from ..values.masks import MarkedEntries, Mask, first, unbroadcast_index
from ..values.scope import Scope
from .bad_operands import bad_operands
from .nan_in_condition import nan_that_chose_a_constant, nan_that_ended_a_loop
from .reproduce import NotReproduced

# To tell which value went bad first, each has an *onset*: the position of the first operation that may have made it
# non-finite. The inputs of a scope get these instead. A carry that an earlier iteration left comes before what is given
# from outside. An infinity that the user wrote or passed in is probably a mask or a bound, so it comes last of all.
CARRIED, GIVEN, WRITTEN = -2, -1, math.inf

Onsets = dict[int, float]  # by slot


class Hop(NamedTuple):
    """An operation that the walk passed, with the first of its bad entries that reach the output.

    Attributes:
        operands: What it got at that entry, if it is elementwise.
    """

    site: Site
    iterations: tuple[int, ...]
    element: Element
    value: Scalar
    operands: list[Scalar]


class ScopedHop(NamedTuple):
    """A hop, with its node, its result's slot and its scope, so that the values around it can be read."""

    hop: Hop
    scope: Scope
    node: Node
    slot: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.scope.graph.avals[self.slot].shape


class Walk:
    """Walks back from one of the slots in `allowed`, each of which is worse than it is allowed to be.

    Only `last`, `inf_to_nan` and `backward_product` keep their scope, since a scope holds much memory.

    Attributes:
        hops: The operations passed, from the output backwards.
        last: The final one.
        inf_to_nan: The one nearest to the origin that turned an infinity into NaN.
        backward_product: The one nearest to the origin in which a backward pass multiplies or divides.
        input: The entries of the program's input at which the walk ended, if the value came in from outside.
        ends_at_constant: The value is a constant of the program.
        stopped_solver: The operation that failed because the NaN had ended its solver's loop early.
    """

    def __init__(self, tape: Tape, allowed: dict[int, Finiteness]) -> None:
        if not allowed:
            raise NotReproduced
        self.hops: list[Hop] = []
        self.last: ScopedHop | None = None
        self.inf_to_nan: ScopedHop | None = None
        self.backward_product: ScopedHop | None = None
        self.ends_at_constant = False
        self.stopped_solver: Site | None = None

        scope = Scope(tape)
        onsets = _onsets(scope, [WRITTEN if tape.finiteness[slot] == INF else GIVEN for slot in tape.graph.inputs])
        # The earliest fault; then NaN before inf; then the smallest array, which is the quickest to follow.
        slot = min(allowed, key=lambda slot: (onsets[slot], -tape.finiteness[slot], tape.graph.avals[slot].size))
        mask = np.asarray(finiteness.of_entries(tape.array(slot)) > allowed[slot])
        self.input = self._back(MarkedEntries(scope, slot, mask), onsets)

    # Each of these methods returns the entries to go on from, or None once the origin is found.

    def _back(self, start: MarkedEntries, onsets: Onsets) -> MarkedEntries | None:
        """Walk as far as an input of the scope."""
        scope, entries = start.scope, start
        while entries:
            check_deadline()
            entries = _worst_entries(entries)
            if entries.slot in scope.graph.constants:
                self.ends_at_constant = True
                return None
            node = scope.maker(entries.slot)
            if node is None:
                return entries
            if node.name in LOOPS:
                entries = self._through_loop(node, entries, onsets)
            elif node.name in CONTROL:
                result = node.outs.index(entries.slot)
                inner = self._through_body(scope.enter(node, result=result), result, entries.mask, onsets)
                entries = inner.outside() if inner else None
            else:
                entries = self._through_operation(node, entries, onsets)
            scope.forget_bodies()  # the walk never comes back to them
        return None

    def _through_operation(self, node: Node, result: MarkedEntries, onsets: Onsets) -> MarkedEntries | None:
        scope, element = result.scope, first(result.mask)
        hop = Hop(node.site, scope.iterations, element, result.array[element], operands_at(node, scope, element))
        self.hops.append(hop)
        self.last = ScopedHop(hop, scope, node, result.slot)
        if node.site.transposed and has_trait(node.name, Trait.SCALES):
            self.backward_product = self.last

        bad = bad_operands(node, result)
        if not bad:
            if tested := nan_that_ended_a_loop(node, scope):
                self.stopped_solver, self.inf_to_nan = node.site, None
            return tested

        with_nan = [position for position in bad if np.isnan(scope.array(node.ins[position])[bad[position]]).any()]
        if np.isnan(hop.value) and not with_nan:
            self.inf_to_nan = self.last
        position = min(with_nan or bad, key=lambda position: onsets[node.ins[position]])
        if tested := nan_that_chose_a_constant(node, position, result):
            self.inf_to_nan = None  # what came after the condition is only a consequence
            return tested
        return MarkedEntries(scope, node.ins[position], bad[position])

    def _through_loop(self, node: Node, entries: MarkedEntries, onsets: Onsets) -> MarkedEntries | None:
        scope, result, mask = entries.scope, node.outs.index(entries.slot), entries.mask
        loop = scope.loop(node)
        state = loop.end() if result < loop.carried else None
        while True:
            if state is None:  # a scan's stacked output: take the earliest iteration that has a marked entry
                rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
                step = int(np.min(loop.index(rows)))
                mask = np.asarray(mask[loop.index(step)])
            else:
                step, mask = _first_bad_iteration(loop, state, result, mask)
                if step < 0:
                    return MarkedEntries(scope, scope.first_carry(node, result), mask)

            inner = self._through_body(scope.enter(node, step, result), result, mask, onsets)
            if inner is None:
                return None
            source = inner.scope.source(inner.slot)
            if source is None or source.carry is None:
                return inner.outside()
            # The carry was bad before this iteration, so look for an earlier one.
            state, result, mask = loop.at(step), source.carry, inner.mask

    def _through_body(self, body: Scope, result: int, mask: Mask, outer_onsets: Onsets) -> MarkedEntries | None:
        """Walk from one result of a loop's body or of a branch as far as one of its inputs."""
        onsets = _onsets(body, [_onset_of_input(body, slot, outer_onsets) for slot in body.graph.inputs])
        inner = self._back(MarkedEntries(body, body.graph.outputs[result], mask), onsets)
        if inner and body.source(inner.slot) is None:  # a constant that the body's jaxpr closes over
            self.ends_at_constant = True
            return None
        return inner


def operands_at(node: Node, scope: Scope, element: Element) -> list[Scalar]:
    """What an elementwise operation got at one entry. For any other operation the list is empty."""
    if node.name not in ELEMENTWISE:
        return []
    return [array[unbroadcast_index(element, array.shape)] for array in map(scope.array, node.ins)]


def _onsets(scope: Scope, of_inputs: list[float]) -> Onsets:
    tape = scope.tape
    onsets = dict.fromkeys(tape.graph.constants, WRITTEN) | dict(zip(tape.graph.inputs, of_inputs))
    for position, node in enumerate(tape.plan.nodes):
        inherited = min((onsets[slot] for slot in node.ins if tape.finiteness[slot] != FINITE), default=position)
        for slot in node.outs:
            # A written infinity stays one as it is passed on, but not once it has turned into NaN.
            may_be_made_here = tape.finiteness[slot] == NAN or node.name in CONTROL
            onsets[slot] = min(inherited, position) if may_be_made_here else inherited
    return onsets


def _onset_of_input(body: Scope, slot: int, outer_onsets: Onsets) -> float:
    source = body.source(slot)
    if source is None:
        return WRITTEN
    is_infinite = body.tape.finiteness[slot] == source.scope.tape.finiteness[source.slot] == INF
    if is_infinite and outer_onsets[source.slot] == WRITTEN:
        return WRITTEN
    return GIVEN if source.carry is None else CARRIED


def _worst_entries(entries: MarkedEntries) -> MarkedEntries:
    """Of the marked entries, those that are NaN or, if there are none, infinite."""
    array = entries.array
    for is_bad in (np.isnan, np.isinf):
        if (mask := np.asarray(entries.mask & is_bad(array))).any():
            return entries._replace(mask=mask)
    raise NotReproduced


def _first_bad_iteration(loop: Loop, state: LoopState, result: int, mask: Mask) -> tuple[int, Mask]:
    """The first iteration at which any marked entry of a carry went bad, and the entries that did so there.

    The iteration is -1 if they were bad in the initial carry.
    """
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
