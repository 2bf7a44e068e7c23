"""Reading custom rules and checkpoints in JAX's coming form, as *hijax* (high-level) primitives.

Under the flags `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3`, all of them are one primitive. The classic
equation's name and parameters are then the class and attributes of an object, here called the *operation*:

    custom_vjp_call[call_jaxpr=..., bwd=...] x   ->   call_hi_primitive[_prim=CustomVJPTraced(traced, fwd, bwd)] x

JAX doesn't export these classes, so they are told apart by name.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

Operation = Any  # a `jax.experimental.hijax.HiPrim`, which older JAX calls otherwise

_CLASSIC_NAMES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
    "CheckpointNameFwd": "name",
}
# The attributes that hold an operation's derivative rules, in one version or another.
_RULES = ("fwd", "bwd", "bwd_accums", "jvp_rule", "jvp_fun")
# The methods that call a custom function. Before jax 0.12, a traceback passes through nothing else that marks one.
CUSTOM_CALLS = ("custom_jvp3.__call__", "custom_vjp3.__call__")


def operation(eqn: core.JaxprEqn) -> Operation | None:
    """The operation of an equation that stands for one of the classic primitives. None for any other equation."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    op = eqn.params["_prim"]
    return op if type(unbatched(op)).__name__ in _CLASSIC_NAMES else None


def _is_batched(op: Operation) -> bool:
    """Whether this is the wrapper that `vmap` puts around an operation before jax 0.12."""
    return type(op).__name__ == "VmapOf"


def unbatched(op: Operation) -> Operation:
    return unbatched(op.prim) if _is_batched(op) else op


def classic_name(op: Operation) -> str:
    return _CLASSIC_NAMES[type(unbatched(op)).__name__]


def is_checkpoint(param: object) -> bool:
    return type(param).__name__ == "RematTraced"


def replaced(op: Operation, **changes: Any) -> Operation:
    """A copy with other parameters. JAX reads them as attributes, and compares operations by their `params`."""
    other = copy.copy(op)
    vars(other).update(changes, params=op.params | changes)
    return other


def function_info(op: Operation) -> Any:
    """JAX's `DebugInfo` for the user's function: its name, its place and the names of its arguments."""
    return body(unbatched(op))[0].jaxpr.debug_info


def closed_over(op: Operation) -> tuple[int, int]:
    """How many operands of a custom call come before its arguments.

    First come the values that the function closes over. Then come those that only a `custom_vjp`'s forward rule reads,
    which are what a `checkpoint` has saved for it. Older JAX has neither.
    """
    op = unbatched(op)
    count = lambda position: len(jax.tree.leaves(op.in_avals[position]))
    if hasattr(op, "drop_fwd_consts"):
        return count(0), count(1)
    return count(0) if hasattr(op, "jvp_rule") else 0, 0


def body(op: Operation) -> tuple[Any, Sequence[int]]:
    """The closed jaxpr that a custom call or a checkpoint runs, and the operands that it takes."""
    operands = range(len(op.in_avals_flat))
    if _is_batched(op):
        return _batched_body(op), operands
    if is_checkpoint(op):
        return op.jaxpr, operands
    for_function, for_rule = closed_over(op)
    return op.traced.jaxpr, [*operands[:for_function], *operands[for_function + for_rule :]]


def _batched_body(op: Operation) -> Any:
    """The jaxpr of such a wrapper. JAX keeps none, so it is traced here: once, so its variables stay the same."""

    def expanded(*operands: Any) -> list[Any]:
        return jax.tree.leaves(op.expand(*op.in_tree.unflatten(operands)))

    # It is kept on the operation, which can't be a dict's key: its hash may fail. A copy has the same body.
    if not hasattr(op, "gradguard_body"):
        # The body is to be known by the file and name of the user's function.
        info = function_info(op)
        closed: Any = jax.make_jaxpr(expanded)(*op.in_avals_flat)
        op.gradguard_body = closed.replace(jaxpr=closed.jaxpr.replace(debug_info=info.with_unknown_names()))
    return op.gradguard_body


def users_rule(op: Operation) -> Callable[..., Any]:
    """The function that was given to `defjvp`, or the backward one that was given to `defvjp`."""
    op = unbatched(op)
    rule = inspect.unwrap(next(op.params[name] for name in ("bwd", "jvp_rule", "jvp_fun") if name in op.params))
    # Since jax 0.12 an operation holds an adapter to flat arguments, and only its closure has the rule itself.
    while inspect.isfunction(rule) and rule.__globals__ is type(op).expand.__globals__:
        held = inspect.getclosurevars(rule).nonlocals
        inner = next((held[name] for name in _RULES if name in held), None)
        if inner is None:
            break
        rule = inspect.unwrap(inner)
    return rule


def with_rules_through(op: Operation, call: Callable[..., Any]) -> Operation:
    """A custom call whose derivative rules are run as `call(rule, *args)`."""
    if _is_batched(op):
        return replaced(op, prim=with_rules_through(op.prim, call))

    def through(rule: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(rule)(lambda *args: call(rule, *args))

    changes: dict[str, Any] = {name: through(op.params[name]) for name in _RULES if op.params.get(name)}
    if op.params.get("remat_rules"):  # those given to `defremat`
        changes["remat_rules"] = tuple(map(through, op.remat_rules))
    return replaced(op, **changes)
