"""Finding the operation that blocks a leaf's gradient.

The search goes forward from the leaf, until it comes to a value that does get a gradient:

    h = jax.nn.relu(x @ w - 100)   # `x @ w - 100` gets none and `h` does, so the relu blocks it
    return jnp.sum(h * v)

It first takes the paths with the fewest operations that never pass a gradient, which `reasons.py` calls structural. So
a `stop_gradient` on a side path isn't blamed for a relu that is dead on the main one.
"""

import heapq
import itertools
from collections.abc import Sequence
from typing import Any

from ... import _ops
from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.sites import CONTROL, MOVES
from ..._ops import Trait
from ..._replay.run import Run
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..flow.forward_mode import ForwardMode, Tangents
from ..flow.measure import GradientFlow
from ..scale.cancelled import Cancellation, is_bias
from .details import evidence_for
from .piecewise import ZeroCurvature
from .reasons import HARMLESS, Blocker, BlockerReasons
from .stationary import stuck

_NOT_LOCATED = Blocker(ZeroReason.FLAT)
_QUANTISES = (ZeroReason.ROUNDING, ZeroReason.INTEGER_CAST)


def zero_gradients(
    run: Run, flow: GradientFlow, zeros: Sequence[int], cancellation: Cancellation, curvatures: Sequence[ZeroCurvature]
) -> list[ZeroGradient]:
    """The evidence for the leaves at the positions `zeros`: one piece for each cause, that with most leaves first."""
    learning = {slot for slot, gradient in zip(flow.leaves, run.gradients) if gradient.any()}
    reasons, forward_mode = BlockerReasons(flow, learning, run.loss), ForwardMode(flow)
    blockers: dict[int, Blocker] = {}
    only_here: dict[int, Blocker] = {}  # these leaves have a gradient nearby
    for i in zeros:
        leaf = flow.leaves[i]
        blocker = _first_blocker(reasons, leaf, curvatures)
        # A boundary condition at x = 0 multiplies the first weights by 0. It is the equation that should train them.
        flat = next((each for each in curvatures if each.is_whole and leaf in each.leaves), None)
        if flat and blocker.reason == ZeroReason.MASK:
            blocker = Blocker(ZeroReason.PIECEWISE_LINEAR, flat.site, has_no_curvature=True)
        is_vague = blocker.reason in (ZeroReason.FLAT, ZeroReason.RULE)
        if _may_be_a_sum(flow, blocker) and cancellation.cancels(i):
            tangents = forward_mode.from_leaf(leaf)
            site = tangents.cancels_at if tangents else None
            if site and not (learning and is_bias(flow.graph, leaf)):  # healthy models have biases that cancel
                blockers[i] = Blocker(ZeroReason.CANCELLATION, site)
            if site or is_vague:
                continue  # if that is no error, it gets the warning for gradients that nearly cancel
        if is_vague and not cancellation.nearby.stays_zero(i):
            only_here[i] = Blocker(ZeroReason.STATIONARY, blocker.site)
        elif blocker.reason in (ZeroReason.FLAT, ZeroReason.DROPPED):
            blockers[i] = _better_of(blocker, _last_blocker(reasons, leaf, forward_mode.from_leaf(leaf)))
        else:
            blockers[i] = blocker
    blockers |= {i: only_here[i] for i in stuck(cancellation.nearby, list(only_here))}

    names = run.replay.subject.leaves
    groups: dict[object, tuple[Blocker, list[str]]] = {}
    for i, blocker in blockers.items():
        if blocker != HARMLESS:
            _, leaves = groups.setdefault((blocker.reason, blocker.site and blocker.site.line), (blocker, []))
            leaves.append(names[i])
    found = [evidence_for(flow, blocker, leaves) for blocker, leaves in groups.values()]
    return sorted(found, key=lambda evidence: -len(evidence.leaves))


def _may_be_a_sum(flow: GradientFlow, blocker: Blocker) -> bool:
    """Whether the zero that a blocker seems to make may be a sum of gradients that aren't zero.

    In `tanh(x) - tanh(x)` each `tanh` gets a gradient and `x` gets none, as if they were saturated.
    """
    if blocker.reason in (ZeroReason.FLAT, ZeroReason.RULE, ZeroReason.DROPPED, ZeroReason.MASK):
        return True
    if blocker.operand is None:
        return blocker.reason == ZeroReason.DEAD_RELU
    return len(flow.graph.consumers[blocker.operand]) > 1


def _unused(graph: Graph, leaf: int, curvatures: Sequence[ZeroCurvature]) -> Blocker:
    """Why the traced loss doesn't depend on a leaf at all."""
    for curvature in curvatures:
        if leaf in curvature.leaves:
            return Blocker(ZeroReason.PIECEWISE_LINEAR, curvature.site, has_no_curvature=True)
    dead_ends = [node.site for node in graph.search([leaf], True) if not node.link and node.site.frames]
    forward = [site for site in dead_ends if not site.transposed]
    # In a differentiated function, the line that uses the leaf says more than that of a value which nobody wanted.
    differentiated = [site for site in forward if site.differentiated and site.name not in MOVES]
    return Blocker(ZeroReason.UNUSED, next(iter(differentiated or forward[::-1]), None))


def _first_blocker(reasons: BlockerReasons, leaf: int, curvatures: Sequence[ZeroCurvature]) -> Blocker:
    """The first operation after a leaf that blocks its gradient, judged by the gradients of whole arrays."""
    flow, graph = reasons.flow, reasons.flow.graph
    if leaf not in flow.used:
        return _unused(graph, leaf, curvatures)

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
                    branching = next((outer for outer in node.site.lineage if outer.name in CONTROL), node.site)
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


def _last_blocker(reasons: BlockerReasons, leaf: int, tangents: Tangents | None) -> Blocker:
    """The operation at which a tangent of a leaf ends.

    That is later than the first blocker if the leaf has become one part of a larger array.
    """
    if tangents is None:
        return _NOT_LOCATED
    flow, graph = reasons.flow, reasons.flow.graph

    def is_changed(node: Node) -> bool:
        return node.link or not tangents.reached.isdisjoint(node.outs)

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


def _size(blocker: Blocker) -> int:
    """The number of entries in a blocker's result."""
    result: Any = blocker.site.eqn.outvars[0].aval if blocker.site else None
    return 0 if result is None else result.size


def _likeliest(found: Sequence[Blocker]) -> Blocker:
    if HARMLESS in found:
        return HARMLESS
    # A quantiser holds its scale fixed on purpose. That is a statistic, with fewer entries than what it rounds.
    rounded = max((_size(blocker) for blocker in found if blocker.reason in _QUANTISES), default=0)
    found = [blocker for blocker in found if blocker.reason != ZeroReason.STOP_GRADIENT or _size(blocker) >= rounded]
    ranks: list[ZeroReason | None] = list(ZeroReason)
    return min(found, key=lambda blocker: ranks.index(blocker.reason), default=_NOT_LOCATED)
