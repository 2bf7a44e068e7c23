"""What gradguard's lowering rules need to know about JAX's lowering to StableHLO.

Throughout, `ctx` is the `LoweringRuleContext` that JAX passes to a rule.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import mlir

from . import pmap
from .equations import new_jaxpr_eqn
from .tracebacks import scope_names


@dataclass(frozen=True)
class Lowered:
    """A value of the StableHLO program, with its JAX type. It is a leaf of a pytree."""

    value: Any
    aval: Any


def operands(ctx: Any, args: Sequence[Any]) -> list[Lowered]:
    """The operands of the equation that is being lowered, with their types."""
    return [Lowered(value, aval) for value, aval in zip(args, ctx.avals_in, strict=True)]


def emit(ctx: Any, fun: Callable[..., Any], *args: Any) -> Any:
    """Add a JAX function's operations to the program. It takes and gives pytrees, whose leaves here are `Lowered`."""
    leaves, tree = jax.tree.flatten(args)
    result_types: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        outs, out_tree = jax.tree.flatten(fun(*tree.unflatten(arrays)))
        result_types[:] = out_tree, [jax.typeof(out) for out in outs]
        return outs

    inner = ctx.replace(avals_in=[leaf.aval for leaf in leaves], avals_out=[], tokens_out=None)
    values = mlir.lower_fun(flat, multiple_results=True)(inner, *(leaf.value for leaf in leaves))
    ctx.tokens_in = ctx.tokens_out = inner.tokens_out  # they keep ordered effects in their order
    out_tree, avals = result_types
    return out_tree.unflatten([Lowered(value, aval) for value, aval in zip(values, avals, strict=True)])


def emit_callback(ctx: Any, function: Callable[..., Any], args: Sequence[Any], partitioned: bool) -> None:
    """Add a call of a Python function on the operands of the equation that is being lowered. It has no results."""
    _emit_python_callback(ctx, function, args, [], has_side_effect=True, partitioned=partitioned)


def emit_pure_callback(
    ctx: Any, function: Callable[..., Any], args: Sequence[Any], results: Sequence[jax.ShapeDtypeStruct]
) -> list[Lowered]:
    """Likewise, for a function that only computes its results. The program must run on one device."""
    avals = [jax.core.ShapedArray(result.shape, result.dtype) for result in results]
    values = _emit_python_callback(ctx.replace(avals_out=avals), function, args, avals, has_side_effect=False)
    return [Lowered(value, aval) for value, aval in zip(values, avals, strict=True)]


def _emit_python_callback(
    ctx: Any, function: Callable[..., Any], args: Sequence[Any], results: Sequence[Any], **options: Any
) -> Sequence[Any]:
    if "returns_token" in inspect.signature(mlir.emit_python_callback).parameters:
        options["returns_token"] = False
    return mlir.emit_python_callback(ctx, function, None, list(args), ctx.avals_in, results, **options)[0]


def equation(ctx: Any, params: dict[str, Any]) -> core.JaxprEqn:
    """The equation that is being lowered, which a rule is given only in parts."""
    invars, outvars = ([core.Var(aval) for aval in avals] for avals in (ctx.avals_in, ctx.avals_out))
    return new_jaxpr_eqn(invars, outvars, ctx.primitive, params, frozenset())


def platform(ctx: Any) -> str:
    """What the program is lowered for. Only `jax.export` can lower for several platforms at once."""
    return ctx.module_context.platforms[0]


def device_count(ctx: Any) -> int:
    """The number of devices that the program runs on, in all processes."""
    if pmap_axes := pmap.lowered_axes(ctx):
        return math.prod(size for _, size in pmap_axes)
    axes = ctx.module_context.axis_context
    return axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1)


def devices(ctx: Any) -> list[Any]:
    """The program's devices, or none if JAX doesn't say. `primitives.device_request` makes it say."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "mesh"):
        return list(axes.mesh.devices.flat) if isinstance(axes.mesh, jax.sharding.Mesh) else []
    return list(getattr(axes, "device_assignment", None) or ())


def is_in_loop(ctx: Any) -> bool:
    """Whether an equation is being lowered straight into a loop, which JAX marks with a scope of its own.

    A `scan`'s body is lowered as a function apart, without that scope. `tracing.is_tracing_loop` covers it.
    """
    return "while" in scope_names(ctx.name_stack)


def is_exporting(ctx: Any) -> bool:
    """Whether a program is being lowered for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def memory(ctx: Any) -> dict[Any, Any]:
    """A dict that all rules share while one program is lowered, and that is dropped afterwards."""
    return ctx.module_context.cached_primitive_lowerings
