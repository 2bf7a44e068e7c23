"""A call whose floating-point operations all run in 64 bits, and which can be differentiated to any order.

The call holds an ordinary jaxpr in the user's own dtypes. Every transformation works on that jaxpr and gives another
such call, and only lowering widens it. So JAX never sees a 64-bit type that it could narrow again.

A derivative computes the function's values again, and keeps none from the forward pass: those would have to leave the
call, and so be rounded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from . import compat
from .calls import lower
from .derivative import present, pull_back, substituted, with_gaps
from .executables import shared_jit
from .graph import Graph, is_inexact
from .interpreter import Interpreter, evaluate
from .local import on_one_device, quiet_rule
from .paired import paired
from .sites import binders
from .widen import FLOAT64_CALL, widened

_call = core.Primitive(FLOAT64_CALL)
_call.multiple_results = True


def call_in_float64(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr in 64 bits. Its results have the dtypes that it was traced with."""
    return list(_call.bind(*values, jaxpr=jaxpr))


def run_in_float64(fun: Callable[..., Sequence[Any]], *args: Any) -> list[Any]:
    """The same for a function from pytrees to a sequence of arrays."""
    jaxpr, consts = compat.opened(jax.make_jaxpr(lambda *args: list(fun(*args)))(*args))
    return call_in_float64(jaxpr.replace(constvars=[], invars=binders(jaxpr)), [*consts, *jax.tree.leaves(args)])


def _as_function(jaxpr: core.Jaxpr) -> Callable[..., list[Any]]:
    return lambda *values: evaluate(jaxpr, values)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: core.Jaxpr) -> tuple[list[Any], list[Any]]:
    outs = call_in_float64(jaxpr, primals)
    no_tangents = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    wrt = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(jax.typeof(primals[i]))]
    graph = Graph(jaxpr)
    dependent = graph.downstream(graph.inputs[i] for i in wrt)
    results = [i for i, out in enumerate(outs) if is_inexact(jax.typeof(out)) and graph.outputs[i] in dependent]
    if not results:
        return outs, no_tangents
    count = len(primals)

    def differentiated(*values: Any) -> list[Any]:
        everything = evaluate(jaxpr, values)
        return [everything[i] for i in results]

    def push_forward(*args: Any) -> list[Any]:
        def restricted(chosen: list[Any]) -> list[Any]:
            return differentiated(*substituted(args[:count], wrt, chosen))

        return jax.jvp(restricted, ([args[i] for i in wrt],), (list(args[count:]),))[1]

    # The transpose is traced from the function, and not from `push_forward`, which a `custom_vjp` doesn't have.
    def transposed(*args: Any) -> list[Any]:
        values, cotangents = args[:count], args[count:]
        if not present(cotangents):
            return [None] * len(wrt)

        def vjp(*args: Any) -> list[Any]:
            return pull_back(differentiated, args[:count], wrt, with_gaps(cotangents, args[count:]))[1]

        return run_in_float64(vjp, *values, *present(cotangents))

    avals = [no_tangents[i].aval for i in results]
    linear = [tangents[i] for i in wrt]
    found = paired(functools.partial(run_in_float64, push_forward), transposed, primals, linear, avals, through=0)
    return outs, substituted(no_tangents, results, found)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, jaxpr: core.Jaxpr) -> Any:
    names_the_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if all(dim is None for dim in dims) and not names_the_axis:
        return call_in_float64(jaxpr, args), [None] * len(jaxpr.outvars)
    mapped = jax.vmap(_as_function(jaxpr), tuple(dims), axis_name=axis.name, axis_size=axis.size)
    return run_in_float64(mapped, *args), [0] * len(jaxpr.outvars)


def _has_left_its_mesh(avals: Sequence[Any], jaxpr: core.Jaxpr) -> bool:
    """Whether a call that was traced on explicit mesh axes is now in a replay, which runs on one device."""
    traced: list[Any] = [var.aval for var in binders(jaxpr)]
    was_on_mesh = any(aval.sharding.mesh.explicit_axes for aval in traced)
    return was_on_mesh and not any(aval.sharding.mesh.explicit_axes for aval in avals)


def _lower(ctx: Any, *args: Any, jaxpr: core.Jaxpr) -> Any:
    def narrowed(*values: Any) -> list[Any]:
        with compat.enable_x64(own_x64):
            plain, consts = lower(program, values)
        outs = widened(plain)(*consts, *values)
        return [
            lax.convert_element_type(out, aval.dtype) if is_inexact(aval) else out
            for out, aval in zip(outs, ctx.avals_out)
        ]

    if _has_left_its_mesh(ctx.avals_in, jaxpr):
        program = on_one_device(jaxpr, quiet_rule)
    else:
        program = Interpreter(jaxpr, lambda site: None)
    own_x64 = compat.is_x64()
    with compat.enable_x64(True), compat.lenient():
        return mlir.lower_fun(narrowed, multiple_results=True)(ctx, *args)


def _abstract_eval(*avals: Any, jaxpr: core.Jaxpr) -> tuple[list[Any], set[Any]]:
    """Widening leaves prints and checks out. A collective's effect only says which axis it needs, and is kept."""
    results: list[Any] = [var.aval for var in jaxpr.outvars]
    if _has_left_its_mesh(avals, jaxpr):
        results = [jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in results]
    return results, {effect for effect in jaxpr.effects if hasattr(effect, "name")}


def _is_high(*avals: Any, **params: Any) -> bool:
    """JAX needn't open the call to replace the high-level primitives in it, since `_lower` does that."""
    return False


_call.def_impl(lambda *args, **params: shared_jit(functools.partial(_call.bind, **params))(*args))
_call.def_effectful_abstract_eval(_abstract_eval)
_call.is_high = _is_high
mlir.register_lowering(_call, _lower, cacheable=False)
ad.primitive_jvps[_call] = _jvp
batching.fancy_primitive_batchers[_call] = _batch
