"""The stages of a diagnosis. One that fails costs the user only its own findings, and the report says so."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Iterator

from .._delivery.deadline import OutOfTime, begin_stage
from .._jaxpr.devices import host_device, is_out_of_memory, kernel_missing_on_cpu
from .._jaxpr.rewrite.local import NotReplayable
from .._replay.bounded import Runaway
from .._report import Finding, Report
from .._report.evidence import Evidence, NonFinite, NotLocated, SeenNonFinite, Symptom, Unfinished
from .._report.kinds import Severity, Word
from .._report.messages import describe, evidence_of
from .._settings import raises_own_failures
from .nonfinite.reproduce import NotReproduced

log = logging.getLogger("gradguard")


class Stage(Word):
    """What a diagnosis is doing, as the progress line and a report on an unfinished stage say it."""

    COMPARING = "comparing this step with earlier ones"
    CHECKING = "running your checks"
    REPLAYING = "replaying the step"
    LOCATING = "locating the fault"
    BEHIND = "looking for a NaN behind a solver's failure"
    SPOILED_LEAVES = "finding the gradients that it spoils"
    OUTLINING = "outlining the program"
    ROOT = "looking for what lies behind the fault"
    PROVING = "proving a fix"
    VERIFYING = "verifying the gradient"
    ROUNDING = "finding the lines that lose digits"
    SIMULATING = "simulating a narrower format"
    MISLEADING = "looking for chaos and moving switches"
    MEASURING = "measuring the gradient's flow"
    TABLES = "making the tables"
    ZERO = "looking for zero gradients"
    SCALE = "looking for vanishing and exploding gradients"
    CANCELLATION = "looking for cancellation"
    CLAMPED = "looking for clamped inputs"
    REPAIRING = "repairing the gradient"
    LISTING_REPAIRS = "listing the repairs"
    BATCHES = "looking for a guilty batch"
    DRIFT = "looking for a leaf that drifted"
    INSTABILITY = "trying smaller steps"


# These only add detail to a finding that is already in the report. Every other stage is a check of its own.
_DETAILS = (Stage.LOCATING, Stage.BEHIND, Stage.SPOILED_LEAVES, Stage.OUTLINING, Stage.ROOT, Stage.PROVING)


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


def by_importance(findings: list[Finding]) -> list[Finding]:
    """Errors before warnings, and among each, what was found before what could not be looked at."""

    def rank(finding: Finding) -> tuple[bool, bool]:
        return finding.severity != Severity.ERROR, unfinished_stage(finding) is not None

    return sorted(findings, key=rank)


def unfinished_stage(finding: Finding) -> str | None:
    """The stage that failed or was cut short, if that is what a finding says."""
    evidence = evidence_of(finding)
    return evidence.stage if isinstance(evidence, Unfinished) else None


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

    def add(self, evidence: Evidence) -> Callable[[Evidence], None]:
        """Put evidence into the report. The function that this returns replaces it, when more is known."""
        finding = describe(evidence)
        self.report.findings.append(finding)

        def update(newer: Evidence) -> None:
            nonlocal finding
            older, finding = finding, describe(newer)
            self.report.findings = [finding if other is older else other for other in self.report.findings]

        return update

    def add_all(self, evidence: Iterable[Evidence]) -> None:
        for each in evidence:
            self.add(each)

    def note_run(self, symptom: Symptom | None) -> None:
        """A replay has shown whether the numbers are finite. If not, say so at once, in case time runs out."""
        if symptom and not self.finite_is_known:
            self.add(NotLocated(SeenNonFinite(symptom), why_not(OutOfTime())))
        self.finite_is_known = True

    def locate(self, evidence: NonFinite) -> Callable[[Evidence], None]:
        """Like `add`, in place of what `note_run` has put into the report."""
        update = self.add(evidence)
        self.report.findings = [
            other for other in self.report.findings if not isinstance(evidence_of(other), NotLocated)
        ]
        return update

    def give_up_locating(self, error: BaseException) -> bool:
        """Say why a fault that `note_run` was told of isn't located. Returns whether there is one."""
        for i, finding in enumerate(self.report.findings):
            if isinstance(noted := evidence_of(finding), NotLocated):
                self.report.findings[i] = describe(NotLocated(noted.seen, why_not(error)))
                return True
        return False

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
    def attempt(self, stage: Stage) -> Iterator[None]:
        """Run a block as one stage. If it fails, the code after the block still runs. If time is up, none does."""
        begin_stage(stage)
        try:
            yield
        except OutOfTime:
            raise
        except Exception as error:
            note_failure(error)
            self.failures.append(error)
            self.add(Unfinished(stage, why_not(error), finite_is_known=True, was_asked_for=stage not in _DETAILS))

    def cut_short(self, error: OutOfTime) -> Report:
        """What was found in time. It is a copy, since the diagnosis's thread may still be writing."""
        best = self._best_try()
        note = describe(Unfinished(error.stage, why_not(error), best.finite_is_known))
        report = best.report
        findings = [copy.copy(finding) for finding in list(report.findings)]
        for finding in findings:
            finding.frames, finding.details = list(finding.frames), dict(finding.details)
        findings = by_importance([*findings, note])
        return Report(findings, tables=list(report.tables), charts=list(report.charts), graph=report.graph)
