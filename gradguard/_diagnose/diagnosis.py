"""Which diagnoses run, and in what order. Each writes into the report at once, so that a late one loses nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._program.deadline import OutOfTime, begin_stage
from .._program.finiteness import to_host
from .._report import Finding, Report
from . import tables
from .cancelled import Cancellation
from .clamped import clamped_findings
from .fixes import prove
from .flow import Flow
from .invariants import failed_checks, has_checks
from .nonfinite import describe_outputs, locate
from .outline import outline
from .replay import Replay, Run, Subject
from .scale import Leaves, scale_findings
from .stages import Stages, by_importance, unlocated
from .walk import NotReproduced
from .wrong import wrong_findings
from .zero import zero_findings

CHECKING = "running your checks"
REPLAYING = "replaying the step"
LOCATING = "locating the fault"


@dataclass(frozen=True)
class Options:
    """What to look for besides NaN and inf. A finding that is `repeated` is not worth a proven fix."""

    flow: bool = False
    verify: bool = False
    tables: bool = False
    float16: bool = False
    frozen: Callable[[str], bool] = lambda name: False
    measured: Callable[[], Flow] | None = None  # gives the step's Flow, if the caller needs that too
    repeated: Callable[[Finding], bool] = lambda finding: False


def _spoiled_leaves(run: Run, full: Replay) -> list[str]:
    """The gradients that a non-finite loss spoils. If finding out would take much memory: all that it depends on."""
    subject = full.subject
    if not full.heavy:
        return [subject.leaves[i - full.count] for i in Run(full).bad if i >= full.count]
    graph = run.replay.graph
    used, given = graph.upstream(graph.outputs[:1]), graph.inputs[-len(subject.traced.values) :]
    return [name for name, i in zip(subject.leaves, subject.moving) if given[i] in used]


def _run(subject: Subject, expected: Finding | None, saw: Callable[[Run], None]) -> Run:
    """The value alone if that is at fault, since its replay stores nothing for a backward pass; else the gradient.

    `saw` is told of a faulty run as soon as there is one, since time may run out during the next.
    """
    if subject.moving and not expected and not (full := Replay(subject, True)).heavy:
        run = Run(full)
        if all(i >= full.count for i in run.bad):
            return run
        saw(run)
    forward = not subject.moving or not expected or expected.details.get("in_value", True)
    for compiled in (False, True):
        run = Run(Replay(subject, False), compiled) if forward and subject.watched else None
        if run is None or (subject.moving and not run.bad):
            run = Run(Replay(subject, True), compiled)
        if run.bad or not expected:
            return run
        if run.compiled:
            break
    raise NotReproduced


def noticed(run: Run) -> Finding:
    """The finding for a faulty run until it is located. It stays in the report if time runs out before that."""
    finding = Finding("nonfinite", "")
    describe_outputs(run, finding)
    return unlocated(finding, OutOfTime())


def _nonfinite(run: Run, stages: Stages, options: Options, expected: Finding | None) -> None:
    subject, report = run.replay.subject, stages.report
    pending = [finding for finding in report.findings if finding.kind == "nonfinite"]
    culprit = None
    with stages.attempt(LOCATING):
        located = locate(run)
        describe_outputs(run, located.finding)
        report.findings = [other for other in report.findings if other.kind != "nonfinite"] + [located.finding]
        culprit = located
    if culprit is None:
        for finding in pending:
            unlocated(finding, stages.failures[-1])
        return
    finding, with_gradient = culprit.finding, run.replay.gradient
    if subject.moving and not run.replay.gradient:
        with stages.attempt("finding the gradients that it spoils"):
            full = Replay(subject, True)
            with_gradient = not full.heavy
            leaves = [leaf for leaf in expected.leaves if leaf in subject.leaves] if expected else []
            finding.leaves = leaves or _spoiled_leaves(run, full)
            describe_outputs(run, finding)
    if options.repeated(finding):
        return
    if finding.frames:
        with stages.attempt("outlining the program"):
            path = {(hop["file"], hop["line"]) for hop in finding.details["path"]}
            report.graph = outline(run.replay.graph, (finding.frames[0].file, finding.frames[0].line), path)
    with stages.attempt("proving a fix"):
        prove(run, culprit, with_gradient, report.findings.append)


def _tables(run: Run, flow: Flow, report: Report, options: Options) -> None:
    subject, gradients = run.replay.subject, run.gradients
    if options.tables:
        report.tables += [tables.leaf_table(subject, gradients), tables.line_table(flow)]
    if len(gradients) > 1:
        first_use = {slot: i for i, node in reversed(list(enumerate(flow.graph.nodes))) for slot in node.ins}
        order = sorted(range(len(gradients)), key=lambda i: first_use.get(flow.leaves[i], len(flow.graph.nodes)))
        report.charts.append(tables.leaf_chart(subject, gradients, order))


def _zero(run: Run, flow: Flow, frozen: set[str], cancellation: Cancellation) -> list[Finding]:
    names, gradients = run.replay.subject.leaves, run.gradients
    learning = [i for i, gradient in enumerate(gradients) if gradient.any()]
    zero = [
        i for i, gradient in enumerate(gradients) if gradient.size and not gradient.any() and names[i] not in frozen
    ]
    return zero_findings(flow, names, zero, learning, run.loss, cancellation.stays_flat)


def _scale(run: Run, flow: Flow, frozen: set[str], report: Report, options: Options) -> None:
    subject, gradients = run.replay.subject, run.gradients
    sizes = [
        float(np.mean(np.abs(to_host(subject.traced.values[i])))) if g.size else 1.0
        for i, g in zip(subject.moving, gradients)
    ]
    norms = [float(np.linalg.norm(np.abs(gradient).astype(np.float64).ravel())) for gradient in gradients]
    leaves = Leaves(subject.leaves, [size or 1.0 for size in sizes], norms)
    warnings, charts = scale_findings(flow, leaves, options.float16)
    report.findings += [finding for finding in warnings if not frozen.issuperset(finding.leaves)]
    report.charts += charts


def _flow(run: Run, stages: Stages, options: Options) -> None:
    subject, report = run.replay.subject, stages.report
    flow = None
    with stages.attempt("measuring the gradient's flow"):
        run = run if run.replay.gradient else Run(Replay(subject, True))
        flow = options.measured() if options.measured else Flow(subject.traced, subject.moving, options.tables)
    if flow:
        with stages.attempt("making the tables"):
            _tables(run, flow, report, options)
    if run.bad:
        return
    frozen = {name for name in subject.leaves if options.frozen(name)}
    cancellation = Cancellation(run)
    if flow:
        with stages.attempt("looking for zero gradients"):
            report.findings += _zero(run, flow, frozen, cancellation)
        with stages.attempt("looking for vanishing and exploding gradients"):
            _scale(run, flow, frozen, report, options)
    with stages.attempt("looking for cancellation"):
        zero = (finding.leaves for finding in report.findings if finding.kind == "zero")
        report.findings += cancellation.findings(frozen.union(*zero))
    if flow and (located := [finding.frames[0] for finding in report.findings if finding.frames]):
        with stages.attempt("outlining the program"):
            report.graph = report.graph or outline(flow.graph, (located[0].file, located[0].line))


def run_stages(subject: Subject, stages: Stages, options: Options, expected: Finding | None = None) -> None:
    """Run every stage that applies. It raises only if time is up, or if the step can't be replayed at all."""
    report = stages.report

    def saw(run: Run) -> None:
        # A caller that expects the fault has a finding of its own to fall back on.
        if run.bad and not expected and not stages.finite_is_known:
            report.findings.append(noticed(run))
        stages.finite_is_known = True

    try:
        if has_checks(subject.traced.jaxpr):
            with stages.attempt(CHECKING):
                report.findings += failed_checks(subject)
        if not subject.watched and not subject.moving:
            return
        begin_stage(REPLAYING)
        run = _run(subject, expected, saw)
        saw(run)
        if run.bad:
            _nonfinite(run, stages, options, expected)
        if options.verify and not run.bad:
            with stages.attempt("verifying the gradient"):
                report.findings += wrong_findings(subject.traced, subject.moving)
        if options.flow and (options.tables or not run.bad):
            _flow(run, stages, options)
        if options.flow:
            with stages.attempt("looking for clamped inputs"):
                report.findings += clamped_findings(subject.traced)
    finally:
        report.findings = by_importance(report.findings)
        for finding in report.findings:
            if finding.frames or finding.operation:
                finding.frames = finding.frames + [frame for frame in subject.callers if frame not in finding.frames]
