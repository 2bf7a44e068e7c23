"""The failing steps of one gradient, while it isn't known whether the program gets over them.

Only the first fault of a row is kept to be explained. A healthy step ends the row and forgets it. What is left when the
program is over, or has lasted too long before that, is reported. `add` and `note_healthy` run inside callbacks,
and so can't look at a fault's arrays.
"""

import dataclasses
from collections.abc import Callable, Hashable

from ..._delivery.faults import Fault, IsKnown
from ..._report import Finding, Report
from ..._report.evidence import Made, NonFinite
from ..._report.evidence.roots import RootReason
from ..._report.messages import evidence_of
from ..._report.messages.nonfinite import add_streak

# A scaler that starts at 2**32, and halves its scale at each overflow, has found its level well before this many steps.
LONG_STREAK = 50
LAST_STREAK = 10  # a program that ends with so many failing steps hasn't got over them

Deliver = Callable[[Fault], None]  # hands a fault to the channel that it came by


@dataclasses.dataclass
class _Row:
    """Failing steps with no healthy one between.

    Attributes:
        is_sure: False if a loop has reported only when it ended, and so hasn't said whether they were in a row.
        is_discarded: The results of the call that held the last step have shown that it was thrown away.
    """

    first: Fault
    last: Fault
    deliver: Deliver
    length: int = 0
    is_sure: bool = True
    is_discarded: bool = False


class Streak:
    """What is held for one gradient.

    Attributes:
        is_reported: Whether the present row has been. Its further faults are then not held.
        discarded: The steps of the rows that healthy ones have ended.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.was_ever_healthy, self.is_reported, self.discarded = False, False, 0
        self._row: _Row | None = None
        self._longest: _Row | None = None  # of those that have ended

    def add(self, fault: Fault, deliver: Deliver, limit: int | None) -> Fault | None:
        """Hold a fault. Gives the one to report, if `limit` steps in a row have failed."""
        if self.is_reported:
            return fault
        row = self._row = self._row or _Row(fault, fault, deliver)
        row.last, row.deliver, row.length, row.is_discarded = fault, deliver, row.length + fault.repeats, False
        row.is_sure &= fault.repeats == 1
        if limit is None or row.length < limit or not row.is_sure:
            return None
        self._forget_for_a_report()
        return _Lasting(row.first, row.length, may_be_scaling=False)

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
        """A call has thrown its failing steps away. If `rows_count`, too many of them in a row are still reported."""
        rows, self._longest = [self._longest, self._row], None
        if self._row:
            self._row.is_discarded = True
        if not rows_count:
            return self.note_healthy()
        for row in filter(None, rows):
            if row.is_sure and row.length >= LONG_STREAK:
                return self.report(_Lasting(row.first, row.length, may_be_scaling=False), row.deliver)
        return None

    def report(self, fault: Fault, deliver: Deliver) -> None:
        """One of its faults has turned out to do harm."""
        self._forget_for_a_report()
        deliver(fault)

    def _forget_for_a_report(self) -> None:
        self._row, self._longest, self.is_reported = None, None, True

    def settle(self) -> None:
        """The program is over, so no healthy step will come."""
        old, row = self._longest, self._row
        if old and old.last.bad_state():  # the NaN had reached the parameters, so the healthy step was another run's
            self.discarded -= old.length
            self.report(old.first, old.deliver)
        elif row and not (row.is_discarded and self.was_ever_healthy and (row.length < LAST_STREAK or not row.is_sure)):
            may_be_scaling = row.is_discarded and row.length < LONG_STREAK
            self.report(_Lasting(row.first, row.length, may_be_scaling), row.deliver)
        else:
            self.note_healthy()


class _Lasting(Fault):
    """The first fault of a streak. If it `may_be_scaling`, an overflow is only a scaler that was still coming down."""

    def __init__(self, first: Fault, length: int, may_be_scaling: bool) -> None:
        self._first, self._length, self._may_be_scaling = first, length, may_be_scaling
        self.line, self.size = first.line, first.size

    def explain(self, is_known: IsKnown) -> Report:
        report = self._first.explain(is_known)
        if not report.findings or (self._may_be_scaling and _is_overflow(report.findings[0])):
            return Report()
        add_streak(report.findings[0], self._length)
        return report

    def identity(self, finding: Finding) -> Hashable:
        return self._first.identity(finding)

    def signature(self) -> Hashable:
        return self._first.signature()


def _is_overflow(finding: Finding) -> bool:
    found = evidence_of(finding)
    if not isinstance(found, NonFinite):
        return False
    is_made = isinstance(found.origin, Made) and found.origin.overflowed is not None
    return is_made or (found.root is not None and found.root.reason is RootReason.OVERFLOW)
