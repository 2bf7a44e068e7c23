"""Which diagnoses run, and in what order. Each writes into the report at once, so that a late one loses nothing."""

from collections.abc import Callable, Sequence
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
from .invariants import Invariants, has_checks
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
    repeated: Callable[[Finding], bool] = lambda finding: False


def why_not(error: BaseException) -> str:
    """The reason that a diagnosis gave up."""
    if isinstance(error, OutOfTime):
        return "the diagnosis passed its time budget. Raise it with gg.configure(time_budget=...), or call gg.explain."
    if isinstance(error, NotReproduced):
        return "not reproduced. The replay was finite, so the fault may depend on rounding in fused code or on the device."
    if isinstance(error, NotReplayable):
        return f"{error}."
    lines = str(error).strip().splitlines()
    return f"the replay failed with {type(error).__name__}: {lines[0] if lines else ''}"


def _nonfinite(subject: Subject, report: Report, fused: bool, known: Sequence[str], options: Options) -> Run:
    """Look for a NaN or inf. `known` lists the spoiled leaves, if the device has said. Gives the last run."""
    run = Replay(subject, False).run(fused) if subject.watched else None
    full = Replay(subject, True) if subject.moving and not (run and run.bad and known) else None
    if full and not (run and run.bad):
        run = full.run(fused)
    assert run is not None
    if not run.bad:
        return run
    culprit = locate(run)
    finding = culprit.finding
    finding.leaves = list(known)
    if full and not run.replay.gradient:
        if full.heavy:
            used = run.replay.graph.upstream(run.replay.graph.outputs[:1])
            given = run.replay.graph.inputs[-len(subject.traced.values) :]
            finding.leaves = [name for name, i in zip(subject.leaves, subject.moving) if given[i] in used]
        else:
            finding.leaves = [subject.leaves[i - full.count] for i in full.run(fused).bad if i >= full.count]
    describe_outputs(run, finding)
    found = [finding]
    report.findings.append(finding)
    if options.repeated(finding):
        return run
    if finding.frames:
        path = {(hop["file"], hop["line"]) for hop in finding.details["path"]}
        report.graph = outline(run.replay.graph, (finding.frames[0].file, finding.frames[0].line), path)
    try:
        prove(run, culprit, run.replay.gradient or (bool(subject.moving) and not (full or Replay(subject, True)).heavy), found)
    finally:
        report.findings += found[1:]
    return run


def _flow(run: Run, report: Report, options: Options) -> None:
    subject, gradients = run.replay.subject, run.gradients
    names = subject.leaves
    flow = Flow(subject.traced, subject.moving, options.tables)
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
    zero = [i for i, gradient in enumerate(gradients) if gradient.size and not gradient.any() and names[i] not in frozen]
    cancellation = Cancellation(run.replay, gradients)
    found = zero_findings(flow, names, zero, learning, run.loss, cancellation.stays_flat)
    report.findings += found
    sizes = [float(np.mean(np.abs(to_host(subject.traced.values[i])))) if g.size else 1.0 for i, g in zip(subject.moving, gradients)]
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
            report.findings += Invariants(subject.traced.jaxpr).findings(subject.traced.values)
        if not subject.watched and not subject.moving:
            return
        known = [leaf for leaf in expected.leaves if leaf in subject.leaves] if expected else []
        try:
            run = _nonfinite(subject, report, False, known, options)
        except NotReproduced:
            run = None
        if run is None or (expected and not run.bad):
            run = _nonfinite(subject, report, True, known, options)
        if expected and not run.bad:
            raise NotReproduced
        if options.verify and not run.bad:
            report.findings += wrong_findings(subject.traced, subject.moving)
        if options.flow and (options.tables or not run.bad):
            _flow(run if run.replay.gradient else Replay(subject, True).run(), report, options)
        if options.flow:
            report.findings += clamped_findings(subject.traced)
    finally:
        report.findings.sort(key=lambda finding: finding.severity != "error")
        for finding in report.findings:
            if finding.frames:
                finding.frames += [frame for frame in subject.callers if frame not in finding.frames]


def unlocated(finding: Finding, error: BaseException | str) -> Finding:
    """What the device saw, with the reason that no more can be said."""
    finding.cause = f"Not located: {error if isinstance(error, str) else why_not(error)}"
    finding.details["located"] = False
    finding.title = finding.title or f"A fault in {listed(finding.leaves)}"
    return finding
