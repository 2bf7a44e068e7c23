"""Wrappers that `gradguard run` returns in place of a jitted function, and that check its calls.

The script doesn't know of them, so `.lower`, `isinstance`, copying and pickling must work as with the plain function.
"""

import copy
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Check = Callable[[Function], Function]  # from a jitted function to one that computes the same, and checks it


def pickled_as(plain: Any) -> tuple[Any, ...]:
    """A `__reduce__` value that loads as `plain`, so that a saved file needs no gradguard."""
    return operator.getitem, ((plain,), 0)


def with_metadata_of(plain: Function, wrapper: Function) -> Function:
    """Like `functools.wraps(plain)`, but `__wrapped__` stays what it is for `plain`: the user's own function."""
    functools.update_wrapper(wrapper, plain)
    vars(wrapper).update(vars(plain))
    return wrapper


class CheckedJit:
    """What `jax.jit`, `jax.pmap` or `nnx.jit` returned, with its outermost calls checked."""

    __slots__ = ("_plain", "_check", "_checked", "__dict__", "__weakref__")

    def __init__(self, jitted: Any, check: Check) -> None:
        self._plain, self._check, self._checked = jitted, check, check(jitted)
        self.__dict__ = jitted.__dict__  # shared, with the name, the docstring and `__wrapped__` in it

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._checked(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # The checked function may bring its own version of a method, as it does for `lower`.
        return vars(self._checked).get(name) or getattr(self._plain, name)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """This makes `isinstance` see the plain function's class. `jax.export.export`, for one, tests for it."""
        return type(self._plain)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if isinstance(self._plain.__get__(instance, owner), functools.partial):  # how NNX binds a method
            return functools.partial(self, instance)
        return types.MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._plain)

    def __dir__(self) -> list[str]:
        return dir(self._plain)

    def __copy__(self) -> "CheckedJit":
        return self._around(copy.copy(self._plain))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedJit":
        return self._around(copy.deepcopy(self._plain, memo))

    def _around(self, duplicate: Any) -> "CheckedJit":
        return self if duplicate is self._plain else CheckedJit(duplicate, self._check)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_as(self._plain)


def checked_jit(jitted: Any, check: Check) -> Function:
    if not isinstance(jitted, types.FunctionType):
        return CheckedJit(jitted, check)
    checked = check(jitted)

    # `jax.pmap` returns an ordinary function, which is pickled by its name. Only another function behaves the same.
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return checked(*args, **kwargs)

    return with_metadata_of(jitted, mapped)


def unchecked(fun: Function) -> Function:
    return fun._plain if isinstance(fun, CheckedJit) else fun
