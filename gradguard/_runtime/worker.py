"""Background threads, with queues that callbacks can feed without waiting."""

import logging
import queue
import threading
from collections.abc import Callable

log = logging.getLogger("gradguard")
_local = threading.local()


def enter_background() -> None:
    """Mark this thread as gradguard's own, so that it never waits for reports or raises a user's fault."""
    _local.background = True


def in_background() -> bool:
    return getattr(_local, "background", False)


class Worker:
    """A daemon thread with a bounded queue. An executor would refuse the last task, at interpreter exit."""

    def __init__(self, name: str, size: int) -> None:
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue(size)
        self._name, self._thread, self._lock = name, None, threading.Lock()

    @property
    def started(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()

    def _serve(self) -> None:
        enter_background()
        while True:
            task = self._tasks.get()
            try:
                task()
            except Exception:
                log.exception("gradguard failed to deliver a report")
            finally:
                del task
                self._tasks.task_done()

    def offer(self, task: Callable[[], None]) -> bool:
        """Queue a task, unless the queue is full."""
        try:
            self._tasks.put_nowait(task)
        except queue.Full:
            return False
        return True

    def drain(self) -> None:
        if not in_background():
            self._tasks.join()
