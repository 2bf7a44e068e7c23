"""Writing gradguard's log lines and warnings."""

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
    """Issue a `GradientWarning`. Where warnings are errors it is logged instead, so that it never stops training."""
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


def log_line(line: str, may_hold_up_a_step: bool = False) -> None:
    """Log one line. If a running step may be waiting for the current thread, the log thread has to write it."""
    if may_hold_up_a_step:
        on_log_thread(lambda: log_line(line))
    else:
        log.warning("%s", printable(line))


def log_report(report: Report) -> None:
    if log.hasHandlers():
        log.error("%s", report)
    else:
        console(sys.stderr).print(report)


def log_unraised(error: BaseException) -> None:
    """Log an error that will never be raised. Except in a notebook, a `GradientError` has had its report shown."""
    if not isinstance(error, GradientError):
        on_log_thread(lambda: log.error("An error while a fault was handled", exc_info=error))
    elif running_shell():
        on_log_thread(lambda: log_report(error.report))


def on_log_thread(work: Callable[[], None]) -> None:
    """Run something short on the log thread, and wait a moment for it. Use it where a step may be waiting for us.

    The user's `logging.info("%s", loss)` holds a handler's lock while it waits for the step that computes `loss`. If
    that step's callback logged something itself, it would wait for the same lock for ever.
    """
    done = threading.Event()

    def task() -> None:
        try:
            work()
        finally:
            done.set()

    writer.offer(task)
    done.wait(WRITE_SECONDS)
