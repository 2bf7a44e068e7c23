"""The "strong zero": in a derivative's products and quotients, 0 times inf or NaN is 0.

Only products that carry a tangent or a cotangent are changed, and only entries that would have been NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from .. import _ops
from .._program.calls import lower
from .._program.derivative import present, pull_back, substituted, with_gaps
from .._program.graph import Graph, is_inexact
from .._program.interpreter import Interpreter, Rule
from .._program.local import quiet_rule
from .._program.sites import Site


def strong_zeros(jaxpr: core.Jaxpr, is_linear: Callable[[Site], bool]) -> Interpreter:
    """A derivative program, with strong zeros at the sites that carry tangents or cotangents."""

    def choose(site: Site) -> Rule | None:
        replacement = _ops.of_primitive(site.name).strong_zero
        if replacement and all(is_inexact(var.aval) for var in site.eqn.invars) and is_linear(site):
            return _ops.as_rule(replacement)
        return quiet_rule(site)

    return Interpreter(jaxpr, choose)


def repair_rule(site: Site) -> Rule | None:
    """For primitives whose slope is undefined, not infinite, at their singular points. No zero can cancel that."""
    replacement = _ops.of_primitive(site.name).repair
    return _ops.as_rule(replacement) if replacement else None


def _repaired(derivative: Callable[..., Any], inputs: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
    jaxpr, consts = lower(derivative, [*inputs, *linear])
    graph = Graph(jaxpr)
    carrying = graph.downstream(graph.inputs[len(graph.inputs) - len(linear) :])
    paths = {node.site.path for node in graph.nodes if not carrying.isdisjoint(node.ins)}
    return strong_zeros(jaxpr, lambda site: site.path in paths)(*consts, *inputs, *linear)


def _restricted(jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    fun = Interpreter(jaxpr, repair_rule, sealed=True)
    return lambda xs: [
        out for out, var in zip(fun(*substituted(inputs, wrt, xs)), jaxpr.outvars) if is_inexact(var.aval)
    ]


def repaired_vjp(jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], cts: Sequence[Any]) -> list[Any]:
    """The cotangents of the inputs `wrt`, from those of the floating-point outputs, which may be None."""

    def vjp(*args: Any) -> list[Any]:
        fun = Interpreter(jaxpr, repair_rule, sealed=True)
        return pull_back(fun, args[: len(inputs)], wrt, with_gaps(cts, args[len(inputs) :]))[1]

    return _repaired(vjp, inputs, present(cts))


def repaired_jvp(jaxpr: core.Jaxpr, inputs: Sequence[Any], wrt: Sequence[int], tangents: Sequence[Any]) -> list[Any]:
    """The tangents of the floating-point outputs, from those of the inputs `wrt`."""

    def jvp(*args: Any) -> list[Any]:
        values = args[: len(inputs)]
        return jax.jvp(_restricted(jaxpr, values, wrt), ([values[i] for i in wrt],), (list(args[len(inputs) :]),))[1]

    return _repaired(jvp, inputs, tangents)
