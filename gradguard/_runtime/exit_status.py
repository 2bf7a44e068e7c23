"""A failing exit status, set from an exit handler.

Python has chosen its status by the time those run, and ignores what they raise. `os._exit` there would skip the other
handlers, and lose whatever open files haven't written yet. So the status is changed only once Python has finished.
"""

import ctypes
import os
import sys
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
