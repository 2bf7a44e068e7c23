"""The lines that `stabilize` repairs at given arguments: one fault is located and patched, then the next."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from .._program.graph import is_inexact
from .._program.interpreter import Interpreter
from .._program.sites import ELEMENTWISE, Site
from .._report import Frame, Report
from .fixes import stabilized_run
from .nonfinite import describe_outputs, locate
from .replay import Replay, Run, Subject

MAX_REPAIRS = 16


def _without(subject: Subject, expressions: Collection[Frame]) -> Run:
    """A run in which some expressions give 0 for any NaN or inf that they make, so that other faults show."""

    def cleared(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
        passed_on = sum((jnp.isnan(x) for x in args), 0) > 0
        return [jnp.where(jnp.isfinite(x) | passed_on, x, 0) for x in interpreter.default(site, args)]

    def choose(site: Site) -> Any:
        simple = site.name in ELEMENTWISE and is_inexact(site.eqn.outvars[0].aval)
        return cleared if simple and site.frames and site.frames[0] in expressions else None

    return Run(Replay(subject, True, afterwards=lambda jaxpr: Interpreter(jaxpr, choose)))


def repairs(subject: Subject) -> Report:
    """A warning for each line that is repaired. What `stabilize` can't repair is an error."""
    report, cleared = Report(), []
    run = Run(Replay(subject, True))
    if not run.bad:
        return report
    repaired = stabilized_run(run)
    if repaired.bad:
        left = locate(repaired).finding
        describe_outputs(repaired, left)
        left.title = f"Not repairable: {left.title}"
        report.findings.append(left)
    while run.bad and len(report.findings) < MAX_REPAIRS:
        finding = locate(run).finding
        if any(finding.identity == other.identity for other in report.findings):
            break
        describe_outputs(run, finding)
        finding.severity, finding.title, finding.fix = "warning", f"Repaired: {finding.title}", ""
        report.findings.append(finding)
        cleared += finding.frames[:1]
        run = _without(subject, cleared)
    return report
