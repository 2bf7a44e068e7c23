"""Detectors for information that goes where it shouldn't: between examples, or from the future."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._calls.call import Call
from .._jax.arrays import is_array, is_inexact
from .._jaxpr.flat import lower
from .._jaxpr.graph import Graph, Node
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.local import quiet_rule
from .._jaxpr.sites import CONTROL
from .._replay.runner import is_quick_to_compile
from .._replay.tape import Plan, Tape
from .._report import Finding, show
from .findings import objection
from .setup import Setup

# Float32 rounds to about 1e-7, and a model adds up many such errors. A change below this share of the largest value is
# taken for rounding.
ROUNDING = 1e-5
# Compiling takes longer as a program grows, and these tapes run only once. From this size on they aren't fused.


def _model_function(setup: Setup) -> Callable[..., Any]:
    return (
        setup.evaluate
        or setup.logits
        or setup.skip("needs evaluate= or logits=, a function with an output for each example")
    )


def _gap(a: Any, b: Any, part: tuple[slice, ...]) -> float:
    """The largest change within `part`, or 0 if rounding can explain it."""
    a, b = (np.nan_to_num(np.asarray(x).astype(np.complex128)[part]) for x in (a, b))
    gap = float(np.max(np.abs(a - b), initial=0))
    return gap if gap > ROUNDING * np.max(np.abs(a), initial=0) else 0.0


def _changed(batch: Any, lead: tuple[int, ...], part: tuple[slice, ...]) -> Any:
    """The batch with `part` of it replaced by other values from the same arrays, which are therefore valid ones."""

    def change(x: Any) -> Any:
        if not is_array(x) or jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key) or x.ndim < len(lead):
            return x
        if x.shape[0] != lead[0] or (len(lead) > 1 and x.shape[1] - lead[1] not in (0, 1)):
            return x
        changed = np.array(x)
        changed[part] = np.roll(changed, 1, axis=tuple(range(len(lead))))[part]
        return jax.numpy.asarray(changed)

    return jax.tree.map(change, batch)


def _leak(setup: Setup, fun: Callable[..., Any], lead: tuple[int, ...], moved: Any, kept: Any) -> tuple[float, Any]:
    """How much the outputs in `kept` move when the inputs in `moved` change, and the changed batch."""
    batch = _changed(setup.batch, lead, moved)
    outputs = [
        [x for x in jax.tree.leaves(setup._compiled(fun, batch=b)) if np.shape(x)[: len(lead)] == lead]
        for b in (None, batch)
    ]
    if not outputs[0]:
        setup.skip(f"the model gives no output whose shape starts with {lead}")
    return max(_gap(a, b, kept) for a, b in zip(*outputs)), batch


def _tapes(setup: Setup, fun: Callable[..., Any], batch: Any) -> tuple[list[Node], Tape, Tape]:
    plain, other = Call(fun, setup._arguments(fun), {}), Call(fun, setup._arguments(fun, batch=batch), {})
    traced = plain.trace_anyhow()
    jaxpr, consts = lower(Interpreter(traced.jaxpr, quiet_rule), traced.values)
    graph = Graph(jaxpr, CONTROL)
    plan = Plan(graph, graph.outputs, fused=is_quick_to_compile(len(graph.nodes), cost_of_each=2))
    fixed = [*consts, *traced.values[: traced.closed]]
    nodes = [node for segment in plan.segments for node in segment if is_inexact(graph.avals[node.outs[0]])]
    return nodes, Tape(plan, [*fixed, *plain.arrays]), Tape(plan, [*fixed, *other.arrays])


def _first_leak(nodes: list[Node], a: Tape, b: Tape, lead: tuple[int, ...], kept: Any) -> Node | None:
    """The first value that is laid out like the output, and has changed where it shouldn't."""
    shape = lambda node: a.graph.avals[node.outs[0]].shape
    # In a square of scores the leading axes may be the other way round, and unmasked entries do no harm yet.
    laid_out = (
        node
        for node in nodes
        if shape(node)[: len(lead)] == lead and (len(lead) == 1 or lead[1] not in shape(node)[2:])
    )
    return next((node for node in laid_out if _gap(a.array(node.outs[0]), b.array(node.outs[0]), kept)), None)


def batch_independence(setup: Setup) -> Finding | None:
    fun, size = _model_function(setup), setup._batch_size
    if size is None or size < 2:
        setup.skip("needs a batch of at least 2 examples")
    for moved, kept in ((np.s_[:1], np.s_[1:]), (np.s_[-1:], np.s_[:-1])):
        gap, batch = _leak(setup, fun, (size,), (moved,), (kept,))
        if not gap:
            continue
        nodes, a, b = _tapes(setup, fun, batch)
        shared = (
            n.outs[0] for n in nodes if n.name in ("sqrt", "rsqrt") and a.graph.avals[n.outs[0]].shape[:1] != (size,)
        )
        normalised = any(_gap(a.array(slot), b.array(slot), ()) for slot in shared)
        if normalised and setup.evaluate is None:
            setup.skip("the model normalises over the batch, as batch normalisation does in training; pass evaluate=")
        node = _first_leak(nodes, a, b, (size,), (kept,))
        cause = (
            f"Changing one example changed the output for others by up to {show(gap, 3)}."
            + " They are first affected here." * bool(node)
        )
        fix = (
            "Evaluate with running statistics."
            if normalised
            else "Check the axes of the reductions, reshapes and transposes."
        )
        return objection(node and node.site, cause, fix, title="Examples in a batch influence each other")
    return None


def causality(setup: Setup) -> Finding | None:
    if not setup.causal:
        setup.skip("only with causal=True")
    fun = _model_function(setup)
    shapes = [np.shape(x) for x in jax.tree.leaves(setup._compiled(fun)) if np.ndim(x) >= 2]
    if not shapes or shapes[0][1] < 2:
        setup.skip("needs outputs of shape (batch, time, ...)")
    lead = shapes[0][:2]
    for time in dict.fromkeys((lead[1] // 2, lead[1] - 1, 1)):
        gap, batch = _leak(setup, fun, lead, np.s_[:, time:], np.s_[:, :time])
        if gap:
            node = _first_leak(*_tapes(setup, fun, batch), lead, np.s_[:, :time])
            cause = f"Changing the inputs from position {time} on changed earlier outputs by up to {show(gap, 3)}."
            cause += " They are first affected here." * bool(node)
            fix = "Check the attention mask, the padding of convolutions, and any normalisation over time."
            return objection(node and node.site, cause, fix, title="The model sees the future")
    return None
