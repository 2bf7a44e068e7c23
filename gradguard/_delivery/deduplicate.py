"""Turning many failing steps into one report for each distinct fault."""

import collections
import time
from collections.abc import Callable, Hashable

import jax

from .._report import Report
from .faults import Fault

# An eager loop waits while each of its failing steps is examined. Examinations that show nothing new may take this many
# seconds in all, plus this share of the loop's time. After that, steps are only counted.
ALLOWED_SECONDS, ALLOWED_SHARE = 10.0, 0.1


class Deduplicator:
    """The reports of one function's failing steps. A step is explained only if its `grouping_key` is new.

    Args:
        announce: Logs a fault's `line`. It is called before the replay of a step that differs from the earlier ones.

    Attributes:
        reports: By the `identity` of their first finding.
        latest: The report of the last step that had one.
    """

    def __init__(self, announce: Callable[[Fault], None]) -> None:
        self.reports: dict[Hashable, Report] = {}
        self.latest: Report | None = None
        self._announce = announce
        self._by_key: dict[Hashable, Report | None] = {}  # None for steps that were harmless
        self._steps_by_key: collections.Counter[Hashable] = collections.Counter()
        self._first: tuple[Fault, Report | None] | None = None
        self._bad_state: frozenset[int] = frozenset()
        self._started, self._wasted = time.monotonic(), 0.0

    def add(self, fault: Fault, steps: int = 1, keeps_caller_waiting: bool = False) -> Report | None:
        """Count `steps` steps that failed as `fault` did. Returns their report if it is a new one."""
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
        # Several processes replay a step together, so they can't each decide by their own clock.
        allowed = ALLOWED_SECONDS + ALLOWED_SHARE * (time.monotonic() - self._started)
        return self._wasted > allowed and jax.process_count() == 1

    def _report_of(self, fault: Fault) -> Report | None:
        if self._first is None and not self._by_key:
            # The first fault is usually the only one, so its key isn't computed until a second one comes.
            self._first = fault, self._explained(fault)
            return self._first[1]
        if self._first is not None:
            (first, report), self._first = self._first, None
            key = first.grouping_key()
            self._by_key[key], self._steps_by_key[key] = report, 1

        key = fault.grouping_key()
        if key is None:
            return self._explained(fault)
        self._steps_by_key[key] += 1
        if key not in self._by_key:
            self._announce(fault)
            self._by_key[key] = self._explained(fault)
        elif self._by_key[key] is None and self._steps_by_key[key].bit_count() == 1:
            # A zero gradient that is harmless at first may not stay so. Look again at the 2nd, 4th, 8th... such step.
            self._by_key[key] = self._explained(fault)
        return self._by_key[key]

    def _explained(self, fault: Fault) -> Report | None:
        """The report that this fault already has, or else a new one with a count of zero. None if it is harmless."""
        report = fault.explain(lambda finding: fault.identity(finding) in self.reports)
        if not report.findings:
            return None
        report.count = 0
        return self.reports.setdefault(fault.identity(report.findings[0]), report)
