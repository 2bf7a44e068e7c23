"""The stages of a diagnosis. If one fails, the others still run, and the report says which findings are missing."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Iterator

from .._delivery.deadline import OutOfTime, begin_stage
from .._jax.runtime_errors import is_out_of_memory, kernel_missing_on_cpu
from .._jaxpr.devices import host_device
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._replay.bounded import Runaway
from .._report import Finding, Report
from .._report.enums import Severity, TextEnum
from .._report.evidence.nonfinite import NonFinite, Symptom
from .._report.evidence.place import Evidence
from .._report.evidence.unlocated import NotLocated, SeenNonFinite, Unfinished
from .._report.messages import describe, evidence_of
from .._settings import raises_own_failures
from .nonfinite.reproduce import NotReproduced

log = logging.getLogger("gradguard")


class Stage(TextEnum):
    """What a diagnosis is doing, in the words of the progress line and of the finding for an unfinished stage."""

    COMPARING = "comparing this step with earlier ones"
    CHECKING = "running your checks"
    REPLAYING = "replaying the step"
    LOCATING = "locating the fault"
    BEHIND = "looking for a NaN behind a solver's failure"
    SPOILED_LEAVES = "finding the gradients that it spoils"
    OUTLINING = "outlining the program"
    ROOT = "looking for the root cause"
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
    FORMULAS = "comparing the programs in 64 bits"
    OWN_DTYPES = "comparing the programs in their own dtypes"
    PARTING = "looking for the line where the programs part"
    OPTIMIZERS = "comparing the optimizers' steps"
    SETTINGS = "looking for the settings in which the optimizers differ"


# These only add detail to a finding that is already in the report, so their failure is a warning. Any other stage is a
# check that was asked for, and its failure is an error.
_DETAILS = (
    Stage.LOCATING,
    Stage.BEHIND,
    Stage.SPOILED_LEAVES,
    Stage.OUTLINING,
    Stage.ROOT,
    Stage.PROVING,
    Stage.PARTING,
    Stage.SETTINGS,
)


def lacks_a_device(error: BaseException) -> bool:
    """Whether a replay failed for want of memory or of a kernel, and not because anything is wrong with it."""
    return is_out_of_memory(error) or kernel_missing_on_cpu(error) is not None


def note_failure(error: BaseException) -> None:
    """Log an exception that a diagnosis has caught. In gradguard's own tests, an unexpected one is raised again."""
    expected = isinstance(error, NotReplayable | NotReproduced | OutOfTime | Runaway) or lacks_a_device(error)
    if raises_own_failures() and not expected:
        raise error
    log.debug("The diagnosis stopped", exc_info=error)


def why_not(error: BaseException) -> str:
    """The reason that a diagnosis stopped, for the user. It continues a sentence such as "Not located: "."""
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
    """Sort errors before warnings. Within each, faults come before notes on unfinished stages."""

    def rank(finding: Finding) -> tuple[bool, bool]:
        return finding.severity != Severity.ERROR, unfinished_stage(finding) is not None

    return sorted(findings, key=rank)


def unfinished_stage(finding: Finding) -> str | None:
    """If a finding says that a stage failed or ran out of time, that stage."""
    evidence = evidence_of(finding)
    return evidence.stage if isinstance(evidence, Unfinished) else None


class Stages:
    """A diagnosis in progress: its report so far, and the stages that have failed.

        with stages.attempt(Stage.CLAMPED):
            stages.add_all(clamped_inputs(traced))

    Attributes:
        failures: The exceptions of the stages that failed.
        finite_is_known: Whether the step has been checked for NaN and inf, so that a report without any means none.
    """

    def __init__(self, report: Report) -> None:
        self.report = report
        self.failures: list[Exception] = []
        self.finite_is_known = False
        self._earlier: Stages | None = None

    def add(self, evidence: Evidence) -> Callable[[Evidence], None]:
        """Add a finding to the report. Returns a function that replaces it, to call when more is known."""
        finding = describe(evidence)
        self.report.findings.append(finding)

        def update(newer: Evidence) -> None:
            nonlocal finding
            finding = self.replace(finding, newer)

        return update

    def replace(self, older: Finding, evidence: Evidence) -> Finding:
        newer = describe(evidence)
        self.report.findings = [newer if other is older else other for other in self.report.findings]
        return newer

    def add_all(self, evidence: Iterable[Evidence]) -> None:
        for each in evidence:
            self.add(each)

    def note_run(self, symptom: Symptom | None) -> None:
        """Record whether a replay was finite. If it wasn't, add a finding without a line, in case time runs out."""
        if symptom and not self.finite_is_known:
            self.add(NotLocated(SeenNonFinite(symptom), why_not(OutOfTime())))
        self.finite_is_known = True

    def locate(self, evidence: NonFinite) -> Callable[[Evidence], None]:
        """Like `add`, but in place of the finding without a line that `note_run` has added."""
        update = self.add(evidence)
        self.report.findings = [
            other for other in self.report.findings if not isinstance(evidence_of(other), NotLocated)
        ]
        return update

    def give_up_locating(self, error: BaseException) -> bool:
        """Put the reason into the finding that `note_run` has added. Returns whether there is such a finding."""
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
        """Return to the first try's report, unless the second has already found more."""
        best = self._best_try()
        self.report, self.failures, self.finite_is_known = best.report, best.failures, best.finite_is_known

    def _best_try(self) -> "Stages":
        def progress(stages: Stages) -> tuple[int, bool]:
            return sum(bool(finding.frames) for finding in list(stages.report.findings)), stages.finite_is_known

        return max(self._earlier or self, self, key=progress)

    @contextlib.contextmanager
    def attempt(self, stage: Stage) -> Iterator[None]:
        """Run a block as one stage. An exception in it becomes a finding, and only `OutOfTime` is passed on."""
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
        """The report of what was found in time. It is a copy, since the diagnosis's thread may still be writing."""
        best = self._best_try()
        note = describe(Unfinished(error.stage, why_not(error), best.finite_is_known))
        report = best.report
        findings = [copy.copy(finding) for finding in list(report.findings)]
        for finding in findings:
            finding.frames, finding.details = list(finding.frames), dict(finding.details)
        findings = by_importance([*findings, note])
        return Report(findings, tables=list(report.tables), charts=list(report.charts), graph=report.graph)
