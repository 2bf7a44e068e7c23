"""Gradients that grow or shrink geometrically, along a scan or through a stack of layers.

A *stage* here is one iteration or one layer. Given the gradient's norms in the order of the backward pass:

    1, 3, 9, 27, 81, 243     exploding, 3× a stage
    1, 2, 3, ..., 250        not a fault: a sum that piles up gains little in its later half
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..._jax.arrays import is_inexact
from ..._jaxpr.graph import Node
from ..._jaxpr.sites import MOVES, PRODUCTS, Path, Site
from ..._replay.replay import expression_of
from ..._report import Chart, Frame, number
from ..._report.enums import Kind
from ..._report.evidence.scale import GradientTrend
from ..flow.measure import GradientFlow
from ..places import place_of
from .leaves import LeafGradients, PathNode, longest_path

# The factors over a whole loop or stack that count as a fault. In healthy recurrent models the gradient shrinks by
# several orders of magnitude, while in few it grows by two.
GROWTH, DECAY = 50.0, 1e-5
MIN_STAGES = 6  # with fewer, each half is too short to tell a trend from one large step
# Each half of the stages must have this share of the whole change, in logarithms. An even trend has 1/2.
_GROWTH_SHARE, _DECAY_SHARE = 1 / 4, 1 / 5
_LATE_GROWTH = 5.0  # over the later half; a sum of equal terms grows 2× there, and a sum of such sums 4×
_MAX_EXPONENT = 700  # math.exp raises a little above this


class _GeometricChange(NamedTuple):
    kind: Kind
    rate: float  # for each stage
    total: float


def _geometric_change(norms: Sequence[float] | np.ndarray) -> _GeometricChange | None:
    """The growth or decay of some norms, if it is large and spread over both halves of them."""
    values = np.asarray(norms, np.float64)
    stages = np.flatnonzero((values > 0) & np.isfinite(values))
    if len(stages) < MIN_STAGES:
        return None
    logs = np.log(values[stages])
    middle = logs[len(logs) // 2]
    total, early, late = logs[-1] - logs[0], middle - logs[0], logs[-1] - middle
    rate = math.exp(total / (stages[-1] - stages[0]))
    if total > math.log(GROWTH) and min(early, late) > _GROWTH_SHARE * total and late > math.log(_LATE_GROWTH):
        return _GeometricChange(Kind.EXPLODING, rate, math.exp(min(total, _MAX_EXPONENT)))
    if total < math.log(DECAY) and max(early, late) < _DECAY_SHARE * total:
        return _GeometricChange(Kind.VANISHING, rate, math.exp(total))
    return None


def _largest_contributor(flow: GradientFlow, path: Sequence[PathNode], kind: Kind) -> Site | None:
    """The expression that amplifies or shrinks the gradient the most, over all the times that a path runs it."""
    log_gains: dict[Frame, float] = defaultdict(float)
    sites, of_operand = {}, None
    for node, result in path:
        of_result = flow.gradient(result)
        if not of_result or not math.isfinite(of_result):
            continue
        if of_operand and node.name not in MOVES and (expression := expression_of(node.site)):
            log_gains[expression] += math.log(of_operand / of_result)
            sites[expression] = node.site
        of_operand = of_result
    if not log_gains:
        return None
    extreme = max if kind == Kind.EXPLODING else min
    return sites[extreme(log_gains, key=log_gains.__getitem__)]


def along_scans(leaves: LeafGradients) -> tuple[list[GradientTrend], list[Chart]]:
    """The trends and charts of the gradient of each scan's carry, by iteration."""
    flow = leaves.flow
    carries: dict[Path, list[int]] = defaultdict(list)
    for slot in flow.by_iteration:
        carries[flow.carried[slot].path].append(slot)

    found, charts = [], []
    for slots in carries.values():
        scan = flow.carried[slots[0]]
        length, frame = scan.eqn.params["length"], expression_of(scan)
        norms = np.hypot.reduce([flow.by_iteration[slot].norm for slot in slots], axis=0)
        stride = math.ceil(length / len(norms))  # iterations for each point
        norms = norms[: math.ceil(length / stride)]
        if len(norms) >= MIN_STAGES:
            title = f"Gradient in the scan at {frame.place if frame else 'an unknown line'}"
            x, y = list(range(0, length, stride)), [number(norm) for norm in norms]
            charts.append(Chart(title, "iteration", "gradient norm", x, y))

        change = _geometric_change(norms if scan.eqn.params["reverse"] else norms[::-1])
        if change is None:
            continue
        links = [node for node in flow.graph.nodes if node.link and node.site.path == scan.path]
        if change.kind == Kind.VANISHING and _only_forgets_its_start(flow, links, length):
            continue
        trend = GradientTrend(
            kind=change.kind,
            place=place_of(_contributor_in_body(flow, scan, links, slots, change.kind) or scan),
            leaves=leaves.feeding(slots),
            rate=change.rate ** (1 / stride),
            total=change.total,
            length=length,
            in_scan=True,
            scan=frame,
        )
        found.append(trend)
    return found, charts


