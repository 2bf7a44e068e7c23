"""From a fault to the user: one explanation for a run of failures, then a raise, a warning or a call."""

import atexit
import collections
import contextlib
import ctypes
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import jax
import numpy as np

from .._program import source
from .._report import Finding, GradientError, GradientWarning, Report
from .._report.text import console
from .._settings import settings
from .budget import join_stragglers, within
from .tripwire import Setting
from .worker import Worker, in_background, log

OnFault = Literal["raise", "warn", "status"] | Callable[[Report], Any]
Explain = Callable[[Callable[[Finding], bool]], Report]  # given a test for findings that were already delivered

MAX_QUEUED = 4
MAX_CHANNELS = 256
SLOW_DIAGNOSIS = 10.0  # seconds; after one this long, later failures of the same run are only counted
PATIENCE = 4  # failing steps that may pass while their report is written
LOOP_PATIENCE = 1000  # a shorter scan runs to its end, so that its fault can be raised as a GradientError

reports = Worker("gradguard-reports", 64)
records = Worker("gradguard-records", 10_000)

_lock = threading.Condition()
_pending: list[tuple["Channel", BaseException]] = []
_channels: collections.OrderedDict[Any, "Channel"] = collections.OrderedDict()
_failing: set["Channel"] = set()
_in_flight = 0  # queued faults that will raise


def warn(message: Report | str) -> None:
    """A warning that never stops a run, even where warnings are errors."""
    try:
        warnings.warn_explicit(GradientWarning(message), GradientWarning, "gradguard", 0, registry={})
    except GradientWarning:
        log.warning("%s", message)


def _announce(report: Report) -> None:
    if log.hasHandlers():
        log.error("%s", report)
    else:
        console(sys.stderr).print(report)


class Channel:
    """The failures of one checked function. A run of them ends at `wait()`, or at a healthy call that isn't traced."""

    def __init__(self, policy: OnFault) -> None:
        self.policy = policy
        self.spans_processes = False
        self._reset()
        self._queued = 0

    def _reset(self) -> None:
        self._faults = self._uncounted = 0
        self._slow = False
        self._delivered: dict[Any, Report] = {}
        self._last: Report | None = None

    def _repeated(self, finding: Finding) -> bool:
        return finding.identity in self._delivered or (
            self._last is not None and finding.details.get("inherited", False)
        )

    def _due(self) -> bool:
        """Count a failure, and say whether to look at it. Later ones may be another fault, so a few are."""
        self._faults += 1
        _failing.add(self)
        due = (self._faults <= 3 or str(self._faults).rstrip("0") == "1") and self._queued < MAX_QUEUED
        if not due:
            self._count()
        return due

    def _count(self) -> None:
        if self._last is None:
            self._uncounted += 1
        else:
            self._last.count += 1

    def _deliver(self, explain: Explain, direct: bool) -> None:
        if (
            self._last is not None
            and (self._slow or self._error() is not None or self in _raised)
            and not (direct and self.policy == "raise")
        ):
            with _lock:
                return self._count()
        start = time.monotonic()
        report = explain((lambda finding: False) if self.policy == "raise" else self._repeated)
        if not report.findings:
            return None
        with _lock:
            self._slow = time.monotonic() - start > SLOW_DIAGNOSIS
            if self._repeated(report.findings[0]) and (report.ok or self.policy != "raise"):
                self._last = self._delivered.get(report.findings[0].identity, self._last)
                return self._count()
            self._last = self._delivered[report.findings[0].identity] = report
            report.count, self._uncounted = report.count + self._uncounted, 0
        if callable(self.policy):
            self.policy(report)
        elif self.policy == "warn" or report.ok:
            warn(report)
        else:
            if not direct:
                _announce(report)
            raise GradientError(report)
        return None

    def now(self, explain: Explain) -> None:
        """Deliver a fault on the caller's thread."""
        with _lock:
            due = self._due() or self.policy == "raise"
        if due:
            self._deliver(explain, True)

    def later(self, explain: Explain) -> bool:
        """From a callback: queue a fault. Says whether it is the first of its run."""
        global _in_flight
        raises = self.policy == "raise"

        def task() -> None:
            global _in_flight
            try:
                self._deliver(explain, False)
            except BaseException as error:  # the user's own handler may raise anything
                with _lock:
                    _pending.append((self, error))
            finally:
                with _lock:
                    self._queued -= 1
                    _in_flight -= raises
                    _lock.notify_all()

        with _lock:
            if self._due():
                if reports.offer(task):
                    self._queued += 1
                    _in_flight += raises
                else:
                    _overflow.append(self)
            return self._faults == 1

    def _error(self) -> BaseException | None:
        return next((error for channel, error in _pending if channel is self), None)

    def take_error(self, block: bool) -> BaseException | None:
        """The error that this channel is due to raise, which then is no longer pending."""
        with _lock:
            if block and self.policy == "raise":
                _lock.wait_for(
                    lambda: self._error() is not None or not self._queued, min(settings.time_budget + 5, 1e6)
                )
            error = self._error()
            if error is not None:
                _pending[:] = [item for item in _pending if item[0] is not self]
                _raised.add(self)
            return error

    def end_run(self) -> None:
        with _lock:
            if self._queued or self not in _failing:
                return
            total = sum(report.count for report in self._delivered.values())
            untold = self._last is not None and self.policy == "warn" and total > len(self._delivered)
            title = self._last and self._last.findings[0].title
            _failing.discard(self)
            _raised.discard(self)
            self._reset()
        if untold:
            warn(f"{total} steps failed in all. The last report was: {title}")


