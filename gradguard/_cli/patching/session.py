"""The state that all the checks of one script, one test suite or one notebook share.

Each gradient has a check (the inner one), and so does the jitted call around it (the outer one). A `Session` decides
which of their reports the user gets, and counts the calls. This file is loaded before the user's script, so whatever
needs JAX is imported only inside the functions here.
"""

import contextlib
import dataclasses
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from ..._report import Report, printable
from .allowed import AllowList

if TYPE_CHECKING:
    from ..._checked.discarded.choices import Choices
    from ..._checked.discarded.failure_tracker import FailureTracker
    from ..._checked.discarded.fault_filter import FaultFilter, HeldFault
    from .program import JittedCall
    from .results import ResultsJudge

Handler = Callable[[Report], Any]


@dataclasses.dataclass
class OuterCall:
    """A call of a compiled function that is under way.

    Attributes:
        program: The function and its arguments, or None for a solver or `SVI.run`, whose jaxpr isn't known.
        frame: The Python frame that makes the call.
        failed: The first fault of each gradient that has failed in it.
        returned_a_nan: The fault from the check of its results, if there is one.
        symptom: An inner check's report of a bad value that came in. The outer check may find where that was made.
        is_only_lowered: It is a call of `.lower`, so nothing runs.
    """

    program: "JittedCall | None"
    frame: types.FrameType | None
    failed: "dict[FailureTracker, HeldFault]" = dataclasses.field(default_factory=dict)
    returned_a_nan: "HeldFault | None" = None
    symptom: Report | None = None
    has_traced_a_gradient: bool = False
    is_only_lowered: bool = False

    def choices(self) -> "Choices | None":
        return self.program and self.program.choices


class Repeater(Protocol):
    """What a session needs of its `QuickCalls`, which has the details."""

    def defers(self, tracker: "FailureTracker", fault: "HeldFault") -> bool: ...

    def drop_history(self) -> None: ...


class _CallOnThisThread(threading.local):
    call: OuterCall | None = None


