"""Failing steps, and the tally that turns many of them into one report for each distinct fault."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax

from .._report import Finding, Report

IsKnown = Callable[[Finding], bool]  # whether a finding is of a fault that already has a report

# An eager loop waits while each of its failing steps is examined. Where that shows nothing new, it may take
# this many seconds in all, and after that a tenth of the loop's time.
ALLOWED_SECONDS, ALLOWED_SHARE = 10.0, 0.1


class Fault:
    """One failing step. Making one does no work, so a callback may; its methods run elsewhere.

    Attributes:
        line: What is logged as soon as it is seen, or None if it may well turn out to be harmless.
        size: The bytes of data that it holds.
        repeats: The failing iterations that it stands for, if it is the first of a loop that sent only that.
        is_check: Whether it is a failed `gg.check`, which an enclosing checked function takes over.
    """

    line: str | None = None
    size = 0
    repeats = 1
    is_check = False

    def explain(self, is_known: IsKnown) -> Report:
        """The full diagnosis. It has no findings if the step turns out to be harmless."""
        raise NotImplementedError

    def identity(self, finding: Finding) -> Hashable:
        """Equal for findings that are the same fault met again."""
        return finding.identity

    def signature(self) -> Hashable | None:
        """Much cheaper than `explain`, and equal only for steps that have the same fault. None if there is no need."""
        return None

    def bad_state(self) -> frozenset[int]:
        """Which of the inputs that earlier steps may have written, such as parameters, are not finite."""
        return frozenset()


class PlainFault(Fault):
    """A fault that needs no replay: `describe` makes its report from the data that `receive` gives."""

    def __init__(
        self, line: str | None, receive: Callable[[], Any], describe: Callable[[Any], Report], is_check: bool = False
    ) -> None:
        self.line, self._receive, self._describe, self.is_check = line, receive, describe, is_check

    def explain(self, is_known: IsKnown) -> Report:
        return self._describe(self._receive())


@dataclass
class _Seen:
    """The steps that had one signature. `report` is None if they were harmless."""

    report: Report | None
    steps: int = 0


class Tally:
    """The reports of a run of failing steps. A step is explained only if its signature is new.

    Args:
        announce: Logs a fault's line, before the replay of a step that doesn't resemble the earlier ones.
    """

    def __init__(self, announce: Callable[[Fault], None]) -> None:
        self.reports: dict[Hashable, Report] = {}
        self.latest: Report | None = None
        self._announce = announce
        self._seen: dict[Hashable, _Seen] = {}
        self._first: tuple[Fault, Report | None] | None = None
        self._bad_state: frozenset[int] = frozenset()
        self._started, self._wasted = time.monotonic(), 0.0

    def add(self, fault: Fault, steps: int = 1, keeps_caller_waiting: bool = False) -> Report | None:
        """Count `steps` steps that failed as `fault` did. Gives their report if it is a new one."""
        steps *= fault.repeats
        bad_state = fault.bad_state()
        inherited = not bad_state <= self._bad_state  # an earlier failing step has left a NaN in the parameters
        if self.latest is not None and (inherited or (keeps_caller_waiting and self._has_wasted_enough())):
            self.latest.count += steps
            return None

        start, known = time.monotonic(), len(self.reports)
        report = self._report_of(fault)
        if report is not None:
            report.count += steps
            self.latest, self._bad_state = report, bad_state
        if len(self.reports) > known:
            return report
        self._wasted += time.monotonic() - start
        return None

    def _has_wasted_enough(self) -> bool:
        # Processes replay a step together, so they can't each go by their own clock.
        allowed = ALLOWED_SECONDS + ALLOWED_SHARE * (time.monotonic() - self._started)
        return self._wasted > allowed and jax.process_count() == 1

    def _report_of(self, fault: Fault) -> Report | None:
        if self._first is None and not self._seen:
            # Most runs end with their first fault, so its signature is not worked out until a second one comes.
            report = self._explained(fault)
            self._first = fault, report
            return report
        if self._first is not None:
            (first, report), self._first = self._first, None
            self._seen[first.signature()] = _Seen(report, steps=1)

        signature = fault.signature()
        if signature is None:
            return self._explained(fault)
        if signature not in self._seen:
            self._announce(fault)
            self._seen[signature] = _Seen(self._explained(fault))
        seen = self._seen[signature]
        seen.steps += 1
        # A zero gradient that is harmless at first may not stay so.
        if seen.report is None and seen.steps > 1 and _is_power_of_two(seen.steps):
            seen.report = self._explained(fault)
        return seen.report

    def _explained(self, fault: Fault) -> Report | None:
        """A new report with a count of zero, or the one that this fault already has."""
        report = fault.explain(lambda finding: fault.identity(finding) in self.reports)
        if not report.findings:
            return None
        report.count = 0
        return self.reports.setdefault(fault.identity(report.findings[0]), report)


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


# Gets a function that gives the data, and the number of a loop's iterations that the data stands for.
Receive = Callable[[Callable[[], Any], int], None]

Hold = Callable[[Fault], Fault | None]  # gives the fault to deal with now, if any. It runs inside a callback
