"""The part of a diagnosis that needs the user's eager Python code to run again.

That code may take a batch or write a file, and the program may go on. So a report comes without that part, and gets it
when `patch()` is called, or when it is clear that the fault has ended the program.
"""

from collections.abc import Callable
from typing import Any

from .kinds import Kind
from .model import Report

_HOW_TO_GET_IT = (
    "Your function was called eagerly, and has not been run again. report.patch() and gg.explain do that, to try edits "
    "of its source."
)
_MAY_BE_MADE_UNSEEN = "It may also have been made during the call, by NumPy or by a function compiled ahead of time."
_NOT_AGAIN = "Run again, your function did not fail in this way, so no edit of its source could be tried."


class _Rest:
    """Completes a report. It holds the call's arguments and its function, so a copy or a pickle goes without it."""

    def __init__(self, diagnose: Callable[[], Report]) -> None:
        self._diagnose = diagnose

    def __call__(self, report: Report) -> None:
        report._rest = None
        whole, old = self._diagnose(), report.findings[0]
        new = next((finding for finding in whole.findings[:1] if finding.kind == old.kind and finding.frames), None)
        # What NumPy did to an input before JAX got it shows only now, so an input's line may move.
        if new and (new.frames[:1] == old.frames[:1] or old.input or not old.frames):
            report.findings, report.graph = whole.findings, whole.graph
        else:
            old.fix = old.fix.replace(_HOW_TO_GET_IT, _NOT_AGAIN)

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def leave_rest_for_request(report: Report, diagnose: Callable[[], Report]) -> None:
    """`diagnose` gives the whole report."""
    first = next(iter(report.findings), None)
    if first and first.kind in (Kind.NONFINITE, Kind.WRONG, Kind.INACCURATE):
        if (first.input or "").startswith(("a NumPy array", "a closed-over")):  # an input without a name
            first.fix = f"{first.fix} {_MAY_BE_MADE_UNSEEN}"
        first.fix = f"{first.fix} {_HOW_TO_GET_IT}".strip()
        report._rest = _Rest(diagnose)


def complete(report: Report) -> None:
    """Add what was left for a request, in place."""
    if report._rest:
        report._rest(report)
