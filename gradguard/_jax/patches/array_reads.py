"""Noticing when Python reads the values of a JAX array, as `float(x)`, `if x > 0` and `np.asarray(x)` do.

What Python or NumPy then computes from those values is hidden from JAX, so a replay can't repeat it. No trace is shown
such a read, and JAX has no hook for it. So the reading methods of JAX's array class are wrapped, at first use.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

# NumPy reads an array on a CPU through the buffer protocol, which is a method only from Python 3.12 on.
SEES_ALL_READS = sys.version_info >= (3, 12)
_READING_METHODS = """__array__ __bool__ __buffer__ __complex__ __dlpack__ __float__ __index__ __int__ item tobytes
    tolist""".split()

_ARRAY = sys.modules["jaxlib._jax"].ArrayImpl
_unwrapped_buffer = getattr(_ARRAY, "__buffer__", None)
_READ_ONLY_BUFFER = 0x11C  # `inspect.BufferFlags.FULL_RO`, which Python 3.11 lacks


class _Readers(threading.local):
    """Who on this thread wants to hear of reads, and how many there have been."""

    callbacks: tuple[Callable[[jax.Array], None], ...] = ()
    count = 0


_readers = _Readers()


@contextlib.contextmanager
def noting_reads(callback: Callable[[jax.Array], None]) -> Iterator[None]:
    """A context in which `callback` gets each array that this thread reads."""
    _wrap_reading_methods()
    before = _readers.callbacks
    _readers.callbacks = (*before, callback)
    try:
        yield
    finally:
        _readers.callbacks = before


def read_unnoted(array: jax.Array) -> np.ndarray:
    """Read an array for gradguard itself, without counting that as a read by the user's code."""
    before = _readers.callbacks, _readers.count
    _readers.callbacks = ()
    try:
        return np.asarray(array)
    finally:
        _readers.callbacks, _readers.count = before


def host_view(array: jax.Array) -> np.ndarray:
    """The memory of an array on one CPU device, for gradguard itself. This goes around the wrappers, to be quick."""
    return np.asarray(_unwrapped_buffer(array, _READ_ONLY_BUFFER) if _unwrapped_buffer else array)


def count_reads() -> int:
    """A number that grows whenever this thread reads an array."""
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

    for name in _READING_METHODS:
        if hasattr(_ARRAY, name):
            setattr(_ARRAY, name, noting(getattr(_ARRAY, name)))
