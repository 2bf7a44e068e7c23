"""Runs the five checks in turn within one time budget, and gathers their report."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._calls.derivative import Argnums
from ..._delivery.budget import Budget
from ..._delivery.deadline import OutOfTime, begin_stage
from ..._diagnose.entry_points import report_within
from ..._diagnose.stages import Stage, Stages, note_failure, why_not
from ..._jax.meshes import current_mesh
from ..._jaxpr.rewrite.side_effects import NotReplayable
from ..._report import Outcome, Report
from ..._report.enums import OutcomeStatus
from ..._report.evidence.itself import NothingCompared, SelfCheck, WaysAgree
from ..._report.evidence.unlocated import Unfinished
from ..._report.messages import describe
from ..._report.messages.itself import agreement_note
from ..program import Program, trace_subject
from . import eager, products, remat, sharded, vmapped
from .baseline import Baseline, Conclusions, NotCompared

CHECKS: dict[SelfCheck, Callable[[Baseline], Conclusions]] = {
    SelfCheck.JIT: eager.eager_against_jit,
    SelfCheck.VMAP: vmapped.vmap_against_loop,
    SelfCheck.REMAT: remat.with_against_without,
    SelfCheck.SHARDING: sharded.sharded_against_one_device,
    SelfCheck.MATMUL_PRECISION: products.default_against_highest,
}
OUT_OF_TIME = "the comparison passed its time budget"


def compare_with_itself(
    fun: Callable[..., Any], argnums: Argnums | None, has_aux: bool, args: Any, kwargs: Any
) -> Report:
    """Compare a loss and its gradients or, if `argnums` is None, any results. Each check gets an `Outcome`."""
    subject = trace_subject(fun, argnums, has_aux, args, kwargs)
    # The Python code will run again, and may then write to a NumPy array that it has closed over.
    traced = subject.traced.on([x.copy() if isinstance(x, np.ndarray) else x for x in subject.traced.values])
    program, mesh = Program(dataclasses.replace(subject, traced=traced)), current_mesh()
    if not program.positions:
        raise TypeError("The function returns no array, so there is nothing to compare.")
    outcomes = {check: Outcome(check.value, OutcomeStatus.SKIPPED, OUT_OF_TIME) for check in CHECKS}

    def run_all(stages: Stages) -> None:
        stages.finite_is_known = True  # nobody has asked whether it is, so a report that is cut short needn't warn
        begin_stage("compiling the function")
        try:
            baseline = Baseline(program, mesh)
        except NotReplayable as error:
            outcomes.update({check: Outcome(check.value, OutcomeStatus.SKIPPED, str(error)) for check in CHECKS})
            stages.add(Unfinished("comparing the function with itself", why_not(error), finite_is_known=True))
            return
        for check in CHECKS:
            _run(check, baseline, stages, outcomes)
        if all(outcome.status == OutcomeStatus.SKIPPED for outcome in outcomes.values()):
            stages.add(NothingCompared(outcomes[SelfCheck.JIT].note))

    report = report_within(Budget(subject.traced.values), run_all)
    report.checks = list(outcomes.values())
    return report


def _run(check: SelfCheck, baseline: Baseline, stages: Stages, outcomes: dict[SelfCheck, Outcome]) -> None:
    """Each conclusion is recorded at once, so that a difference is reported even if there is no time for its cause."""
    stage, update = f"running the check {check}", None
    begin_stage(stage)
    try:
        for found in CHECKS[check](baseline):
            if isinstance(found, WaysAgree):
                status = OutcomeStatus.PASSED if found.name else OutcomeStatus.SKIPPED
                outcomes[check] = Outcome(check.value, status, agreement_note(found))
                continue
            outcomes[check] = Outcome(check.value, OutcomeStatus.FAILED, describe(found).title)
            if update:
                update(found)
            else:
                update = stages.add(found)
    except NotCompared as reason:
        outcomes[check] = Outcome(check.value, OutcomeStatus.SKIPPED, str(reason))
    except OutOfTime:
        raise
    except Exception as error:  # one broken check must not cost the user the others
        note_failure(error)
        if update:
            stages.add(Unfinished(Stage.LOCATING, why_not(error), finite_is_known=True, was_asked_for=False))
        else:
            outcomes[check] = Outcome(check.value, OutcomeStatus.SKIPPED, why_not(error).removesuffix("."))
            stages.add(Unfinished(stage, why_not(error), finite_is_known=True))
