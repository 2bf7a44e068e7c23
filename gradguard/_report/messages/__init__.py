"""The one place where a diagnosis is put into words: `describe` turns evidence into a `Finding`."""

from ..evidence import Evidence
from ..model import Finding
from . import (  # noqa: F401 (importing them registers their functions)
    audit,
    checks,
    guard,
    misleading,
    monitor,
    nonfinite,
    origin,
    precision,
    scale,
    sweep,
    unlocated,
    verify,
    wrong,
    zero,
)
from .dispatch import to_finding


def describe(found: Evidence) -> Finding:
    """The finding for a piece of evidence."""
    finding = to_finding(found)
    finding._evidence = found
    return finding


def evidence_of(finding: Finding) -> Evidence | None:
    """What a finding was made from. Decide by this, and never by its text or `details`. A loaded finding has none."""
    return finding._evidence
