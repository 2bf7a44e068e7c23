"""What gradguard says by itself: log lines and warnings."""

import sys
import threading
import warnings
from collections.abc import Callable

from .._report import GradientError, GradientWarning, Report, printable
from .._report.cells import running_shell
from .._report.display.text import console
from .worker import Worker, log

# Long enough for a line to be written before the process is killed, and short enough not to look like a hang.
WRITE_SECONDS = 1.0

writer = Worker("gradguard-log")


def warn(message: Report | str) -> None:
    """A warning that never stops a run, even where warnings are errors."""
    try:
        warnings.warn_explicit(GradientWarning(message), GradientWarning, "gradguard", 0, registry={})
    except GradientWarning:
        log.warning("%s", message)


class WarnOnce:
    """Like `warn`, but only the first message for each key is given."""

    def __init__(self) -> None:
        self._keys: set[object] = set()

    def __call__(self, key: object, message: str) -> None:
        if key not in self._keys:
            self._keys.add(key)
            warn(message)


def log_line(line: str) -> None:
    log.warning("%s", printable(line))


def log_report(report: Report) -> None:
    if log.hasHandlers():
        log.error("%s", report)
    else:
        console(sys.stderr).print(report)


def log_unraised(error: BaseException) -> None:
    """Log an error that will never be raised. Except in a notebook, a `GradientError` has had its report shown."""
    if not isinstance(error, GradientError):
        aside(lambda: log.error("An error while a fault was handled", exc_info=error))
    elif running_shell():
        aside(lambda: log_report(error.report))


def aside(work: Callable[[], None]) -> None:
    """Have something short done on behalf of a thread that a running step may be waiting for.

    `logging.info("%s", loss)` holds a handler's lock while it waits for the step. So a callback that took the same lock
    would never return, and another thread has to do the work.
    """
    done = threading.Event()

    def task() -> None:
        try:
            work()
        finally:
            done.set()

    writer.offer(task)
    done.wait(WRITE_SECONDS)
