"""The "strong zero": in a derivative's products and quotients, 0 times inf or NaN is 0.

Only products that carry a tangent or a cotangent are changed, and only entries that would have been NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from .. import _ops
from .._float64.primitive import run_in_float64
from .._float64.widen import FLOAT64_CALL
from .._jax.arrays import is_inexact
from .._jaxpr.flat import lower, present, pull_back, substituted, with_gaps
from .._jaxpr.graph import Graph
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.rewrite.local import quiet_rule
from .._jaxpr.sites import Site

StrongDerivative = Callable[..., list[Any]]


def strong_zeros(jaxpr: core.Jaxpr, is_linear: Callable[[Site], bool]) -> Interpreter:
    """A derivative program, with strong zeros at the sites that carry tangents or cotangents."""

    def choose(site: Site) -> Rule | None:
        if site.name == FLOAT64_CALL and is_linear(site):
            return _in_float64(strong_zeros(site.eqn.params["jaxpr"], lambda inner: inner.transposed))
        replacement = _ops.of_primitive(site.name).strong_zero
        if replacement and all(is_inexact(var.aval) for var in site.eqn.invars) and is_linear(site):
            return _ops.as_rule(replacement)
        return quiet_rule(site)

    return Interpreter(jaxpr, choose)


def repair_rule(site: Site) -> Rule | None:
    """For primitives whose slope is undefined, not infinite, at their singular points. No zero can cancel that."""
    if site.name == FLOAT64_CALL:
        return _in_float64(Interpreter(site.eqn.params["jaxpr"], repair_rule, sealed=True))
    replacement = _ops.of_primitive(site.name).repair
    return _ops.as_rule(replacement) if replacement else None


def _in_float64(changed: Interpreter) -> Rule | None:
    """For a call of `in_float64`, which no interpreter opens: the same call of a changed program."""
    if not changed.sites:
        return None
    return lambda interpreter, site, operands: run_in_float64(changed, *operands)


def _with_strong_zeros(
    derivative: Callable[..., list[Any]], inputs: Sequence[Any], linear: Sequence[Any]
) -> StrongDerivative:
    jaxpr, consts = lower(derivative, [*inputs, *linear])
    graph = Graph(jaxpr)
    carrying = graph.downstream(graph.inputs[len(graph.inputs) - len(linear) :])
    paths = {node.site.path for node in graph.nodes if not carrying.isdisjoint(node.ins)}
    return functools.partial(strong_zeros(jaxpr, lambda site: site.path in paths), *consts)


def strong_vjp(jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], cts: Sequence[Any]) -> StrongDerivative:
    """A function of a program's inputs and of those of its outputs' cotangents that aren't None.

    It gives the outputs that have a cotangent, and then the cotangents of the inputs `wrt`.
    """

    def vjp(*args: Any) -> list[Any]:
        fun = Interpreter(jaxpr, repair_rule, sealed=True)
        outs, pulled = pull_back(fun, args[: len(inputs)], wrt, with_gaps(cts, args[len(inputs) :]))
        floats = [out for out, var in zip(outs, jaxpr.outvars) if is_inexact(var.aval)]
        return [*(out for out, ct in zip(floats, cts) if ct is not None), *pulled]

    return _with_strong_zeros(vjp, inputs, present(cts))


def strong_jvp(
    jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], tangents: Sequence[Any]
) -> StrongDerivative:
    """A function of a program's inputs and of the tangents of the inputs `wrt`.

    It gives the floating-point outputs, and then their tangents.
    """

    def jvp(*args: Any) -> list[Any]:
        values = args[: len(inputs)]

        def floats(chosen: list[Any]) -> list[Any]:
            outs = Interpreter(jaxpr, repair_rule, sealed=True)(*substituted(values, wrt, chosen))
            return [out for out, var in zip(outs, jaxpr.outvars) if is_inexact(var.aval)]

        outs, pushed = jax.jvp(floats, ([values[i] for i in wrt],), (list(args[len(inputs) :]),))
        return [*outs, *pushed]

    return _with_strong_zeros(jvp, inputs, tangents)
