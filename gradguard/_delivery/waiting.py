"""Waiting for the reports that are still under way: in `gg.wait()`, after a notebook cell, and as the process ends."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from .._jax.placement import Placement, has_backend
from .._jax.tracing import is_untransformed
from .._process.exit import at_exit
from .._process.fork import after_fork, at_end_of_forked_worker
from .._report import GradientError
from .._report.cells import running_shell
from . import notebook, output
from .budget import EXIT_GRACE_SECONDS, has_abandoned_tasks, leave_abandoned_tasks, within
from .deadline import OutOfTime
from .fault_queue import close_queues, describer, explainer, open_queues
from .pause import pause
from .worker import Worker, in_background, is_foreign

ThreadTest = Callable[[threading.Thread], bool]

records = Worker("gradguard-records")  # passes the records of monitors and probes to their sinks

_platforms: set[str] = set()  # those that checked steps have been compiled for


class Watcher(Protocol):
    """A training run under `gg.watch`. It looks at its steps a few steps late, so the last ones are left to `wait`."""

    thread: threading.Thread

    @property
    def is_done(self) -> bool: ...

    def catch_up(self, is_ending: bool) -> None: ...

    def end_without_replays(self) -> None: ...


_watchers: dict[Watcher, None] = {}  # in the order of their first steps, which is the same in every process
after_fork(_watchers.clear)


def add_watcher(watcher: Watcher) -> None:
    drop_finished_watchers()
    _watchers[watcher] = None
    _hook_cells_and_workers()


def drop_finished_watchers() -> None:
    for watcher in list(_watchers):
        if watcher.is_done:
            _watchers.pop(watcher, None)


def _catch_up_watchers(is_chosen: ThreadTest, is_ending: bool = False) -> None:
    try:
        for watcher in list(_watchers):
            if is_ending and jax.process_count() > 1:  # one process can't replay without the others
                watcher.end_without_replays()
            elif is_chosen(watcher.thread):
                watcher.catch_up(is_ending)
    finally:
        drop_finished_watchers()


def _catch_up_without_raising(is_chosen: ThreadTest, is_ending: bool) -> list[BaseException]:
    """Like `_catch_up_watchers`, for a handler that can't raise. Errors are logged, and a `GradientError` returned."""
    if _watchers and (is_ending or jax.process_count() == 1):
        try:
            _catch_up_watchers(is_chosen, is_ending)
        except GradientError as error:
            output.log_report(error.report)
            return [error]
        except Exception as error:
            output.log_unraised(error)
    return []


def wait() -> None:
    """Block until every report and record from finished steps is delivered, and raise a `GradientError` if one is due.

    It raises the faults of this thread, and of threads that have ended.

    ```python
    step = jax.jit(gg.checked_grad(jnp.sqrt))
    try:
        step(0.0)   # a compiled step leaves its fault to a background thread
        gg.wait()
    except gg.GradientError as error:
        print(error.report)
    ```

    Raises:
        GradientError: For a fault under `on_fault="raise"` that has not been raised yet.
    """
    if in_background():
        return
    _catch_up_watchers(_is_ours)
    if errors := _deliver_all(_is_ours):
        raise errors[0]


def wait_for_steps() -> None:
    """Block until the steps that are under way have made their records. The sinks may not have got those yet."""
    if records.started and not in_background() and is_untransformed():
        wait_for_devices()


def _is_ours(thread: threading.Thread) -> bool:
    """Whether a thread's faults are for the current thread to raise: they are its own, or nobody else would."""
    return thread is threading.current_thread() or is_foreign(thread) or not thread.is_alive()


def _deliver_all(is_chosen: ThreadTest, seconds_for_devices: float = math.inf) -> list[BaseException]:
    """Deliver all that is under way. Then close the queues of the chosen threads, and return their errors."""
    with pause():
        if explainer.started or records.started:
            with contextlib.suppress(OutOfTime):
                wait_for_devices(seconds_for_devices)
        records.drain()
        for queue in list(open_queues.values()):
            queue.finish()
    errors = close_queues([key for key in list(open_queues) if is_chosen(key[1])])
    output.writer.drain()
    return errors


_increment = jax.jit(lambda x: x + 1)


def wait_for_devices(seconds: float = math.inf) -> None:
    """Block until the programs that have been dispatched have run, with their callbacks, or raise OutOfTime.

    A tripwire has no effect for `jax.effects_barrier` to wait on. But a device runs its programs in order, so this runs
    a tiny one on all devices. On CPUs that order holds only among programs that span several devices, but those are the
    ones that can still be running there.
    """

    def run_everywhere() -> None:
        backends = [None, *filter(has_backend, list(_platforms))]
        for devices in {tuple(jax.local_devices(backend=backend)) for backend in backends}:
            everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "devices"), jax.P("devices"))
            jax.block_until_ready(_increment(jax.device_put(np.zeros(len(devices), np.int32), everywhere)))

    within(seconds, run_everywhere)


def prepare_for_faults(placement: Placement) -> None:
    """Start the background threads as a checked step is compiled.

    By the time that it fails, Python may be exiting, and then starts no thread.
    """
    _platforms.add(placement.platform)
    explainer.start()
    if placement.spans_processes:
        describer.start()
    output.writer.start()
    _hook_cells_and_workers()


def _hook_cells_and_workers() -> None:
    """Deliver reports at the end of a notebook cell and of a forked worker, where no `atexit` handler runs."""
    at_end_of_forked_worker(_deliver_at_exit)
    if shell := running_shell():
        shell.events.register("post_run_cell", _after_cell)
        notebook.show_errors_as_reports(shell)


def _after_cell(result: object) -> None:
    _catch_up_without_raising(_is_ours, is_ending=False)
    if errors := _deliver_all(_is_ours):
        output.log_unraised(errors[0])


def _deliver_at_exit() -> bool:
    """Deliver all that is left as the process ends. Returns whether there was an error."""
    # A replay that was given up on may occupy the devices for ever.
    errors = [] if has_abandoned_tasks() else _catch_up_without_raising(lambda thread: True, is_ending=True)
    errors += _deliver_all(lambda thread: True, EXIT_GRACE_SECONDS if has_abandoned_tasks() else math.inf)
    leave_abandoned_tasks()
    if errors:
        first_line = str(errors[0]).partition("\n")[0]
        print(f"{type(errors[0]).__name__}: {first_line}", file=sys.stderr)
    return bool(errors)


# An interactive session doesn't fail for an error that it has long moved on from.
at_exit(lambda: _deliver_at_exit() and not hasattr(sys, "ps1") and not running_shell())
