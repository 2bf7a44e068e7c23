"""Background threads, with queues that callbacks can feed without waiting."""

import logging
import os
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
    """A daemon thread with a queue of tasks.

    An executor would refuse the last task, at interpreter exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child has none of its parent's threads

    def _reset(self) -> None:
        self._tasks: queue.Queue[Callable[[], None]] = queue.Queue()
        self._starting, self.started = threading.Lock(), False

    def start(self) -> None:
        with self._starting:
            if not self.started:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self.started = True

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

    def offer(self, task: Callable[[], None]) -> None:
        self.start()
        self._tasks.put(task)

    @property
    def waiting(self) -> int:
        return self._tasks.qsize()

    def drain(self) -> None:
        if not in_background():
            self._tasks.join()
