"""Findings for leaves whose gradient is all zero: the place where the flow is cut, and why."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from .._program import compat
from .._program.graph import Node, is_inexact
from .._program.sites import CUSTOM, MOVES, PRODUCTS, STEPS, Site, all_sites, bodies
from .._report import Finding, show
from .flow import Flow, function_of
from .reach import reacher
from .words import finding_at, listed, subject_of

_STRAIGHT_THROUGH = "a straight-through estimator: x + jax.lax.stop_gradient(hard - x)"

# What is said of the operation, the fix, and whether it holds for every input. The likelier culprits come first.
REASONS: dict[str, tuple[str, str, bool]] = {
    "dead_relu": (
        "passes no gradient back: its input is not positive wherever one arrives{range}",
        "Lower the learning rate, reset the biases or normalise the input, or use jax.nn.leaky_relu or gelu.",
        False,
    ),
    "single": (
        "runs over an axis of size 1, so its result is constant",
        "Check the axis. For a single score, use jax.nn.sigmoid.",
        True,
    ),
    "saturation": (
        "is saturated: its input{range} is so far out that its slope rounds to 0",
        "Rescale or standardise its input, or start the weights smaller.",
        False,
    ),
    "clip": (
        "holds every entry at its bound{range}, where its slope is 0",
        f"Widen the bounds, squash with jnp.tanh or jax.nn.softplus, or use {_STRAIGHT_THROUGH}.",
        False,
    ),
    "underflow": (
        "makes the gradient so small that it rounds to 0{range}",
        "Rescale its operands or the loss, work with logarithms, or use a wider dtype.",
        False,
    ),
    "zero_init": (
        "multiplies by parameters that are all zero and get no gradient either",
        "Start one of the two factors at random values.",
        False,
    ),
    "mask": (
        "drops every entry that depends on them: its mask or other factor is zero there",
        "Check how that mask or factor is built, and skip batches in which it is empty.",
        False,
    ),
    "dropped": (
        "leaves out or overwrites every entry that depends on them",
        "Check what it selects, or name these leaves in frozen=.",
        False,
    ),
    "branch": ("never takes the branch that uses them", "Check the condition, or blend the branches smoothly.", False),
    "rule": ("has a custom derivative that returns 0", "Check the rule, with gg.explain(fun, verify=True).", False),
    "stop_gradient": (
        "cuts the only path to the loss",
        "Remove it, or name these leaves in frozen= if they are meant to stay fixed.",
        True,
    ),
    "rounding": ("is a step function, with slope 0 everywhere", f"Use {_STRAIGHT_THROUGH}.", True),
    "argmax": (
        "gives an index, which has no slope",
        "Weight the result by the softmax probabilities, or use a softmax with a temperature.",
        True,
    ),
    "integer_cast": (
        "gives integers, which have no slope",
        f"Stay in floating point, or use {_STRAIGHT_THROUGH}.",
        True,
    ),
    "comparison": (
        "gives true or false, which has no slope",
        "Use a soft threshold such as jax.nn.sigmoid((a - b) / width), or a surrogate gradient.",
        True,
    ),
    "unused": ("", "Use them or remove them, or name them in frozen=.", True),
    "flat": ("has slope 0 here and nearby{range}", "Start from other values, or use a smooth replacement.", False),
}
_RANK = list(REASONS)
_SATURATING = frozenset("""tanh logistic erf erfc atan softplus logaddexp log_sigmoid expm1""".split())
_INDEXING = frozenset(
    """dynamic_slice dynamic_update_slice gather reduce_max reduce_min scatter slice split unstack""".split()
)
_JOINING = frozenset("""concatenate dynamic_update_slice pad scatter scatter-add stack""".split())
_SCALING = PRODUCTS | {"mul", "div"}


class Cut(NamedTuple):
    """`reason` is a key of `REASONS`, or "harmless"."""

    reason: str
    site: Site | None = None
    operand: int | None = None


def _structural(flow: Flow, node: Node) -> str | None:
    if node.link or flow.graph.smooth(node):
        return None
    if node.name == "stop_gradient" or node.name in STEPS:
        return "stop_gradient" if node.name == "stop_gradient" else "rounding"
    if node.name in ("argmax", "argmin", "sort", "top_k"):
        return "argmax"
    return "comparison" if flow.graph.avals[node.outs[0]].dtype == bool else "integer_cast"


def _is_zero(flow: Flow, slot: int) -> bool:
    return flow.extent(slot) == (0, 0)


def _rectifier(flow: Flow, node: Node) -> bool:
    if function_of(node.site) in ("relu", "relu6"):
        return True
    if node.name == "select_n" and len(node.ins) == 3:  # where(x > 0, x, 0)
        test = flow.graph.origin(node.ins[0], MOVES)
        kept = [s for s in node.ins[1:] if s in flow.moving]
        on_kept = test is not None and test.name in ("gt", "ge", "lt", "le") and len(kept) == 1 and kept[0] in test.ins
        return on_kept and all(_is_zero(flow, s) for s in (*node.ins[1:], *test.ins) if s != kept[0])  # pyright: ignore[reportOptionalMemberAccess]
    return (
        node.name == "max"
        and "clip" not in node.site.calls
        and any(_is_zero(flow, s) and s not in flow.moving for s in node.ins)
    )


def _zero_factor(flow: Flow, node: Node, slot: int, learning: set[int]) -> Cut:
    """Why a product passes nothing back: follow its zero factor up to where the zeros began."""
    all_zero = lambda maker: (
        not (_rectifier(flow, maker) or maker.name == "select_n")
        or all(_is_zero(flow, s) for s in maker.ins if s in flow.moving)
    )
    zeros, queue, starts = {slot}, [slot], []
    while queue:
        for maker in flow.graph.producers.get(queue.pop(), ()):
            before = (
                [s for s in maker.ins if _is_zero(flow, s) and is_inexact(flow.graph.avals[s])]
                if all_zero(maker)
                else []
            )
            queue += [s for s in before if s not in zeros]
            zeros.update(before)
            starts += [] if before else [maker]
    if not learning.isdisjoint(zeros):
        return Cut("harmless")  # it starts at zero and will move, as an adapter does
    for maker in starts:
        if _rectifier(flow, maker):
            return Cut("dead_relu", maker.site, next((s for s in maker.ins if s in flow.moving), maker.ins[0]))
        if maker.outs[0] in flow.moving and function_of(maker.site) in _SATURATING | {"exp"}:
            return Cut("underflow", maker.site, maker.ins[0])
        if maker.outs[0] in flow.moving and maker.name == "select_n":
            return Cut("mask", maker.site)
        if maker.outs[0] in flow.moving and maker.name in ("sub", "add"):
            return Cut("flat", node.site)
    return Cut("mask" if zeros.isdisjoint(flow.leaves) else "zero_init", node.site)


def _is_margin(flow: Flow, slot: int) -> bool:
    """Whether a value is a positive constant less or plus something, as in a hinge loss."""
    maker = flow.graph.origin(slot, MOVES)
    if maker is None or maker.name not in ("add", "sub"):
        return False
    return any(
        s in flow.graph.constants and (flow.extent(s) or (0,))[0] > 0 for s in maker.ins[: 1 + (maker.name == "add")]
    )


def _over_one_entry(flow: Flow, node: Node) -> bool:
    """Whether the softmax that a node is, or is part of, sums over a single entry."""
    inner = (site for body in bodies(node.site.eqn) for site in all_sites(body.jaxpr))
    beside = (other.site for other in flow.graph.nodes if other.site.frames == node.site.frames)
    sums: list[Any] = [site.eqn for site in (*inner, *beside) if site.name == "reduce_sum"]
    return bool(sums) and sums[0].invars[0].aval.size == sums[0].outvars[0].aval.size


def _dynamic(flow: Flow, node: Node, slot: int, learning: set[int], loss: float | None) -> Cut:
    """Why a node that gets a gradient passes none to its operand `slot`."""
    site, function = node.site, function_of(node.site)
    if _rectifier(flow, node):
        if loss == 0 and _is_margin(flow, slot):
            return Cut("harmless")
        most = (flow.extent(slot) or (0, 0))[1]
        capped = function == "relu6" and most >= 6
        return Cut("clip" if capped else "dead_relu", site, slot if capped or most <= 0 else None)
    in_softmax = function == "exp" and any(word in site.operation for word in ("softmax", "logsumexp"))
    softmax = in_softmax or function.endswith(("softmax", "logsumexp"))
    if "softmax" in site.operation + function and _over_one_entry(flow, node):
        return Cut("single", site)
    if function in _SATURATING or softmax:
        return Cut("harmless") if loss == 0 and softmax else Cut("saturation", site, slot)
    if function in ("max", "min", "clamp") or (function == "select_n" and "hard_" in site.operation):
        return Cut("clip", site, slot)
    if function == "select_n":
        return Cut("mask", site)
    if function in _INDEXING:
        return Cut("dropped", site)
    if function in ("exp", "exp2") or (
        function == "convert_element_type" and flow.graph.avals[slot].dtype.itemsize == 2
    ):
        return Cut("underflow", site, slot)
    if function in _SCALING:
        others = [other for other in node.ins if other != slot]
        if zero := [other for other in others if _is_zero(flow, other)]:
            return _zero_factor(flow, node, zero[0], learning)
        size = max(map(abs, flow.extent(others[0]) or (1,))) if others else 1
        size = 1 / size if function == "div" and slot == node.ins[0] else size
        if (flow.gradient(node.outs[0]) or 1) * size < 1e3 * float(jnp.finfo(flow.graph.avals[slot].dtype).tiny):
            return Cut("underflow", site)
    if site.name in CUSTOM and compat.custom_name(site.eqn).startswith("safe_") and not _is_zero(flow, slot):
        return Cut("clip", site, slot)
    return Cut("rule" if site.name == "custom_vjp_call" else "flat", site, slot)


def find_cut(flow: Flow, leaf: int, learning: set[int], loss: float | None) -> Cut:
    """Go forward from a leaf to where a gradient does arrive, by the paths with the fewest structural cuts."""
    graph, order = flow.graph, itertools.count()
    if leaf not in flow.used:
        dropped = [node for node in graph.search([leaf], True) if not node.link and node.site.frames]
        return Cut("unused", dropped[-1].site if dropped else None)
    heap: list[tuple[int, int, int, Cut | None]] = [(0, next(order), leaf, None)]
    seen: set[int] = set()
    found: list[Cut] = []
    level = 0
    while heap and not (found and heap[0][0] > level):
        level, _, slot, cut = heapq.heappop(heap)
        if slot in seen:
            continue
        seen.add(slot)
        if slot == graph.outputs[0] and cut:
            found.append(cut)
        for node in graph.consumers.get(slot, ()):
            reason = _structural(flow, node) if is_inexact(graph.avals[slot]) else None
            for out in filter(flow.used.__contains__, node.outs):
                if out in flow.span and flow.span[out][0] > flow.span[out][1]:
                    found.append(
                        cut or Cut("branch", next((s for s in node.site.lineage if s.name == "cond"), node.site))
                    )
                elif reason or (not node.link and is_inexact(graph.avals[slot]) and not is_inexact(graph.avals[out])):
                    heapq.heappush(heap, (level + 1, next(order), out, cut or Cut(reason or "argmax", node.site)))
                elif flow.gradient(out):
                    found.append(cut or _dynamic(flow, node, slot, learning, loss))
                else:
                    heapq.heappush(heap, (level, next(order), out, cut))
    return _likeliest(found)


def _likeliest(cuts: Sequence[Cut]) -> Cut:
    if any(cut.reason == "harmless" for cut in cuts):
        return Cut("harmless")
    return min(cuts, key=lambda cut: _RANK.index(cut.reason), default=Cut("flat"))


def _later_cut(flow: Flow, leaf: int, reached: set[int] | None, learning: set[int], loss: float | None) -> Cut:
    """The operation at which a change of a leaf ends. That is further on if it became one part of a larger array."""
    if reached is None:
        return Cut("flat")
    cuts, moves = [], lambda node: node.link or not reached.isdisjoint(node.outs)
    alive = flow.graph.downstream([leaf], moves)
    for node in flow.graph.search([leaf], True, moves):
        if moves(node) or flow.used.isdisjoint(node.outs) or node.name == "custom_vjp_call":
            continue
        slot = next(slot for slot in node.ins if slot in alive)
        if reason := _structural(flow, node):
            cuts.append(Cut(reason, node.site))
        elif node.name in _SCALING:
            parameters = flow.graph.upstream([s for s in node.ins if s != slot], lambda n: n.link or n.name in MOVES)
            cuts.append(Cut("mask", node.site) if learning.isdisjoint(parameters) else Cut("harmless"))
        else:
            cuts.append(_dynamic(flow, node, slot, learning, loss)._replace(operand=None))
    return _likeliest(cuts)


def _finding(flow: Flow, cut: Cut, leaves: list[str]) -> Finding:
    what, fix, always = REASONS[cut.reason]
    extent = None if cut.operand is None else flow.extent(cut.operand)
    shown = (
        ""
        if not extent
        else f" ({show(extent[0])})"
        if extent[0] == extent[1]
        else f" (from {show(extent[0])} to {show(extent[1])})"
    )
    if cut.reason == "unused":
        cause = "The loss never uses them" + (": what is computed from them ends here." if cut.site else ".")
    elif cut.site is None:
        cause = "Not located: no single operation cuts the flow."
    else:
        cause = f"{subject_of(cut.site)} {what.format(range=shown)}."
    cause += " This holds for every input." if always else " This holds for these inputs; others may differ."
    fields = {"phase": "backward", "leaves": leaves, "details": {"reason": cut.reason, "every_input": always}}
    return finding_at(cut.site, "zero", cause, fix, title=f"Zero gradient for {listed(leaves)}", **fields)


def zero_findings(
    flow: Flow,
    names: Sequence[str],
    zero: Sequence[int],
    learning: Sequence[int],
    loss: float | None,
    stays_flat: Callable[[int], bool],
) -> list[Finding]:
    """One finding for each cause. `zero` and `learning` are positions among the leaves, with and without a gradient.

    `stays_flat` says whether a leaf's gradient is still zero nearby; if not, it is only at a minimum.
    """
    groups: dict[object, tuple[Cut, list[str]]] = {}
    reached, learners = reacher(flow), {flow.leaves[j] for j in learning}
    for i in zero:
        cut = find_cut(flow, flow.leaves[i], learners, loss)
        if cut.reason in ("flat", "rule") and not stays_flat(i):
            continue
        if cut.reason in ("flat", "dropped"):
            later = _later_cut(flow, flow.leaves[i], reached(flow.leaves[i]), learners, loss)
            undecided = later == Cut("flat") and not (cut.site and cut.site.name in _JOINING)
            cut = cut if undecided or later.site is cut.site else later
        if cut.reason != "harmless":
            groups.setdefault((cut.reason, cut.site and cut.site.line), (cut, []))[1].append(names[i])
    return [_finding(flow, cut, leaves) for cut, leaves in sorted(groups.values(), key=lambda group: -len(group[1]))]
