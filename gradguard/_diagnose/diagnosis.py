"""Which diagnoses run, and in what order. Each writes into the report at once, so that a late one loses nothing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._program.local import NotReplayable
from .._program.tape import OutOfTime, to_host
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
from .walk import NotReproduced
from .words import listed
from .wrong import wrong_findings
from .zero import zero_findings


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


def why_not(error: BaseException) -> str:
    """The reason that a diagnosis gave up."""
    if isinstance(error, OutOfTime):
        return "the diagnosis passed its time budget. Raise it with gg.configure(time_budget=...), or call gg.explain."
    if isinstance(error, NotReproduced):
        return (
            "not reproduced. The replay was finite, so the fault may depend on rounding in fused code or on the device."
        )
    if isinstance(error, NotReplayable):
        return f"{error}."
    lines = str(error).strip().splitlines()
    return f"the replay failed with {type(error).__name__}: {lines[0] if lines else ''}"


def _spoiled_leaves(run: Run, full: Replay) -> list[str]:
    """The gradients that a non-finite loss spoils. If finding out would take much memory: all that it depends on."""
    subject = full.subject
    if not full.heavy:
        return [subject.leaves[i - full.count] for i in Run(full).bad if i >= full.count]
    graph = run.replay.graph
    used, given = graph.upstream(graph.outputs[:1]), graph.inputs[-len(subject.traced.values) :]
    return [name for name, i in zip(subject.leaves, subject.moving) if given[i] in used]


def _run(subject: Subject, expected: Finding | None) -> Run:
    """The value alone if that is at fault, since its replay stores nothing for a backward pass; else the gradient."""
    if subject.moving and not expected and not (full := Replay(subject, True)).heavy:
        run = Run(full)
        if all(i >= full.count for i in run.bad):
            return run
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


def _nonfinite(run: Run, report: Report, options: Options, expected: Finding | None) -> None:
    subject = run.replay.subject
    culprit = locate(run)
    finding, found = culprit.finding, [culprit.finding]
    full = None if run.replay.gradient or not subject.moving else Replay(subject, True)
    if full:
        finding.leaves = [leaf for leaf in expected.leaves if leaf in subject.leaves] if expected else []
        finding.leaves = finding.leaves or _spoiled_leaves(run, full)
    describe_outputs(run, finding)
    report.findings.append(finding)
    if options.repeated(finding):
        return
    if finding.frames:
        path = {(hop["file"], hop["line"]) for hop in finding.details["path"]}
        report.graph = outline(run.replay.graph, (finding.frames[0].file, finding.frames[0].line), path)
    try:
        prove(run, culprit, not full.heavy if full else run.replay.gradient, found)
    finally:
        report.findings += found[1:]


def _flow(run: Run, report: Report, options: Options) -> None:
    subject, gradients = run.replay.subject, run.gradients
    names = subject.leaves
    flow = options.measured() if options.measured else Flow(subject.traced, subject.moving, options.tables)
    first_use = {slot: i for i, node in reversed(list(enumerate(flow.graph.nodes))) for slot in node.ins}
    order = sorted(range(len(names)), key=lambda i: first_use.get(flow.leaves[i], len(flow.graph.nodes)))
    if options.tables:
        report.tables += [tables.leaf_table(subject, gradients), tables.line_table(flow)]
    if len(names) > 1:
        report.charts.append(tables.leaf_chart(subject, gradients, order))
    if run.bad:
        return
    frozen = {name for name in names if options.frozen(name)}
    learning = [i for i, gradient in enumerate(gradients) if gradient.any()]
    zero = [
        i for i, gradient in enumerate(gradients) if gradient.size and not gradient.any() and names[i] not in frozen
    ]
    cancellation = Cancellation(run.replay, gradients)
    found = zero_findings(flow, names, zero, learning, run.loss, cancellation.stays_flat)
    report.findings += found
    sizes = [
        float(np.mean(np.abs(to_host(subject.traced.values[i])))) if g.size else 1.0
        for i, g in zip(subject.moving, gradients)
    ]
    norms = [float(np.linalg.norm(np.abs(gradient).astype(np.float64).ravel())) for gradient in gradients]
    warnings, charts = scale_findings(flow, Leaves(names, [size or 1.0 for size in sizes], norms), options.float16)
    report.findings += [finding for finding in warnings if not frozen.issuperset(finding.leaves)]
    report.charts += charts
    report.findings += cancellation.findings(frozen.union(*(finding.leaves for finding in found)))
    if located := [finding.frames[0] for finding in report.findings if finding.frames]:
        report.graph = report.graph or outline(flow.graph, (located[0].file, located[0].line))


def diagnose(subject: Subject, report: Report, options: Options, expected: Finding | None = None) -> None:
    """Add to `report` all that is wrong with a step. `expected` is the non-finite fault that the device has seen."""
    try:
        if has_checks(subject.traced.jaxpr):
            report.findings += failed_checks(subject)
        if not subject.watched and not subject.moving:
            return
        run = _run(subject, expected)
        if run.bad:
            _nonfinite(run, report, options, expected)
        if options.verify and not run.bad:
            report.findings += wrong_findings(subject.traced, subject.moving)
        if options.flow and (options.tables or not run.bad):
            _flow(run if run.replay.gradient else Run(Replay(subject, True)), report, options)
        if options.flow:
            report.findings += clamped_findings(subject.traced)
    finally:
        report.findings.sort(key=lambda finding: finding.severity != "error")
        for finding in report.findings:
            if finding.frames or finding.operation:
                finding.frames += [frame for frame in subject.callers if frame not in finding.frames]


def unlocated(finding: Finding, error: BaseException | str) -> Finding:
    """What the device saw, with the reason that no more can be said."""
    finding.cause = f"Not located: {error if isinstance(error, str) else why_not(error)}"
    finding.details["located"] = False
    finding.title = finding.title or f"A fault in {listed(finding.leaves)}"
    return finding
