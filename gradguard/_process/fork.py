"""Hooks for the start and the end of a forked process."""

import os
import sys
from collections.abc import Callable

from .exit import exit_now

_hooked_workers: set[int] = set()  # process ids


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each child that is forked from this process."""
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=reset)


def at_end_of_forked_worker(has_failed: Callable[[], bool]) -> None:
    """If this is a forked `multiprocessing` worker, call `has_failed` when it ends, and exit with 1 if that is true.

    Such a worker leaves through `os._exit`, and so runs no `atexit` handlers.
    """
    processes = sys.modules.get("multiprocessing")
    if not processes or not processes.parent_process() or os.getpid() in _hooked_workers:
        return
    _hooked_workers.add(os.getpid())
    if processes.get_start_method() == "spawn":  # a spawned worker ends as any script does
        return

    def finish() -> None:
        if has_failed():
            exit_now(1)

    from multiprocessing import util

    util.Finalize(None, finish, exitpriority=-1000)  # after the worker's queues have sent all that they hold