class Session:
    """Hands reports to `handler`, except for those that the `rules` of `--allow` cover.

    Attributes:
        calls: The checked calls from Python. A gradient that is compiled into other code counts once.
        quick_calls: None until a jitted function has been healthy for long enough to get them.
    """

    def __init__(self, handler: Handler, rules: Iterable[str] = ()) -> None:
        self._handler, self.allowed = handler, AllowList(rules)
        self.calls = 0
        self._has_pending_fault = False  # one is being explained, and nobody has waited for it yet
        self._judges: dict[Hashable, ResultsJudge] = {}
        self._failures: dict[Hashable, FailureTracker] = {}
        self._discarded = 0
        self._allowed_lines: set[str] = set()
        self._latest_call: OuterCall | None = None  # for the threads on which XLA runs some callbacks
        self._thread = _CallOnThisThread()
        self.quick_calls: Repeater | None = None

    @property
    def outer_call(self) -> OuterCall | None:
        return self._thread.call

    def failures_of(self, key: Hashable) -> "FailureTracker":
        """What counts the failing steps in a row of one gradient, jitted function or solver."""
        from ..._checked.discarded.failure_tracker import FailureTracker

        return self._failures.setdefault(key, FailureTracker())

    def judge(self, key: Hashable) -> "ResultsJudge":
        """The judge of one function's calls. It is kept here, since a loop may jit the function anew at each step."""
        from .results import ResultsJudge

        if key not in self._judges:
            self._judges[key] = ResultsJudge(self.failures_of(key), self.allowed)
        return self._judges[key]

    def gradient_filter(self, key: Hashable, is_of_a_package: bool) -> "FaultFilter":
        """What holds back a gradient's faults until it is known whether the program has discarded them."""
        from ..._checked.discarded.fault_filter import GradientFilter

        def on_passed() -> None:
            self._has_pending_fault = True

        def defers(tracker: "FailureTracker", fault: "HeldFault") -> bool:
            return self.quick_calls is not None and self.quick_calls.defers(tracker, fault)

        return GradientFilter(
            self.failures_of(key), self._current_call, self.is_allowed_now, defers, on_passed, is_of_a_package
        )

    def _current_call(self) -> OuterCall | None:
        from ..._delivery.worker import is_foreign

        return self._latest_call if is_foreign(threading.current_thread()) else self._thread.call

    def is_allowed_now(self) -> bool:
        """Whether the call that is under way was made from an allowed line."""
        call = self._current_call()
        return self.allowed.covers_call((call and call.frame) or sys._getframe())

    def replace_outer_call(self, call: OuterCall | None) -> OuterCall | None:
        """Make `call` the current one, and return the one before it."""
        before, self._thread.call, self._latest_call = self._thread.call, call, call
        return before

    def on_inner_report(self, report: Report) -> None:
        """A gradient has failed. If a bad input is to blame, wait: the outer check may find where it was made."""
        call = self._thread.call
        if call and call.symptom is None and report.findings[0].input:
            call.symptom = report
        else:
            self.tell(report)

    def on_outer_report(self, report: Report) -> None:
        """A jitted call has returned a NaN. If this report names a line, it replaces the inner one that waits."""
        if (call := self._thread.call) and call.symptom:
            if not report.findings[0].frames:
                return
            call.symptom = None
        self.tell(report)

    @contextlib.contextmanager
    def outermost(self, program: "JittedCall | None") -> Iterator[OuterCall]:
        """Make a new `OuterCall` the current one. An inner report that still waits at the end is delivered then."""
        before = self.replace_outer_call(call := OuterCall(program, sys._getframe(2)))
        try:
            yield call
        finally:
            self.replace_outer_call(before)
            call.frame = None  # it refers back to `call`, which would keep the step's arrays until a collection
            if call.symptom:
                self.tell(call.symptom)

    def tell(self, report: Report) -> None:
        """Pass a report to the handler, unless its line is allowed."""
        line = self.allowed.line_of(report.findings[0])
        if line is None and not self.allowed.covers_call(sys._getframe()):
            self._handler(report)
        elif line and line.place not in self._allowed_lines:
            self._allowed_lines.add(line.place)
            print(printable(f"gradguard: that is allowed, at {line.place}."), file=sys.stderr)

    def catch_up(self) -> None:
        """Wait for a fault of compiled code to be explained, so that the program doesn't run on past it."""
        if self._has_pending_fault:
            self._has_pending_fault = False
            wait()

    def finish(self) -> None:
        """Deliver all that is under way, and the faults from which the program has not recovered."""
        if self.quick_calls:
            self.quick_calls.drop_history()
        try:
            wait()
            for failures in list(self._failures.values()):
                failures.settle()
        finally:
            self.forget()

    def forget(self) -> None:
        """Drop the faults that are held back. Compiled steps refer to the counters, so those are emptied in place."""
        for failures in list(self._failures.values()):
            self._discarded += failures.discarded
            failures.clear()
        for judge in list(self._judges.values()):
            judge.forget()

    def explain_uncaught(self, error: BaseException) -> Report | None:
        """The report on a library's error that a checked call has raised, and that the program didn't catch."""
        raised = sys.modules.get("gradguard._checked.raised")
        report = raised and raised.report_on_uncaught(error)
        return report if report and report.findings else None

    def summary(self) -> str:
        if not self.calls:
            return (
                "gradguard: warning: no call was checked. Only jax.grad, jax.jit and their like are, and not in other "
                "processes."
            )
        text = f"gradguard: {self.calls:,} {'call was' if self.calls == 1 else 'calls were'} checked."
        if self._discarded:
            text += f" The program itself dealt with a NaN or inf at {self._discarded:,} of its steps."
        return text


def wait() -> None:
    """Call `gg.wait`, unless nothing has been checked. That would import JAX into a script that doesn't use it."""
    if delivery := sys.modules.get("gradguard._delivery.waiting"):
        delivery.wait()
