"""Following entries of a value back to those that they were computed from, whether these are finite or not.

    lengths = jnp.sqrt(jnp.sum(x * x, axis=1))    # lengths[2] is fed by x[2, :]

Where an operation's wiring isn't known, as for a decomposition or a loop, all entries of its operands count.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._delivery.deadline import check_deadline
from ..._jax.arrays import is_inexact
from ..._jax.equations import bind
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import ELEMENTWISE, MOVES, bodies, loop_counts
from ..._ops import Trait, has_trait
from ..._replay.tape import Tape
from .masks import Mask, unbroadcast
from .sources import wired_to
from .walk import Enclosure

# The operands after these many say where to read or write, and are not copied into the result.
_COPIED_OPERANDS = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_REDUCTIONS = frozenset("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum".split())

Marks = dict[int, Mask]  # by slot


class Entries(NamedTuple):
    """Some entries of a value."""

    tape: Tape
    slot: int
    mask: Mask


def all_of(tape: Tape, slots: Sequence[int]) -> Marks:
    return {slot: np.ones(tape.graph.avals[slot].shape, bool) for slot in slots}


def operands_feeding(node: Node, tape: Tape, slot: int, mask: Mask) -> Marks:
    """The entries of an operation's operands that feed the marked entries of its result `slot`."""
    marks: Marks = {}
    for position, entries in _by_position(node, tape, node.outs.index(slot), mask).items():
        _mark(marks, node.ins[position], entries)
    return marks


def follow(tape: Tape, marks: Marks, passable: Callable[[Node], bool]) -> Marks:
    """Go back through the `passable` operations of one tape. Gives the entries at which that ends."""
    marks, ends = dict(marks), {}
    # A value has a higher slot than all that it is made from. So by its turn, each of its users has marked it.
    queue = [-slot for slot in marks]
    heapq.heapify(queue)
    while queue:
        check_deadline()
        slot = -heapq.heappop(queue)
        mask, makers = marks.pop(slot), tape.graph.producers.get(slot)
        if not makers or not passable(makers[0]):
            ends[slot] = mask
            continue
        for operand, entries in operands_feeding(makers[0], tape, slot, mask).items():
            if operand not in marks:
                heapq.heappush(queue, -operand)
            marks[operand] = marks.get(operand, False) | entries
    return ends


def outside(enclosure: Enclosure, inner: Entries) -> Entries | None:
    """The same entries in the operand of the loop or branch that has them as an input of its body.

    It is None for any other value, and for a loop's state once an iteration has changed that.
    """
    node, inputs = enclosure.node, inner.tape.graph.inputs
    body = bodies(node.site.eqn)[enclosure.branch]
    if inner.slot not in inputs[len(body.consts) :]:
        return None
    position = inputs.index(inner.slot) - len(body.consts)
    slot = node.ins[body.operands[position]]
    if enclosure.iteration is None:
        return Entries(enclosure.tape, slot, inner.mask)

    fixed, carried = loop_counts(node.site.eqn)
    if position < fixed:
        return Entries(enclosure.tape, slot, inner.mask)
    if position < fixed + carried:
        return None
    stacked = np.zeros(enclosure.tape.graph.avals[slot].shape, bool)
    stacked[enclosure.iteration] = inner.mask
    return Entries(enclosure.tape, slot, stacked)


def _mark(marks: Marks, slot: int, entries: Mask) -> None:
    if entries.any():
        marks[slot] = np.asarray(marks.get(slot, False) | entries)


def _by_position(node: Node, tape: Tape, which: int, mask: Mask) -> dict[int, Mask]:
    avals = tape.graph.avals
    shapes = [avals[slot].shape for slot in node.ins]
    if node.name in ELEMENTWISE:
        return {position: np.asarray(unbroadcast(mask, shape)) for position, shape in enumerate(shapes)}
    if node.name in _REDUCTIONS:
        return {0: np.broadcast_to(np.expand_dims(mask, node.site.eqn.params["axes"]), shapes[0])}
    everything = {position: np.ones(shape, bool) for position, shape in enumerate(shapes)}
    if has_trait(node.name, Trait.USES_EVERY_ENTRY) and mask.all():
        return everything
    if is_inexact(avals[node.outs[which]]) and has_trait(node.name, Trait.FIXED_WIRING):
        return wired_to(node, tape, which, mask)
    if node.name in MOVES and not jnp.issubdtype(avals[node.ins[0]].dtype, jax.dtypes.extended):
        return _copied_to(node, tape, which, mask)
    return everything


def _copied_to(node: Node, tape: Tape, which: int, mask: Mask) -> dict[int, Mask]:
    """For integers and booleans. Floating-point numbers in their place have a derivative, which shows the wiring."""
    count = _COPIED_OPERANDS.get(node.name, len(node.ins))
    indices = [tape.value(slot) for slot in node.ins[count:]]

    def move(copied: list[jax.Array]) -> jax.Array:
        return bind(node.site.eqn, [*copied, *indices])[which]

    _, pull_back = jax.vjp(move, [np.ones(tape.graph.avals[slot].shape, np.float32) for slot in node.ins[:count]])
    (cotangents,) = pull_back(np.asarray(mask, np.float32))
    return {position: np.asarray(cotangent) != 0 for position, cotangent in enumerate(cotangents)}
