"""The one place where a diagnosis is put into words: `describe` turns evidence into a `Finding`."""

from ..evidence.place import Evidence
from ..finding import Finding
from . import (  # noqa: F401 (importing them registers their functions)
    audit,
    checks,
    compare,
    guard,
    itself,
    misleading,
    monitor,
    nonfinite,
    optimizers,
    origin,
    port,
    precision,
    replicas,
    scale,
    slopes,
    step,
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
    """The evidence that a finding was made from, or None for one that was loaded or made by the user.

    Code that depends on what was found should look at this, and never at the finding's text or `details`.
    """
    return finding._evidence
