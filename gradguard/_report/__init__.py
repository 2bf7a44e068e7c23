"""Findings as plain data, and their text, JSON and HTML forms. Nothing here imports JAX.

A diagnosis gives `evidence/`, which `messages/` words as a `Finding`. A `Report` holds findings, `display/` shows it,
and `storage/` has what saving and loading it need. To reword a message, look in `messages/`, under the kind of fault.
"""

from .chart import Chart
from .display.text import printable
from .enums import Kind, OutcomeStatus, Phase, Severity, SkipReason, Verdict
from .errors import GradientError, GradientWarning
from .finding import Finding, Frame
from .report import Outcome, Report
from .scalars import number, show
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
