"""Making a user's function run edited code on one thread, while a fix is being tried.

A class, a closure or a `jit` may hold a reference to the function, so the function object itself has to change. Its
`__code__` is replaced by a small *switch*, which calls the edited code on this thread and the old code on any other.
That may happen on another thread at any moment, so always read a user's `function.__code__` through `code_of`.
"""

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any


def code_of(function: types.FunctionType) -> types.CodeType:
    """A function's own code object, even while it is replaced by a switch."""
    code = function.__code__
    return code.co_consts[-1] if (code.co_filename, code.co_name) == (__file__, "switch") else code


def with_code(function: types.FunctionType, code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    """A copy of a function that has other code and other globals, and shares its closure."""
    cells = dict(zip(code_of(function).co_freevars, function.__closure__ or ()))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = types.FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


@contextlib.contextmanager
def switched(function: types.FunctionType, edited: Callable[..., Any]) -> Iterator[None]:
    """Within this, a call of `function` on this thread goes to `edited`."""
    old = function.__code__
    original = with_code(function, old, function.__globals__)
    choice = _ThreadChoice(function, original, edited)
    with contextlib.ExitStack() as undo:
        if "__wrapped__" not in vars(function):  # `inspect` and JAX follow this, to the real signature and line
            vars(function)["__wrapped__"] = original
            undo.callback(vars(function).pop, "__wrapped__")
        undo.callback(choice.release)
        undo.callback(setattr, function, "__code__", old)
        function.__code__ = _switch_code(old, choice.choose)
        yield


class _ThreadChoice:
    """Chooses the edited function on the thread that made it, and the original on any other."""

    def __init__(self, function: types.FunctionType, original: Callable[..., Any], edited: Callable[..., Any]) -> None:
        self._function = weakref.ref(function)
        self._by_thread: dict[int | None, Callable[..., Any]] = {None: original, threading.get_ident(): edited}

    def choose(self) -> Any:
        choices = self._by_thread
        return choices.get(threading.get_ident()) or choices.get(None) or self._function()

    def release(self) -> None:
        """Drop both functions. JAX's tracebacks keep the switch alive, which must not keep the user's objects alive."""
        self._by_thread = {}


def _switch_code(old: types.CodeType, choose: Callable[[], Callable[..., Any]]) -> types.CodeType:
    """A code object that passes each call on to `choose()`. Its last constant is `old`, for `code_of` to find.

    Python only accepts a new `__code__` with as many free variables as the old one. The line after `return` makes them.
    """
    names = ", ".join(f"free{i}" for i in range(len(old.co_freevars)))
    text = f"""
def outer({names}):
    def switch(*args, **kwargs):
        choose = "choose"
        return choose()(*args, **kwargs)
        [{names}]
"""
    code = _nested_code(_nested_code(compile(text, __file__, "exec")))
    constants = [choose if constant == "choose" else constant for constant in code.co_consts]
    return code.replace(co_consts=(*constants, old))


def _nested_code(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
