"""Running a whole diagnosis within a time budget, for a caller that waits for its report."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._calls.derivative import Argnums, DifferentiatedCall, as_loss
from .._calls.subject import Subject
from .._delivery.budget import Budget, within
from .._delivery.deadline import OutOfTime
from .._jax.arrays import is_traced
from .._jax.meshes import current_mesh
from .._jax.runtime_errors import is_out_of_memory
from .._jax.tracing import is_staging
from .._jaxpr.rewrite.callbacks import with_exit_barrier
from .._report import Report
from .._report.deferred import defer_rerun
from .._report.evidence.unlocated import NotLocated, SeenNonFinite, Unfinished
from .._report.messages import describe
from .._settings import settings
from .nonfinite.reproduce import run_plainly
from .pipeline import DiagnosisOptions, run_stages
from .replay_device import replay_where_it_fits
from .stages import Stage, Stages, by_importance, note_failure, why_not


def report_within(budget: Budget, diagnosis: Callable[[Stages], object]) -> Report:
    """Run a diagnosis and return its report, or as much of it as there is when the time budget is spent."""
    stages = Stages(Report())
    try:
        budget.replay(lambda: diagnosis(stages))
    except OutOfTime as error:
        return stages.cut_short(error)
    stages.report.findings = by_importance(stages.report.findings)
    return stages.report


def explain_subject(subject: Subject, options: DiagnosisOptions, budget: Budget | None = None) -> Report:
    """Diagnose a step that may or may not have a fault. Pass a `budget` to share it with a larger task."""
    if is_traced(subject.traced.values) or is_staging():
        raise TypeError(
            "explain needs concrete arrays, so call it outside jit, vmap and grad. Inside, use checked_grad."
        )
    mesh = current_mesh()

    def diagnosis(stages: Stages) -> None:
        try:
            replay_where_it_fits(subject, (), lambda here: run_stages(here, stages, options), stages, on_request=True)
        except OutOfTime:
            raise
        except Exception as error:
            # The replay failed. Plain JAX can still tell whether the step is finite.
            seen, finite_is_known = None, True
            try:
                with jax.set_mesh(mesh):
                    seen = run_plainly(subject, options.eager)
            except Exception as plain_error:
                if not is_out_of_memory(plain_error):
                    raise  # the function can't be differentiated, and this is JAX's own error
                finite_is_known = stages.finite_is_known
            note_failure(error)
            if stages.give_up_locating(error):
                return
            if seen:
                stages.report.findings.insert(0, describe(NotLocated(SeenNonFinite(seen), why_not(error))))
            else:
                wants_more = options.flow or options.verify or options.simulate is not None
                stages.add(Unfinished(Stage.REPLAYING, why_not(error), finite_is_known, was_asked_for=wants_more))

    return report_within(budget or Budget(subject.traced.values), diagnosis)


def explain_for_error(error: Exception, make_subject: Callable[[bool], Subject], on_request: bool) -> Report:
    """Diagnose a call that has raised `error`. If that fails, the error gets a note, and nothing else is raised.

    Args:
        make_subject: Traces the call. It is passed `on_request`.
        on_request: The user has asked for the full diagnosis. An eager call's first report leaves part of it until
            then.
    """
    report = Report()
    try:
        subject = make_subject(on_request)
        log = subject.traced.log
        # An eager call that raised was only recorded up to there, which is not enough to prove a fix.
        options = DiagnosisOptions(is_known=lambda finding: bool(log and log.has_raised))
        within(settings.time_budget, lambda: run_stages(subject, Stages(report), options), subject.traced.values)
        if log:
            defer_rerun(report, lambda: explain_for_error(error, make_subject, on_request=True))
    except Exception as failure:
        note_failure(failure)
        error.add_note(f"gradguard could not replay this call: {failure!r}")
    return report


def loss_subject(
    fun: Callable[..., Any], argnums: Argnums, has_aux: bool, args: Any, kwargs: Any, noting_changes: bool = False
) -> Subject:
    """Trace a loss at its arguments, with `argnums` and `has_aux` as for `jax.grad`. See `Call.noting_changes`."""
    wrt = DifferentiatedCall(as_loss(fun, has_aux), argnums, args, kwargs)
    traced = (wrt.call.noting_changes() if noting_changes else wrt.call).trace_to_diagnose()
    traced = dataclasses.replace(traced, jaxpr=with_exit_barrier(traced.jaxpr))
    return Subject(traced, wrt=wrt.indices(traced), mesh=jax.sharding.get_abstract_mesh())
