"""`gg.stabilize(loss).repairs(...)`: a report of the lines that are repaired at given arguments.

One fault hides those behind it. So each is located and then replaced by zeros, until the replay is finite.
"""

import contextlib
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from .._calls.subject import Subject
from .._delivery.budget import Budget
from .._delivery.deadline import begin_stage
from .._diagnose.entry_points import report_within
from .._diagnose.nonfinite.culprit import locate
from .._diagnose.nonfinite.reproduce import symptom_of
from .._diagnose.replay_device import replay_where_it_fits
from .._diagnose.stages import Stage, Stages
from .._jax.arrays import is_inexact
from .._jax.meshes import under_mesh
from .._jaxpr.compile.executables import shared_jit
from .._jaxpr.finiteness import FINITE, worst
from .._jaxpr.flat import value_and_grads
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._jaxpr.sites import ELEMENTWISE, Site
from .._repair.repair import repaired
from .._repair.samples import StrongVJP
from .._repair.strong_zeros import repair_rule, strong_zeros
from .._replay.replay import Replay, expression_of
from .._replay.run import Run, changed_run
from .._report import Frame, Report
from .._report.evidence.nonfinite import Standing
from .._report.messages import describe

MAX_REPAIRS = 16  # each costs a replay


def repairs(subject: Subject, stages: Stages) -> None:
    """Report a warning for each line that is repaired. What `stabilize` can't repair is an error."""
    begin_stage(Stage.REPLAYING)
    run = Run(Replay(subject, gradient=True))
    if not run.bad:
        return
    begin_stage(Stage.REPAIRING)
    unrepaired = None
    if run.bad_values or not _is_repaired(run):
        # A replay with strong zeros shows only the faults that can't be repaired. If it shows none, the repair failed
        # because the limit didn't confirm its result, and the original fault is reported.
        strong = changed_run(run, Replay(subject, True, repair_rule, strong_zeros))
        unrepaired = strong if strong and strong.bad else run

    stages.note_run(symptom_of(unrepaired) if unrepaired else None)
    if unrepaired:
        with stages.attempt(Stage.LOCATING):
            stages.locate(locate(unrepaired).updated(standing=Standing.NOT_REPAIRABLE).evidence)
        if stages.failures:
            stages.give_up_locating(stages.failures[0])
    with stages.attempt(Stage.LISTING_REPAIRS):
        _list_repairs(run, stages)


def _is_repaired(run: Run) -> bool:
    """Whether `stabilize` makes the gradient of a loss finite. This runs the code that `stabilize` runs."""
    subject = run.replay.subject
    jaxpr = subject.traced.jaxpr

    def gradient_of(values: list[Any]) -> list[Any]:
        outs, found = value_and_grads(Interpreter(jaxpr, quiet_rule, sealed=True), subject.wrt)(*values)
        others = [None for var in jaxpr.outvars[1:] if is_inexact(var.aval)]
        given = [jnp.ones_like(outs[0]), *others]
        return repaired(StrongVJP, lambda: jaxpr, values, list(subject.wrt), given, found, True)

    with contextlib.nullcontext() if subject.mesh is None else under_mesh(subject.mesh):
        # Fusion changes rounding, so this is compiled as a whole only if the run that has shown the fault was.
        gradients = (shared_jit(gradient_of) if run.compiled else gradient_of)(subject.traced.values)
    return all(worst(gradient) == FINITE for gradient in gradients)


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
        return _zero_for_own_nan if is_arithmetic and expression_of(site) in expressions else None

    changed = Replay(run.replay.subject, gradient=True, after=lambda jaxpr: Interpreter(jaxpr, choose))
    return changed_run(run, changed)


def _zero_for_own_nan(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    (result,) = interpreter.default(site, operands)
    is_kept = jnp.isfinite(result)
    for operand in operands:
        is_kept |= jnp.isnan(operand)  # a NaN that is only passed on is another fault's
    return [jnp.where(is_kept, result, 0)]


def explain_repairs(subject: Subject) -> Report:

    def diagnosis(stages: Stages) -> None:
        replay_where_it_fits(subject, (), lambda here: repairs(here, stages), stages, on_request=True)

    return report_within(Budget(subject.traced.values), diagnosis)
