"""The primitive that runs a function in 64 bits, inside a program that doesn't have 64-bit types switched on.

`enable_x64` alone can't do that. JAX batches, differentiates and lowers a jaxpr after the `with` block has ended, and
then narrows its types again. So the primitive holds an ordinary jaxpr in the user's own dtypes. Each transformation
works on that jaxpr and gives another such call, and only the lowering rule widens it.

A derivative computes the function's values again, and keeps none from the forward pass: those would have to leave the
call, and so be rounded.

The primitive's parameters:
    jaxpr: The function, in the user's dtypes.
    exact_constants: As for `widened`.
    in_any_dtype: The Python function, if it is one of JAX's own that chooses its algorithm by dtype. It is then what is
        transformed, and it is traced in 64 bits in place of the jaxpr.
    opaque: A Python function that is traced only when the call is lowered. The jaxpr then only gives the types of the
        results. See `with_x64`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._jax.arrays import is_inexact
from .._jax.config import allow_promotion, enable_x64, is_x64
from .._jax.equations import jaxpr_and_consts, jaxpr_of_equation, with_params
from .._jax.primitives import leave_body_to_lowering
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.flat import lower, present, pull_back, substituted, with_gaps
from .._jaxpr.graph import Graph
from .._jaxpr.identify.jax_calls import FlatFunction, original_of
from .._jaxpr.interpreter import Interpreter, evaluate
from .._jaxpr.rewrite.one_device import on_one_device
from .._jaxpr.rewrite.paired import paired
from .._jaxpr.rewrite.side_effects import TRIPWIRE, quiet_rule
from .._jaxpr.sites import HOOK_PRIMITIVES, all_sites, binders, bodies
from .widen import FLOAT64_CALL, wide_call

_call = core.Primitive(FLOAT64_CALL)
_call.multiple_results = True
_DEFAULTS = {"exact_constants": False, "in_any_dtype": None, "opaque": None}


def _bind(values: Sequence[Any], jaxpr: core.Jaxpr, **params: Any) -> list[Any]:
    return _call.bind(*values, jaxpr=jaxpr, **(_DEFAULTS | params))


def call_in_float64(jaxpr: core.Jaxpr, values: Sequence[Any], exact_constants: bool = False) -> list[Any]:
    """Evaluate a jaxpr as `widened` does. Its results have the dtypes that it was traced with."""
    return _bind(values, jaxpr, exact_constants=exact_constants)


def run_in_float64(fun: Callable[..., Sequence[Any]], *args: Any, exact_constants: bool = False) -> list[Any]:
    """Call a function from pytrees to a sequence of arrays in 64 bits. Its results keep their dtypes."""
    leaves, tree = jax.tree.flatten(args)
    return _run(
        lambda *leaves: list(fun(*tree.unflatten(leaves))), *leaves, exact_constants=exact_constants, retrace=False
    )


def computed_in_float64(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr on arrays at once, and leave its results in 64 bits."""
    with enable_x64(True), allow_promotion():
        return wide_call(values, jaxpr, exact_constants=True)


