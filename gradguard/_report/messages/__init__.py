"""The one place where a diagnosis is put into words: `describe` turns evidence into a `Finding`."""

from collections.abc import Callable
from typing import Any

from .. import evidence
from ..model import Finding
from . import checks, misleading, nonfinite, origin, precision, scale, unlocated, wrong, zero

_WORDERS: dict[type, Callable[[Any], Finding]] = {
    evidence.NonFinite: nonfinite.located,
    evidence.SeenNonFinite: nonfinite.seen,
    evidence.ZeroGradient: zero.zero_gradient,
    evidence.Trend: scale.trend,
    evidence.Saturated: scale.saturated,
    evidence.LargeGradient: scale.large_gradient,
    evidence.Float16Underflow: scale.float16_underflow,
    evidence.Float16Overflow: scale.float16_overflow,
    evidence.Cancelled: scale.cancelled,
    evidence.WrongGradient: wrong.wrong_gradient,
    evidence.NotConfirmed: wrong.not_confirmed,
    evidence.Inaccurate: precision.inaccurate,
    evidence.Chaos: misleading.chaos,
    evidence.MovingSwitch: misleading.moving_switch,
    evidence.FailedCheck: checks.failed_check,
    evidence.GaveUp: checks.gave_up,
    evidence.Clamped: checks.clamped,
    evidence.Flagged: unlocated.flagged,
    evidence.NotLocated: unlocated.not_located,
    evidence.Unfinished: unlocated.unfinished,
    evidence.RunFault: origin.run_fault,
}


def describe(found: evidence.Evidence) -> Finding:
    """The finding for a piece of evidence."""
    finding = _WORDERS[type(found)](found)
    finding._evidence = found
    return finding


def evidence_of(finding: Finding) -> evidence.Evidence | None:
    """What a finding was made from. Decide by this, and never by its text or `details`. A loaded finding has none."""
    return finding._evidence