_overflow: collections.deque[Channel] = collections.deque(maxlen=MAX_CHANNELS)
_raised: set[Channel] = set()


def check_policy(on_fault: Any, status: bool = True) -> None:
    allowed = ("raise", "warn", "status") if status else ("raise", "warn")
    if not callable(on_fault) and not (isinstance(on_fault, str) and on_fault in allowed):
        raise ValueError(f"on_fault must be {', '.join(map(repr, allowed))} or a function, but got {on_fault!r}.")


def channel(key: Any, policy: Any) -> Channel:
    """The channel for a function. Wrappers that one line makes again and again, as in a loop, share theirs."""
    frame: Any = sys._getframe()
    while frame.f_back and source.authorship(frame.f_code.co_filename) == source.FRAMEWORK:
        frame = frame.f_back
    handler = (
        policy
        if isinstance(policy, str)
        else (id(getattr(policy, "__self__", policy)), getattr(policy, "__name__", None))
    )
    key = (frame.f_code, frame.f_lineno, key, handler)
    with _lock:
        found = _channels[key] = _channels.pop(key, None) or Channel(cast(OnFault, policy))
        if len(_channels) > MAX_CHANNELS:
            _channels.popitem(last=False)
    return found


class Enclosure:
    """Faults from inside a checked call that isn't compiled, held for that call to deal with when it returns."""

    def __init__(self, checks_only: bool) -> None:
        self.checks_only = checks_only
        self.held: dict[Any, tuple[Channel, Explain, bool]] = {}


_enclosures: dict[int, list[Enclosure]] = {}


@contextlib.contextmanager
def enclosing(checks_only: bool) -> Iterator[Enclosure]:
    thread, enclosure = threading.get_ident(), Enclosure(checks_only)
    with _lock:
        _enclosures.setdefault(thread, []).append(enclosure)
    try:
        yield enclosure
    finally:
        with _lock:
            _enclosures[thread].pop()
            if not _enclosures[thread]:
                del _enclosures[thread]


def _hold(key: Any, to: Channel, explain: Explain, is_check: bool, compiled: bool) -> bool:
    with _lock:
        # A callback may run on a thread of XLA's. It can then be placed only if a single thread is in a checked call.
        stack = _enclosures.get(threading.get_ident())
        if stack is None and compiled and len(_enclosures) == 1 and threading.current_thread().name.startswith("Dummy"):
            (stack,) = _enclosures.values()
        if not stack or (stack[-1].checks_only and not is_check):
            return False
        stack[-1].held.setdefault(key, (to, explain, is_check))
        return True


