"""Notices what a script does that can't be taken back, so that the lagged calls before it can be checked first.

Reading an array comes before printing or saving it. Opening a file for writing comes even earlier, and empties the last
good checkpoint. `os._exit` leaves no later chance. And deleting an array may take it from the history.
"""

import builtins
import contextlib
import functools
import io
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ...._jax.patches.array_reads import gating_arrays
from ...._report.cells import running_shell
from ..wrappers import Function


class _Gated:
    """A built-in function with a call before it. Like the built-in, it doesn't become a method in a class."""

    def __init__(self, original: Function, before: Function, name: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._before, self._name = original, before, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._before(*args, **kwargs)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


@contextlib.contextmanager
def gates(before_output: Callable[[jax.Array | None], None], before_delete: Callable[[], None]) -> Iterator[None]:
    """A context with gates on all threads. `before_output` gets the array that is about to be read, if there is one."""

    def before_open(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        if "w" in str(mode) or "x" in str(mode):
            before_output(None)

    def before_exit(*_: Any, **__: Any) -> None:
        before_output(None)

    def replace(names: dict[str, Any], name: str, gated: _Gated) -> None:
        original, names[name] = names[name], gated
        # If something else has replaced it since, as a test's mock does, that will put the gated one back.
        undo.callback(lambda: names.get(name) is gated and names.update({name: original}))

    with gating_arrays(before_output, before_delete), contextlib.ExitStack() as undo:
        # `pathlib` and `zipfile` call `io.open`, and IPython gives a notebook an `open` of its own.
        namespaces = [vars(builtins), vars(io), getattr(running_shell(), "user_ns", {})]
        gated_opens: dict[int, _Gated] = {}  # so that `io.open` is still `open`
        for names in namespaces:
            if callable(original := names.get("open")):
                replace(names, "open", gated_opens.setdefault(id(original), _Gated(original, before_open, "io:open")))
        replace(os.__dict__, "_exit", _Gated(os._exit, before_exit, "os:_exit"))
        yield
