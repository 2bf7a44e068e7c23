"""Checks for what Equinox's transforms return.

`eqx.filter_jit(model)` and `eqx.filter_grad(model)` are modules themselves: pytrees that hold the model's arrays, which
a script may differentiate, update or save. A wrapper would hide those arrays. So the module keeps its fields, and
becomes an instance of a subclass that differs only in how it is called. Every pytree operation keeps that class.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx

from .jitted_calls import check_outermost_calls
from .losses import CheckedLoss
from .session import Session
from .wrappers import Function, pickled_as

# From a plain module, and the state that all checks share, to a checked function that computes the same.
Check = Callable[[Any, Any], Function]


def _as_instance_of(kind: type, module: Any) -> Any:
    """A shallow copy of a module, with `kind` as its class."""
    other = object.__new__(kind)
    vars(other).update(vars(module))
    return other


@functools.cache
def _checked_class(base: type, check: Check, shared: Any) -> type:
    """The checked subclass of `base`. It is cached, since JAX's caches and `jax.tree.map` compare pytrees' classes."""
    # A module can neither take a new attribute nor, with arrays in it, be hashed. So its check is kept by its `id`.
    checks: dict[int, Function] = {}

    def checked(self: Any) -> Function:
        if id(self) not in checks:
            checks[id(self)] = check(_as_instance_of(base, self), shared)
            weakref.finalize(self, checks.pop, id(self), None).atexit = False
        return checks[id(self)]

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return checked(self)(*args, **kwargs)

    def lower(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The checked function may bring its own `lower`, as for `CheckedJit`."""
        return (vars(checked(self)).get("lower") or _as_instance_of(base, self).lower)(*args, **kwargs)

    def shallow_copy(self: Any) -> Any:
        return _as_instance_of(type(self), self)

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        return _as_instance_of(type(self), copy.deepcopy(_as_instance_of(base, self), memo))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return pickled_as(_as_instance_of(base, self))

    methods = {"__call__": call, "__copy__": shallow_copy, "__deepcopy__": deep_copy, "__reduce_ex__": reduce}
    if hasattr(base, "lower"):
        methods["lower"] = lower
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **methods})


def _check_loss(gradient: Any, session: Session) -> Function:
    """Copy the module that `eqx.filter_value_and_grad` or `eqx.filter_grad` made, with its loss checked.

    The first holds the loss in a field. The second holds a module of the first kind.
    """
    loss = gradient.__wrapped__

    def with_check(module: Any) -> Any:
        other = _as_instance_of(type(module), module)
        for name, field in vars(module).items():
            if field is loss:
                vars(other)[name] = CheckedLoss(loss, session)
            elif isinstance(field, eqx.Module) and getattr(field, "__wrapped__", None) is loss:
                vars(other)[name] = with_check(field)
        return other

    return with_check(gradient)


def checked_module(module: Any, check: Check, shared: Any) -> Any:
    return _as_instance_of(_checked_class(type(module), check, shared), module)


def checked_filter_grad(gradient: Any, session: Session) -> Any:
    return checked_module(gradient, _check_loss, session)


def checked_filter_jit(jitted: Any, session: Session) -> Any:
    return checked_module(jitted, check_outermost_calls, session)
