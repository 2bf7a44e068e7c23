"""Findings as plain data, and their text, JSON and HTML forms. Knows no jaxpr."""

from .display.layout import Chart
from .display.text import printable
from .errors import GradientError, GradientWarning
from .kinds import Kind, OutcomeStatus, Phase, Severity, SkipReason, Verdict
from .model import Finding, Frame, Outcome, Report, Table, number, show
from .storage.schema import check_version

__all__ = [
    "Chart",
    "Finding",
    "Frame",
    "GradientError",
    "GradientWarning",
    "Kind",
    "Outcome",
    "OutcomeStatus",
    "Phase",
    "Report",
    "Severity",
    "SkipReason",
    "Table",
    "Verdict",
    "check_version",
    "number",
    "printable",
    "show",
]
