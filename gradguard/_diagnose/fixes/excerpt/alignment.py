"""Matching the operations of a step with those of its patched version.

    y = jnp.sqrt(x) * w                        before
    y = jnp.sqrt(jnp.where(x > 0, x, 1)) * w   after

The product is in both. The root, the comparison and the `where` are one *change*. If that line runs in twelve layers,
there are twelve changes.
"""

import collections
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from ...._calls.subject import Subject
from ...._jax.debug_info import file_of
from ...._jaxpr.compile.contents import ContentKeys
from ...._jaxpr.flat import lower
from ...._jaxpr.graph import Graph, Node
from ...._jaxpr.interpreter import Interpreter
from ...._jaxpr.sites import CONTROL, SEALED, Site, all_sites, bodies, loop_counts
from ...._replay.replay import MAX_LAYERS, expression_of
from ...._report import Frame
from ...._source.files import is_array_function

BEFORE, AFTER = SIDES = 0, 1


class Version:
    """A step with or without a patch, as a straight list of operations that differentiates as the step does.

    Args:
        expressions: Those that are edited. A short `scan` around one, as over a stack of layers, is written out.

    Attributes:
        values: The value of each input, by its slot.
        nodes: The operations that the step's checked outputs depend on.
        variable: The slots that depend on any input.
        differentiated: Those that depend on one that is differentiated.
    """

    def __init__(self, subject: Subject, expressions: Collection[Frame]) -> None:
        jaxpr, constants = _with_layers_written_out(subject, expressions)
        self.graph = Graph(jaxpr, _stays_whole)
        self.values = dict(zip(self.graph.inputs, [*constants, *subject.traced.values]))
        self.arguments = self.graph.inputs[len(constants) + subject.traced.closed :]
        self.parameters = [self.graph.inputs[len(constants) + i] for i in subject.wrt]
        self.outputs = [self.graph.outputs[i] for i in subject.watched]
        needed = self.graph.upstream(self.outputs)
        self.nodes = [node for node in self.graph.nodes if not needed.isdisjoint(node.outs)]
        self.variable = self.graph.downstream(self.values)
        self.differentiated = self.graph.downstream(self.parameters, self.graph.smooth)


def _stays_whole(site: Site) -> bool:
    """Inlining would lose a derivative rule, or the name by which JAX's own function is traced again in 64 bits."""
    if site.name in CONTROL or site.name in SEALED:
        return True
    return site.name == "jit" and is_array_function(file_of(bodies(site.eqn)[0].jaxpr))


def _with_layers_written_out(subject: Subject, expressions: Collection[Frame]) -> tuple[core.Jaxpr, list[Any]]:
    jaxpr = subject.traced.jaxpr
    around = {outer for site in all_sites(jaxpr) if site.parent and is_at(site, expressions) for outer in site.lineage}
    loops = {site.path for site in around if site.name == "scan" and 0 < site.eqn.params["length"] <= MAX_LAYERS}
    if not loops:
        return jaxpr, []
    interpreter = Interpreter(jaxpr, lambda site: _written_out if site.path in loops else None, sealed=True)
    return lower(interpreter, subject.traced.values)


