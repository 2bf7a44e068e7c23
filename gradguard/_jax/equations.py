"""Reading and changing a jaxpr's equations, whose parameters have other names in each version of JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from . import hijax
from .arrays import without_wrapper
from .config import enable_x64, is_x64
from .versions import from_core

# Older JAX passes the functions of a custom call as its first operands, and not as the parameter `subfuns`.
_FUNCTIONS_ARE_OPERANDS = isinstance(core.Primitive("probe").get_bind_params({}), tuple)
new_jaxpr_eqn = from_core("new_jaxpr_eqn")
unmapped_aval = from_core("unmapped_aval")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr) or is_closed(value)


def is_closed(value: Any) -> bool:
    """Whether a value is a closed jaxpr. On newer JAX, which has one class for both kinds, every jaxpr is."""
    return isinstance(value, core.ClosedJaxpr)  # pyright: ignore[reportPrivateImportUsage]


def is_high(closed: Any) -> bool:
    """Whether a jaxpr holds high-level (hijax) primitives or types, which JAX replaces before it compiles."""
    return getattr(jaxpr_and_consts(closed)[0], "is_high", False)


def jaxpr_and_consts(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and the values of its constants. Newer JAX has one class for open and closed jaxprs."""
    return getattr(closed, "jaxpr", closed), list(map(without_wrapper, getattr(closed, "consts", ())))


def literal_value(literal: core.Literal) -> Any:
    """The value of a literal, in a form that keeps its dtype when 64-bit types are turned on or off.

    jax 0.7.2 gives its scalar literals the default dtype whenever they are used again, but not its arrays.
    """
    value = literal.val
    if type(value).__name__ not in ("LiteralInt", "LiteralFloat", "LiteralComplex"):
        return without_wrapper(value)
    return _typed_array_class()(np.asarray(value, value.dtype), weak_type=True)


@functools.cache
def _typed_array_class() -> type:
    """What JAX wraps a NumPy array in while it traces. It doesn't export the class."""
    (literal,) = jaxpr_and_consts(jax.make_jaxpr(lambda: np.float32(0))())[0].outvars
    return type(literal.val)


def primitive_name(eqn: core.JaxprEqn) -> str:
    """The name of an equation's primitive. For the forms in `hijax.py`, it is the classic name: `custom_vjp_call`."""
    op = hijax.operation(eqn)
    return eqn.primitive.name if op is None else hijax.classic_name(op)


def called_jaxpr(eqn: core.JaxprEqn) -> tuple[Any, Sequence[int]]:
    """The jaxpr of a call or a `scan`, and which operands are its inputs."""
    if (op := hijax.operation(eqn)) is not None:
        return hijax.body(op)
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], range(len(eqn.invars))


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries of a scan."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def is_hijax_checkpoint(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `jax.checkpoint` in the form of `hijax.py`."""
    op = hijax.operation(eqn)
    return op is not None and hijax.is_checkpoint(hijax.unbatched(op))


def checkpoint_options(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The keywords for `jax.checkpoint` that make another checkpoint like this one."""
    op = hijax.operation(eqn)
    params = eqn.params if op is None else hijax.unbatched(op).params
    return {"policy": params["policy"], "prevent_cse": bool(params.get("prevent_cse", True))}


def settings_of(eqn: core.JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """A context with the settings that an equation was traced under, such as its mesh and `compute_on`."""
    return eqn.ctx.manager


def settings_key(eqn: core.JaxprEqn, known: dict[int, str]) -> str:
    """Equal for equations with the same settings. Most share one object for those, so its key is kept in `known`."""
    if id(eqn.ctx) not in known:
        known[id(eqn.ctx)] = repr(eqn.ctx)
    return known[id(eqn.ctx)]


def bind(eqn: core.JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to `args`, with some of its parameters changed."""
    params: Any = eqn.primitive.get_bind_params({**eqn.params, **changes})
    if _FUNCTIONS_ARE_OPERANDS:
        functions, params = params
        args = [*functions, *args]
    result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def lowered_jaxpr(fun: Callable[..., Any], args: Sequence[Any], prepare: Callable[[Any], Any] | None = None) -> Any:
    """`fun` traced, with high-level primitives (`custom_root` on newer JAX) replaced by what they stand for.

    If there are any, `prepare` may first change the closed jaxpr.
    """
    traced = jax.jit(fun).trace(*args)
    if prepare and is_high(traced.jaxpr) and (prepared := prepare(traced.jaxpr)) is not traced.jaxpr:
        traced = jax.jit(core.jaxpr_as_fun(prepared)).trace(*jax.tree.leaves(args))
    return traced.lojax.jaxpr if hasattr(type(traced), "lojax") else traced.jaxpr


def as_call_of(eqn: core.JaxprEqn, fun: Callable[..., Any]) -> core.JaxprEqn:
    """A copy of an equation that applies `fun` instead. That must trace to one primitive, as a `jit` does."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    x64 = is_x64() or any(aval.dtype in (np.float64, np.complex128, np.int64) for aval in avals)
    with enable_x64(x64), settings_of(eqn), jax.disable_jit(False):
        eqns = jaxpr_and_consts(jax.make_jaxpr(fun)(*avals))[0].eqns
    return eqn.replace(primitive=eqns[0].primitive, params=eqns[0].params)


def with_constants_as_inputs(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr whose constants are its first inputs. Newer JAX otherwise keeps their values in it, and so alive."""
    inputs, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def jaxpr_of_equation(eqn: core.JaxprEqn, like: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr of one equation, with an input for each operand. It is named after the same function as `like`."""
    inputs: list[Any] = [core.Var(atom.aval) for atom in eqn.invars]
    info = like.debug_info.with_unknown_names()
    eqns = [eqn.replace(invars=inputs)]
    return like.replace(
        constvars=[], invars=inputs, outvars=eqn.outvars, eqns=eqns, effects=eqn.effects, debug_info=info
    )


def with_params(
    closed: Any,
    changes: Callable[[core.JaxprEqn], dict[str, Any]],
    replace: Callable[[core.JaxprEqn], core.JaxprEqn | None] = lambda eqn: None,
) -> Any:
    """A jaxpr with parameters of its equations changed, at any depth. What doesn't change stays the same object.

    The body of a hijax custom call is left as it is. It is never differentiated, and `lowered_jaxpr` opens it.

    Args:
        changes: Gives the parameters to change in an equation.
        replace: May give another equation to take its place. Nothing inside that one is changed.
    """

    def param(value: Any) -> Any:
        if hijax.is_checkpoint(value):
            body = with_params(value.jaxpr, changes, replace)
            return value if body is value.jaxpr else hijax.replaced(value, jaxpr=body)
        if type(value) is tuple and value and is_jaxpr(value[0]):
            new = tuple(map(param, value))
            return value if all(a is b for a, b in zip(new, value)) else new
        return with_params(value, changes, replace) if is_jaxpr(value) else value

    def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        inner = {name: new for name, value in eqn.params.items() if (new := param(value)) is not value}
        return eqn.replace(params={**eqn.params, **changed}) if (changed := inner | changes(eqn)) else eqn

    jaxpr, _ = jaxpr_and_consts(closed)
    eqns = [replace(eqn) or equation(eqn) for eqn in jaxpr.eqns]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns)):
        return closed
    if isinstance(closed, core.Jaxpr):
        return closed.replace(eqns=eqns)
    return closed.replace(jaxpr=jaxpr.replace(eqns=eqns))
