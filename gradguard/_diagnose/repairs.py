"""The lines that `stabilize` repairs at given arguments: one fault is located and patched, then the next."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from .._program.bounded import Runaway
from .._program.deadline import begin_stage
from .._program.graph import is_inexact
from .._program.interpreter import Interpreter
from .._program.sites import ELEMENTWISE, Site
from .._report import Finding, Frame
from .diagnosis import LOCATING, REPLAYING, noticed
from .fixes import changed_run, stabilized_run
from .nonfinite import describe_outputs, locate
from .replay import Replay, Run, Subject
from .stages import Stages, incomplete, unlocated

MAX_REPAIRS = 16
REPAIRING = "repairing the gradient"


def _without(run: Run, expressions: Collection[Frame]) -> Run | None:
    """A run in which some expressions give 0 for any NaN or inf that they make, so that other faults show."""

    def cleared(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        passed_on = sum((jnp.isnan(x) for x in args), 0) > 0
        return [jnp.where(jnp.isfinite(x) | passed_on, x, 0) for x in interpreter.default(site, args)]

    def choose(site: Site) -> Any:
        simple = site.name in ELEMENTWISE and is_inexact(site.eqn.outvars[0].aval)
        return cleared if simple and site.frames and site.frames[0] in expressions else None

    return changed_run(run, Replay(run.replay.subject, True, afterwards=lambda jaxpr: Interpreter(jaxpr, choose)))


def repairs(subject: Subject, stages: Stages) -> None:
    """Report a warning for each line that is repaired. What `stabilize` can't repair is an error."""
    report = stages.report
    begin_stage(REPLAYING)
    run = Run(Replay(subject, True))
    if not run.bad:
        return
    begin_stage(REPAIRING)
    repaired = stabilized_run(run)
    if repaired is None:
        report.findings.append(incomplete(REPAIRING, Runaway(), finite_is_known=False))
        return
    if repaired.bad:
        report.findings.append(noticed(repaired))
    stages.finite_is_known = True
    if repaired.bad:
        with stages.attempt(LOCATING):
            left = locate(repaired).finding
            describe_outputs(repaired, left)
            left.title = f"Not repairable: {left.title}"
            report.findings[0] = left
        if stages.failures:
            unlocated(report.findings[0], stages.failures[0])
    with stages.attempt("listing the repairs"):
        _list_repairs(run, report.findings)


def _list_repairs(run: Run | None, findings: list[Finding]) -> None:
    cleared: list[Frame] = []
    while run and run.bad and len(findings) < MAX_REPAIRS:
        finding = locate(run).finding
        if any(finding.identity == other.identity for other in findings):
            break
        describe_outputs(run, finding)
        finding.severity, finding.title, finding.fix = "warning", f"Repaired: {finding.title}", ""
        findings.append(finding)
        cleared += finding.frames[:1]
        run = _without(run, cleared)
