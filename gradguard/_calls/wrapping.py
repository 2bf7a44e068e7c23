"""Making a wrapper look like the user's function, and asking that function what it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.core
from jax.extend import core

from .._jaxpr.sites import binders
from .call import Call


def is_jitted(fun: Any) -> bool:
    """Whether a function comes from `jit` or its like, and doesn't just have the methods of one that it wraps."""
    return hasattr(fun, "lower") and fun.lower != getattr(getattr(fun, "__wrapped__", None), "lower", None)


def with_jit_methods(wrapper: Callable[..., Any], fun: Any) -> Callable[..., Any]:
    """Give the wrapper of a jitted function that function's own methods, such as `lower`."""
    for name in ("lower", "trace", "eval_shape", "clear_cache"):
        if hasattr(fun, "lower") and hasattr(fun, name):
            setattr(wrapper, name, getattr(fun, name))
    return wrapper


def donated_leaves(call: Call) -> set[int]:
    """The leaves that a call donates to a jitted function. They must be copied first if the step is to be replayed."""
    call = call.keeping(lambda leaf: isinstance(leaf, jax.Array))
    if not call.positions:
        return set()
    traced = call.trace()
    leaf_of = dict(zip(binders(traced.jaxpr)[traced.closed :], call.positions))
    donated = set()
    for eqn in traced.jaxpr.eqns:
        for atom, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ())):
            if is_donated and isinstance(atom, core.Var) and atom in leaf_of:
                donated.add(leaf_of[atom])
    return donated


def wraps(fun: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`functools.wraps` for any callable.

    A function's attributes are the marks of other decorators, such as `nn.compact`, and are copied. An object's are its
    state, and are not.
    """
    # An Equinox module that has been through `jax.tree.map` has placeholders for these.
    types = {"__name__": str, "__qualname__": str, "__annotations__": dict, "__type_params__": tuple}
    assigned = [
        name for name in functools.WRAPPER_ASSIGNMENTS if isinstance(getattr(fun, name, None), types.get(name, object))
    ]
    return functools.wraps(fun, assigned, functools.WRAPPER_UPDATES if inspect.isfunction(fun) else ())


def identity(fun: Any) -> Any:
    """A key that stays the same when a function is defined again on each turn of a loop: its code or its class."""
    fun = inspect.unwrap(fun)
    if isinstance(fun, functools.partial):
        return identity(fun.func)
    return getattr(fun, "__code__", None) or type(fun)
