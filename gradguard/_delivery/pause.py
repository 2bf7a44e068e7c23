"""Borrowing a training loop's devices, for as long as its thread waits for a report.

Devices must start the programs that have collectives in the same order, or each waits for another for ever. NCCL and
older releases of XLA leave that order to the caller, and two threads can't keep one. Where XLA does keep it, each of a
replay's thousands of operations would queue behind up to 32 training steps. So a background replay runs on a mesh only
while the loop's thread is in a `pause`, and that thread stays there until the replay has ended.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator

from .._process.fork import after_fork
from .deadline import Deadline, current_deadline

# A loop that has failed mostly comes to a stop within this time. If it runs on, its report is late by as much.
PATIENCE_SECONDS = 5.0
# A replay that has been told to stop first finishes its operation. One that takes longer than this may never end.
STOPPING_SECONDS = 60.0
_POLL_SECONDS = 0.1


class _Pauses:
    def __init__(self) -> None:
        self.reset()
        after_fork(self.reset)

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.paused = collections.Counter[threading.Thread]()
        self.borrowers: dict[threading.Thread, Deadline] = {}  # by the thread whose devices they have


_state = _Pauses()


@contextlib.contextmanager
def pause() -> Iterator[None]:
    """Lend this thread's devices for a block in which it only waits. After Ctrl-C, a replay that has them is ended."""
    thread = threading.current_thread()
    with _state.changed:
        _state.paused[thread] += 1
        _state.changed.notify_all()
    try:
        yield
    except BaseException:
        if borrower := _state.borrowers.get(thread):
            borrower.abandoned = True
        raise
    finally:
        with _state.changed:
            _state.paused -= collections.Counter([thread])
            _wait_for_borrower(thread)


def _wait_for_borrower(thread: threading.Thread) -> None:
    give_up_at = time.monotonic() + STOPPING_SECONDS
    while (borrower := _state.borrowers.get(thread)) and time.monotonic() < give_up_at:
        if not borrower.must_stop_now():
            give_up_at = time.monotonic() + STOPPING_SECONDS
        try:
            _state.changed.wait(_POLL_SECONDS)
        except KeyboardInterrupt:
            borrower.abandoned = True
            raise


def wait_for_pause(thread: threading.Thread) -> None:
    """Give a loop's thread a few seconds to come to a `pause`."""
    with _state.changed:
        _state.changed.wait_for(lambda: thread in _state.paused, PATIENCE_SECONDS)


@contextlib.contextmanager
def devices_of_paused(thread: threading.Thread) -> Iterator[bool]:
    """Inside a diagnosis: whether `thread` is in a `pause`. If so, it stays there until the block ends."""
    deadline = current_deadline()
    assert deadline is not None
    with _state.changed:
        is_lent = thread in _state.paused and thread not in _state.borrowers
        if is_lent:
            _state.borrowers[thread] = deadline
    try:
        yield is_lent
    finally:
        if is_lent:
            with _state.changed:
                del _state.borrowers[thread]
                _state.changed.notify_all()
