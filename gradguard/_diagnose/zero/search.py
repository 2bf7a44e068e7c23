"""Finding the operation that blocks a leaf's gradient.

The search goes forward from the leaf, until it comes to a value that does get a gradient:

    h = jax.nn.relu(x @ w - 100)   # `x @ w - 100` gets none and `h` does, so the relu blocks it
    return jnp.sum(h * v)

It first takes the paths with the fewest operations that never pass a gradient, which `reasons.py` calls structural. So
a `stop_gradient` on a side path isn't blamed for a relu that is dead on the main one.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import MOVES
from ..._ops import Trait
from ..._replay.run import Run
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..flow.measure import GradientFlow
from ..places import place_of
from .forward_mode import ForwardMode
from .reasons import HARMLESS, Blocker, BlockerReasons

_NOT_LOCATED = Blocker(ZeroReason.FLAT)


def zero_gradients(
    run: Run, flow: GradientFlow, zeros: Sequence[int], stays_flat: Callable[[int], bool]
) -> list[ZeroGradient]:
    """The evidence for the leaves at the positions `zeros`: one piece for each cause, that with the most leaves first.

    Args:
        stays_flat: Whether the gradient of the leaf at a position is still zero nearby. If not, it is at a minimum.
    """
    names = run.replay.subject.leaves
    learning = {slot for slot, gradient in zip(flow.leaves, run.gradients) if gradient.any()}
    reasons, forward_mode = BlockerReasons(flow, learning, run.loss), ForwardMode(flow)
    groups: dict[object, tuple[Blocker, list[str]]] = {}
    for i in zeros:
        leaf = flow.leaves[i]
        blocker = _first_blocker(reasons, leaf)
        if blocker.reason in (ZeroReason.FLAT, ZeroReason.RULE) and not stays_flat(i):
            continue
        if blocker.reason in (ZeroReason.FLAT, ZeroReason.DROPPED):
            blocker = _better_of(blocker, _last_blocker(reasons, leaf, forward_mode.changed_by(leaf)))
        if blocker != HARMLESS:
            _, leaves = groups.setdefault((blocker.reason, blocker.site and blocker.site.line), (blocker, []))
            leaves.append(names[i])

    found = []
    for (reason, site, operand), leaves in groups.values():
        assert reason is not None
        extent = None if operand is None else flow.extent(operand)
        found.append(ZeroGradient(leaves, reason, place_of(site) if site else None, extent))
    return sorted(found, key=lambda evidence: -len(evidence.leaves))


def _first_blocker(reasons: BlockerReasons, leaf: int) -> Blocker:
    """The first operation after a leaf that blocks its gradient, judged by the gradients of whole arrays."""
    flow, graph = reasons.flow, reasons.flow.graph
    if leaf not in flow.used:
        dead_ends = [node for node in graph.search([leaf], True) if not node.link and node.site.frames]
        return Blocker(ZeroReason.UNUSED, dead_ends[-1].site if dead_ends else None)

    # Dijkstra's search. A path is: how many structural blockers it has passed, a tie-breaker, its slot, and the first
    # of those blockers.
    order = itertools.count()
    paths: list[tuple[int, int, int, Blocker | None]] = [(0, next(order), leaf, None)]
    seen: set[int] = set()
    found: list[Blocker] = []
    passed = 0
    while paths and not (found and paths[0][0] > passed):
        passed, _, slot, blocker = heapq.heappop(paths)
        if slot in seen:
            continue
        seen.add(slot)
        if slot == graph.outputs[0] and blocker:
            found.append(blocker)
        for node in graph.consumers.get(slot, ()):
            for result in node.outs:
                if result not in flow.used:
                    continue
                if flow.never_ran(result):
                    branching = next((outer for outer in node.site.lineage if outer.name == "cond"), node.site)
                    found.append(blocker or Blocker(ZeroReason.BRANCH, branching))
                elif reason := _structural_between(reasons, node, slot, result):
                    heapq.heappush(paths, (passed + 1, next(order), result, blocker or Blocker(reason, node.site)))
                elif flow.gradient(result):
                    found.append(blocker or reasons.dynamic(node, slot))
                else:
                    heapq.heappush(paths, (passed, next(order), result, blocker))
    return _likeliest(found)


def _structural_between(reasons: BlockerReasons, node: Node, operand: int, result: int) -> ZeroReason | None:
    """The reason that a node never passes a gradient from this result to this operand, if there is one."""
    avals = reasons.flow.graph.avals
    if node.link or not is_inexact(avals[operand]):
        return None
    if reason := reasons.structural(node):
        return reason
    # A sort passes a gradient to its values, but none to its indices.
    return None if is_inexact(avals[result]) else ZeroReason.ARGMAX


def _last_blocker(reasons: BlockerReasons, leaf: int, reached: set[int] | None) -> Blocker:
    """The operation at which a tangent of a leaf ends, given the slots that it has `reached`.

    That is later than the first blocker if the leaf has become one part of a larger array.
    """
    if reached is None:
        return _NOT_LOCATED
    flow, graph = reasons.flow, reasons.flow.graph

    def is_changed(node: Node) -> bool:
        return node.link or not reached.isdisjoint(node.outs)

    changed = graph.downstream([leaf], is_changed)
    found = []
    for node in graph.search([leaf], True, is_changed):
        if is_changed(node) or flow.used.isdisjoint(node.outs) or node.name == "custom_vjp_call":
            continue
        slot = next(slot for slot in node.ins if slot in changed)
        if reason := reasons.structural(node):
            found.append(Blocker(reason, node.site))
        elif _ops.has_trait(node.name, Trait.SCALES):
            others = [other for other in node.ins if other != slot]
            factors = graph.upstream(others, lambda earlier: earlier.link or earlier.name in MOVES)
            found.append(Blocker(ZeroReason.MASK, node.site) if reasons.learning.isdisjoint(factors) else HARMLESS)
        else:  # the operand's range would be that of the whole array, and not of the leaf's part
            found.append(reasons.dynamic(node, slot)._replace(operand=None))
    return _likeliest(found)


def _better_of(first: Blocker, last: Blocker) -> Blocker:
    """Prefer what forward mode has found. If that is nothing, keep the first blocker, unless it only joins arrays."""
    if last.site is first.site:
        return first
    only_joins = first.site is not None and _ops.has_trait(first.site.name, Trait.JOINS)
    return first if last == _NOT_LOCATED and not only_joins else last


def _likeliest(found: Sequence[Blocker]) -> Blocker:
    if HARMLESS in found:
        return HARMLESS
    ranks: list[ZeroReason | None] = list(ZeroReason)
    return min(found, key=lambda blocker: ranks.index(blocker.reason), default=_NOT_LOCATED)
