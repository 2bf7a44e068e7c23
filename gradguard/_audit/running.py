"""Runs an audit's checks in turn, within one time budget, and gathers their report."""

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .._delivery.budget import Budget
from .._delivery.deadline import OutOfTime, with_progress
from .._delivery.worker import log
from .._diagnose.stages import by_importance, lacks_a_device, note_failure, why_not
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._replay.bounded import Runaway
from .._report import Finding, Outcome, Report
from .._report.enums import OutcomeStatus
from .._report.evidence.audit import DetectorCrashed, DetectorFailed
from .._report.evidence.place import Evidence
from .._report.evidence.unlocated import Unfinished
from .._report.messages import describe
from .setup import CheckSkipped

OUT_OF_TIME = "the audit passed its time budget"
MAX_MESSAGE = 600  # characters; a compiler's error may list a whole program


class Checked(NamedTuple):
    """The result of a check that may test only a part. If it has found nothing, the `note` says which."""

    found: Sequence[Evidence]
    note: str = ""


class DiagnosisFailed(Exception):
    """A check applies, but something that it needs has failed. The `finding` says what."""

    def __init__(self, finding: Finding, note: str = "") -> None:
        super().__init__(note or f"{finding.title}. {finding.cause}")
        self.finding = finding


CheckResult = Checked | Evidence | Finding | list[Finding] | str | None


def names_to_skip(skip: Collection[str], checks: Mapping[str, Any]) -> Collection[str]:
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := set(skip) - checks.keys():
        raise ValueError(f"There is no check named {', '.join(sorted(unknown))}. The checks are: {', '.join(checks)}.")
    return skip


def _run(name: str, check: Callable[[], CheckResult], is_users: bool) -> tuple[Outcome, list[Finding]]:
    try:
        result = check()
    except CheckSkipped as reason:
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason)), []
    except DiagnosisFailed as reason:
        reason.finding.details.setdefault("check", name)  # it may have stopped an earlier check too
        return Outcome(name, OutcomeStatus.SKIPPED, str(reason)), [reason.finding]
    except OutOfTime:
        raise
    except Exception as error:  # one broken check must not cost the user the others
        if isinstance(error, Runaway | NotReplayable) or lacks_a_device(error):
            finding = describe(Unfinished(f"running the check {name}", why_not(error), finite_is_known=True))
            finding.details["check"] = name
            return Outcome(name, OutcomeStatus.SKIPPED, why_not(error)), [finding]
        if not is_users:
            note_failure(error)
        log.debug("The check %s stopped", name, exc_info=error)
        result = DetectorCrashed(name, type(error).__name__, textwrap.shorten(str(error), MAX_MESSAGE))

    note = ""
    if isinstance(result, Checked):
        result, note = list(map(describe, result.found)), result.note
    if isinstance(result, str):
        result = DetectorFailed(name, result)
    if isinstance(result, Evidence):
        result = describe(result)
    if not isinstance(result, Finding | list | None):
        raise TypeError(f"The detector {name} must return None, a cause as text, or a Finding, but gave {result!r}.")
    findings = [result] if isinstance(result, Finding) else result
    if not findings:
        return Outcome(name, OutcomeStatus.PASSED, note), []
    for finding in findings:
        finding.details["check"] = name
    return Outcome(name, OutcomeStatus.FAILED, findings[0].title or findings[0].cause), findings


def run_checks(
    checks: Mapping[str, Callable[[], CheckResult]], skip: Collection[str], budget: Budget, users: Collection[str] = ()
) -> Report:
    """Those that the budget leaves no time for are skipped, and a finding says so. `users` names the user's own."""
    report, late = Report(), None
    for name, check in with_progress(checks.items(), "check"):
        outcome, findings = Outcome(name, OutcomeStatus.SKIPPED, "on request" if name in skip else OUT_OF_TIME), []
        if name not in skip and late is None:
            try:
                budget.deadline.begin(name)
                outcome, findings = _run(name, check, name in users)
            except OutOfTime:
                late = OutOfTime(f"running the check {name}")
        # If something that several checks need has failed, they return the same finding, or one for the same reason.
        is_repeat = outcome.status == OutcomeStatus.SKIPPED and outcome.note in [each.note for each in report.checks]
        report.findings += [new for new in findings if not is_repeat and not any(new is old for old in report.findings)]
        report.checks.append(outcome)
    if late:
        unchecked = Outcome("finite_gradients", OutcomeStatus.SKIPPED, OUT_OF_TIME) in report.checks
        report.findings.append(describe(Unfinished(late.stage, why_not(late), finite_is_known=not unchecked)))
    report.findings = by_importance(report.findings)
    return report
