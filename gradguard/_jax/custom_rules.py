"""What an equation says about the `custom_jvp` or `custom_vjp` function that it calls."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.api_util
from jax.extend import core, linear_util

from . import hijax
from .debug_info import is_jitted_body, is_recomputation, place_in
from .equations import jaxpr_and_consts, primitive_name
from .source_files import JAX_FOLDER
from .tracebacks import call_with_own_lines

_RULES = ("bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun")


def custom_name(eqn: core.JaxprEqn) -> str:
    """The name of the function behind a custom call."""
    return _function_info(eqn).func_name


def _function_info(eqn: core.JaxprEqn) -> Any:
    """JAX's `DebugInfo` for the function behind a custom call."""
    op = hijax.operation(eqn)
    return jaxpr_and_consts(eqn.params["call_jaxpr"])[0].debug_info if op is None else hijax.function_info(op)


def custom_closed_over(eqn: core.JaxprEqn) -> int:
    """How many of a custom call's first operands are values that its function closes over. No rule covers those."""
    op = hijax.operation(eqn)
    return eqn.params["num_consts"] if op is None else sum(hijax.closed_over(op))


def custom_argument(eqn: core.JaxprEqn, position: int) -> str:
    """The name of the parameter of a custom function that an operand stands for, as far as JAX still knows it."""
    position -= custom_closed_over(eqn)
    count = len(eqn.invars) - custom_closed_over(eqn)
    for info in (_function_info(eqn), getattr(eqn.params.get("fwd_jaxpr_thunk"), "debug_info", None)):
        if info and info.arg_names and len(names := [name for name in info.arg_names if name]) == count:
            return names[position]
    return f"argument {position}"


def rule_definition(eqn: core.JaxprEqn) -> tuple[str, int, str]:
    """The file, line and name of a custom call's derivative rule."""
    if (op := hijax.operation(eqn)) is not None:
        info = jax.api_util.debug_info("a derivative rule", hijax.users_rule(op), (), {})
    else:
        info = (eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]).debug_info
    return place_in(info)


def forward_definition(eqn: core.JaxprEqn) -> tuple[str, int, str]:
    """The same for the fwd rule of a `custom_vjp` call. The file is "" if there is none, or if JAX doesn't tell."""
    rule = eqn.params.get("fwd_jaxpr_thunk")
    return place_in(rule.debug_info) if rule else ("", 0, "")


def rules_of(fun: Any) -> list[Callable[..., Any]]:
    """The functions that were given to a custom function's `defjvp`, `defjvps` or `defvjp`."""
    rules = [getattr(fun, name, None) for name in ("jvp", "fwd", "bwd")]
    jvp = rules[0]
    if inspect.isfunction(jvp) and jvp.__code__.co_filename.startswith(JAX_FOLDER):
        # `defjvps` makes one rule of JAX's own, which closes over the user's.
        rules += inspect.getclosurevars(jvp).nonlocals.get("jvps", ())
    return [rule for rule in rules if callable(rule)]


def rules_with_own_lines(eqn: core.JaxprEqn) -> dict[str, Any]:
    """New parameters for a custom call, with which its rules' equations get the rules' own source lines.

    JAX would give them the line that calls the custom function.
    """
    if (op := hijax.operation(eqn)) is not None:
        return {"_prim": hijax.with_rules_through(op, call_with_own_lines)}

    def located(rule: Any) -> Any:
        return linear_util.wrap_init(
            lambda *args: call_with_own_lines(rule.call_wrapped, *args), debug_info=rule.debug_info
        )

    return {name: located(eqn.params[name]) for name in _RULES if name in eqn.params}


def with_forwarding_mended(eqn: core.JaxprEqn) -> dict[str, Any]:
    """New parameters for a `custom_vjp` call in a program that has been differentiated, so that it can be once more.

    A residual that is one of the arguments is noted by its position. When JAX moves constants out of a loop, it puts
    them before the arguments and leaves those positions as they were. The backward rule then gets the wrong arrays.
    """
    if eqn.primitive.name != "custom_vjp_call" or not (constants := eqn.params["num_consts"]):
        return {}

    def out_trees() -> Any:
        *trees, forwarded = eqn.params["out_trees"]()
        is_stale = any(position is not None and position < constants for position in forwarded)
        return *trees, [
            position + constants if is_stale and position is not None else position for position in forwarded
        ]

    return {"out_trees": out_trees}


def is_implicit_solve(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `custom_linear_solve` or a `custom_root`, which older JAX makes a custom call."""
    if primitive_name(eqn) == "custom_jvp_call":
        return custom_name(eqn) == "_custom_root"
    return eqn.primitive.name == "custom_linear_solve" or type(eqn.params.get("_prim")).__name__ == "CustomRoot"


def is_hijax_custom_call(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a hijax custom call, or the plain call that `lowered_jaxpr` makes of one.

    JAX traces the body of such a call with `jit`, and so caches it with its source lines.
    """
    if eqn.primitive.name != "eval_jaxpr":
        return hijax.operation(eqn) is not None and primitive_name(eqn) in ("custom_jvp_call", "custom_vjp_call")
    jaxpr, _ = jaxpr_and_consts(eqn.params["call_jaxpr"])
    return is_jitted_body(jaxpr) and not is_recomputation(jaxpr)


def is_missing_forward_rule(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is what forward mode leaves of a `custom_vjp` function. JAX raises only when it is run."""
    return eqn.primitive.name == "custom_lin"
