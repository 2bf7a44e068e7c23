"""Findings as plain data, and their text, JSON and HTML forms. Nothing here imports JAX."""

from .display.layout import Chart
from .display.text import printable
from .errors import GradientError, GradientWarning
from .kinds import Kind, OutcomeStatus, Phase, Severity, SkipReason, Verdict
from .model import Finding, Frame, number, show
from .report import Outcome, Report
from .storage.reading import check_version
from .table import Table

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
