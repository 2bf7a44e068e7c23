"""Background threads: queues that callbacks can feed without waiting, and a hard limit on a diagnosis's time."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable

import jax

from .._program import compat
from .._program.tape import OutOfTime, set_deadline

log = logging.getLogger("gradguard")
_local = threading.local()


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
        _local.background = True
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


def within(seconds: float, task: Callable[[], None], x64: bool) -> None:
    """Run a task on a thread of its own, clear of the caller's JAX contexts, and raise what it raises.

    After `seconds`, raise OutOfTime. The task then stops by itself, once the operation that it is in returns.
    """
    errors: list[BaseException] = []
    deadline = [time.monotonic() + seconds]

    def run() -> None:
        set_deadline(deadline)
        quiet = jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow")
        with contextlib.ExitStack() as stack:
            for context in (jax.enable_x64(x64), compat.lenient(), *quiet):
                stack.enter_context(context)
            task()

    def apart() -> None:
        _local.background = True
        try:
            run()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=apart, name="gradguard-replay", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it exits
        return run()
    try:
        thread.join(None if math.isinf(seconds) else seconds)
    finally:
        deadline[0] = 0
    if thread.is_alive():
        stragglers.append(thread)
        raise OutOfTime
    if errors:
        raise errors[0]
    return None


stragglers: list[threading.Thread] = []  # Python aborts if one of these is still inside XLA when it exits
