"""Showing a report in a notebook, in place of the error that it caused.

A `GradientError` does that by itself. But one that a callback has raised, to stop a compiled loop, comes out as JAX's
own error, with the report somewhere in pages of traceback.
"""

from collections.abc import Callable
from types import TracebackType
from typing import Any

from .._report import GradientError, Report

# Further functions that find the report behind an error, or return None. The notebook extension adds one.
explainers: list[Callable[[BaseException], Report | None]] = []
_raised_in_callbacks: list[GradientError] = []  # only the latest is kept


def note_raised_in_callback(error: BaseException) -> None:
    if isinstance(error, GradientError):
        _raised_in_callbacks[:] = [error]


def _report_for(error: BaseException) -> Report | None:
    if isinstance(error, GradientError):
        return error.report
    for ours in _raised_in_callbacks:  # JAX's error keeps only the text of the one that the callback raised
        if f"GradientError: {ours}".partition("\n")[0] in str(error):
            return ours.report
    return next(filter(None, (explain(error) for explain in explainers)), None)


def _show(shell: Any, kind: type, error: BaseException, traceback: TracebackType, tb_offset: int | None = None) -> None:
    if report := _report_for(error):
        kind, error = GradientError, GradientError(report)
    shell.showtraceback((kind, error, traceback), tb_offset=tb_offset, running_compiled_code=True)


def show_errors_as_reports(shell: Any) -> None:
    """Install an exception handler in an IPython shell. A shell can have only one, so an existing one stays."""
    if not shell.custom_exceptions:
        shell.set_custom_exc((RuntimeError, ValueError), _show)  # JAX raises either, depending on its dispatch
