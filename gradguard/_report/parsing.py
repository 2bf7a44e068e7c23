"""The lock under which the user's text is parsed or compiled again, on any thread.

One thread does so at a time. In some releases of Python 3.11 and 3.12, a parse fails if another starts in the middle of
it (CPython issue 106905), and two `catch_warnings` that overlap leave a filter behind.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Hold the lock, and hide any `SyntaxWarning`: Python showed it already when it first read the file."""
    with _lock, warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        yield
