"""Choosing the operations of an excerpt.

A change can't be judged by itself. In `v / jnp.where(n > 0, n, 1) * jnp.sin(n)`, a slope of 0 for `n = norm(v)` looks
like the usual convention, and only the operations after it show that it is wrong. Those before it decide which operands
it can get. So an excerpt reaches some operations in both directions. It ends at a large matrix product or loop, which
is where most of a model's work lies.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from ...._jaxpr.graph import Node
from ...._jaxpr.sites import CONTROL, PRODUCTS, all_sites, bodies
from .alignment import AFTER, SIDES, Alignment, Part

REACH = 8  # operations
SMALL = 1 << 14  # entries; no operation on such arrays ends an excerpt

_MIXING = PRODUCTS | CONTROL | {"stack"}
# Before a change, these take a few rows from an embedding, or one layer's weights from a stack.
_PICKING = frozenset({"gather", "slice", "dynamic_slice"})


def one_for_each_caller(changes: Sequence[Part], failing: Collection[Part]) -> list[Part]:
    """Of the changes that come from the same call stack, as those in repeated layers do, the first failing one."""
    chosen: dict[Hashable, Part] = {}
    for change in sorted(changes, key=lambda change: change not in failing):
        chosen.setdefault(call_stacks(change), change)
    return list(chosen.values())


def call_stacks(change: Part) -> Hashable:
    return frozenset(tuple(node.site.frames) for side in SIDES for node in change.nodes[side])


def around(alignment: Alignment, changes: Sequence[Part]) -> set[Part]:
    """Some changes, and the unchanged operations near them."""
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
    later = _reached(changes, alignment.consumers, lacks(_MIXING))
    earlier = _reached(changes, alignment.producers, passes_back)
    # A mask is computed beside a change, from the same operands, and is applied after it. A constant is made beside it.
    feeding = _reached(later, alignment.producers, passes_back)
    beside = _reached(_reached(earlier, readers_of_operands, feeding.__contains__, 1), alignment.consumers, passes_back)
    version = alignment.versions[AFTER]
    variable = graph.downstream(version.values)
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
