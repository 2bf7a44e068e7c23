"""State and randomness that JAX doesn't see: in Python while it traces, and in callbacks while it runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._calls.call import TracedCall
from ..._calls.leaks import leaving_no_tracer
from ..._diagnose.places import place_of
from ..._jax.fresh_traces import tracing_afresh
from ..._jaxpr.graph import Graph, Node
from ..._jaxpr.interpreter import Choose, Interpreter
from ..._jaxpr.rewrite.side_effects import quiet_rule
from ..._jaxpr.sites import CUSTOM, REMAT, Site
from ..._report.evidence.itself import TracesDiffer
from ..._report.evidence.place import Place
from ..summary import gap, summarize
from .baseline import IMPURE, Baseline, NotCompared, forward_function
from .search import guilty_lines, has_site

_Trace = tuple[core.Jaxpr, Sequence[Any]]  # a program, and the constants that are its first inputs


def traced_afresh(baseline: Baseline) -> TracedCall:
    """The call, traced once more as `jit` would trace it the first time, with every argument abstract."""
    call = baseline.subject.traced.call
    assert call is not None
    try:
        with jax.set_mesh(baseline.mesh), tracing_afresh(), leaving_no_tracer([call.fun, call.given, *call.leaves]):
            return call.trace()
    except Exception as error:
        raise NotCompared.because_of("it can't be traced with abstract arguments", error) from error


def changed_trace(baseline: Baseline) -> TracesDiffer | None:
    """Whether the Python code gives another program when it runs again, and that program other results."""
    first, second = baseline.subject.traced, traced_afresh(baseline)
    has_changed, site = _first_change(*((t.jaxpr, t.values[: t.closed]) for t in (first, second)))
    if not has_changed and not (baseline.wrt and has_site(first.jaxpr, CUSTOM)):
        return None
    if _output_shapes(first) != _output_shapes(second):
        raise NotCompared("its results have other shapes each time that it is traced")
    again = baseline.jit(forward_function(dataclasses.replace(baseline.subject, traced=second)))
    # The Python code of a custom derivative runs only when the function is differentiated.
    if in_derivative := not has_changed:
        has_changed, site = _first_change(*((j.jaxpr, j.constants) for j in (baseline.jitted, again)))
    if not has_changed or not (mismatch := baseline.unrepeatable(baseline.results, again.run())):
        return None
    in_checkpoint = site is not None and any(outer.name in REMAT for outer in site.lineage)
    return TracesDiffer(mismatch, site and place_of(site), in_checkpoint, in_derivative)


def _output_shapes(traced: TracedCall) -> list[Any]:
    return [getattr(var.aval, "shape", None) for var in traced.jaxpr.outvars]


def _first_change(first: _Trace, second: _Trace) -> tuple[bool, Site | None]:
    """Whether two traces differ, and the first equation that does. There is none if only an output is another."""
    graphs = Graph(first[0]), Graph(second[0])
    known = [graph.constants | dict(zip(graph.inputs, closed)) for graph, (_, closed) in zip(graphs, (first, second))]

    def are_equal(slot: int, other: int) -> bool:
        a, b = known[0].get(slot), known[1].get(other)
        if a is None or b is None:
            return a is b and slot == other
        return a is b or (jnp.shape(a) == jnp.shape(b) and not gap(summarize(a), summarize(b)))

    for a, b in zip(graphs[0].nodes, graphs[1].nodes):
        if not quiet_rule(a.site) and (_form(a) != _form(b) or not all(map(are_equal, a.ins, b.ins))):
            return True, a.site
    return not all(map(are_equal, graphs[0].outputs, graphs[1].outputs)), None


def _form(node: Node) -> Any:
    """An operation's name and its numeric parameters. The others, such as functions, are new objects in each trace."""
    is_numeric = lambda value: all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(value))
    params = {name: value for name, value in node.site.eqn.params.items() if is_numeric(value)}
    return node.name, len(node.ins), params


def impure_lines(baseline: Baseline) -> list[Place]:
    """The callbacks because of which two runs differ: with a constant in their place, the runs are equal."""
    jitted = baseline.jitted
    if has_site(jitted.jaxpr, {"while"}):  # with those constants, it might never end
        return []

    def ones(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        return [jnp.ones_like(x) for x in interpreter.default(site, args)]

    def removes(choose: Choose) -> bool:
        changed = jitted.changed(choose)
        return not baseline.unrepeatable(changed.run(), changed.run())

    return guilty_lines(jitted.jaxpr, lambda site: site.name in IMPURE, ones, removes)
