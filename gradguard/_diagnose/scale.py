"""Warnings for gradients that vanish or explode: along a loop, through layers, at one operation, or in float16."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._program.graph import Node, is_inexact
from .._program.sites import MOVES, PRODUCTS, Site
from .._report import Chart, Finding, number, show
from .flow import Flow, function_of
from .words import finding_at, listed, subject_of

GROWTH, DECAY = 50.0, 1e-5  # over a whole loop or stack of layers
SATURATED_SLOPE = 1e-4
LARGE = 1e6
MIN_STAGES = 6

_FIXES = {
    "exploding": "Scale the weights or the step for a gain near 1, or bound it with gg.clip_gradient.",
    "vanishing": "Use gains near 1: ReLU with He weights, residual connections, normalisation, or a gated cell.",
}


class Leaves(NamedTuple):
    names: Sequence[str]
    sizes: Sequence[float]  # the typical entry of each, or 1 where all are zero
    norms: Sequence[float]  # of their gradients


def trend(norms: Sequence[float]) -> tuple[str, float, float] | None:
    """For norms in the order that a gradient meets them: exploding or vanishing, the gain a stage, and in all.

    Growth has to be geometric. A sum that piles up, or a constant push, gains little in its later half.
    """
    alive = np.asarray(norms, np.float64)
    present = np.flatnonzero((alive > 0) & np.isfinite(alive))
    if len(present) < MIN_STAGES:
        return None
    logs = np.log(alive[present])
    total, middle = logs[-1] - logs[0], len(logs) // 2
    halves = logs[middle] - logs[0], logs[-1] - logs[middle]
    rate = math.exp(total / (present[-1] - present[0]))
    if total > math.log(GROWTH) and min(halves) > total / 4 and halves[1] > math.log(5):
        return "exploding", rate, math.exp(min(total, 700))
    if total < math.log(DECAY) and max(halves) < total / 5:
        return "vanishing", rate, math.exp(total)
    return None


def _warning(site: Site, kind: str, cause: str, fix: str, leaves: Sequence[str], **details: Any) -> Finding:
    title = f"{kind.capitalize()} gradient for {listed(leaves)}"
    fields = {"severity": "warning", "phase": "backward", "leaves": list(leaves), "title": title, "details": details}
    return finding_at(site, kind, cause, fix, **fields)


def _rate(kind: str, rate: float) -> str:
    digits = 2 if abs(rate - 1) > 0.05 else 5
    return f"{'grows' if kind == 'exploding' else 'shrinks to'} {rate:.{digits}g}×"


def _feeding(flow: Flow, leaves: Leaves, slots: Sequence[int]) -> list[str]:
    before = flow.graph.upstream(slots, flow.graph.smooth)
    return [name for name, slot in zip(leaves.names, flow.leaves) if slot in before]


def _guilty(flow: Flow, path: Sequence[Node], slots: Sequence[int], kind: str) -> Site | None:
    """The operation, over all the times that a path runs it, that gains or loses the most."""
    gains: dict[Any, float] = defaultdict(float)
    sites, before = {}, None
    for node, slot in zip(path, slots):
        after = flow.gradient(slot)
        if not after or not math.isfinite(after):
            continue
        if before and node.site.frames and node.name not in MOVES:
            gains[node.site.frames[0]] += math.log(before / after)
            sites[node.site.frames[0]] = node.site
        before = after
    return sites[(max if kind == "exploding" else min)(gains, key=gains.__getitem__)] if gains else None


def _longest_path(
    flow: Flow, start: Sequence[int], end: int, scope: tuple[int, ...] = ()
) -> tuple[list[Node], list[int]]:
    """The nodes, and their results, on the longest differentiable path from any slot of `start` to `end`."""
    best: dict[int, tuple[int, Node | None, int]] = {slot: (0, None, slot) for slot in start}
    used: set[int] = set()
    for node in flow.graph.nodes:
        reached = [slot for slot in node.ins if slot in best]
        if reached and flow.graph.smooth(node) and node.site.path[: len(scope)] == scope:
            before = max(reached, key=lambda slot: best[slot][0])
            used.update(reached)
            for slot in set(node.outs) - used - set(start):  # a value that was already read is a loop's feedback
                if best.get(slot, (-1,))[0] <= best[before][0]:
                    best[slot] = (best[before][0] + 1, node, before)
    nodes, slots = [], []
    while end in best and (node := best[end][1]):
        nodes.append(node)
        slots.append(end)
        end = best[end][2]
    return nodes[::-1], slots[::-1]


def _loops(flow: Flow, leaves: Leaves) -> tuple[list[Finding], list[Chart]]:
    loops: dict[Any, list[int]] = defaultdict(list)
    for slot in flow.series:
        loops[flow.carried[slot].path].append(slot)
    findings, charts = [], []
    for slots in loops.values():
        site, graph = flow.carried[slots[0]], flow.graph
        series = [flow.series[slot] for slot in slots]
        norms = np.hypot.reduce([s.norm for s in series], axis=0)
        length = site.eqn.params["length"]
        stride = math.ceil(length / len(norms))
        norms = norms[: math.ceil(length / stride)]
        place = site.frames[0].place if site.frames else "an unknown line"
        if len(norms) >= MIN_STAGES:
            x = list(range(0, length, stride))
            charts.append(
                Chart(f"Gradient in the scan at {place}", "iteration", "gradient norm", x, [number(y) for y in norms])
            )
        found = trend(norms if site.eqn.params["reverse"] else norms[::-1])
        if not found:
            continue
        kind, rate, total = found
        entering = [node for node in graph.nodes if node.link and node.site.path == site.path]
        starts = [node.ins[0] for node in entering if node.ins[0] < node.outs[0] and node.ins[0] not in flow.carried]
        if kind == "vanishing":
            # Forgetting a fixed start is what a converging iteration is for. Inputs or parameters are another matter.
            sequence = any(is_inexact(graph.avals[s]) and graph.avals[s].shape[:1] == (length,) for s in starts)
            if not sequence and flow.moving.isdisjoint(starts):
                continue
        rate **= 1 / stride
        carries = [node.outs[0] for node in entering if node.ins[0] in slots and len(graph.producers[node.outs[0]]) > 1]
        path, results = _longest_path(flow, carries, slots[0], site.path)
        inner = _guilty(flow, [*path[-1:], *path], [*results[-1:], *results], kind) if path else None
        cause = f"The gradient {_rate(kind, rate)} a step in the scan at {place}: "
        cause += f"{show(total, 3)}× over its {length} steps."
        affected = _feeding(flow, leaves, slots)
        finding = _warning(inner or site, kind, cause, _FIXES[kind], affected, rate=rate, total=number(total))
        findings.append(finding)
    return findings, charts


def _layers(flow: Flow, leaves: Leaves) -> tuple[list[Finding], list[Chart]]:
    path, slots = _longest_path(flow, flow.leaves, flow.graph.outputs[0])
    outside = lambda node: not node.link and not any(s.name == "scan" for s in node.site.lineage)
    kinds = ["product" if n.name in PRODUCTS else (tuple(n.site.frames[:1]), n.name) for n in path]
    counts = Counter(k for k, node in zip(kinds, path) if outside(node) and node.name not in MOVES and node.site.frames)
    if not counts:
        return [], []
    marker = "product" if counts["product"] >= MIN_STAGES else counts.most_common(1)[0][0]
    marks = [i for i, kind in enumerate(kinds) if kind == marker and outside(path[i])]
    norms = [flow.gradient(slots[i]) or 0.0 for i in marks]
    if len(marks) < MIN_STAGES:
        return [], []
    charts = [
        Chart(
            "Gradient by layer",
            "matrix product" if marker == "product" else "layer",
            "gradient norm",
            list(range(len(marks))),
            [number(n) for n in norms],
        )
    ]
    found = trend(norms[::-1])
    stretch = slice(marks[0], marks[-1] + 1)
    site = found and _guilty(flow, path[stretch], slots[stretch], found[0])
    if not found or not site:
        return [], charts
    kind, rate, total = found
    cause = f"The gradient {_rate(kind, rate)} a layer, mostly in {site.operation}: "
    cause += f"{show(total, 3)}× over {len(marks)} layers."
    early = _feeding(flow, leaves, [slots[marks[len(marks) // 2]]])
    return [_warning(site, kind, cause, _FIXES[kind], early, rate=rate, total=number(total))], charts


def _saturated(flow: Flow, leaves: Leaves, gradient: Any) -> list[Finding]:
    for node in flow.nodes.values():
        if function_of(node.site) in ("logistic", "tanh", "erf") and node.ins[0] in flow.moving:
            before, after = gradient(node.ins[0]), flow.gradient(node.outs[0])
            least, most = flow.extent(node.ins[0]) or (0, 0)
            if before and after and before < SATURATED_SLOPE * after and max(-least, most) > 3:
                given = show(most) if least == most else f"{show(least)} to {show(most)}"
                cause = (
                    f"{subject_of(node.site)} is saturated: it got {given}, and its slope is {show(before / after, 3)}."
                )
                fix = "Rescale or standardise its input, or start the weights smaller."
                return [
                    _warning(node.site, "vanishing", cause, fix, _feeding(flow, leaves, node.ins), slope=before / after)
                ]
    return []


def _large(flow: Flow, leaves: Leaves) -> list[Finding]:
    """A gradient is large if it is so both by itself and for a change in proportion to the parameter."""
    effects = [norm * min(size, 1.0) for norm, size in zip(leaves.norms, leaves.sizes)]
    if max(effects, default=0) <= LARGE:
        return []
    i = int(np.argmax(effects))
    path, slots = _longest_path(flow, [flow.leaves[i]], flow.graph.outputs[0])
    norms = [leaves.norms[i], *(flow.gradient(slot) for slot in slots)]
    steps = [(before / after, node.site) for node, before, after in zip(path, norms, norms[1:]) if before and after]
    if not steps:
        return []
    gain, site = max(steps, key=lambda step: step[0])
    cause = (
        f"The gradient of {leaves.names[i]} has norm {show(leaves.norms[i], 3)}, for entries of about "
        f"{show(leaves.sizes[i], 3)}. {subject_of(site)} multiplies it by {show(gain, 3)}."
    )
    fix = "Rescale this operation's input or the loss, work with logarithms, or bound it with gg.clip_gradient."
    names = [name for name, effect in zip(leaves.names, effects) if effect > LARGE]
    return [_warning(site, "exploding", cause, fix, names, norm=number(leaves.norms[i]), gain=number(gain))]


def _half_precision(flow: Flow, leaves: Leaves, as_float16: bool) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for node in reversed(flow.nodes.values()):
        slot = node.outs[0]
        back, (least, most) = flow.back.get(slot), flow.extent(slot) or (0, 0)
        is_half = flow.graph.avals[slot].dtype == jnp.float16
        if back is None or not back.nonzero or not (as_float16 or is_half):
            continue
        typical = back.norm / math.sqrt(back.nonzero / back.runs)
        if back.below_half > back.nonzero / 2 or (is_half and typical < 2.0**-20):
            kind, fix = "vanishing", "Scale the loss up, and the gradient down again afterwards, or use bfloat16."
            cause = (
                f"The gradient here has entries of about {show(typical, 2)}, and float16 rounds all below 3e-08 to 0."
            )
        elif back.above_half or 65504 < max(-least, most) < math.inf:
            kind, fix = "exploding", "Rescale, keep this operation in float32, or use bfloat16."
            cause = f"The {'gradient' if back.above_half else 'value'} here passes 65504, the largest float16."
        else:
            continue
        if kind not in findings:
            findings[kind] = _warning(node.site, kind, cause, fix, _feeding(flow, leaves, [slot]), reason="float16")
    return list(findings.values())


def scale_findings(flow: Flow, leaves: Leaves, as_float16: bool) -> tuple[list[Finding], list[Chart]]:
    own = dict(zip(flow.leaves, leaves.norms))
    (in_loops, loop_charts), (in_layers, layer_charts) = _loops(flow, leaves), _layers(flow, leaves)
    findings = [*in_loops, *in_layers]
    kinds = {finding.kind for finding in findings}
    if "vanishing" not in kinds:
        findings += _saturated(flow, leaves, lambda slot: own.get(slot) or flow.gradient(slot))
    if "exploding" not in kinds:
        findings += _large(flow, leaves)
    return findings + _half_precision(flow, leaves, as_float16), [*layer_charts, *loop_charts[:6]]
