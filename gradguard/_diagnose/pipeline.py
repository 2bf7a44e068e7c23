"""Which searches a diagnosis runs, and in what order.

Each writes its findings into the report at once, so that they are kept if a later search fails or time runs out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._calls.subject import Subject
from .._check.observer import has_checks
from .._delivery.deadline import begin_stage
from .._jax.equinox_errors import unless_a_library_raises
from .._replay.float64_run import Float64Run
from .._replay.replay import Replay
from .._replay.run import Run
from .._report import Finding
from .._report.enums import Kind
from .._report.evidence.nonfinite import Symptom
from .._report.evidence.wrong import CutDerivative, WrongGradient
from .._report.evidence.zero import ZeroGradient, ZeroReason
from .._report.messages import describe, evidence_of
from .._source.files import USER, authorship
from .checks.clamped import clamped_inputs
from .checks.failed import failed_checks
from .fixes.prove import Update, prove
from .fixes.slopes.search import prove_slopes, stop_changes_the_loss
from .flow import tables
from .flow.measure import GradientFlow
from .nonfinite.culprit import Culprit, locate
from .nonfinite.library_failures import first_error, nan_behind, signal_of_failure
from .nonfinite.reproduce import (
    hidden_by_jit,
    hidden_by_rounding,
    leaves_spoiled_by,
    look_for_fault,
    reproduce,
    symptom_of,
)
from .outline import outline
from .precision.simulate import Simulation, simulate
from .precision.tables import RoundingErrors, rounding_errors
from .roots.explain import is_seen_to_fail_in_64_bits, with_root
from .scale.cancelled import Cancellation
from .scale.explain import scale_problems
from .scale.leaves import LeafGradients
from .stages import Stage, Stages, by_importance
from .verification import ExplainedLeaves, explain_verification
from .wrong.blame import as_deliberate
from .zero.explain import explain_zeros


@dataclass(frozen=True)
class DiagnosisOptions:
    """What a diagnosis looks for besides NaN, inf and failed checks.

    Attributes:
        eager: Look for a NaN or inf that only an eager call gives. Set it if the user may not compile the step.
        flow: Look for zero, vanishing and exploding gradients, and for clamped inputs.
        verify: Look for wrong, inaccurate and misleading gradients.
        simulate: A narrower format to try the gradient in.
        tables: Add the tables of `gg.gradient_flow`.
        float16: Judge all values as if they were float16.
        frozen: From a leaf's name, whether it is meant to get no gradient.
        measured: Returns the step's `GradientFlow`, for a caller that needs it too and so measures it itself.
        is_known: Whether a fault has been reported before, and so isn't worth proving a fix for.
        on_located: Called with a new fault as soon as its line is known, before a fix is looked for.
    """

    eager: bool = False
    flow: bool = False
    verify: bool = False
    simulate: Simulation | None = None
    tables: bool = False
    float16: bool = False
    frozen: Callable[[str], bool] = lambda name: False
    measured: Callable[[], GradientFlow] | None = None
    is_known: Callable[[Finding], bool] = lambda finding: False
    on_located: Callable[[Finding], None] = lambda finding: None


def run_stages(subject: Subject, stages: Stages, options: DiagnosisOptions, seen: Symptom | None = None) -> None:
    """Run every stage that applies. It raises only if time is up, or if the step can't be replayed at all.

    Args:
        seen: The NaN or inf that the device has seen in this step, if it has.
    """
    try:
        if has_checks(subject.traced.jaxpr):
            with stages.attempt(Stage.CHECKING):
                stages.add_all(failed_checks(subject))
        if not subject.watched and not subject.wrt:
            return

        begin_stage(Stage.REPLAYING)
        run = None
        with unless_a_library_raises():
            run = _faulty_run(subject, stages, seen, options.eager)
        if run is None:
            return _explain_error(subject, stages, options)
        verified = ExplainedLeaves()
        if run.bad:
            _explain_nonfinite(run, stages, options, seen)
        elif options.verify:
            verified = explain_verification(run, stages)
        elif options.simulate:
            with stages.attempt(Stage.SIMULATING):
                simulate(run.replay, options.simulate, stages)
        if options.flow and (options.tables or not run.bad):
            _explain_flow(run, stages, options, verified)
        if options.flow:
            with stages.attempt(Stage.CLAMPED):
                stages.add_all(clamped_inputs(subject.traced))
        _repair_slopes(run, stages)
    finally:
        stages.report.findings = by_importance(stages.report.findings)
        for finding in stages.report.findings:
            if finding.operation:  # a replay's tracebacks end at the checked function, so add its callers
                frames = [*finding.frames, *(frame for frame in subject.callers if frame not in finding.frames)]
                finding.frames = [frame for frame in frames if authorship(frame.file) == USER] or frames


def _faulty_run(subject: Subject, stages: Stages, seen: Symptom | None, eager: bool) -> Run:
    """A run that shows the step's NaN or inf or, if it has none, a healthy run."""
    if seen:
        return reproduce(subject, seen)
    run = look_for_fault(subject, on_fault=lambda faulty: stages.note_run(symptom_of(faulty)))
    if eager and not run.bad:
        run = hidden_by_jit(run) or hidden_by_rounding(subject) or run
    stages.note_run(symptom_of(run) if run.bad else None)
    if not run.bad:
        run.drop_tape()
    return run