def receiver(to: Channel, explain: Callable[..., Report], setting: Setting, key: Any = None) -> Callable[..., None]:
    """What a tripwire calls. `explain` gets the thunk for the data, and the test for repeats. A check gives a `key`."""
    thread, steps = threading.get_ident(), [0]
    if setting.compiled:
        reports.start()
    to.spans_processes |= setting.spans_processes
    patience = LOOP_PATIENCE if setting.in_loop else PATIENCE if setting.lockstep else 1

    def receive(data: Callable[[], Any]) -> None:
        bound: Explain = lambda repeated: explain(data, repeated)
        if _hold(key or to, to, bound, key is not None, setting.compiled):
            return
        if not setting.compiled:
            return to.now(bound)
        if to in _raised:
            _raised.discard(to)
            to.end_run()
        # A loop over a compiled step never gives gradguard control again, so a later failing step has to stop it.
        # Processes must all stop at the same one, or some would wait for the others for ever. So they go by the count
        # alone, however long a report takes, and not by a handler, which may raise in only some of them.
        if setting.lockstep and to.policy == "raise" and steps[0] >= patience and (error := to.take_error(True)):
            raise error
        steps[0] = 1 if to.later(bound) else steps[0] + 1
        if not setting.spans_processes and steps[0] > patience and (error := to.take_error(steps[0] > PATIENCE)):
            if setting.devices == 1:
                raise error
            _interrupt(thread, to, error)

    return receive


def _interrupt(thread: int, to: Channel, error: BaseException) -> None:
    """Raise in the thread that compiled the step. An exception in the callback itself would hang the other devices."""
    if not isinstance(error, GradientError) or thread == threading.get_ident():
        with _lock:
            return _pending.append((to, error))
    report = error.report
    kind = type("GradientError", (GradientError,), {"__init__": lambda self: GradientError.__init__(self, report)})
    if not ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind)):
        with _lock:
            _pending.append((to, error))
    return None


def raise_pending(finished: bool = False) -> None:
    """Raise a fault that a compiled step has reported, waiting for its explanation if need be.

    Until all steps are `finished`, one process may know of a fault that another doesn't. Theirs are kept till then.
    """
    if (not _pending and not _in_flight) or in_background():
        return
    with _lock:
        _lock.wait_for(lambda: not _in_flight)
        failed = [item for item in _pending if finished or not item[0].spans_processes]
        _pending[:] = [item for item in _pending if item not in failed]
    for source_channel, _ in failed:
        source_channel.end_run()
    for _, error in failed[1:]:
        if not isinstance(error, GradientError):  # a report was logged, but a handler's error would be lost
            log.error("An on_fault handler failed", exc_info=error)
    if failed:
        raise failed[0][1]


def wait() -> None:
    """Block until every report and record from finished steps is delivered, and raise a `GradientError` if one is due.

    ```python
    for batch in batches:
        params = step(params, batch)   # jitted, with a checked loss inside
    gg.wait()
    ```
    """
    if in_background():
        return
    if reports.started or records.started:
        within(math.inf, _finish_steps, False)
    reports.drain()
    records.drain()
    for failing in list(_failing):
        failing.end_run()
    while _overflow:
        lost, finding = (
            _overflow.popleft(),
            Finding("nonfinite", "Not located: too many functions failed at once.", title="A checked step failed"),
        )
        lost.now(lambda repeated, finding=finding: Report([finding]))
    raise_pending(finished=True)


_increment = jax.jit(lambda x: x + 1)


def _finish_steps() -> None:
    """A tripwire has no effect for `jax.effects_barrier` to wait on, but a device runs its programs in order.

    On CPUs that order holds only among programs that span several devices, which are the ones that run late there.
    """
    devices = jax.local_devices()
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "devices"), jax.P("devices"))
    jax.block_until_ready(_increment(jax.device_put(np.zeros(len(devices), np.int32), everywhere)))


@atexit.register
def _at_exit() -> None:
    try:
        wait()
    except Exception as error:
        failure = error
    else:
        failure = None
    join_stragglers()
    if failure is not None and not hasattr(sys, "ps1") and "ipykernel" not in sys.modules:
        first_line = str(failure).partition("\n")[0]
        print(f"{type(failure).__name__}: {first_line}", file=sys.stderr)
        # An exit handler can't change the status except by leaving at once, so the other handlers run first.
        atexit.unregister(_at_exit)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
