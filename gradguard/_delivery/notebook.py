"""In a notebook, an error that stands for a report is shown as that report.

A `GradientError` does that by itself. But one that has had to stop a compiled loop comes out as JAX's own error, with
the report somewhere in pages of traceback.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._report import GradientError, Report

# Each gives the report that an error stands for, if it knows of one.
explainers: list[Callable[[BaseException], Report | None]] = []
_raised_in_callbacks: list[GradientError] = []  # only the latest is kept


def note_raised_in_callback(error: BaseException) -> None:
    if isinstance(error, GradientError):
        _raised_in_callbacks[:] = [error]


def _report_for(error: BaseException) -> Report | None:
    if isinstance(error, GradientError):
        return error.report
    for ours in _raised_in_callbacks:
        if f"GradientError: {ours}".partition("\n")[0] in str(error):
            return ours.report
    return next(filter(None, (explain(error) for explain in explainers)), None)


def _show(shell: Any, kind: type, error: BaseException, traceback: TracebackType, tb_offset: int | None = None) -> None:
    if report := _report_for(error):
        kind, error = GradientError, GradientError(report)
    shell.showtraceback((kind, error, traceback), tb_offset=tb_offset, running_compiled_code=True)


def show_errors_as_reports(shell: Any) -> None:
    """A shell has room for one such handler, so one that is there already stays."""
    if not shell.custom_exceptions:
        shell.set_custom_exc((RuntimeError, ValueError), _show)  # JAX raises either, depending on its dispatch
