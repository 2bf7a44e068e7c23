"""From a fault to the user.

A fault belongs to the checked function and the thread that met it: to one `Run`. In eager code it is explained and
acted on at once. In a compiled program the callback logs a line and queues it, and a background thread explains it. If
that ends in an error, the first of these raises it:

- `wait()` on that thread, or the same function's next call from Python;
- a later failing step of the same function, which stops a loop over a compiled step (see `stopping`);
- the end of the process. The end of a notebook cell shows its report instead.
"""

import atexit
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, cast

import jax
import numpy as np

from .._jax.placement import Placement, has_backend
from .._jax.tracing import is_staging, is_untransformed
from .._process.exit import at_end_of_forked_worker, fail_at_exit
from .._report import GradientError
from .._report.cells import running_shell
from .._source import frames
from . import enclosure, notebook, output
from .budget import EXIT_GRACE_SECONDS, has_stragglers, join_stragglers, within
from .deadline import OutOfTime
from .faults import Fault, Hold, Receive
from .output import warn as warn
from .runs import OnFault as OnFault, Run, describer, explainer
from .stopping import fail_if_ended_early, fail_if_overdue, must_fail_now
from .worker import Worker, in_background

MAX_RUNS = 256  # beyond this, the oldest runs that have nothing left to say are forgotten

records = Worker("gradguard-records")

_runs: dict[tuple["Channel", threading.Thread], Run] = {}
_platforms: set[str] = set()  # those that checked steps have been compiled for


class Watcher(Protocol):
    """A watched run. It looks at its steps late, so the last few are left to `wait()`."""

    thread: threading.Thread

    @property
    def is_done(self) -> bool: ...

    def catch_up(self, is_ending: bool) -> None: ...

    def end_without_replays(self) -> None: ...


_watchers: dict[Watcher, None] = {}  # in the order of their first steps, which is the same in every process


def add_watcher(watcher: Watcher) -> None:
    drop_finished_watchers()
    _watchers[watcher] = None
    _look_after_the_end()


def drop_finished_watchers() -> None:
    for watcher in list(_watchers):
        if watcher.is_done:
            _watchers.pop(watcher, None)


def _catch_up(is_chosen: Callable[[threading.Thread], bool], is_ending: bool = False) -> None:
    try:
        for watcher in list(_watchers):
            if is_ending and jax.process_count() > 1:  # one can't replay without the others
                watcher.end_without_replays()
            elif is_chosen(watcher.thread):
                watcher.catch_up(is_ending)
    finally:
        drop_finished_watchers()


def _catch_up_unasked(is_chosen: Callable[[threading.Thread], bool], is_ending: bool) -> list[BaseException]:
    """Where nothing can be raised."""
    errors: list[BaseException] = []
    if _watchers and (is_ending or jax.process_count() == 1):
        try:
            _catch_up(is_chosen, is_ending)
        except GradientError as error:
            output.log_report(error.report)
            errors.append(error)
        except Exception as error:
            output.log_unraised(error)
    return errors


def check_policy(on_fault: Any) -> None:
    allowed = ("raise", "warn", "status")
    if not callable(on_fault) and not (isinstance(on_fault, str) and on_fault in allowed):
        raise ValueError(f"on_fault must be {', '.join(map(repr, allowed))} or a function, but got {on_fault!r}.")


