"""Background threads, with queues that callbacks can feed without waiting."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .._process.fork import after_fork

log = logging.getLogger("gradguard")
_local = threading.local()
_Result = TypeVar("_Result")


def enter_background() -> None:
    """Mark this thread as gradguard's own, so that it never waits for reports or raises a user's fault."""
    _local.background = True


def in_background() -> bool:
    return getattr(_local, "background", False)


def is_foreign(thread: threading.Thread) -> bool:
    """Whether a thread was started outside Python, like those on which XLA runs some callbacks."""
    return isinstance(thread, threading._DummyThread)


class Worker:
    """A daemon thread with a queue of tasks.

    A `ThreadPoolExecutor` won't do: it refuses tasks once Python is exiting, which is when a last step's fault may
    come.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        after_fork(self._reset)  # a child has none of its parent's threads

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
                del task  # or it would keep its arrays alive until the next task comes
                self._tasks.task_done()

    def offer(self, task: Callable[[], None]) -> None:
        """Queue a task, without waiting for it."""
        self.start()
        self._tasks.put(task)

    def result_of(self, task: Callable[[], _Result]) -> _Result:
        """Run a task on this thread and wait for it. What it raises is raised here."""
        future: Future[_Result] = Future()

        def run() -> None:
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

        self.offer(run)
        return future.result()

    @property
    def waiting(self) -> int:
        return self._tasks.qsize()

    def drain(self) -> None:
        """Wait until all tasks are done. gradguard's own threads don't wait, since they might wait for themselves."""
        if not in_background():
            self._tasks.join()
