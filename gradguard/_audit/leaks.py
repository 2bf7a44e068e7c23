"""Detectors for information that leaks between the examples of a batch, or from later positions to earlier ones.

Both change one part of the batch, and look at the outputs for the rest, which should stay as they are. Here `leading`
is the shape that inputs and outputs start with: (batch,) or (batch, time). A part is a slice of those axes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._diagnose.places import place_of
from .._jax.arrays import is_array, is_inexact, is_key
from .._jaxpr.flat import lower
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import CONTROL
from .._replay.runner import is_quick_to_compile
from .._replay.tape import Plan, Tape
from .._report.evidence.audit import LeakBetweenExamples, LeakFromFuture
from .._report.evidence.place import Place
from .cached_setup import CachedSetup

# Float32 rounds to about 1e-7, and a model adds up many such errors. A change below this share of the largest value is
# taken for rounding.
ROUNDING = 1e-5

_Part = tuple[slice, ...]


def _model_function(setup: CachedSetup) -> Callable[..., Any]:
    fun = setup.evaluate or setup.logits
    return fun or setup.skip("needs evaluate= or logits=, a function with an output for each example")


def _largest_change(a: Any, b: Any, part: _Part) -> float:
    """The largest difference within `part`, or 0 if rounding can explain it."""
    a, b = (np.nan_to_num(np.asarray(x).astype(np.complex128)[part]) for x in (a, b))
    change = float(np.max(np.abs(a - b), initial=0))
    return change if change > ROUNDING * np.max(np.abs(a), initial=0) else 0.0


def _changed_batch(batch: Any, leading: tuple[int, ...], part: _Part) -> Any:
    """The batch with `part` replaced by neighbouring values. Unlike noise, those are valid tokens, masks or labels."""

    def change(x: Any) -> Any:
        if not is_array(x) or is_key(x) or x.ndim < len(leading) or x.shape[0] != leading[0]:
            return x
        # A sequence of tokens may be longer than the outputs by one, since it also holds the last target.
        if len(leading) > 1 and x.shape[1] - leading[1] not in (0, 1):
            return x
        changed = np.array(x)
        changed[part] = np.roll(changed, 1, axis=tuple(range(len(leading))))[part]
        return jnp.asarray(changed)

    return jax.tree.map(change, batch)


def _change_of_outputs(setup: CachedSetup, batch: Any, leading: tuple[int, ...], part: _Part) -> float:
    """How far `part` of the outputs on `batch` is from that on the audit's own batch."""

    def outputs(batch: Any) -> list[Any]:
        leaves = jax.tree.leaves(setup.call_jitted(_model_function(setup), batch=batch))
        return [x for x in leaves if np.shape(x)[: len(leading)] == leading]

    before, after = outputs(setup.batch), outputs(batch)
    if not before:
        setup.skip(f"the model gives no output whose shape starts with {leading}")
    return max(_largest_change(a, b, part) for a, b in zip(before, after))


class _TwoBatches:
    """Every value inside the model, on the audit's batch and on a changed one."""

    def __init__(self, setup: CachedSetup, batch: Any) -> None:
        fun = _model_function(setup)
        calls = setup.call_to_trace(fun), setup.call_to_trace(fun, batch)
        traced = calls[0].trace_anyhow()
        jaxpr, consts = lower(Interpreter(traced.jaxpr, quiet_rule), traced.values)
        graph = Graph(jaxpr, CONTROL)
        # Each tape runs only once, so the size limit for compiling the program whole is half the usual one.
        plan = Plan(graph, graph.outputs, fused=is_quick_to_compile(len(graph.nodes), cost_of_each=2))
        self._tapes = [Tape(plan, [*consts, *traced.values[: traced.closed], *call.arrays]) for call in calls]
        results = [(node, graph.avals[node.outs[0]]) for segment in plan.segments for node in segment]
        self._results = [(node, aval.shape) for node, aval in results if is_inexact(aval)]

    def _differs(self, slot: int, part: _Part = ()) -> bool:
        before, after = self._tapes
        return _largest_change(before.array(slot), after.array(slot), part) > 0

    def normalises_over_batch(self, size: int) -> bool:
        """Whether a square root that has no batch axis has changed, as the deviation in a batch norm does."""
        roots = [node for node, shape in self._results if node.name in ("sqrt", "rsqrt") and shape[:1] != (size,)]
        return any(self._differs(node.outs[0]) for node in roots)

    def first_leak(self, leading: tuple[int, ...], part: _Part) -> Place | None:
        """The first operation whose result has the outputs' leading axes, and has changed within `part`."""
        for node, shape in self._results:
            # Attention scores have two time axes in either order, and do no harm before they are masked.
            has_second_time_axis = len(leading) > 1 and leading[1] in shape[2:]
            if shape[: len(leading)] == leading and not has_second_time_axis and self._differs(node.outs[0], part):
                return place_of(node.site)
        return None


def batch_independence(setup: CachedSetup) -> LeakBetweenExamples | None:
    _model_function(setup)  # if there is none, that is the reason to give for skipping
    leading = (setup.batch_size,)
    for changed, others in (np.s_[:1,], np.s_[1:,]), (np.s_[-1:,], np.s_[:-1,]):
        batch = _changed_batch(setup.batch, leading, changed)
        if change := _change_of_outputs(setup, batch, leading, others):
            values = _TwoBatches(setup, batch)
            normalises = values.normalises_over_batch(setup.batch_size)
            if normalises and setup.evaluate is None:
                setup.skip(
                    "the model normalises over the batch, as batch normalisation does in training; pass evaluate="
                )
            return LeakBetweenExamples(values.first_leak(leading, others), change, normalises)
    return None


def causality(setup: CachedSetup) -> LeakFromFuture | None:
    if not setup.causal:
        setup.skip("only with causal=True")
    shapes = [np.shape(x) for x in jax.tree.leaves(setup.call_jitted(_model_function(setup))) if np.ndim(x) >= 2]
    if not shapes or shapes[0][1] < 2:
        setup.skip("needs outputs of shape (batch, time, ...)")
    leading = shapes[0][:2]
    for time in dict.fromkeys((leading[1] // 2, leading[1] - 1, 1)):
        batch, past = _changed_batch(setup.batch, leading, np.s_[:, time:]), np.s_[:, :time]
        if change := _change_of_outputs(setup, batch, leading, past):
            return LeakFromFuture(_TwoBatches(setup, batch).first_leak(leading, past), change, time)
    return None
