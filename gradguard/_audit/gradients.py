"""Detectors that pick their findings from a diagnosis of the first gradient, as `gg.explain` makes it."""

from collections.abc import Collection

from .._diagnose.entry_points import explain_subject
from .._diagnose.pipeline import DiagnosisOptions
from .._diagnose.stages import Stage, unfinished_stage
from .._report import Finding
from .._report.enums import Kind, Severity
from .._report.evidence.scale import Cancelled
from .._report.messages import evidence_of
from .cached_setup import CachedSetup
from .running import DiagnosisFailed


def _raise_if_unfinished(setup: CachedSetup, unverified: list[Finding]) -> None:
    """A check that has found nothing must not pass if a stage that it needs didn't run."""
    for finding in unverified:
        if finding.severity == Severity.ERROR:
            setup.budget.deadline.begin(unfinished_stage(finding) or "")  # raises OutOfTime if that was the reason
            raise DiagnosisFailed(finding)


def _diagnosed(setup: CachedSetup, kinds: Collection[Kind], stages: Collection[Stage]) -> list[Finding]:
    """The findings of some `kinds`, which these `stages` of the diagnosis look for."""
    findings = setup.diagnosis.findings
    if Kind.NONFINITE not in kinds and any(finding.kind == Kind.NONFINITE for finding in findings):
        setup.skip("the gradient is not finite")
    # A bias that the normalisation after it cancels has no effect, and is no reason to stop a run.
    if found := [f for f in findings if f.kind in kinds and not isinstance(evidence_of(f), Cancelled)]:
        return found
    unverified = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
    if unverified:
        setup.budget.deadline.begin(unfinished_stage(unverified[0]) or "")  # time may have run out in any stage
    _raise_if_unfinished(setup, [f for f in unverified if unfinished_stage(f) in (Stage.REPLAYING, *stages)])
    return []


def finite_gradients(setup: CachedSetup) -> list[Finding]:
    return _diagnosed(setup, [Kind.NONFINITE, Kind.CHECK, Kind.CLAMPED], [Stage.CHECKING, Stage.CLAMPED])


def unused_params(setup: CachedSetup) -> list[Finding]:
    return _diagnosed(setup, [Kind.ZERO], [Stage.MEASURING, Stage.ZERO])


def gradient_scale(setup: CachedSetup) -> list[Finding]:
    return _diagnosed(setup, [Kind.VANISHING, Kind.EXPLODING], [Stage.MEASURING, Stage.SCALE])


def correct_gradients(setup: CachedSetup) -> list[Finding]:
    _diagnosed(setup, [], [])  # ends this check if the gradient isn't finite, or the step can't be replayed
    findings = explain_subject(setup.subject, DiagnosisOptions(verify=True), setup.budget).findings
    found = [finding for finding in findings if finding.kind in (Kind.WRONG, Kind.INACCURATE, Kind.MISLEADING)]
    unverified = [finding for finding in findings if finding.kind == Kind.UNVERIFIED]
    if found:
        return found + [finding for finding in unverified if finding.severity == Severity.ERROR]
    _raise_if_unfinished(setup, unverified)
    if unverified:
        setup.skip(unverified[0].cause)
    return []
