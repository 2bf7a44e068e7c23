"""What all the checks of one script, one test or one notebook have in common.

Each gradient has a check, and so does the jitted call around it. A `Session` decides which of their reports is told,
and counts the calls. It is loaded before the script, so it imports nothing that needs JAX until there is a check.
"""

import contextlib
import dataclasses
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..._report import Report, printable
from .allowed import Allowed

if TYPE_CHECKING:
    from ..._checked.discarded.discarding import Choices
    from ..._checked.discarded.screen import Held, Screen
    from ..._checked.discarded.streaks import Streak
    from .results import CallOfProgram, Results

Handler = Callable[[Report], Any]


@dataclasses.dataclass
class OuterCall:
    """A call of a compiled function that is under way.

    Attributes:
        program: The call itself, unless it is a library's whole run.
        frame: That of the call, with its callers behind it.
        failed: The gradients that have failed in it.
        returned_a_nan: Set by the check of its results.
        symptom: An inner check's report of a bad value that came in. The outer check may find where that was made.
    """

    program: "CallOfProgram | None"
    frame: types.FrameType | None
    failed: "dict[Streak, Held]" = dataclasses.field(default_factory=dict)
    returned_a_nan: "Held | None" = None
    symptom: Report | None = None
    has_traced_a_gradient: bool = False
    is_only_lowered: bool = False

    def choices(self) -> "Choices | None":
        return self.program and self.program.choices


class _OnThisThread(threading.local):
    call: OuterCall | None = None


class Session:
    """Hands reports to `handler`, except for those that the `rules` of `--allow` cover.

    Attributes:
        calls: The checked calls from Python. A gradient that is compiled into other code counts once.
        has_news: Whether a fault has been sent to be explained, and nobody has waited for it yet.
    """

    def __init__(self, handler: Handler, rules: Iterable[str] = ()) -> None:
        self._handler, self.allowed = handler, Allowed(rules)
        self.calls, self.has_news = 0, False
        self._results: dict[Hashable, Results] = {}
        self._streaks: dict[Hashable, Streak] = {}
        self._discarded = 0
        self._allowed_lines: set[str] = set()
        self._latest_call: OuterCall | None = None  # for the threads on which XLA runs some callbacks
        self._thread = _OnThisThread()

    @property
    def outer_call(self) -> OuterCall | None:
        return self._thread.call

    def streak(self, key: Hashable) -> "Streak":
        from ..._checked.discarded.streaks import Streak

        return self._streaks.setdefault(key, Streak())

    def results(self, key: Hashable) -> "Results":
        """What judges the calls of a compiled function. A loop may jit that anew at each step."""
        from .results import Results

        if key not in self._results:
            self._results[key] = Results(self.streak(key), self.allowed)
        return self._results[key]

    def screen(self, key: Hashable, is_of_a_package: bool) -> "Screen":
        from ..._checked.discarded.screen import GradientScreen

        def on_passed() -> None:
            self.has_news = True

        return GradientScreen(self.streak(key), self._current_call, self.is_allowed_now, on_passed, is_of_a_package)

    def _current_call(self) -> OuterCall | None:
        from ..._delivery.channel import is_foreign

        return self._latest_call if is_foreign(threading.current_thread()) else self._thread.call

    def is_allowed_now(self) -> bool:
        """A compiled step may be called from another line than the one at which it was traced."""
        call = self._current_call()
        return self.allowed.covers_call((call and call.frame) or sys._getframe())

    def on_inner_report(self, report: Report) -> None:
        call = self._thread.call
        if call and call.symptom is None and report.findings[0].input:
            call.symptom = report
        else:
            self.tell(report)

    def on_outer_report(self, report: Report) -> None:
        if (call := self._thread.call) and call.symptom:
            if not report.findings[0].frames:
                return  # it isn't located, so the inner report says more
            call.symptom = None
        self.tell(report)

    @contextlib.contextmanager
    def outermost(self, program: "CallOfProgram | None") -> Iterator[OuterCall]:
        """Around a call whose results are looked at."""
        before, call = self._thread.call, OuterCall(program, sys._getframe(2))
        self._thread.call = self._latest_call = call
        try:
            yield call
        finally:
            self._thread.call = self._latest_call = before
            call.frame = None  # it refers back to `call`, which would keep the step's arrays until a collection
            if call.symptom:
                self.tell(call.symptom)

    def tell(self, report: Report) -> None:
        line = self.allowed.line_of(report.findings[0])
        if line is None and not self.allowed.covers_call(sys._getframe()):
            self._handler(report)
        elif line and line.place not in self._allowed_lines:
            self._allowed_lines.add(line.place)
            print(printable(f"gradguard: that is allowed, at {line.place}."), file=sys.stderr)

    def catch_up(self) -> None:
        """Wait for a fault of compiled code to be explained, so that the program doesn't run on past it."""
        if self.has_news:
            self.has_news = False
            wait()

    def finish(self) -> None:
        """Deliver all that is under way, and the faults that the program has not got over."""
        try:
            wait()
            for streak in list(self._streaks.values()):
                streak.settle()
        finally:
            self.forget()

    def forget(self) -> None:
        """Drop what is held. Compiled steps keep their streaks, and so those are only emptied."""
        for streak in list(self._streaks.values()):
            self._discarded += streak.discarded
            streak.clear()
        for results in list(self._results.values()):
            results.forget()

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
    """`gg.wait`, if any check has been made."""
    if delivery := sys.modules.get("gradguard._delivery.channel"):
        delivery.wait()
