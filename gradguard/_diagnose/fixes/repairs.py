"""The lines that `stabilize` repairs at given arguments: one fault is located and cleared, then the next."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from ..._program.bounded import Runaway
from ..._program.deadline import begin_stage
from ..._program.graph import is_inexact
from ..._program.interpreter import Interpreter, Rule
from ..._program.sites import ELEMENTWISE, Site
from ..._program.subject import Subject
from ..._replay.replay import Replay, expression_of
from ..._replay.run import Run, changed_run
from ..._report import Frame
from ..._report.evidence import Standing, Unfinished
from ..._report.messages import describe
from ..nonfinite.culprit import locate
from ..nonfinite.reproduce import symptom_of
from ..stages import Stage, Stages, why_not
from .stand_ins import StandIns

MAX_REPAIRS = 16  # each costs a replay


def repairs(subject: Subject, stages: Stages) -> None:
    """Report a warning for each line that is repaired. What `stabilize` can't repair is an error."""
    begin_stage(Stage.REPLAYING)
    run = Run(Replay(subject, gradient=True))
    if not run.bad:
        return
    begin_stage(Stage.REPAIRING)
    repaired = changed_run(run, StandIns(subject).stabilized().replay_like(run))
    if repaired is None:
        stages.add(Unfinished(Stage.REPAIRING, why_not(Runaway()), finite_is_known=False))
        return

    stages.note_run(symptom_of(repaired) if repaired.bad else None)
    if repaired.bad:
        with stages.attempt(Stage.LOCATING):
            stages.locate(locate(repaired).updated(standing=Standing.NOT_REPAIRABLE).evidence)
        if stages.failures:
            stages.give_up_locating(stages.failures[0])
    with stages.attempt(Stage.LISTING_REPAIRS):
        _list_repairs(run, stages)


def _list_repairs(run: Run | None, stages: Stages) -> None:
    cleared: set[Frame | None] = set()
    while run and run.bad and len(stages.report.findings) < MAX_REPAIRS:
        culprit = locate(run).updated(standing=Standing.REPAIRED)
        if describe(culprit.evidence).identity in [finding.identity for finding in stages.report.findings]:
            return
        stages.add(culprit.evidence)
        cleared.add(culprit.expression)
        run = _run_without(run, cleared - {None})


def _run_without(run: Run, expressions: Collection[Frame | None]) -> Run | None:
    """A run in which some expressions give 0 for any NaN or inf that they make, so that other faults show."""

    def choose(site: Site) -> Rule | None:
        is_arithmetic = site.name in ELEMENTWISE and is_inexact(site.eqn.outvars[0].aval)
        return _cleared if is_arithmetic and expression_of(site) in expressions else None

    changed = Replay(run.replay.subject, gradient=True, after=lambda jaxpr: Interpreter(jaxpr, choose))
    return changed_run(run, changed)


def _cleared(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    (result,) = interpreter.default(site, operands)
    is_kept = jnp.isfinite(result)
    for operand in operands:
        is_kept |= jnp.isnan(operand)  # a NaN that is only passed on is another fault's
    return [jnp.where(is_kept, result, 0)]