def _explain_error(subject: Subject, stages: Stages, options: DiagnosisOptions) -> None:
    """Diagnose a step in which a library raises an error, and look for a NaN that made it do so."""
    gave_up, behind = first_error(subject), None
    stages.finite_is_known = True
    update = stages.add(gave_up)
    with stages.attempt(Stage.BEHIND):
        behind = nan_behind(subject, gave_up)
    if behind:
        run, culprit = behind
        update(culprit.evidence)
        _find_root_and_fix(run, culprit, update, stages, options, seen=None)


def _explain_nonfinite(run: Run, stages: Stages, options: DiagnosisOptions, seen: Symptom | None) -> None:
    culprit = None
    with stages.attempt(Stage.LOCATING):
        culprit = locate(run)
    if culprit is None:
        stages.give_up_locating(stages.failures[-1])
        return
    update = stages.locate(culprit.evidence)
    with stages.attempt(Stage.BEHIND):
        if (gave_up := signal_of_failure(run, culprit)) and (behind := nan_behind(run.replay.subject, gave_up)):
            run, culprit = behind[0], behind[1].updated(symptom=culprit.evidence.symptom)
            update(culprit.evidence)
    _find_root_and_fix(run, culprit, update, stages, options, seen)


def _find_root_and_fix(
    run: Run, culprit: Culprit, update: Update, stages: Stages, options: DiagnosisOptions, seen: Symptom | None
) -> None:
    """For a fault that has been located: find the gradients that it spoils, its root cause, and a fix."""
    subject = run.replay.subject
    finding = describe(culprit.evidence)
    is_new = not options.is_known(finding)
    if is_new and finding.frames:
        options.on_located(finding)

    has_raised = culprit.evidence.gave_up is not None and bool(culprit.evidence.gave_up.message)
    if subject.wrt and not run.replay.gradient and not has_raised:  # the value is bad, so that alone was replayed
        with stages.attempt(Stage.SPOILED_LEAVES):
            symptom = dataclasses.replace(culprit.evidence.symptom, leaves=leaves_spoiled_by(run, seen))
            culprit = culprit.updated(symptom=symptom)
            update(culprit.evidence)
    if not is_new:
        return

    if expression := culprit.expression:
        with stages.attempt(Stage.OUTLINING):
            path = {(step.frame.file, step.frame.line) for step in culprit.evidence.path}
            stages.report.graph = outline(run.replay.graph, (expression.file, expression.line), path)
    float64_run = Float64Run(run)
    with stages.attempt(Stage.ROOT):
        float64_run = Float64Run(run, fails=is_seen_to_fail_in_64_bits(run, culprit))
        culprit = with_root(run, culprit, float64_run)
        update(culprit.evidence)
    if _can_run_trials(subject):
        with stages.attempt(Stage.PROVING):
            run.drop_large_tape()
            prove(run, culprit, float64_run, update, stages.add)


