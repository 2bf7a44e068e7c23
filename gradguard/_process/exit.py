"""Two things that an exit handler can't do in Python alone: fail the exit status, and leave a thread inside XLA.

Python has chosen its status by the time the handlers run, and ignores what they raise. `os._exit` there would skip the
other handlers, and lose whatever open files haven't written yet. The C library's own exit functions run after all that.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO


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


_workers: set[int] = set()  # the ids of those that have been seen to


def at_end_of_forked_worker(has_failed: Callable[[], bool]) -> None:
    """A forked `multiprocessing` worker leaves by `os._exit`. Have it ask `has_failed` first, and then exit with 1."""
    processes = sys.modules.get("multiprocessing")
    if not processes or not processes.parent_process() or os.getpid() in _workers:
        return
    _workers.add(os.getpid())
    if processes.get_start_method() == "spawn":  # that one ends as any script does
        return

    def finish() -> None:
        if has_failed():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    from multiprocessing import util

    util.Finalize(None, finish, exitpriority=-1000)  # after its queues have sent all that they hold


class _Unflushable:
    """For systems without that function: Python exits with 120 if it can't flush standard error."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError("a checked step failed")


def make_safe_to_leave_behind(patience: float) -> bool:
    """Let Python exit as usual while a thread is inside XLA, and say whether that is possible on this system."""
    try:
        c = ctypes.CDLL("libc.so.6")
    except OSError:
        return False
    # Python kills a thread that comes back from XLA during its exit, and unwinding its C++ frames then aborts or
    # crashes. Let it sleep instead, as Python 3.14 does by itself. If the main thread crashes, the alarm ends it.
    for crash in (signal.SIGABRT, signal.SIGSEGV):
        c.signal(int(crash), c.pause)
    signal.alarm(int(patience))
    # Once Python is done, leave with its status at once. C++ would go on to destroy objects that the thread still uses.
    c.on_exit(c["_exit"], None)
    c["__cxa_atexit"](c.fflush, None, None)
    return True
