"""`explain` and `gradient_flow`: the diagnosis on request."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from .._diagnose.fixes.repairs import repairs
from .._diagnose.nonfinite.reproduce import run_plainly
from .._diagnose.pipeline import Options, run_stages
from .._diagnose.replay_site import replay_where_it_fits
from .._diagnose.stages import Stage, Stages, by_importance, note_failure, why_not
from .._program import compat
from .._program.callbacks import with_gated_callbacks
from .._program.calls import Call, is_traced
from .._program.deadline import OutOfTime
from .._program.derivative import Argnums, Differentiated, as_loss, check_function
from .._program.devices import is_out_of_memory
from .._program.subject import Subject
from .._report import Report
from .._report.evidence import NotLocated, SeenNonFinite, Unfinished
from .._report.messages import describe
from .._report.on_request import leave_rest_for_request
from .._runtime.budget import Budget, within
from .._settings import settings
from .checked import watched_outputs
from .nnx_state import watched_state
from .recording import wraps
from .selection import Selection, Selector


def report_within(budget: Budget, diagnosis: Callable[[Stages], None]) -> Report:
    """The report of a diagnosis, or as much of it as there is when the budget is spent."""
    stages = Stages(Report())
    try:
        budget.replay(lambda: diagnosis(stages))
    except OutOfTime as error:
        return stages.cut_short(error)
    stages.report.findings = by_importance(stages.report.findings)
    return stages.report


def explained(subject: Subject, options: Options, budget: Budget | None = None) -> Report:
    """Diagnose a step that nothing is known of yet. `budget` is that of a larger task, if this is a part of one."""
    if is_traced(subject.traced.values) or compat.is_staging():
        raise TypeError(
            "explain needs concrete arrays, so call it outside jit, vmap and grad. Inside, use checked_grad."
        )
    mesh = compat.current_mesh()

    def diagnosis(stages: Stages) -> None:
        try:
            replay_where_it_fits(subject, (), lambda here: run_stages(here, stages, options), stages, on_request=True)
        except OutOfTime:
            raise
        except Exception as error:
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
    """Diagnose a call that has raised `error`. If that fails, the error gets a note, and nothing else is raised."""
    report = Report()
    try:
        subject = make_subject(on_request)
        log = subject.traced.log
        options = Options(is_known=lambda finding: bool(log and log.has_raised))  # half a call can't prove a fix
        within(settings.time_budget, lambda: run_stages(subject, Stages(report), options), subject.traced.values)
        if log:
            leave_rest_for_request(report, lambda: explain_for_error(error, make_subject, on_request=True))
    except Exception as failure:
        note_failure(failure)
        error.add_note(f"gradguard could not replay this call: {failure!r}")
    return report


def explain_repairs(subject: Subject) -> Report:
    """The lines that `stabilize` repairs in a step."""

    def diagnosis(stages: Stages) -> None:
        replay_where_it_fits(subject, (), lambda here: repairs(here, stages), stages, on_request=True)

    return report_within(Budget(subject.traced.values), diagnosis)


def loss_subject(fun: Callable[..., Any], argnums: Argnums, has_aux: bool, args: Any, kwargs: Any) -> Subject:
    wrt = Differentiated(as_loss(fun, has_aux), argnums, args, kwargs)
    traced = wrt.call.trace_to_diagnose()
    traced = dataclasses.replace(traced, jaxpr=with_gated_callbacks(traced.jaxpr))
    return Subject(traced, wrt=wrt.indices(traced), mesh=jax.sharding.get_abstract_mesh())


def explain(
    fun: Callable[..., Any],
    argnums: Argnums | None = 0,
    has_aux: bool = False,
    *,
    verify: bool = False,
    frozen: Selection = (),
    float16: bool = False,
) -> Callable[..., Report]:
    """Make a function that diagnoses a loss at given arguments. It returns a `Report`, and never raises for a fault.

    It looks for NaN and inf, and for zero, vanishing and exploding gradients. It stops at Ctrl-C, and at the
    `time_budget` of `gg.configure`, with what it has found by then.

    ```python
    def loss(w):
        return jnp.sum(jnp.sqrt(w))

    report = gg.explain(loss)(jnp.array([0.0, 4.0]))
    report.show(path=True)
    report.save("report.html")
    ```

    Args:
        fun: The loss.
        argnums: As for `jax.grad`. With None, `fun` may return anything, and only its outputs and the NNX
            variables that it changes are looked at.
        has_aux: Whether `fun` returns `(loss, aux)`, as for `jax.grad`.
        verify: Also compare the gradient with finite differences and with its value in 64 bits. This names the line
            at which it is wrong or loses its digits, and tells where it is right but misleading, as in chaos.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.
        float16: Warn where values or gradients would underflow or overflow in float16, whatever their dtype.

    Returns:
        A function that takes the arguments of `fun` and returns a `Report`. It needs concrete arrays, so call it
        outside `jit`, `vmap` and `grad`.
    """
    check_function(fun, 0 if argnums is None else argnums)
    selector = Selector(frozen, "frozen")

    @wraps(fun)
    def explain_fun(*args: Any, **kwargs: Any) -> Report:
        if argnums is not None:
            subject = loss_subject(fun, argnums, has_aux, args, kwargs)
            is_frozen = selector.among(lambda: subject.leaves)
            return explained(subject, Options(eager=True, flow=True, verify=verify, float16=float16, frozen=is_frozen))
        traced = Call(fun, args, kwargs).noting_changes().trace_to_diagnose()
        watched = watched_outputs(traced.layout, [var.aval for var in traced.jaxpr.outvars]) | watched_state(traced)
        return explained(Subject(traced, watched, mesh=jax.sharding.get_abstract_mesh()), Options(eager=True))

    return explain_fun


def gradient_flow(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, *, frozen: Selection = ()
) -> Callable[..., Report]:
    """Like `explain`, with two tables: statistics of each parameter, and of the value that each line computes.

    Both have the gradient's rounding error, which is also charted by line.

    ```python
    def loss(w, x):
        hidden = jnp.tanh(x @ w)
        return jnp.mean(hidden**2)

    print(gg.gradient_flow(loss)(jnp.eye(3), jnp.ones((2, 3))))
    ```

    Args:
        fun: The loss.
        argnums: The positional argument or arguments to differentiate by, as for `jax.grad`.
        has_aux: Whether `fun` returns `(loss, aux)`.
        frozen: Leaves that are meant to get no gradient: parts of their names, or a test of a name.

    Returns:
        A function that takes the arguments of `fun` and returns a `Report`, with the two tables in its `tables`.
    """
    check_function(fun, argnums)
    selector = Selector(frozen, "frozen")

    @wraps(fun)
    def flow_fun(*args: Any, **kwargs: Any) -> Report:
        subject = loss_subject(fun, argnums, has_aux, args, kwargs)
        is_frozen = selector.among(lambda: subject.leaves)
        return explained(subject, Options(eager=True, flow=True, tables=True, frozen=is_frozen))

    return flow_fun