class Channel:
    """Where the faults of one checked function go. `origin` is the same for wrappers that one line makes again."""

    def __init__(self, policy: OnFault, origin: Hashable = None) -> None:
        self.policy: OnFault = policy
        self.origin = origin

    def deliver(self, fault: Fault) -> None:
        """Deal with a fault of eager code."""
        thread = threading.current_thread()
        try:
            self._run_on(thread).handle(fault)
        except BaseException:
            _end([(self, thread)])
            raise
        self.raise_pending()

    def queue(self, fault: Fault, thread: threading.Thread) -> None:
        """Leave a fault to the background thread, on behalf of `thread`."""
        self._run_on(thread).enqueue(fault)

    def raise_pending(self) -> None:
        """Raise what a compiled step of this function has met on this thread."""
        key = (self, threading.current_thread())
        if (run := _runs.get(key)) is None or run.spans_processes or in_background():
            return
        if run.recalled_at is not None:  # steps that are still under way belong to this run too
            within(math.inf, _finish_steps)
        if self.policy == "raise":
            run.wait_for_error()
        if run.errors:
            raise _end([key])[0]

    def was_healthy(self) -> None:
        """A healthy eager call ends a run, so that the same fault is reported again if it comes back."""
        key = (self, threading.current_thread())
        if (run := _runs.get(key)) is not None and run.is_idle and not run.errors:
            _end([key])

    def receiver(
        self, make_fault: Callable[[Callable[[], Any]], Fault], placement: Placement, hold: Hold | None = None
    ) -> Receive:
        """What a tripwire calls. `make_fault` gets the thunk for the data, and `hold` may keep the fault back."""
        compiler = threading.current_thread()
        compiled_in = getattr(enclosure.on_thread(compiler), "wrapper", None)
        if placement.compiled:
            _get_ready(placement)

        def receive(data: Callable[[], Any], repeats: int) -> None:
            fault, thread = make_fault(data), threading.current_thread()
            fault.repeats = repeats
            if hold and (fault := hold(fault)) is None:
                return None
            around = enclosure.on_thread(thread)
            if placement.compiled and is_foreign(thread):
                # XLA doesn't say who started a program. One on a single CPU keeps that thread waiting, so an enclosure
                # there is its own. Any other may be an earlier step, which is still running.
                is_waited_for = placement.devices == 1 and placement.platform == "cpu"
                around = enclosure.of_wrapper(compiled_in) or (enclosure.on_thread(compiler) if is_waited_for else None)
                thread = compiler
            if around is not None and around.take(self, fault):
                return fail_if_ended_early(self.policy, fault, placement)
            if placement.compiled:
                self._defer(fault, thread, placement)
            else:
                self.deliver(fault)

        return receive

    def _defer(self, fault: Fault, thread: threading.Thread, placement: Placement) -> None:
        """In a callback: queue a fault, unless it is time to stop the loop that it is in."""
        run = self._run_on(thread)
        run.spans_processes |= placement.spans_processes
        if not in_background() and must_fail_now(run, fault, placement):
            run.count_last_step()
            error = _end([(self, thread)])[0]
            notebook.note_raised_in_callback(error)
            raise error
        fail_if_overdue(run, placement)
        run.enqueue(fault)
        fail_if_ended_early(self.policy, fault, placement)

    def _run_on(self, thread: threading.Thread) -> Run:
        if (run := _runs.get((self, thread))) is not None:
            return run
        _end(key for key, old in list(_runs.items())[:-MAX_RUNS] if old.is_idle and not old.errors)
        return _runs.setdefault((self, thread), Run(self.policy))


def channel(key: Hashable, policy: OnFault) -> Channel:
    """A channel for a new wrapper of the function that `key` stands for.

    A loop may wrap its loss anew at each step, and a step wraps it anew when it is traced again. So a wrapper takes
    over the run of an earlier one from the same line: if that has nothing to raise, so that one fault still gets one
    report, or if the step is being traced again just to raise it.
    """
    handler = policy if isinstance(policy, str) else (id(getattr(policy, "__self__", policy)), _name_of(policy))
    new = Channel(cast(OnFault, policy), origin=(frames.calling_line(), key, handler))
    for (earlier, thread), run in list(_runs.items()):
        if earlier.origin == new.origin and thread is threading.current_thread():
            is_quiet = policy != "raise" and run.is_idle and not run.errors
            if is_quiet or (run.recalled_at is not None and is_staging()):
                return earlier
    return new


def _name_of(function: Any) -> str | None:
    return getattr(function, "__name__", None)


