"""Notices what a script does that can't be taken back, so that the lagged calls before it can be checked first.

Reading an array comes before printing or saving it. Opening a file for writing comes even earlier, and empties the last
good checkpoint. `os._exit` leaves no later chance. And deleting an array may take it from the history.
"""

import builtins
import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ...._jax.patches.array_reads import gating_arrays
from ..wrappers import Function


class _Gated:
    """A built-in function with a call before it. Like the built-in, it doesn't become a method in a class."""

    def __init__(self, original: Function, before: Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._before = original, before

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._before(*args, **kwargs)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


@contextlib.contextmanager
def gates(before_output: Callable[[jax.Array | None], None], before_delete: Callable[[], None]) -> Iterator[None]:
    """A context with gates on all threads. `before_output` gets the array that is about to be read, if there is one."""

    def before_open(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        if "w" in str(mode) or "x" in str(mode):
            before_output(None)

    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, gated: _Gated) -> None:
            original = getattr(owner, name)
            setattr(owner, name, gated)
            # If something else has replaced it since, as a test's mock does, that will put the gated one back.
            undo.callback(lambda: getattr(owner, name) is gated and setattr(owner, name, original))

        undo.enter_context(gating_arrays(before_output, before_delete))
        gated_open = _Gated(io.open, before_open)  # `pathlib` and `zipfile` call it by this name
        replace(builtins, "open", gated_open if builtins.open is io.open else _Gated(builtins.open, before_open))
        replace(io, "open", gated_open)
        replace(os, "_exit", _Gated(os._exit, lambda *_, **__: before_output(None)))
        yield
