"""`FaultQueue`: the failing steps of one checked function on one thread, from their arrival to their reports."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

from .._process.fork import after_fork
from .._report import GradientError, Report, printable
from .._report.cells import running_shell
from .._report.enums import Kind
from . import output
from .deduplicate import Deduplicator
from .faults import Fault
from .worker import Worker, in_background

OnFault = Literal["raise", "warn", "status"] | Callable[[Report], Any]

# Failing steps wait in host memory until they are explained. A few are always kept, and more as long as they fit. The
# overhead is counted for each, so that the number of tiny steps is limited too.
ALWAYS_KEPT, MAX_WAITING_BYTES, STEP_OVERHEAD_BYTES = 4, 256 << 20, 16 << 10

explainer = Worker("gradguard-reports")
# A step that spans processes is reported without a replay, and its callback waits for that report. It has a thread of
# its own, so that it never has to wait for another step's replay.
describer = Worker("gradguard-descriptions")


def _shows_a_fault(report: Report) -> bool:
    """Whether a report is a reason to stop training. A check that couldn't be made is not, though it is an error."""
    return not Report([finding for finding in report.findings if finding.kind != Kind.UNVERIFIED]).ok


class _QueuedFault(NamedTuple):
    fault: Fault
    steps: int  # more than 1 if it also counts steps that were dropped for lack of room


class FaultQueue:
    """Has failing steps explained, and then raises, warns or calls the user's handler, as `policy` says.

    A queue is opened by a function's first fault. It is closed when an error is raised from it, by `gg.wait()`, or by a
    healthy eager call. Until then, each distinct fault gets one report.

    Attributes:
        steps: The number of failing steps so far.
        errors: What compiled steps would have raised, had they been eager.
        cleared_caches_at: The failing step at which `stopping` cleared JAX's caches, if it did.
        spans_processes: Whether other processes run the same steps. They must all raise at the same point.
    """

    def __init__(self, policy: OnFault) -> None:
        self.policy: OnFault = policy
        self.cleared_caches_at: int | None = None
        self.steps, self._handled = 0, 0
        self.errors: list[BaseException] = []
        self.spans_processes = self._is_closed = False
        self._deduplicator, self._explaining = Deduplicator(self._announce), threading.RLock()
        self._waiting: collections.deque[_QueuedFault] = collections.deque()
        self._changed = threading.Condition()

    @property
    def is_idle(self) -> bool:
        return self._handled == self.steps

    @property
    def is_settled(self) -> bool:
        """Whether there is nothing left to explain or to raise."""
        return self.is_idle and not self.errors

    @property
    def _worker(self) -> Worker:
        return describer if self.spans_processes else explainer

    def handle(self, fault: Fault) -> None:
        """Explain a fault and act on it, on the caller's thread."""
        with self._changed:
            self.steps += 1
            self._handled += 1
            is_first = self.steps == 1
        if is_first:
            self._announce(fault)
        with self._explaining:
            report = self._deduplicator.add(fault, keeps_caller_waiting=True)
        if report is not None:
            self._act_on(report)

    def enqueue(self, fault: Fault) -> None:
        """From a callback: leave a fault to the background thread."""
        if not self.steps and fault.line:
            output.log_line(fault.line, may_hold_up_a_step=True)
        with self._changed:
            if self.is_idle:
                self._worker.offer(self._handle_next)
            self.steps += 1
            room = max(ALWAYS_KEPT, MAX_WAITING_BYTES // (fault.size + STEP_OVERHEAD_BYTES))
            if len(self._waiting) >= room:
                self._thin_out()
            self._waiting.append(_QueuedFault(fault, 1))

    def _thin_out(self) -> None:
        """Halve the queue, by dropping every other step and counting it with the next one.

        The oldest always stays, since it may be the cause of the rest.
        """
        oldest, *rest = self._waiting
        pairs = [_QueuedFault(b.fault, a.steps + b.steps) for a, b in zip(rest[::2], rest[1::2])]
        self._waiting = collections.deque([oldest, *pairs, *rest[2 * len(pairs) :]])

    def _handle_next(self) -> None:
        with self._changed:
            fault, steps = self._waiting.popleft()
        try:
            with self._explaining:
                report = self._deduplicator.add(fault, steps)
            if report is not None:
                # A notebook shows it once: when it is raised, or else at the end of the cell.
                if self.policy == "raise" and _shows_a_fault(report) and not running_shell():
                    output.on_log_thread(lambda: output.log_report(report))
                self._act_on(report)
        except BaseException as error:  # the user's own handler may raise anything
            self._keep(error)
        finally:
            with self._changed:
                self._handled += steps
                if not self.is_idle:  # queue the next one last, so that other functions' reports get their turn
                    self._worker.offer(self._handle_next)
                self._changed.notify_all()

    def _keep(self, error: BaseException) -> None:
        """Keep an error for the user's thread to raise. Once the queue is closed nobody would, so it is logged."""
        with self._changed:
            if not self._is_closed:
                return self.errors.append(error)
        return output.log_unraised(error)

    def _act_on(self, report: Report) -> None:
        if callable(self.policy):
            self.policy(report)
        elif self.policy == "warn" or not _shows_a_fault(report):
            output.warn(report)
        else:
            raise GradientError(report)

    def _announce(self, fault: Fault) -> None:
        if fault.line is not None:
            output.log_line(fault.line, may_hold_up_a_step=in_background())

    def finish(self) -> None:
        """Wait until the steps so far have been dealt with."""
        with self._changed:
            steps = self.steps
            self._changed.wait_for(lambda: self._handled >= steps)

    def wait_for_error(self, seconds: float | None = None) -> None:
        """Wait until there is an error, or no step is left that could give one."""
        with self._changed:
            limit = None if seconds is None else min(seconds, threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: self.errors or self.is_idle, limit)

    def close(self) -> list[BaseException]:
        """Return the errors so far. An error from a step that is still queued will only be logged."""
        self._warn_of_total()
        with self._changed:
            errors, self.errors, self._is_closed = self.errors, [], True
        return errors

    def count_last_step(self) -> None:
        """Count the step whose callback raises. It is never explained, since its data is lost with it."""
        if self._deduplicator.latest is not None:
            self._deduplicator.latest.count += 1

    def _warn_of_total(self) -> None:
        """Say how many steps failed in all. The warning at a fault's first step couldn't know that."""
        reports, latest = self._deduplicator.reports.values(), self._deduplicator.latest
        total = sum(report.count for report in reports)
        if self.policy == "warn" and latest is not None and total > len(reports):
            output.warn(f"{total} steps failed in all. The last report was: {printable(latest.findings[0].title)}")


QueueKey = tuple[Hashable, threading.Thread]  # a `Channel`, and the thread that ran the steps

open_queues: dict[QueueKey, FaultQueue] = {}
after_fork(open_queues.clear)  # they hold the parent's faults


def close_queues(keys: Iterable[QueueKey]) -> list[BaseException]:
    """Close some queues, and return their errors. Only the first can be raised, so the others are logged."""
    errors: list[BaseException] = []
    for key in keys:
        if (queue := open_queues.pop(key, None)) is not None:
            errors += queue.close()
            if not queue.is_idle:  # `gg.wait()` must still wait for its reports, so keep it under a key of no channel
                open_queues[object(), key[1]] = queue
    for error in errors[1:]:
        output.log_unraised(error)
    return errors
