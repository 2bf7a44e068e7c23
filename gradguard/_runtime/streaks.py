"""The failing steps of one gradient, while it isn't known whether the program gets over them.

Only the first fault of a row is kept to be explained. A healthy step ends the row and forgets it. What is left when the
program is over, or has lasted too long before that, is reported. All but `settle` runs inside callbacks, and so can't
look at a fault's arrays.
"""

import dataclasses
from collections.abc import Callable, Hashable

from .._program.nan_tests import Handling
from .._report import Finding, Report
from .._report.evidence import Made, NonFinite
from .._report.evidence.roots import RootReason
from .._report.messages import evidence_of
from .._report.messages.nonfinite import add_streak
from .faults import Fault, IsKnown

# A scaler that starts at 2**32, and halves its scale at each overflow, has found its level well before this many steps.
LONG_STREAK = 50

Deliver = Callable[[Fault], None]  # hands a fault to the channel that it came by


@dataclasses.dataclass
class _Row:
    """Failing steps with no healthy one between."""

    first: Fault
    last: Fault
    handling: Handling
    deliver: Deliver
    length: int = 0

    @property
    def has_spread(self) -> bool:
        """Whether the NaN has reached the parameters. Inside a leapfrog loop that is to be expected."""
        return self.handling is not Handling.DISCARDED_LATER and bool(self.last.bad_state())


@dataclasses.dataclass
class _BadLoss:
    """A step whose loss failed. Even if it was skipped, it may have put a NaN into running statistics.

    Attributes:
        healthy: The steps since, whose loss and gradient were finite. `with_bad_aux` counts those of them with a NaN.
    """

    fault: Fault
    deliver: Deliver
    healthy: int = 0
    with_bad_aux: int = 0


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
        self._bad_loss: _BadLoss | None = None

    def add(self, fault: Fault, handling: Handling, deliver: Deliver) -> Fault | None:
        """Hold a fault. Gives the one to report, if it is time for that."""
        if self.is_reported:
            return fault
        row = self._row = self._row or _Row(fault, fault, handling, deliver)
        row.last, row.length = fault, row.length + fault.repeats
        # A loop that reports only when it ends doesn't say whether its failing iterations were in a row. Many are
        # to be expected where they are discarded.
        is_telling = handling is Handling.TESTED or (handling is Handling.DISCARDED and fault.repeats == 1)
        if row.length < LONG_STREAK or not is_telling:
            return None
        self._forget_for_a_report()
        return _Lasting(row.first, row.length, may_be_scaling=False)

    def note_healthy(self, steps: int = 1) -> None:
        if row := self._row:
            self.discarded += row.length
            if row.length > (self._longest.length if self._longest else 1):
                self._longest = row
        if self._bad_loss:
            self._bad_loss.healthy += steps
        self._row, self.was_ever_healthy, self.is_reported = None, True, False

    def note_bad_loss(self, fault: Fault, deliver: Deliver) -> None:
        earlier = self._bad_loss
        if not self.is_reported and (earlier is None or earlier.healthy > earlier.with_bad_aux):
            self._bad_loss = _BadLoss(fault, deliver)

    def note_bad_aux(self, steps: int) -> None:
        if self._bad_loss:
            self._bad_loss.with_bad_aux += steps

    def _forget_for_a_report(self) -> None:
        self._row, self._longest, self._bad_loss, self.is_reported = None, None, None, True

    def releaser(self) -> Callable[[], None]:
        """A function that reports the present row, even after a healthy step has ended it."""
        row = self._row

        def release() -> None:
            if row and not self.is_reported:
                self.discarded -= 0 if row is self._row else row.length
                self._forget_for_a_report()
                row.deliver(row.first)

        return release

    def settle(self) -> None:
        """The program is over, so no healthy step will come."""
        if found := self._not_got_over():
            self._forget_for_a_report()
            fault, deliver = found
            deliver(fault)
        else:
            self.note_healthy()

    def _not_got_over(self) -> tuple[Fault, Deliver] | None:
        if (old := self._longest) and old.has_spread:  # the healthy step after it was another run's
            self.discarded -= old.length
            return old.first, old.deliver
        if (loss := self._bad_loss) and 0 < loss.with_bad_aux >= loss.healthy:
            self.discarded = max(self.discarded - 1, 0)
            return loss.fault, loss.deliver
        if (row := self._row) is None:
            return None
        is_certain = row.handling is Handling.TESTED or row.has_spread
        if not is_certain and self.was_ever_healthy:
            return None
        return _Lasting(row.first, row.length, may_be_scaling=not is_certain and row.length < LONG_STREAK), row.deliver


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
