"""The exception and the warning that carry a report."""

from typing import Any

from .model import Report


class GradientError(FloatingPointError):
    """A checked function failed. `.report` says where and why."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report: Report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return GradientError, (self.report,)


class GradientWarning(RuntimeWarning):
    """The category of gradguard's warnings. `.report` holds the report, where there is one."""

    def __init__(self, message: Report | str) -> None:
        super().__init__(str(message))
        self.report: Report | None = message if isinstance(message, Report) else None
