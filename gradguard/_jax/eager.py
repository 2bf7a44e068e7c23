"""What it takes to look at eager JAX code without changing how it behaves.

JAX shows each operation to the current trace, and has no other hook. But some code asks whether there is a trace: Flax
refuses to change a module under another one than it was made under, and `jax.set_mesh` refuses to work under any. So
a trace that only looks has to pass for the one around it.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import numpy as np

from .tracing import current_trace, is_untransformed, trace_state

# NumPy reads an array on a CPU through the buffer protocol, which is a method only from Python 3.12 on.
SEES_ALL_READS = sys.version_info >= (3, 12)
_READING_METHODS = """__array__ __bool__ __buffer__ __complex__ __dlpack__ __float__ __index__ __int__ item tobytes
    tolist""".split()


class UnseenTrace(jax.core.Trace):
    """A trace without tracers of its own, which Flax and `jax.set_mesh` take for the one around it."""

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        # Otherwise JAX replaces a hijax primitive by its body before this trace sees it, and so loses its rule.
        self.requires_low = False
        _let_meshes_be_set()

    @property
    def _weakref(self) -> Any:
        """JAX tells traces apart by this. To `jit` it must be another, or cached calls would never come here."""
        if sys._getframe(1).f_code is not trace_state.__code__:
            return self._own_reference
        trace = self.parent_trace
        while isinstance(trace, UnseenTrace):
            trace = trace.parent_trace
        return trace._weakref

    @_weakref.setter
    def _weakref(self, reference: weakref.ref[Any]) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._own_reference = reference


@functools.cache
def _let_meshes_be_set() -> None:
    core, mesh_file = trace_state.__globals__, inspect.getfile(jax.set_mesh)
    is_clean = core["trace_state_clean"]

    def trace_state_clean() -> bool:
        return is_clean() or (sys._getframe(1).f_code.co_filename == mesh_file and is_untransformed())

    core["trace_state_clean"] = trace_state_clean


class _Readers(threading.local):
    callbacks: tuple[Callable[[jax.Array], None], ...] = ()
    count = 0


_readers = _Readers()


@contextlib.contextmanager
def noting_reads(callback: Callable[[jax.Array], None]) -> Iterator[None]:
    """Meanwhile, `callback` gets each array that this thread turns into a number, a truth value or a NumPy array."""
    _wrap_reading_methods()
    before = _readers.callbacks
    _readers.callbacks = (*before, callback)
    try:
        yield
    finally:
        _readers.callbacks = before


def read_unnoted(array: jax.Array) -> np.ndarray:
    """An array's values, for gradguard itself. That must not count as a read by the user's code."""
    before = _readers.callbacks, _readers.count
    _readers.callbacks = ()
    try:
        return np.asarray(array)
    finally:
        _readers.callbacks, _readers.count = before


def count_reads() -> int:
    """A number that grows whenever this thread reads an array in that way."""
    _wrap_reading_methods()
    return _readers.count


@functools.cache
def _wrap_reading_methods() -> None:
    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def read(array: jax.Array, *args: Any, **kwargs: Any) -> Any:
            _readers.count += 1
            for callback in _readers.callbacks:
                callback(array)
            return method(array, *args, **kwargs)

        return read

    array_class = sys.modules["jaxlib._jax"].ArrayImpl
    for name in _READING_METHODS:
        if hasattr(array_class, name):
            setattr(array_class, name, noting(getattr(array_class, name)))


def empty_stores(fun: Any) -> None:
    """A Python function that a primitive holds notes its result's structure, and refuses to do that twice."""
    for store in filter(None, getattr(fun, "stores", ())):
        store.reset()


def call_flat(fun: Any, args: Any) -> Any:
    """Call such a function, perhaps not for the first time."""
    empty_stores(fun)
    return getattr(fun, "call_wrapped", fun)(*args)


def taken_apart(result: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of what such a function returns, and how to put others in their places. That holds no leaf."""
    if hasattr(result, "update"):  # newer JAX has a class of its own for a `shard_map`'s results
        return list(result), result.update([None] * len(result)).update
    leaves, tree = jax.tree.flatten(result)
    return leaves, tree.unflatten