def _can_run_trials(subject: Subject) -> bool:
    """If an eager call computed with NumPy, a replay holds those results as constants, which a trial can't update."""
    return not subject.traced.log or subject.traced.log.holds_at_other_inputs


def _repair_slopes(run: Run, stages: Stages) -> None:
    """Look for a patch for each zero or wrong gradient that has been reported."""
    findings = {id(evidence_of(finding)): finding for finding in stages.report.findings}
    faults = [found for found in map(evidence_of, findings.values()) if isinstance(found, WrongGradient | ZeroGradient)]
    faults = [found for found in faults if not (isinstance(found, ZeroGradient) and found.is_partial)]
    if faults and _can_run_trials(run.replay.subject):
        with stages.attempt(Stage.PROVING):
            for found in [found for found in faults if isinstance(found, WrongGradient)]:
                if isinstance(found.culprit, CutDerivative) and stop_changes_the_loss(run, found):
                    stages.replace(findings[id(found)], as_deliberate(found))
                    faults = [other for other in faults if other is not found]
            for repaired in prove_slopes(run, faults):
                stages.replace(findings[id(repaired.found)], repaired)


def _add_tables(run: Run, flow: GradientFlow, stages: Stages, in_full: bool) -> RoundingErrors | None:
    """Add the charts and, if `in_full`, the tables. Returns the rounding errors that were measured for those."""
    subject, report, errors = run.replay.subject, stages.report, None
    if in_full and not run.bad:
        with stages.attempt(Stage.ROUNDING):
            errors = rounding_errors(run)
    with stages.attempt(Stage.TABLES):
        gradients = run.gradients
        if in_full:
            report.tables += [tables.leaf_table(subject, gradients, errors), tables.line_table(flow, errors)]
        if len(gradients) > 1:
            report.charts.append(tables.leaf_chart(subject, gradients, flow))
        if errors and errors.chart:
            report.charts.append(errors.chart)
    return errors


def _is_inaccuracy_of(finding: Finding, leaves: Sequence[str]) -> bool:
    return finding.kind == Kind.INACCURATE and set(finding.leaves) <= set(leaves)


def _explain_flow(run: Run, stages: Stages, options: DiagnosisOptions, verified: ExplainedLeaves) -> None:
    """Look for zero, vanishing and exploding gradients. `verified` has the leaves that are explained already."""
    subject, report, flow = run.replay.subject, stages.report, None
    with stages.attempt(Stage.MEASURING):
        if not run.replay.gradient:
            run = Run(Replay(subject, gradient=True))
        flow = (
            options.measured()
            if options.measured
            else GradientFlow(subject.traced, subject.wrt, detailed=options.tables)
        )
    errors = _add_tables(run, flow, stages, in_full=options.tables) if flow else None
    if run.bad:
        return
    if errors and not errors.are_healthy and not options.verify:  # if a table shows a large error, explain it
        verified = explain_verification(run, stages)

    # Each leaf is reported once, for its first cause, and not at all if the user has frozen it.
    meaningless = verified.meaningless
    frozen = set(filter(options.frozen, subject.leaves))
    explained, cancellation = set(frozen), Cancellation(run)
    if flow:
        with stages.attempt(Stage.ZERO):
            for zero in explain_zeros(run, flow, frozen, cancellation):
                if not verified.wrong_slope >= set(zero.leaves):
                    stages.add(zero)
                if zero.reason == ZeroReason.CAST:  # the verifier has found the same, as a rounding error of 100%
                    report.findings = [each for each in report.findings if not _is_inaccuracy_of(each, zero.leaves)]
                explained.update(zero.leaves)
        with stages.attempt(Stage.SCALE):
            problems, charts = scale_problems(LeafGradients(flow, subject, run.stored_gradients), options.float16)
            stages.add_all(problem for problem in problems if not (frozen | meaningless).issuperset(problem.leaves))
            report.charts += charts
    with stages.attempt(Stage.CANCELLATION):
        stages.add_all(cancellation.evidence(flow, skipped=explained | meaningless))

    located = [finding.frames[0] for finding in report.findings if finding.frames]
    if flow and located and not report.graph:
        with stages.attempt(Stage.OUTLINING):
            report.graph = outline(flow.graph, (located[0].file, located[0].line))