def _written_out(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    fixed, carried = loop_counts(site.eqn)
    carry, stacked, results = operands[fixed : fixed + carried], operands[fixed + carried :], {}
    for i in range(site.eqn.params["length"])[:: -1 if site.eqn.params["reverse"] else 1]:
        rows = [lax.index_in_dim(x, i, keepdims=False) for x in stacked]
        outs = interpreter.body(site, 0, [*operands[:fixed], *carry, *rows])
        carry, results[i] = outs[:carried], outs[carried:]
    return [*carry, *map(jnp.stack, zip(*(results[i] for i in sorted(results))))]


def is_at(site: Site, expressions: Collection[Frame]) -> bool:
    return expression_of(site) in expressions


@dataclass(eq=False)
class Part:
    """An operation that both versions have, or else all operations of one change.

    Attributes:
        nodes: For each side, its operations in their order.
    """

    is_change: bool
    nodes: tuple[list[Node], list[Node]] = field(default_factory=lambda: ([], []))


class Alignment:
    """Two versions of a step, divided into parts.

    Attributes:
        changes: The parts that differ, in the order in which they run.
        counterpart: For each slot before the patch that an unchanged operation makes or that is an input, the same
            slot after it.
    """

    def __init__(self, before: Subject, after: Subject, expressions: Collection[Frame]) -> None:
        self.versions = Version(before, expressions), Version(after, expressions)
        self._keys = ContentKeys(
            in_64_bits=False
        )  # a trace from JAX's cache may not know how its constants were written
        self.counterpart = self._paired_inputs()
        self._part_of: dict[int, Part] = {}  # by the `id` of a node
        pairs = list(self._unchanged(expressions))
        for old, new in pairs:
            self._part_of[id(old)] = self._part_of[id(new)] = Part(False, ([old], [new]))
        operands = [pair for old, new in pairs for pair in zip(old.ins, new.ins)]
        self.changes = self._changes([*operands, *zip(*(version.outputs for version in self.versions))])

    def producer(self, side: int, slot: int) -> Part | None:
        """None for an input or a constant."""
        return next(self._parts(self.versions[side].graph.producers.get(slot, ())), None)

    def producers(self, part: Part) -> Iterator[Part]:
        for side in SIDES:
            slots = (slot for node in part.nodes[side] for slot in node.ins)
            yield from filter(None, (self.producer(side, slot) for slot in slots))

    def readers(self, side: int, slots: Iterable[int]) -> Iterator[Part]:
        for slot in slots:
            yield from self._parts(self.versions[side].graph.consumers.get(slot, ()))

    def consumers(self, part: Part) -> Iterator[Part]:
        for side in SIDES:
            yield from self.readers(side, (slot for node in part.nodes[side] for slot in node.outs))

    def _parts(self, nodes: Iterable[Node]) -> Iterator[Part]:
        return (self._part_of[id(node)] for node in nodes if id(node) in self._part_of)

    def _paired_inputs(self) -> dict[int, int]:
        """Arguments and parameters are paired by their position, and arrays that the step closes over by content."""
        old, new = self.versions
        paired = dict(zip([*old.arguments, *old.parameters], [*new.arguments, *new.parameters], strict=True))
        taken, free = set(paired.values()), collections.defaultdict(list)
        for slot, value in new.values.items():
            if slot not in taken and slot in new.graph.consumers:
                free[self._keys.of_array(value)].append(slot)
        for slot, value in old.values.items():
            if slot not in paired and slot in old.graph.consumers and (alike := free[self._keys.of_array(value)]):
                paired[slot] = alike.pop(0)
        return paired

    def _unchanged(self, expressions: Collection[Frame]) -> Iterator[tuple[Node, Node]]:
        """Operations are paired in order with those that do the same at the same line, if there are as many of them.

        A pair counts only if its operands are paired too, or come from a change.
        """
        old, new = self.versions
        keys = [[self._key(version.graph, node) for node in version.nodes] for version in self.versions]
        counts, waiting = collections.Counter(keys[BEFORE]), collections.defaultdict(collections.deque)
        for key, node in zip(keys[AFTER], new.nodes):
            waiting[key].append(node)
        in_both = {key for key, nodes in waiting.items() if len(nodes) == counts[key]}
        new_inputs, paired = set(new.values), set(self.counterpart.values())

        def is_rewired(old_slot: int, new_slot: int) -> bool:
            if old_slot in self.counterpart or old_slot in old.values:
                return self.counterpart.get(old_slot) != new_slot and (new_slot in paired or new_slot in new_inputs)
            return False

        for key, node in zip(keys[BEFORE], old.nodes):
            if key in in_both:
                other = waiting[key].popleft()
                if not is_at(node.site, expressions) and not any(map(is_rewired, node.ins, other.ins)):
                    self.counterpart.update(zip(node.outs, other.outs))
                    paired.update(other.outs)
                    yield node, other

    def _key(self, graph: Graph, node: Node) -> Hashable:
        constants = [self._keys.of_array(graph.constants[x]) if x in graph.constants else None for x in node.ins]
        types = [graph.avals[slot] for slot in node.ins]
        lines = [(frame.file, frame.line) for frame in node.site.frames]
        return self._keys.of_operation(node.site.eqn), tuple(types), tuple(constants), tuple(lines)

    def _changes(self, meeting: Iterable[tuple[int, int]]) -> list[Part]:
        """Group the operations that are left.

        Two are in one change if one reads the other's result, or if their results are `meeting`: they are the same
        operand of an unchanged operation.
        """
        left = {id(node): (side, node) for side in SIDES for node in self.versions[side].nodes}
        left = {key: value for key, value in left.items() if key not in self._part_of}
        neighbours = collections.defaultdict(list)

        def maker(side: int, slot: int) -> int | None:
            return next(map(id, self.versions[side].graph.producers.get(slot, ())), None)

        links = [(key, maker(side, slot)) for key, (side, node) in left.items() for slot in node.ins]
        for first, second in [*links, *((maker(BEFORE, old), maker(AFTER, new)) for old, new in meeting)]:
            if first in left and second in left:
                neighbours[first].append(second)
                neighbours[second].append(first)

        changes = []
        for key, (side, node) in left.items():
            if key not in self._part_of:
                changes.append(Part(True))
                reached = [key]
                while reached:
                    self._part_of[current := reached.pop()] = changes[-1]
                    reached += [other for other in neighbours[current] if other not in self._part_of]
            self._part_of[key].nodes[side].append(node)
        return changes
