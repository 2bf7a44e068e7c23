"""Putting off the part of a diagnosis that would run the user's eager Python code again.

To try an edit of a function's source, gradguard has to call the function. Eager code may have side effects, such as
taking the next batch or writing a file, and the program may go on after the fault. So the report on an eager call has
no edits at first. It gets them when `report.patch()` is called, or when the fault has ended the program.
"""

from collections.abc import Callable
from typing import Any

from .enums import Kind
from .report import Report

_HOW_TO_GET_IT = (
    "Your function was called eagerly, and has not been run again. report.patch() and gg.explain do that, to try edits "
    "of its source."
)
_MAY_BE_MADE_UNSEEN = "It may also have been made during the call, by NumPy or by a function compiled ahead of time."
_NOT_AGAIN = "Run again, your function did not fail in this way, so no edit of its source could be tried."


class _DeferredDiagnosis:
    """What `complete` calls: it runs the whole diagnosis, and updates the report in place."""

    def __init__(self, diagnose: Callable[[], Report]) -> None:
        self._diagnose = diagnose

    def __call__(self, report: Report) -> None:
        whole, old = self._diagnose(), report.findings[0]
        new = next((finding for finding in whole.findings[:1] if finding.kind == old.kind and finding.frames), None)
        # It must be the same fault, so at the same line. But a bad input may be traced to another line, since only
        # this second run shows what NumPy did to the input before JAX got it.
        if new and (new.frames[:1] == old.frames[:1] or old.input or not old.frames):
            report.findings, report.graph = whole.findings, whole.graph
        else:
            old.fix = old.fix.replace(_HOW_TO_GET_IT, _NOT_AGAIN)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of the report gets `False` in place of this, which holds the user's function."""
        return bool, ()


def defer_rerun(report: Report, diagnose: Callable[[], Report]) -> None:
    """Keep `diagnose`, which gives the whole report, for `complete` to call, and tell the user how to ask for that."""
    first = next(iter(report.findings), None)
    if first and first.kind in (Kind.NONFINITE, Kind.WRONG, Kind.INACCURATE):
        if (first.input or "").startswith(("a NumPy array", "a closed-over")):  # an input without a name
            first.fix = f"{first.fix} {_MAY_BE_MADE_UNSEEN}"
        first.fix = f"{first.fix} {_HOW_TO_GET_IT}".strip()
        report._deferred = _DeferredDiagnosis(diagnose)
