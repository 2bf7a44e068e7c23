"""A run: the failing steps of one checked function on one thread, and what became of them."""

import collections
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._report import GradientError, Report, printable
from .._report.cells import running_shell
from .._report.kinds import Kind
from . import output
from .faults import Fault, Tally
from .worker import Worker, in_background

OnFault = Literal["raise", "warn", "status"] | Callable[[Report], Any]

# Steps wait in memory for their turn. A few always may, and more while they fit; the smallest still has its overhead.
ALWAYS_KEPT, MAX_WAITING_BYTES, STEP_OVERHEAD_BYTES = 4, 256 << 20, 16 << 10

explainer = Worker("gradguard-reports")
# The reports of steps that span processes need no replay. A callback waits for those, so they never queue behind one.
describer = Worker("gradguard-descriptions")


def _shows_a_fault(report: Report) -> bool:
    """A check that couldn't be made is an error in its report, but no reason to stop training."""
    return not Report([finding for finding in report.findings if finding.kind != Kind.UNVERIFIED]).ok


class _Waiting(NamedTuple):
    fault: Fault
    steps: int  # more than one if it stands for steps that there was no room for


class Run:
    """It lasts until an error is raised from it, until `wait()`, or until a healthy eager call.

    Attributes:
        steps: The failing steps so far.
        errors: What compiled steps would have raised, had they been eager.
        recalled_at: The failing step at which JAX was made to trace the step again, if it was.
        spans_processes: Whether other processes have the same run. They must all raise at the same point.
    """

    def __init__(self, policy: OnFault) -> None:
        self.policy: OnFault = policy
        self.recalled_at: int | None = None
        self.steps, self._handled = 0, 0
        self.errors: list[BaseException] = []
        self.spans_processes = self._has_ended = False
        self._tally, self._tallying = Tally(self._announce), threading.RLock()
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._changed = threading.Condition()

    @property
    def is_idle(self) -> bool:
        return self._handled == self.steps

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
        with self._tallying:
            report = self._tally.add(fault, keeps_caller_waiting=True)
        if report is not None:
            self._act_on(report)

    def enqueue(self, fault: Fault) -> None:
        """From a callback: leave a fault to the background thread."""
        if not self.steps and fault.line:
            output.aside(lambda: output.log_line(fault.line or ""))
        with self._changed:
            if self.is_idle:
                self._worker.offer(self._handle_next)
            self.steps += 1
            room = max(ALWAYS_KEPT, MAX_WAITING_BYTES // (fault.size + STEP_OVERHEAD_BYTES))
            if len(self._waiting) >= room:
                self._thin_out()
            self._waiting.append(_Waiting(fault, 1))

    def _thin_out(self) -> None:
        """Let every other step stand for its neighbour too. The oldest stays: it may be the cause of the rest."""
        oldest, *rest = self._waiting
        pairs = [_Waiting(b.fault, a.steps + b.steps) for a, b in zip(rest[::2], rest[1::2])]
        self._waiting = collections.deque([oldest, *pairs, *rest[2 * len(pairs) :]])

    def _handle_next(self) -> None:
        with self._changed:
            fault, steps = self._waiting.popleft()
        try:
            with self._tallying:
                report = self._tally.add(fault, steps)
            if report is not None:
                # A notebook shows it once: when it is raised, or else at the end of the cell.
                if self.policy == "raise" and _shows_a_fault(report) and not running_shell():
                    output.aside(lambda: output.log_report(report))
                self._act_on(report)
        except BaseException as error:  # the user's own handler may raise anything
            self._keep(error)
        finally:
            with self._changed:
                self._handled += steps
                if not self.is_idle:  # at the back of the line, so that a flood holds up no other function's report
                    self._worker.offer(self._handle_next)
                self._changed.notify_all()

    def _keep(self, error: BaseException) -> None:
        with self._changed:
            if not self._has_ended:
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
        if (line := fault.line) is None:
            return
        if in_background():
            output.aside(lambda: output.log_line(line))
        else:
            output.log_line(line)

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

    def take_errors(self) -> list[BaseException]:
        """End the run. An error from a step that is still waiting will only be logged."""
        with self._changed:
            errors, self.errors, self._has_ended = self.errors, [], True
        return errors

    def count_last_step(self) -> None:
        """Count the step that is stopped. It is never examined, since its data ends with it."""
        if self._tally.latest is not None:
            self._tally.latest.count += 1

    def tell_total(self) -> None:
        """A warning was given at a fault's first step, so it couldn't say how many there would be."""
        reports, latest = self._tally.reports.values(), self._tally.latest
        total = sum(report.count for report in reports)
        if self.policy == "warn" and latest is not None and total > len(reports):
            output.warn(f"{total} steps failed in all. The last report was: {printable(latest.findings[0].title)}")
