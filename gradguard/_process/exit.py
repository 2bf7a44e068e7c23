"""What has to happen as Python exits: failing the exit status, and leaving behind a thread that is inside XLA.

An `atexit` handler can do neither in Python alone. Python has chosen its status by the time that the handlers run, and
ignores what they raise. Calling `os._exit` there would skip the other handlers, and lose what open files haven't
written yet. So this registers exit functions with the C library, which run after all of that.
"""

import atexit
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TextIO


def at_exit(has_failed: Callable[[], bool]) -> None:
    """Call `has_failed` as Python exits, and fail the exit status if it returns True."""
    atexit.register(lambda: has_failed() and fail_at_exit())


def fail_at_exit() -> None:
    """Let Python shut down as usual, and then exit with a status that isn't 0."""
    library = ctypes.CDLL(None) if os.name == "posix" else None
    register = getattr(library, "__cxa_atexit", None)
    if library is None or register is None:
        sys.stderr = _Unflushable(sys.stderr)
        return
    # The C library runs these after Python's own shutdown, the last one first: `fflush(NULL)`, then `_exit(1)`.
    register(library._exit, ctypes.c_void_p(1), None)
    register(library.fflush, None, None)


class _Unflushable:
    """A stream that fails its last flush. Python then exits with 120, which serves where `__cxa_atexit` is missing."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checked step failed")


def make_safe_to_leave_behind(patience: float) -> bool:
    """Let Python exit as usual while a thread is inside XLA. Returns False without glibc, where that can't be done."""
    try:
        c = ctypes.CDLL("libc.so.6")
    except OSError:
        return False
    # Python kills a thread that returns from XLA during the exit, and unwinding its C++ frames then raises one of these
    # signals. With `pause` as the handler that thread sleeps instead, as it does by itself from Python 3.14 on. If it
    # is the main thread that crashes, it would sleep for ever too, so SIGALRM ends the process after `patience`.
    for crash in (signal.SIGABRT, signal.SIGSEGV):
        c.signal(int(crash), c.pause)
    signal.alarm(int(patience))
    # Once Python is done, leave with its status at once. C++ would go on to destroy objects that the thread still uses.
    c.on_exit(c["_exit"], None)
    c["__cxa_atexit"](c.fflush, None, None)
    return True


def exit_now(status: int) -> NoReturn:
    """End the process without unwinding or running `atexit` handlers. What has been printed is kept."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
