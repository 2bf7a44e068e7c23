"""The places in Python objects that hold a value: a dict's entry, an attribute, a function's closure variable.

gradguard searches them for tracers, and puts other values in. No code of the user's objects is run for that, such as a
property or `__setattr__`, so it also works on frozen ones.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from .._process.code_switch import code_of

# A search is breadth first, and ends here so that a function which can reach a whole data set stays cheap to call.
MAX_PLACES = 5000
NOT_SEARCHED = (type, types.ModuleType, jax.Array, np.ndarray, str, bytes, int, float)
UNSET = object()


class MutablePlace(NamedTuple):
    """Somewhere that holds a value, and can be given another."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]

    def content(self) -> Any:
        """Its value, or `UNSET` if it is not assigned yet or has been deleted."""
        try:
            return self.get()
        except (AttributeError, LookupError, ValueError):
            return UNSET


def item(name: str, holder: Any, key: Any) -> MutablePlace:
    return MutablePlace(name, lambda: holder[key], functools.partial(holder.__setitem__, key))


def _slot(name: str, holder: Any, descriptor: Any) -> MutablePlace:
    return MutablePlace(name, lambda: descriptor.__get__(holder), functools.partial(descriptor.__set__, holder))


def places(holder: Any, name: str) -> Iterator[MutablePlace]:
    """The places directly within an object that is called `name`."""
    if type(holder) in (dict, collections.OrderedDict, collections.defaultdict):
        keys = list(itertools.islice(holder, MAX_PLACES))
        yield from (item(f"{name}[{key!r}]", holder, key) for key in keys)
    elif type(holder) is list:
        yield from (item(f"{name}[{i}]", holder, i) for i in range(len(holder)))
    elif isinstance(holder, types.FunctionType):
        for variable, cell in zip(code_of(holder).co_freevars, holder.__closure__ or ()):
            yield _slot(variable, cell, vars(types.CellType)["cell_contents"])
        yield _slot("defaults", holder, vars(types.FunctionType)["__defaults__"])
    elif isinstance(holder, functools.partial):
        bind = lambda args: holder.__setstate__((holder.func, args, holder.keywords, vars(holder)))  # pyright: ignore[reportAttributeAccessIssue]
        yield MutablePlace("args", lambda: holder.args, bind)
        yield from (item(key, holder.keywords, key) for key in holder.keywords)
    else:
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(holder, "__dict__")
            yield from (item(f"{name}.{key}", attributes, key) for key in list(attributes))
        for kind in type(holder).__mro__:
            if "__slots__" in vars(kind):
                slots = (pair for pair in vars(kind).items() if inspect.ismemberdescriptor(pair[1]))
                yield from (_slot(f"{name}.{key}", holder, descriptor) for key, descriptor in slots)


def unwrapped(value: Any) -> list[Any]:
    """A value, and what it calls if it is a method or a partial."""
    if isinstance(value, types.MethodType):
        return [value.__self__, *unwrapped(value.__func__)]
    if isinstance(value, functools.partial):
        return [value, *unwrapped(value.func)]
    return [value]