def _only_forgets_its_start(flow: GradientFlow, links: list[Node], length: int) -> bool:
    """Whether a scan has no scanned floats, and no initial carry that depends on a leaf.

    A vanishing gradient is then no fault: a converging iteration is meant to forget its starting guess.
    """
    for link in links:
        (source,), (target,) = link.ins, link.outs
        if source > target or source in flow.carried:
            continue  # slots are numbered in order, so this one comes from inside the body
        aval = flow.graph.avals[source]
        is_sequence = is_inexact(aval) and aval.shape[:1] == (length,)
        if is_sequence or source in flow.perturbed:
            return False
    return True


def _contributor_in_body(
    flow: GradientFlow, scan: Site, links: list[Node], carries: list[int], kind: Kind
) -> Site | None:
    feedback = [link for link in links if link.ins[0] in carries and len(flow.graph.producers[link.outs[0]]) > 1]
    path = longest_path(flow, [link.outs[0] for link in feedback], carries[0], within=scan.path)
    # The path is a cycle: the operand of its first step is the result of its last.
    return _largest_contributor(flow, [*path[-1:], *path], kind)


def through_layers(leaves: LeafGradients) -> tuple[list[GradientTrend], list[Chart]]:
    """The trend and the chart of the gradient along the longest path from a leaf to the loss, outside scans."""
    flow = leaves.flow
    path = longest_path(flow, flow.leaves, flow.graph.outputs[0])
    layers, are_products = _layer_positions(path)
    if len(layers) < MIN_STAGES:
        return [], []
    norms = [flow.gradient(path[i].result) or 0.0 for i in layers]
    x_label = "matrix product" if are_products else "layer"
    chart = Chart("Gradient by layer", x_label, "gradient norm", list(range(len(layers))), list(map(number, norms)))

    change = _geometric_change(norms[::-1])
    site = _largest_contributor(flow, path[layers[0] : layers[-1] + 1], change.kind) if change else None
    if change is None or site is None:
        return [], [chart]
    # The leaves of the first half of the layers are the ones that suffer.
    early = leaves.feeding([path[layers[len(layers) // 2]].result])
    trend = GradientTrend(
        kind=change.kind, place=place_of(site), leaves=early, rate=change.rate, total=change.total, length=len(layers)
    )
    return [trend], [chart]


def _layer_positions(path: list[PathNode]) -> tuple[list[int], bool]:
    """One position on the path for each layer, and whether those are matrix products.

    If there are too few products, the operation that the path repeats most often marks the layers.
    """
    product = "product"
    kinds: dict[int, Hashable] = {}
    counts: Counter[Hashable] = Counter()
    for i, (node, _) in enumerate(path):
        if node.link or any(outer.name == "scan" for outer in node.site.lineage):
            continue
        kinds[i] = product if node.name in PRODUCTS else (expression_of(node.site), node.name)
        if node.name not in MOVES and node.site.frames:
            counts[kinds[i]] += 1
    if not counts:
        return [], False
    marker = product if counts[product] >= MIN_STAGES else counts.most_common(1)[0][0]
    return [i for i, kind in kinds.items() if kind == marker], marker == product
