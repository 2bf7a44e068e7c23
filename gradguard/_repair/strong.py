"""The "strong zero": in a derivative's products and quotients, 0 times inf or NaN is 0.

Only products that carry a tangent or a cotangent are changed, and only entries that would have been NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from .._program import compat
from .._program.calls import lower
from .._program.derivative import present, pull_back, substituted, with_gaps
from .._program.graph import Graph, is_inexact
from .._program.interpreter import Interpreter, Rule, by_name
from .._program.local import quiet_rule
from .._program.sites import PRODUCTS, Site
from .._safe import safe_arctan2, safe_eigh, safe_svd

_SPOILED = 2.0**40


def _mul(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    (out,) = interpreter.default(site, args)
    return [jnp.where(jnp.isnan(out) & ((args[0] == 0) | (args[1] == 0)), 0, out)]


def _div(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    (out,) = interpreter.default(site, args)
    return [jnp.where(jnp.isnan(out) & (args[0] == 0), 0, out)]


def _product(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """A sum of products is healed where no non-finite factor in it meets one that isn't zero."""

    def mended() -> Any:
        # One product counts the meetings: finite factors count 1, and the others more than any number of those.
        weights = [jnp.where(jnp.isfinite(x), x != 0, _SPOILED).astype(jnp.float32) for x in args]
        (meetings,) = compat.bind(site.eqn, weights, preferred_element_type=jnp.dtype("float32"), precision=None)
        (healed,) = interpreter.default(site, [jnp.where(jnp.isfinite(x), x, 0) for x in args])
        return jnp.where(meetings >= _SPOILED / 2, jnp.nan, healed)

    # Testing the operands spares a copy of the result, and a healthy step reserves this workspace too.
    spoiled = jnp.isnan(jnp.sum(args[0] * 0)) | jnp.isnan(jnp.sum(args[1] * 0))
    return [jax.lax.cond(spoiled, mended, lambda: interpreter.default(site, args)[0])]


def _solve(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """A right-hand side of zeros has the solution zero, whatever the matrix."""
    (out,) = interpreter.default(site, args)
    idle = jnp.all(args[1] == 0, axis=-2 if site.eqn.params["left_side"] else -1, keepdims=True)
    return [jnp.where(jnp.isnan(out) & idle, 0, out)]


_STRONG: dict[str, Rule] = {"mul": _mul, "div": _div, "triangular_solve": _solve, **dict.fromkeys(PRODUCTS, _product)}


def strong_zeros(jaxpr: core.Jaxpr, is_linear: Callable[[Site], bool]) -> Interpreter:
    """A derivative program, with strong zeros at the sites that carry tangents or cotangents."""

    def choose(site: Site) -> Rule | None:
        changed = site.name in _STRONG and all(is_inexact(var.aval) for var in site.eqn.invars) and is_linear(site)
        return _STRONG[site.name] if changed else quiet_rule(site)

    return Interpreter(jaxpr, choose)


def eigh_rule(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    params = site.eqn.params
    if params.get("subset_by_index") not in (None, (0, args[0].shape[-1])):
        return interpreter.default(site, args)
    return safe_eigh(args[0], "L" if params["lower"] else "U", symmetrize_input=False)[::-1]


def svd_rule(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    if not site.eqn.params["compute_uv"] or site.eqn.params.get("subset_by_index"):
        return interpreter.default(site, args)
    u, s, vh = safe_svd(args[0], site.eqn.params["full_matrices"])
    return s, u, vh


def _atan2(interpreter: Interpreter, site: Site, args: list[Any]) -> Sequence[Any]:
    return interpreter.default(site, args) if jnp.iscomplexobj(args[0]) else [safe_arctan2(*args)]


# The slopes of these are undefined, not infinite, at their singular points, so no zero could cancel them.
OWN_RULES = by_name({"eigh": eigh_rule, "svd": svd_rule, "atan2": _atan2})


def _repaired(derivative: Callable[..., Any], inputs: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
    jaxpr, consts = lower(derivative, [*inputs, *linear])
    graph = Graph(jaxpr)
    carrying = graph.downstream(graph.inputs[len(graph.inputs) - len(linear) :])
    paths = {node.site.path for node in graph.nodes if not carrying.isdisjoint(node.ins)}
    return strong_zeros(jaxpr, lambda site: site.path in paths)(*consts, *inputs, *linear)


def _restricted(jaxpr: core.Jaxpr, inputs: Sequence[Any], moving: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    fun = Interpreter(jaxpr, OWN_RULES, sealed=True)
    return lambda xs: [
        out for out, var in zip(fun(*substituted(inputs, moving, xs)), jaxpr.outvars) if is_inexact(var.aval)
    ]


def repaired_vjp(jaxpr: core.Jaxpr, inputs: Sequence[Any], moving: Sequence[int], cts: Sequence[Any]) -> list[Any]:
    """The cotangents of the inputs `moving`, from those of the floating-point outputs, which may be None."""

    def vjp(*args: Any) -> list[Any]:
        fun = Interpreter(jaxpr, OWN_RULES, sealed=True)
        return pull_back(fun, args[: len(inputs)], moving, with_gaps(cts, args[len(inputs) :]))[1]

    return _repaired(vjp, inputs, present(cts))


def repaired_jvp(jaxpr: core.Jaxpr, inputs: Sequence[Any], moving: Sequence[int], tangents: Sequence[Any]) -> list[Any]:
    """The tangents of the floating-point outputs, from those of the inputs `moving`."""

    def jvp(*args: Any) -> list[Any]:
        values = args[: len(inputs)]
        return jax.jvp(
            _restricted(jaxpr, values, moving), ([values[i] for i in moving],), (list(args[len(inputs) :]),)
        )[1]

    return _repaired(jvp, inputs, tangents)
