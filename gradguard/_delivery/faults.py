"""`Fault`: one failing step that has reached the host, and has not been explained yet."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from .._report import Finding, Report

IsKnown = Callable[[Finding], bool]  # whether a finding's fault already has a report

# What a tripwire calls on the host. It gets a function that returns the data which was sent, and the number of failing
# loop iterations that this data stands for.
Receive = Callable[[Callable[[], Any], int], None]


class Fault:
    """One failing step. Creating one does no work, so that a callback can do it. Its methods run outside the callback.

    Attributes:
        line: A line to log as soon as the fault is seen, or None if it may well turn out to be harmless.
        size: The bytes of data that it holds.
        repeats: The number of failing iterations, if it comes from a loop that sent only the first of them.
        is_check: Whether it is a failed `gg.check`, which an enclosing checked function takes over.
        thread: The one that runs the step, as far as that is known.
    """

    line: str | None = None
    size = 0
    repeats = 1
    is_check = False
    thread: threading.Thread | None = None

    def explain(self, is_known: IsKnown) -> Report:
        """Run the full diagnosis. The report has no findings if the step turns out to be harmless."""
        raise NotImplementedError

    def identity(self, finding: Finding) -> Hashable:
        """A key for one of this step's findings, which is equal when the same fault is met again."""
        return finding.identity

    def grouping_key(self) -> Hashable | None:
        """A key that is equal only for steps with the same fault, and is much cheaper than `explain`.

        None means that every step is to be explained.
        """
        return None

    def bad_state(self) -> frozenset[int]:
        """The positions of the non-finite inputs, among those that earlier steps may have written (parameters, say)."""
        return frozenset()


class PlainFault(Fault):
    """A fault that needs no replay: its report is `describe(receive())`."""

    def __init__(
        self, line: str | None, receive: Callable[[], Any], describe: Callable[[Any], Report], is_check: bool = False
    ) -> None:
        self.line, self._receive, self._describe, self.is_check = line, receive, describe, is_check

    def explain(self, is_known: IsKnown) -> Report:
        return self._describe(self._receive())


# Gets each fault on its way to a channel, inside the callback. Returns the fault to report now, or None.
KeepBack = Callable[[Fault], Fault | None]
