"""Finding the place where a leaf's gradient is cut.

The search goes forward from the leaf, until it comes to a value that does get a gradient:

    h = jax.nn.relu(x @ w - 100)   # `x @ w - 100` gets none and `h` does, so the cut is the relu
    return jnp.sum(h * v)

It takes the paths with the fewest structural cuts first. So a `stop_gradient` on a side path isn't blamed for a relu
that is dead on the main one.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import MOVES
from ..._ops import Trait
from ..._report.evidence import ZeroGradient, ZeroReason
from ..flow.measure import Flow
from ..places import place_of
from .cuts import HARMLESS, Cut, Cuts
from .reach import Reach

_NOT_LOCATED = Cut(ZeroReason.FLAT)


def zero_gradients(
    flow: Flow,
    names: Sequence[str],
    gradients: Sequence[np.ndarray],
    frozen: set[str],
    loss: float | None,
    stays_flat: Callable[[int], bool],
) -> list[ZeroGradient]:
    """One piece of evidence for each cause, the one with the most leaves first.

    Args:
        names: Those of the flow's leaves, whose `gradients` are in the same order.
        stays_flat: Whether the gradient of the leaf at a position is still zero nearby. If not, it is at a minimum.
    """
    learning = {slot for slot, gradient in zip(flow.leaves, gradients) if gradient.any()}
    cuts, reach = Cuts(flow, learning, loss), Reach(flow)
    groups: dict[object, tuple[Cut, list[str]]] = {}
    for i, (name, gradient) in enumerate(zip(names, gradients)):
        leaf = flow.leaves[i]
        if leaf in learning or not gradient.size or name in frozen:
            continue
        cut = _first_cut(cuts, leaf)
        if cut.reason in (ZeroReason.FLAT, ZeroReason.RULE) and not stays_flat(i):
            continue
        if cut.reason in (ZeroReason.FLAT, ZeroReason.DROPPED):
            cut = _better_of(cut, _last_cut(cuts, leaf, reach.of(leaf)))
        if cut != HARMLESS:
            _, leaves = groups.setdefault((cut.reason, cut.site and cut.site.line), (cut, []))
            leaves.append(name)

    found = []
    for (reason, site, operand), leaves in groups.values():
        assert reason is not None
        extent = None if operand is None else flow.extent(operand)
        found.append(ZeroGradient(leaves, reason, place_of(site) if site else None, extent))
    return sorted(found, key=lambda evidence: -len(evidence.leaves))


def _first_cut(cuts: Cuts, leaf: int) -> Cut:
    flow, graph = cuts.flow, cuts.flow.graph
    if leaf not in flow.used:
        dead_ends = [node for node in graph.search([leaf], True) if not node.link and node.site.frames]
        return Cut(ZeroReason.UNUSED, dead_ends[-1].site if dead_ends else None)

    # Each path so far: how many structural cuts it has passed, a tie-breaker, its slot, and the first such cut.
    order = itertools.count()
    paths: list[tuple[int, int, int, Cut | None]] = [(0, next(order), leaf, None)]
    seen: set[int] = set()
    found: list[Cut] = []
    passed = 0
    while paths and not (found and paths[0][0] > passed):
        passed, _, slot, cut = heapq.heappop(paths)
        if slot in seen:
            continue
        seen.add(slot)
        if slot == graph.outputs[0] and cut:
            found.append(cut)
        for node in graph.consumers.get(slot, ()):
            for result in node.outs:
                if result not in flow.used:
                    continue
                if flow.never_ran(result):
                    branching = next((outer for outer in node.site.lineage if outer.name == "cond"), node.site)
                    found.append(cut or Cut(ZeroReason.BRANCH, branching))
                elif reason := _structural_between(cuts, node, slot, result):
                    heapq.heappush(paths, (passed + 1, next(order), result, cut or Cut(reason, node.site)))
                elif flow.gradient(result):
                    found.append(cut or cuts.dynamic(node, slot))
                else:
                    heapq.heappush(paths, (passed, next(order), result, cut))
    return _likeliest(found)


def _structural_between(cuts: Cuts, node: Node, operand: int, result: int) -> ZeroReason | None:
    avals = cuts.flow.graph.avals
    if node.link or not is_inexact(avals[operand]):
        return None
    if reason := cuts.structural(node):
        return reason
    # A sort passes a gradient to its values, but none to its indices.
    return None if is_inexact(avals[result]) else ZeroReason.ARGMAX


def _last_cut(cuts: Cuts, leaf: int, reached: set[int] | None) -> Cut:
    """The operation at which a change of a leaf ends. That is further on if it became one part of a larger array."""
    if reached is None:
        return _NOT_LOCATED
    flow, graph = cuts.flow, cuts.flow.graph

    def is_changed(node: Node) -> bool:
        return node.link or not reached.isdisjoint(node.outs)

    changed = graph.downstream([leaf], is_changed)
    found = []
    for node in graph.search([leaf], True, is_changed):
        if is_changed(node) or flow.used.isdisjoint(node.outs) or node.name == "custom_vjp_call":
            continue
        slot = next(slot for slot in node.ins if slot in changed)
        if reason := cuts.structural(node):
            found.append(Cut(reason, node.site))
        elif _ops.has_trait(node.name, Trait.SCALES):
            others = [other for other in node.ins if other != slot]
            factors = graph.upstream(others, lambda earlier: earlier.link or earlier.name in MOVES)
            found.append(Cut(ZeroReason.MASK, node.site) if cuts.learning.isdisjoint(factors) else HARMLESS)
        else:  # the operand's range would be that of the whole array, and not of the leaf's part
            found.append(cuts.dynamic(node, slot)._replace(operand=None))
    return _likeliest(found)


def _better_of(first: Cut, last: Cut) -> Cut:
    if last.site is first.site:
        return first
    only_joins = first.site is not None and _ops.has_trait(first.site.name, Trait.JOINS)
    return first if last == _NOT_LOCATED and not only_joins else last


def _likeliest(found: Sequence[Cut]) -> Cut:
    if HARMLESS in found:
        return HARMLESS
    ranks: list[ZeroReason | None] = list(ZeroReason)
    return min(found, key=lambda cut: ranks.index(cut.reason), default=_NOT_LOCATED)
