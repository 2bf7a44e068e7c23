"""A function that runs other code on one thread, for as long as an edit is being tried.

It may be held anywhere, as by a class or a `jit`, so the function object itself has to change. Its code becomes a
switch, which calls the new code on this thread and the old code on any other. Since another thread may do that at any
moment, a user's function is asked for its code through `code_of`.
"""

import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any


def code_of(function: types.FunctionType) -> types.CodeType:
    """Its own code, also while it is switched."""
    code = function.__code__
    return code.co_consts[-1] if (code.co_filename, code.co_name) == (__file__, "switch") else code


def with_code(function: types.FunctionType, code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    """A copy of a function, which shares its closure."""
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
    choice = _Choice(function, original, edited)
    with contextlib.ExitStack() as undo:
        if "__wrapped__" not in vars(function):  # `inspect` and JAX follow this, to the real signature and line
            vars(function)["__wrapped__"] = original
            undo.callback(vars(function).pop, "__wrapped__")
        undo.callback(choice.let_go)
        undo.callback(setattr, function, "__code__", old)
        function.__code__ = _switch_code(old, choice.choose)
        yield


class _Choice:
    """Chooses the edited function on the thread that made it, and the original on any other."""

    def __init__(self, function: types.FunctionType, original: Callable[..., Any], edited: Callable[..., Any]) -> None:
        self._function = weakref.ref(function)
        self._by_thread: dict[int | None, Callable[..., Any]] = {None: original, threading.get_ident(): edited}

    def choose(self) -> Any:
        choices = self._by_thread
        return choices.get(threading.get_ident()) or choices.get(None) or self._function()

    def let_go(self) -> None:
        """JAX's tracebacks keep a switch's code alive, and it must not keep the user's objects."""
        self._by_thread = {}


def _switch_code(old: types.CodeType, choose: Callable[[], Callable[..., Any]]) -> types.CodeType:
    """Code that passes a call on to `choose()`, with `old` for its last constant.

    Python wants it to have as many free variables as the old code.
    """
    names = ", ".join(f"free{i}" for i in range(len(old.co_freevars)))
    text = f"""
def outer({names}):
    def switch(*args, **kwargs):
        choose = "choose"
        return choose()(*args, **kwargs)
        [{names}]
"""
    code = _inner(_inner(compile(text, __file__, "exec")))
    constants = [choose if constant == "choose" else constant for constant in code.co_consts]
    return code.replace(co_consts=(*constants, old))


def _inner(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
