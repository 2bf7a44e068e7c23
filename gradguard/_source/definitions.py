"""The Python code that belongs to a function which is registered with `gg.extend`.

    @jax.custom_jvp
    @with_units
    def outflow(level):
        return 0.6 * head(level)

    @outflow.defjvp
    def outflow_jvp(primals, tangents): ...

A traceback can enter this through `outflow` or through `outflow_jvp`, so those are its *entry points*. `head` is a
*part* of it, and the wrapper that `with_units` returns is a *decorator*. A fault in any is blamed on the caller.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from .._jax.custom_rules import rules_of
from .._process.code_switch import code_of
from . import frames
from .files import is_framework


def entry_points(fun: Callable[..., Any]) -> list[types.FunctionType]:
    """The Python function behind a callable, and then its derivative rules. Empty if it isn't written in Python."""
    layers = list(_layers(fun))
    if not isinstance(layers[-1], types.FunctionType):
        return []
    rules = [list(_layers(rule))[-1] for layer in layers for rule in rules_of(layer)]
    return [layers[-1], *filter(_is_outside_frameworks, rules)]


def treat_as_library(fun: Callable[..., Any]) -> None:
    """Have reports blame the line that calls `fun`, and not its own. For a framework's functions they do so anyway."""
    functions = list(filter(_is_outside_frameworks, entry_points(fun)))
    wrappers = list(_layers(fun))[:-1]
    decorators = {code_of(wrapper) for wrapper in filter(_is_outside_frameworks, wrappers)}
    parts = _parts(functions) | decorators
    for function in functions:
        frames.treat_as_library(code_of(function), parts, decorators)


def _layers(fun: Any) -> Iterator[Any]:
    """A callable and what it wraps, through `jit`, `custom_jvp`, decorators, `functools.partial` and methods."""
    yield fun
    if isinstance(fun, types.MethodType):
        yield from _layers(fun.__func__)
    elif isinstance(fun, functools.partial):
        yield from _layers(fun.func)
    elif inspect.unwrap(fun) is not fun:
        yield from _layers(fun.__wrapped__)


def _is_outside_frameworks(fun: Any) -> bool:
    """Whether this is a Python function of neither JAX nor another framework."""
    return isinstance(fun, types.FunctionType) and not is_framework(code_of(fun).co_filename)


def _parts(functions: list[types.FunctionType]) -> set[types.CodeType]:
    """The code of some functions, of those that they define, and of those in their package that they name."""
    packages = {_package(function) for function in functions}
    found: set[types.CodeType] = set()

    def add(code: types.CodeType, namespace: dict[str, Any]) -> None:
        if code in found:
            return
        found.add(code)
        for nested in code.co_consts:
            if isinstance(nested, types.CodeType):
                add(nested, namespace)
        for named in _named_by(code, namespace):
            for callee in [*_layers(named), *entry_points(named)]:
                if isinstance(callee, types.FunctionType) and _package(callee) in packages:
                    add(code_of(callee), callee.__globals__)

    for function in functions:
        add(code_of(function), function.__globals__)
    return found


def _named_by(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Callable[..., Any]]:
    """The callables that some code names: as a global, like `head`, or in a module, like `tanks.head`."""
    modules = [namespace[name] for name in code.co_names if isinstance(namespace.get(name), types.ModuleType)]
    for scope in [namespace, *map(vars, modules)]:
        yield from filter(callable, map(scope.get, code.co_names))


def _package(function: types.FunctionType) -> str:
    return (function.__module__ or "").partition(".")[0]
