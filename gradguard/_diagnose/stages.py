"""The stages of a diagnosis. One that fails costs the user only its own findings, and the report says so."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator

from .._program.bounded import Runaway
from .._program.deadline import OutOfTime, begin_stage
from .._program.devices import host_device, is_out_of_memory, kernel_missing_on_cpu
from .._program.local import NotReplayable
from .._report import Finding, Report
from .._settings import raises_own_failures
from .walk import NotReproduced
from .words import listed

log = logging.getLogger("gradguard")


def lacks_a_device(error: BaseException) -> bool:
    """Whether a replay failed for want of memory or of a kernel, and not because anything is wrong with it."""
    return is_out_of_memory(error) or kernel_missing_on_cpu(error) is not None


def note_failure(error: BaseException) -> None:
    """Call this wherever a diagnosis's exception is caught. Under gradguard's tests it raises an unexpected one."""
    expected = isinstance(error, NotReplayable | NotReproduced | OutOfTime | Runaway) or lacks_a_device(error)
    if raises_own_failures() and not expected:
        raise error
    log.debug("The diagnosis stopped", exc_info=error)


def why_not(error: BaseException) -> str:
    """The reason that a diagnosis gave up."""
    if isinstance(error, OutOfTime):
        when = f" while {error.stage}" if error.stage else ""
        return f"the diagnosis passed its time budget{when}. Raise it with gg.configure(time_budget=...)."
    if isinstance(error, NotReproduced):
        return (
            "not reproduced. The replay was finite, so the fault may depend on rounding in fused code or on the device."
        )
    if isinstance(error, Runaway):
        return "with the changed values, a loop went on for far longer than with yours, and was cut short."
    if isinstance(error, NotReplayable):
        return f"{error}."
    if is_out_of_memory(error):
        if host_device() is None:
            return (
                "the replay ran out of memory on the device, and JAX has no CPU backend to fall back on. "
                "Add one, as in JAX_PLATFORMS=cuda,cpu."
            )
        return "the replay ran out of memory. Call gg.explain on a smaller batch."
    if kernel := kernel_missing_on_cpu(error):
        return (
            f"the device lacks the memory for a replay, and {kernel} can't run on the host. "
            "Call gg.explain when the device is free, or on a smaller batch."
        )
    lines = str(error).strip().splitlines()
    return f"the replay failed with {type(error).__name__}: {lines[0] if lines else ''}"


def unlocated(finding: Finding, error: BaseException | str) -> Finding:
    """What the device saw, with the reason that no more can be said."""
    finding.cause = f"Not located: {error if isinstance(error, str) else why_not(error)}"
    finding.details["located"] = False
    finding.title = finding.title or f"A fault in {listed(finding.leaves)}"
    return finding


def incomplete(stage: str, error: BaseException, finite_is_known: bool = True) -> Finding:
    """The finding for a stage that didn't finish.

    It is an error if nobody knows yet whether the numbers are finite, since a NaN must not pass for `report.ok`.
    """
    if finite_is_known:
        severity, lost = "warning", "Not all was checked"
    else:
        severity, lost = "error", "It is not known whether the numbers are finite"
    title = f"The diagnosis is incomplete: it stopped while {stage}" if stage else "The diagnosis is incomplete"
    return Finding("unverified", f"{lost}: {why_not(error)}", severity=severity, title=title, details={"stage": stage})


def by_importance(findings: list[Finding]) -> list[Finding]:
    """Errors before warnings, and among each, what was found before what could not be looked at."""
    return sorted(findings, key=lambda finding: (finding.severity != "error", "stage" in finding.details))


class Stages:
    """A diagnosis under way.

    Attributes:
        failures: What the stages that failed have raised.
        finite_is_known: Whether the report can be trusted to have a finding if the numbers are not finite.
    """

    def __init__(self, report: Report) -> None:
        self.report = report
        self.failures: list[Exception] = []
        self.finite_is_known = False
        self._earlier: Stages | None = None

    def start_over(self, finite_is_known: bool) -> None:
        """Begin a second try with an empty report. The first is kept, in case this one doesn't get as far."""
        self._earlier = copy.copy(self)
        self.report, self.failures, self.finite_is_known = Report(), [], finite_is_known

    def go_back(self) -> None:
        """Give up the second try for the first, unless it has already found more."""
        best = self._best_try()
        self.report, self.failures, self.finite_is_known = best.report, best.failures, best.finite_is_known

    def _best_try(self) -> "Stages":
        def progress(stages: Stages) -> tuple[int, bool]:
            return sum(bool(finding.frames) for finding in list(stages.report.findings)), stages.finite_is_known

        return max(self._earlier or self, self, key=progress)

    @contextlib.contextmanager
    def attempt(self, stage: str) -> Iterator[None]:
        """Run a block as one stage. If it fails, the code after the block still runs. If time is up, none does."""
        begin_stage(stage)
        try:
            yield
        except OutOfTime:
            raise
        except Exception as error:
            note_failure(error)
            self.failures.append(error)
            self.report.findings.append(incomplete(stage, error))

    def cut_short(self, error: OutOfTime) -> Report:
        """What was found in time. It is a copy, since the diagnosis's thread may still be writing."""
        best = self._best_try()
        note = incomplete(error.stage, error, best.finite_is_known)
        report = best.report
        findings = [dataclasses.replace(finding, details=dict(finding.details)) for finding in list(report.findings)]
        findings = by_importance([*findings, note])
        return Report(findings, tables=list(report.tables), charts=list(report.charts), graph=report.graph)
