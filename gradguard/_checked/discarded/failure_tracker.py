"""Tracking the failing steps of one gradient, while it isn't known whether the program gets over them.

A *row* is a sequence of failing steps with no healthy one between. Only its first fault is kept to be explained, and a
healthy step forgets it. A row is reported if it grows too long, or if the program ends with it.

`add` and `note_healthy` run inside callbacks, and so can't look at a fault's arrays.
"""

import dataclasses
from collections.abc import Callable, Hashable

from ..._delivery.faults import Fault, IsKnown
from ..._report import Finding, Report
from ..._report.evidence.nonfinite import MadeByOperation, NonFinite
from ..._report.evidence.roots import RootReason
from ..._report.messages import evidence_of
from ..._report.messages.nonfinite import add_failing_steps

# This many failing steps in a row are reported, even if each is discarded. A loss scaler that starts at 2**32, and
# halves its scale at each overflow, has found its level well before.
MAX_FAILURES_IN_A_ROW = 50
MAX_FAILURES_AT_END = 10  # a program that ends with so many failing steps hasn't got over them

Deliver = Callable[[Fault], None]  # hands a fault to the channel that it came by


@dataclasses.dataclass
class _FailuresInARow:
    """Failing steps with no healthy one between.

    Attributes:
        is_surely_in_a_row: False if a loop has sent only its count of failures, which may have healthy steps between.
        is_discarded: Whether the results of the last step's call have shown that it was thrown away.
    """

    first: Fault
    last: Fault
    deliver: Deliver
    length: int = 0
    is_surely_in_a_row: bool = True
    is_discarded: bool = False


class FailureTracker:
    """Holds back the faults of one gradient.

    Attributes:
        is_reported: Whether the current row has been reported. Its further faults are then not held back.
        discarded: The number of failing steps that a healthy one has followed.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.was_ever_healthy, self.is_reported, self.discarded = False, False, 0
        self._row: _FailuresInARow | None = None
        self._longest: _FailuresInARow | None = None  # of the rows that a healthy step has ended

    def add(self, fault: Fault, deliver: Deliver, limit: int | None) -> Fault | None:
        """Hold back a fault.

        Returns the fault to report now, if `limit` steps in a row have failed or this row has been reported already.
        """
        if self.is_reported:
            return fault
        row = self._row = self._row or _FailuresInARow(fault, fault, deliver)
        row.last, row.deliver, row.length, row.is_discarded = fault, deliver, row.length + fault.repeats, False
        row.is_surely_in_a_row &= fault.repeats == 1
        if limit is None or row.length < limit or not row.is_surely_in_a_row:
            return None
        self._forget_for_a_report()
        return _LastingFault(row.first, row.length, may_be_scaling=False)

    @property
    def has_failed_again(self) -> bool:
        """Whether the last two steps have both failed."""
        return self._row is not None and self._row.length > 1

    def note_healthy(self) -> None:
        if row := self._row:
            self.discarded += row.length
            if not row.is_discarded and row.length > (self._longest.length if self._longest else 1):
                self._longest = row
        self._row, self.was_ever_healthy, self.is_reported = None, True, False

    def note_discarded(self, rows_count: bool) -> None:
        """Note that a call has thrown its failing steps away.

        Args:
            rows_count: If True, `MAX_FAILURES_IN_A_ROW` of them are still reported. If False, the call ends the row.
        """
        rows, self._longest = [self._longest, self._row], None
        if self._row:
            self._row.is_discarded = True
        if not rows_count:
            return self.note_healthy()
        for row in filter(None, rows):
            if row.is_surely_in_a_row and row.length >= MAX_FAILURES_IN_A_ROW:
                return self.report(_LastingFault(row.first, row.length, may_be_scaling=False), row.deliver)
        return None

    def report(self, fault: Fault, deliver: Deliver) -> None:
        """Report a fault that was held back, and has turned out to do harm."""
        self._forget_for_a_report()
        deliver(fault)

    def _forget_for_a_report(self) -> None:
        self._row, self._longest, self.is_reported = None, None, True

    def settle(self) -> None:
        """Report or drop what is still held, when the program is over."""
        old, row = self._longest, self._row
        if old and old.last.bad_state():  # the NaN had reached the parameters, so the healthy step was another run's
            self.discarded -= old.length
            self.report(old.first, old.deliver)
        elif row and not self._is_harmless_at_end(row):
            may_be_scaling = row.is_discarded and row.length < MAX_FAILURES_IN_A_ROW
            self.report(_LastingFault(row.first, row.length, may_be_scaling), row.deliver)
        else:
            self.note_healthy()

    def _is_harmless_at_end(self, row: _FailuresInARow) -> bool:
        """Whether the program's last steps were only a few, and discarded, in a run that was otherwise healthy."""
        may_be_few = row.length < MAX_FAILURES_AT_END or not row.is_surely_in_a_row
        return row.is_discarded and self.was_ever_healthy and may_be_few


class _LastingFault(Fault):
    """The first fault of a row, whose report says how long the row was.

    With `may_be_scaling` an overflow gets no report, since it may come from a loss scale that was still being lowered.
    """

    def __init__(self, first: Fault, length: int, may_be_scaling: bool) -> None:
        self._first, self._length, self._may_be_scaling = first, length, may_be_scaling
        self.line, self.size = first.line, first.size

    def explain(self, is_known: IsKnown) -> Report:
        report = self._first.explain(is_known)
        if not report.findings or (self._may_be_scaling and _is_overflow(report.findings[0])):
            return Report()
        add_failing_steps(report.findings[0], self._length)
        return report

    def identity(self, finding: Finding) -> Hashable:
        return self._first.identity(finding)

    def grouping_key(self) -> Hashable:
        return self._first.grouping_key()


def _is_overflow(finding: Finding) -> bool:
    found = evidence_of(finding)
    if not isinstance(found, NonFinite):
        return False
    is_made = isinstance(found.origin, MadeByOperation) and found.origin.overflowed is not None
    return is_made or (found.root is not None and found.root.reason is RootReason.OVERFLOW)