def with_x64(
    fun: Callable[..., Any], shapes: Any, compiler_options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`fun` as a function that runs with 64-bit types switched on, also under `jit` and `vmap`.

    This is for gradguard's own code that asks for float64 by name, and so can't be traced with those types off. The
    result is cast to `shapes`, a pytree of `jax.ShapeDtypeStruct`. No gradient flows through it.
    JAX takes `compiler_options` only for a call outside `jit`.
    """
    leaves, tree = jax.tree.flatten(shapes)

    def opaque(*values: Any) -> list[Any]:
        return jax.tree.leaves(fun(*values))

    @functools.partial(jax.jit, compiler_options=compiler_options)
    def call(*values: Any) -> Any:
        zeros = jax.make_jaxpr(lambda *_: [jnp.zeros(leaf.shape, leaf.dtype) for leaf in leaves])(*values)
        return tree.unflatten(_bind(lax.stop_gradient(values), jaxpr_and_consts(zeros)[0], opaque=opaque))

    return call


def _run(fun: FlatFunction, *args: Any, exact_constants: bool, retrace: bool) -> list[Any]:
    """Trace `fun`, and bind the primitive on its jaxpr.

    With `retrace`, `fun` is traced again in 64 bits. It must then be JAX's own, or a transformation of one.
    """
    jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(fun)(*args))
    jaxpr = jaxpr.replace(constvars=[], invars=binders(jaxpr))
    if exact_constants:
        refuse_lost_checks(jaxpr)  # checks inside a custom rule appear only once it has been differentiated
    count = len(consts)
    in_any_dtype = (lambda *values: fun(*values[count:])) if retrace else None
    return _bind([*consts, *args], jaxpr, exact_constants=exact_constants, in_any_dtype=in_any_dtype)


def refuse_lost_checks(jaxpr: core.Jaxpr) -> None:
    """Raise a TypeError for a check that would be dropped, since nothing in a 64-bit call can reach Python."""
    for site in all_sites(jaxpr):
        alarm = site.eqn.params["alarm"] if site.name == TRIPWIRE else None
        if alarm and alarm.message is not None and not alarm.is_checked_outside:
            raise TypeError("in_float64 can't keep a gg.check that is in a custom function or its rule. Move it out.")
        is_gate = site.name in HOOK_PRIMITIVES and site.eqn.params["hooks"].reports_faults
        if (alarm and alarm.series and not alarm.fault_filter) or (
            is_gate and not site.eqn.params["hooks"].fault_filter
        ):
            raise TypeError("in_float64 can't hold a checked function. Put gg.checked around it instead.")


def with_jax_calls_sealed(
    jaxpr: core.Jaxpr, is_sealed: Callable[[core.JaxprEqn], bool] = lambda eqn: True
) -> core.Jaxpr:
    """Wrap each call of a JAX function that chooses its algorithm by dtype in this module's primitive.

    No interpreter can then change such a call, and its derivatives are those of its 64-bit algorithm. All other
    equations keep their paths. `is_sealed` can leave some calls open.
    """

    def seal(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        fun = original_of(eqn) if is_sealed(eqn) else None
        if fun is None or fun.is_differentiated:
            return None if bodies(eqn) else eqn
        alone = jaxpr_of_equation(eqn, like=jaxpr)
        params = _DEFAULTS | {"jaxpr": alone, "exact_constants": True, "in_any_dtype": fun}
        return eqn.replace(primitive=_call, params=params)

    return with_params(jaxpr, lambda eqn: {}, seal)


def _transformable(
    jaxpr: core.Jaxpr, exact_constants: bool, in_any_dtype: FlatFunction | None, opaque: None
) -> tuple[FlatFunction, FlatFunction]:
    """The function that a call runs, and `_run` with the options to make a new call of a transformation of it."""
    fun = in_any_dtype or (lambda *values: evaluate(jaxpr, values))
    return fun, functools.partial(_run, exact_constants=exact_constants, retrace=in_any_dtype is not None)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[list[Any], list[Any]]:
    jaxpr, (fun, run) = params["jaxpr"], _transformable(**params)
    outs = _call.bind(*primals, **params)
    no_tangents = [ad.Zero(jax.typeof(out).to_tangent_aval()) for out in outs]
    wrt = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and is_inexact(jax.typeof(primals[i]))]
    graph = Graph(jaxpr)
    dependent = graph.downstream(graph.inputs[i] for i in wrt)
    results = [i for i, out in enumerate(outs) if is_inexact(jax.typeof(out)) and graph.outputs[i] in dependent]
    if not results:
        return outs, no_tangents
    count = len(primals)

    def differentiated(*values: Any) -> list[Any]:
        everything = fun(*values)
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

        gaps = [None if cotangent is None else True for cotangent in cotangents]  # `vjp` may outlive the tracers

        def vjp(*args: Any) -> list[Any]:
            return pull_back(differentiated, args[:count], wrt, with_gaps(gaps, args[count:]))[1]

        return run(vjp, *values, *present(cotangents))

    avals = [no_tangents[i].aval for i in results]
    linear = [tangents[i] for i in wrt]
    found = paired(functools.partial(run, push_forward), transposed, primals, linear, avals, through=0)
    return outs, substituted(no_tangents, results, found)


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    jaxpr = params["jaxpr"]
    names_the_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if all(dim is None for dim in dims) and not names_the_axis:
        return _call.bind(*args, **params), [None] * len(jaxpr.outvars)
    if params["opaque"]:
        return _one_after_another(args, dims, params), [0] * len(jaxpr.outvars)
    fun, run = _transformable(**params)
    mapped = jax.vmap(fun, tuple(dims), axis_name=axis.name, axis_size=axis.size)
    return run(mapped, *args), [0] * len(jaxpr.outvars)


def _one_after_another(args: Sequence[Any], dims: Sequence[int | None], params: dict[str, Any]) -> list[Any]:
    """`vmap` of a call as a loop over the batch, for a function that can't be traced before it is lowered."""
    batched = [i for i, dim in enumerate(dims) if dim is not None]
    rows = [jnp.moveaxis(args[i], dims[i] or 0, 0) for i in batched]
    return lax.map(lambda row: _call.bind(*substituted(args, batched, row), **params), rows)


def _has_left_its_mesh(avals: Sequence[Any], jaxpr: core.Jaxpr) -> bool:
    """Whether a call that was traced on explicit mesh axes is now in a replay, which runs on one device."""
    traced: list[Any] = [var.aval for var in binders(jaxpr)]
    was_on_mesh = any(aval.sharding.mesh.explicit_axes for aval in traced)
    return was_on_mesh and not any(aval.sharding.mesh.explicit_axes for aval in avals)


def as_plain_function(avals_in: Sequence[Any], avals_out: Sequence[Any], jaxpr: core.Jaxpr, **params: Any) -> Any:
    """What a call with these types and parameters computes. Run the result with 64-bit types switched on."""

    def narrowed(*values: Any) -> list[Any]:
        plain, consts = jaxpr, []
        if params["in_any_dtype"] is None:
            with enable_x64(own_x64):
                plain, consts = lower(program, values)
        outs = wide_call([*consts, *values], plain, **params)
        return [
            lax.convert_element_type(out, aval.dtype) if jnp.issubdtype(aval.dtype, jnp.number) else out
            for out, aval in zip(outs, avals_out)
        ]

    program = on_one_device(jaxpr, quiet_rule) if _has_left_its_mesh(avals_in, jaxpr) else Interpreter(jaxpr)
    own_x64 = is_x64()
    return narrowed


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    fun = as_plain_function(ctx.avals_in, ctx.avals_out, **params)
    with enable_x64(True), allow_promotion():
        return mlir.lower_fun(fun, multiple_results=True)(ctx, *args)


def _abstract_eval(*avals: Any, jaxpr: core.Jaxpr, **params: Any) -> tuple[list[Any], set[Any]]:
    """Widening leaves prints and checks out. A collective's effect only says which axis it needs, and is kept."""
    results: list[Any] = [var.aval for var in jaxpr.outvars]
    if _has_left_its_mesh(avals, jaxpr):
        results = [jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in results]
    return results, {effect for effect in jaxpr.effects if hasattr(effect, "name")}


def _impl(*args: Any, **params: Any) -> list[Any]:
    """Only the lowering rule can run a call. So it is compiled, even if the user has switched `jit` off."""
    with jax.disable_jit(False):
        return shared_jit(functools.partial(_call.bind, **params))(*args)


_call.def_impl(_impl)
_call.def_effectful_abstract_eval(_abstract_eval)
leave_body_to_lowering(_call)
mlir.register_lowering(_call, _lower, cacheable=False)
ad.primitive_jvps[_call] = _jvp
batching.fancy_primitive_batchers[_call] = _batch
