"""Putting off Ctrl-C while Python runs where an exception would be lost."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

RETRY_SECONDS = 0.01


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # unlike the other way, this ends a `time.sleep` too
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


class _PatientHandler:
    """Passes Ctrl-C on to the `usual` handler, and has it sent again for as long as it `must_wait`."""

    def __init__(self, usual: Callable[..., Any], must_wait: Callable[[], bool]) -> None:
        self._usual, self._must_wait = usual, must_wait
        self.was_called = False
        self._retry: threading.Timer | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.was_called = True
        if self._retry:
            self._retry.cancel()  # if Ctrl-C was pressed twice, one interrupt stands for both
        if self._must_wait():
            self._retry = threading.Timer(RETRY_SECONDS, _interrupt_main_thread)
            self._retry.start()
            return
        signal.signal(number, self._usual)
        self._usual(number, frame)


@contextlib.contextmanager
def interrupts_put_off(must_wait: Callable[[], bool]) -> Iterator[None]:
    """A Ctrl-C that comes inside this block takes effect once `must_wait()` is false, which may be after it."""
    usual = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(usual) or isinstance(usual, _PatientHandler):
        yield
        return
    handler = _PatientHandler(usual, must_wait)
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        if not handler.was_called:
            signal.signal(signal.SIGINT, usual)
