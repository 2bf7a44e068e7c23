"""Choosing the operations of an excerpt.

A change can't be judged by itself. In `v / jnp.where(n > 0, n, 1) * jnp.sin(n)`, a slope of 0 for `n = norm(v)` looks
like the usual convention, and only the operations after it show that it is wrong. Those before it decide which operands
it can get. So an excerpt reaches some operations in both directions. It ends at a large matrix product or loop, which
is where most of a model's work lies.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...._jaxpr.graph import Node
from ...._jaxpr.sites import CONTROL, PRODUCTS, all_sites, bodies
from .alignment import AFTER, BEFORE, SIDES, Alignment, Part

REACH = 8  # operations
SMALL = 1 << 14  # entries; no operation on such arrays ends an excerpt

_MIXING = PRODUCTS | CONTROL | {"stack"}
# Before a change, these take a few rows from an embedding, or one layer's weights from a stack.
_PICKING = frozenset({"gather", "slice", "dynamic_slice"})


def of_each_kind(alignment: Alignment, surroundings: Mapping[Part, set[Part]]) -> list[list[Part]]:
    """Group the changes that have the same operations around them, as those in repeated layers do.

    The same call stack isn't enough: one line of a loop may take the norm of a distance, and then that of an angle.
    """
    avals, kinds = alignment.versions[BEFORE].graph.avals, collections.defaultdict(list)
    for change, parts in surroundings.items():
        nodes = [node for part in parts for node in part.nodes[BEFORE]]
        kinds[frozenset((node.name, *node.site.frames, *(avals[i] for i in node.ins)) for node in nodes)].append(change)
    return list(kinds.values())


def around(alignment: Alignment, change: Part) -> set[Part]:
    """A change, and the unchanged operations near it."""
    graph = alignment.versions[AFTER].graph

    def lacks(names: frozenset[str]) -> Callable[[Part], bool]:
        def is_passable(part: Part) -> bool:
            if part.is_change:
                return False
            (node,) = part.nodes[AFTER]
            largest = max(math.prod(graph.avals[slot].shape) for slot in (*node.ins, *node.outs))
            return largest <= SMALL or names.isdisjoint(_primitives(node))

        return is_passable

    def readers_of_operands(part: Part) -> Iterator[Part]:
        for side in SIDES:
            yield from alignment.readers(side, (slot for node in part.nodes[side] for slot in node.ins))

    passes_back = lacks(_MIXING | _PICKING)
    later = _reached([change], alignment.consumers, lacks(_MIXING))
    earlier = _reached([change], alignment.producers, passes_back)
    # A mask is computed beside a change, from the same operands, and is applied after it. A constant is made beside it.
    feeding = _reached(later, alignment.producers, passes_back)
    beside = _reached(_reached(earlier, readers_of_operands, feeding.__contains__, 1), alignment.consumers, passes_back)
    variable = alignment.versions[AFTER].variable
    constant = {part for part in feeding if all(variable.isdisjoint(node.ins) for node in part.nodes[AFTER])}
    return later | earlier | (feeding & beside) | constant


def _primitives(node: Node) -> Iterator[str]:
    yield node.name
    for body in bodies(node.site.eqn):
        yield from (site.name for site in all_sites(body.jaxpr))


def _reached(
    start: Iterable[Part],
    neighbours: Callable[[Part], Iterable[Part]],
    is_passable: Callable[[Part], bool],
    steps: int = REACH,
) -> set[Part]:
    found = latest = set(start)
    for _ in range(steps):
        latest = set(filter(is_passable, {other for part in latest for other in neighbours(part)} - found))
        found = found | latest
    return found