def is_foreign(thread: threading.Thread) -> bool:
    """Whether Python didn't start a thread, as it didn't those on which XLA runs some callbacks."""
    return isinstance(thread, threading._DummyThread)


def _end(keys: Iterable[tuple[Channel, threading.Thread]]) -> list[BaseException]:
    """End some runs, and give their errors. Only the first can be raised, so the others must be in the log."""
    errors: list[BaseException] = []
    for key in keys:
        if (run := _runs.pop(key, None)) is not None:
            run.tell_total()
            errors += run.take_errors()
            if not run.is_idle:  # its remaining reports are still to be logged, and waited for
                _runs[Channel(run.policy), key[1]] = run
    for error in errors[1:]:
        output.log_unraised(error)
    return errors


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
    _catch_up(_is_ours)
    if errors := _settle(_is_ours):
        raise errors[0]


def wait_for_steps() -> None:
    """Block until the steps that are under way have made their records. The sinks may not have got those yet."""
    if records.started and not in_background() and is_untransformed():
        within(math.inf, _finish_steps)


def _is_ours(thread: threading.Thread) -> bool:
    return thread is threading.current_thread() or is_foreign(thread) or not thread.is_alive()


def _settle(is_chosen: Callable[[threading.Thread], bool], patience: float = math.inf) -> list[BaseException]:
    """Deliver all that is under way. Then end the runs of the chosen threads, and give their errors."""
    if explainer.started or records.started:
        with contextlib.suppress(OutOfTime):
            within(patience, _finish_steps)
    records.drain()
    for run in list(_runs.values()):
        run.finish()
    errors = _end([key for key in list(_runs) if is_chosen(key[1])])
    output.writer.drain()
    return errors


_increment = jax.jit(lambda x: x + 1)


def _finish_steps() -> None:
    """A tripwire has no effect for `jax.effects_barrier` to wait on, but a device runs its programs in order.

    On CPUs that order holds only among programs that span several devices, which are the ones that run late there.
    """
    backends = [None, *filter(has_backend, list(_platforms))]
    for devices in {tuple(jax.local_devices(backend=backend)) for backend in backends}:
        everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "devices"), jax.P("devices"))
        jax.block_until_ready(_increment(jax.device_put(np.zeros(len(devices), np.int32), everywhere)))


def _get_ready(placement: Placement) -> None:
    """Called as a checked step is compiled, since Python may refuse to start a thread by the time that it fails."""
    _platforms.add(placement.platform)
    explainer.start()
    if placement.spans_processes:
        describer.start()
    output.writer.start()
    _look_after_the_end()


def _look_after_the_end() -> None:
    """That of a notebook's cell, or of a forked process, neither of which runs Python's exit handlers."""
    at_end_of_forked_worker(_last_errors)
    if shell := running_shell():
        shell.events.register("post_run_cell", _after_cell)
        notebook.show_errors_as_reports(shell)


def _after_cell(result: Any) -> None:
    _catch_up_unasked(_is_ours, is_ending=False)
    for error in _settle(_is_ours)[:1]:
        output.log_unraised(error)


@atexit.register
def _at_exit() -> None:
    if _last_errors() and not hasattr(sys, "ps1") and not running_shell():
        fail_at_exit()


def _last_errors() -> bool:
    """Deliver all that is left as the process ends, and say whether there was an error."""
    # A replay that was given up on may occupy the devices for ever.
    errors = [] if has_stragglers() else _catch_up_unasked(lambda thread: True, is_ending=True)
    errors += _settle(lambda thread: True, EXIT_GRACE_SECONDS if has_stragglers() else math.inf)
    join_stragglers()
    if errors:
        first_line = str(errors[0]).partition("\n")[0]
        print(f"{type(errors[0]).__name__}: {first_line}", file=sys.stderr)
    return bool(errors)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runs.clear)  # they are the parent's faults
    os.register_at_fork(after_in_child=_watchers.clear)
