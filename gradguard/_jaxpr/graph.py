"""A program flattened into one data-flow graph."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.equations import literal_value
from .sites import HOOK_PRIMITIVES, LOOPS, MOVES, STEPS, Site, binders, bodies, loop_counts


class Node(NamedTuple):
    """An operation from some slots to others.

    Attributes:
        link: Whether it computes nothing, and only passes a value into, around or out of the loop or `cond` at `site`.
    """

    site: Site
    ins: tuple[int, ...]
    outs: tuple[int, ...]
    link: bool = False

    @property
    def name(self) -> str:
        return "link" if self.link else self.site.name


Passable = Callable[[Node], bool]


class Graph:
    """The data flow of a jaxpr, with its calls inlined. Each value has a number, its *slot*.

    A loop's body appears once, with links from its results back to its inputs, so the graph may have cycles.

    Args:
        closed: The primitives that stay single nodes though they have a body: their names, or a test of a site.
        parent: For the graph of a body alone, the site that holds it, so that the sites get their full paths.
        branch: Which of that site's bodies it is.

    Attributes:
        avals: The type of each slot.
        constants: The value of each slot that is a literal or a constant of a body.
    """

    def __init__(
        self,
        jaxpr: core.Jaxpr,
        closed: Collection[str] | Callable[[Site], bool] = (),
        parent: Site | None = None,
        branch: int = 0,
    ) -> None:
        self.avals: list[Any] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Any] = {}
        self._is_closed = closed if callable(closed) else lambda site: site.name in closed
        self.inputs = [self._slot(var.aval) for var in binders(jaxpr)]
        self.outputs = self._add(jaxpr, self.inputs, parent, branch)

    def _slot(self, aval: Any) -> int:
        self.avals.append(aval)
        return len(self.avals) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        slot = self._slot(aval)
        self.constants[slot] = value
        return slot

    def _add(self, jaxpr: core.Jaxpr, inputs: Sequence[int], parent: Site | None, branch: int) -> list[int]:
        """Add the nodes of a jaxpr whose inputs are in these slots, and give the slots of its outputs."""
        env = dict(zip(binders(jaxpr), inputs, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                return self._constant(atom.aval, literal_value(atom))
            return env[atom]

        for site in Site.each(jaxpr, parent, branch):
            env.update(zip(site.eqn.outvars, self._add_site(site, [read(atom) for atom in site.eqn.invars])))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_site(self, site: Site, ins: list[int]) -> list[int]:
        if site.name in HOOK_PRIMITIVES:
            return ins[: len(site.eqn.outvars)]
        inner = [] if self._is_closed(site) else bodies(site.eqn)
        if not inner:
            outs = [self._slot(var.aval) for var in site.eqn.outvars]
            self.nodes.append(Node(site, tuple(ins), tuple(outs)))
            return outs

        def link(sources: Iterable[int], targets: Iterable[int]) -> None:
            self.nodes += [Node(site, (a,), (b,), link=True) for a, b in zip(sources, targets)]

        def add(branch: int, operands: list[int]) -> list[int]:
            body = inner[branch]
            consts = [self._constant(var.aval, value) for var, value in zip(body.jaxpr.constvars, body.consts)]
            return self._add(body.jaxpr, consts + operands, site, branch)

        if site.name != "cond" and site.name not in LOOPS:
            return add(0, [ins[i] for i in inner[0].operands])
        outs = [self._slot(var.aval) for var in site.eqn.outvars]
        if site.name == "cond":
            for branch in range(len(inner)):
                link(add(branch, ins[1:]), outs)
            link(ins[:1] * len(outs), outs)
            return outs
        fixed, carried = loop_counts(site.eqn)
        operands = [ins[i] for i in inner[0].operands]
        varying = [self._slot(var.aval) for var in inner[0].jaxpr.invars[fixed:]]
        link(operands[fixed:], varying)
        results = add(0, operands[:fixed] + varying)
        link(results[:carried], varying)
        link(results, outs)
        if site.name == "while":
            link(add(1, ins[: site.eqn.params["cond_nconsts"]] + varying) * len(outs), outs)
        return outs

    @cached_property
    def producers(self) -> dict[int, list[Node]]:
        """The nodes that write each slot. There are several for a loop's carry or the result of a `cond`."""
        return self._index(lambda node: node.outs)

    @cached_property
    def consumers(self) -> dict[int, list[Node]]:
        return self._index(lambda node: node.ins)

    def _index(self, slots: Callable[[Node], Iterable[int]]) -> dict[int, list[Node]]:
        index = defaultdict(list)
        for node in self.nodes:
            for slot in set(slots(node)):
                index[slot].append(node)
        return index

    def search(self, slots: Iterable[int], forward: bool, passable: Passable | None = None) -> Iterator[Node]:
        """The nodes that can be reached from `slots`, nearest first: forward to readers, or back to writers.

        A node that is not `passable` is yielded, but the search doesn't go on through it.
        """
        index = self.consumers if forward else self.producers
        queue = deque(slots)
        seen, given = set(queue), set()
        while queue:
            for node in index.get(queue.popleft(), ()):
                if id(node) in given:
                    continue
                given.add(id(node))
                yield node
                if passable is None or passable(node):
                    fresh = [slot for slot in (node.outs if forward else node.ins) if slot not in seen]
                    seen.update(fresh)
                    queue.extend(fresh)

    def downstream(self, slots: Iterable[int], passable: Passable | None = None) -> set[int]:
        """`slots` and all that depends on them."""
        slots = list(slots)
        nodes = self.search(slots, True, passable)
        return {*slots, *(slot for node in nodes if passable is None or passable(node) for slot in node.outs)}

    def upstream(self, slots: Iterable[int], passable: Passable | None = None) -> set[int]:
        """`slots` and all that they depend on."""
        slots = list(slots)
        nodes = self.search(slots, False, passable)
        return {*slots, *(slot for node in nodes if passable is None or passable(node) for slot in node.ins)}

    def between(self, moving: set[int]) -> list[Node]:
        """The nodes that read one of the `moving` slots, and that the outputs depend on."""
        used = self.upstream(self.outputs)
        return [node for node in self.nodes if not moving.isdisjoint(node.ins) and not used.isdisjoint(node.outs)]

    def smooth(self, node: Node) -> bool:
        """Whether a derivative can pass through a node."""
        floats = any(is_inexact(self.avals[slot]) for slot in node.outs)
        return floats and node.name not in STEPS and node.name != "stop_gradient"

    def origin(self, slot: int, through: Collection[str]) -> Node | None:
        """The node that made a value, following the first operand of the primitives in `through`.

        It is None for an input, a constant, or a value that control flow can bring from several places.
        """
        made = self.producers.get(self.copied_from(slot, through), ())
        return made[0] if len(made) == 1 else None

    def copied_from(self, slot: int, through: Collection[str] = MOVES, *, whole: bool = False) -> int:
        """The earliest slot that a value is a copy of, following the first operand of the primitives in `through`.

        With `whole`, this stops at a node that has further operands, such as a `concatenate` or a `gather`.
        """
        while len(made := self.producers.get(slot, ())) == 1 and made[0].name in through:
            count = len(made[0].ins)
            if count == 0 or (whole and count > 1):
                break
            slot = made[0].ins[0]
        return slot
