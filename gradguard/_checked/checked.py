"""`gg.checked`: checks any function's outputs and, if it is differentiated, its derivatives too."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp

from .._calls import flax_nnx
from .._calls.call import Call, TracedCall
from .._calls.derivative import check_function
from .._calls.layout import Arguments, ResultLayout
from .._calls.subject import Subject
from .._calls.wrapping import with_jit_methods, wraps
from .._delivery import channel
from .._delivery.channel import OnFault
from .._device.lowering import hoist
from .._jax.arrays import is_inexact, is_traced, is_tracer
from .._jax.tracing import is_staging
from .._jaxpr.finiteness import FINITE, INF
from .._jaxpr.rewrite.intercept import intercept
from .._settings import settings
from .discarded.fault_filter import FaultFilter
from .fast_path import FastPath
from .flags import is_known_clear
from .hooks import CheckHooks, ChooseOutputs, Limits
from .nnx_state import all_names, watched_state
from .raised import explaining_errors, send_ahead_of_errors
from .recording import CallRecorder, EagerRecording, Recording
from .reporter import Reporter
from .selection import Selection, Selector
from .status import Status

Function = TypeVar("Function", bound=Callable[..., Any])


def watched_outputs(layout: ResultLayout, outs: Sequence[Any], allow_inf: Selector | None = None) -> Limits:
    """The outputs that `checked` tests, which are all floating-point ones, with the worst that each may be."""
    floats = [i for i in range(layout.count) if is_inexact(outs[i])]
    if allow_inf is None:
        return dict.fromkeys(floats, FINITE)
    names = all_names(layout)
    may_be_infinite = allow_inf.among(lambda: names)
    return {i: INF if may_be_infinite(names[i]) else FINITE for i in floats}


def _run(recording: Recording, hooks: CheckHooks, reporter: Reporter) -> list[Any]:
    """Run a call with its tripwires. If JAX may be differentiating it, the hooks get to see the derivatives too."""
    if recording.pure and (is_staging() or is_traced(recording.values)):
        hoist.enable()
        hooks.has_users_checks = recording.checks
        return intercept(recording.run, recording.values, recording.out_avals, hooks)
    outs = recording.run(*recording.values)
    outs, flag = hooks.outputs(recording.inputs, outs, [])
    if is_known_clear(flag):
        reporter.channel.was_healthy()
    return outs


@overload
def checked(fun: Function, *, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Function: ...
@overload
def checked(*, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Callable[[Function], Function]: ...
def checked(fun: Any = None, *, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Any:
    """Report the guilty line when a function's outputs, or the derivatives that flow through it, aren't finite.

    NNX variables that it changes in its arguments are watched too. One that held an infinity before may still.

    ```python
    @gg.checked
    def loss(w):
        return jnp.sum(jnp.sqrt(w))

    def step(w):
        return w - 0.1 * jax.grad(loss)(w)   # or eqx.filter_grad(loss), ...

    step = gg.checked(jax.jit(step))   # raises at the very step that fails
    w = step(jnp.ones(3))
    ```

    Args:
        fun: A loss, a simulation or a whole train step.
        on_fault: As for `checked_value_and_grad`. A `"status"` covers the outputs and user checks, not gradients.
        allow_inf: Outputs that may be infinite, though not NaN: True for all, parts of names such as `"[1]"` or
            `"log_prob"`, or a test of a name. Names look like `output[1]['log_prob']`, or `model.kernel` for an NNX
            variable.

    Returns:
        A function with the arguments and the result of `fun`. With `on_fault="status"` it returns `(result, Status)`.
        Without `fun`, a decorator that has these options.
    """
    channel.check_policy(on_fault)
    allowed = Selector(allow_inf, "allow_inf") if allow_inf else None
    if fun is None:
        return functools.partial(checked, on_fault=on_fault, allow_inf=allow_inf)
    choose = functools.partial(watched_outputs, allow_inf=allowed)
    return make_checked(fun, on_fault, choose, with_state=True, allow_inf=allowed)


def make_checked(
    fun: Callable[..., Any],
    on_fault: OnFault,
    choose: ChooseOutputs,
    quiet: bool = False,
    fault_filter: FaultFilter | None = None,
    with_state: bool = False,
    allow_inf: Selector | None = None,
) -> Callable[..., Any]:
    """`checked`, with the further options that `gradguard run` needs.

    Args:
        fun: The user's function.
        on_fault: What to do with its faults.
        choose: Chooses the outputs to check.
        quiet: As for `Reporter`.
        fault_filter: As for `Reporter`.
        with_state: Also check the NNX variables that `fun` changes.
        allow_inf: Those of the variables that may be infinite.
    """
    check_function(fun)
    reporter, record = Reporter(fun, on_fault, quiet=quiet, fault_filter=fault_filter), CallRecorder(fun)
    # Under `gradguard run` an error is explained only if the program doesn't catch it.
    error_reporter = None if fault_filter else Reporter(fun, on_fault, "errors", quiet=True)
    function, module = flax_nnx.unbound(fun)

    def subject(traced: TracedCall) -> Subject:
        returned = choose(traced.layout, [var.aval for var in traced.jaxpr.outvars])
        return Subject(traced, returned | watched_state(traced, allow_inf))

    def explain_errors(arguments: Callable[[], Arguments]) -> contextlib.AbstractContextManager[None]:
        return explaining_errors(reporter, lambda _: subject(Call(fun, *arguments()).trace_to_diagnose()))

    fast_path = None if module or on_fault == "status" else FastPath(fun, choose, record, explain_errors)

    @wraps(fun)
    def checked_fun(*args: Any, **kwargs: Any) -> Any:
        if not settings.enabled:
            result = fun(*args, **kwargs)
            return (result, Status(jnp.bool_(True), {})) if on_fault == "status" else result
        reporter.channel.raise_pending()
        finished = fast_path(args, kwargs) if fast_path else None
        if finished and finished.is_healthy:
            reporter.channel.was_healthy()
            return finished.result
        if finished:
            recording = EagerRecording(Call(fun, finished.args, finished.kwargs), record, finished=finished)
        else:
            args = (*module, *args)
            call = Call(function, args, kwargs)
            recording = record(call.noting_changes() if with_state else call)

        def subject_of_error(on_request: bool) -> Subject:
            # Under an eager `grad` the inputs are tracers, and `stop_gradient` gives their values.
            values = [jax.lax.stop_gradient(x) if is_tracer(x) else x for x in recording.inputs]
            return subject(recording.trace_maker(on_request)(values))

        if error_reporter:
            send_ahead_of_errors(error_reporter, recording, subject)
        hooks = CheckHooks(reporter, recording, choose, allow_inf)
        with explaining_errors(reporter, subject_of_error):
            outs = recording.run(*recording.values) if on_fault == "status" else _run(recording, hooks, reporter)
        result = recording.layout.result(outs, (args, kwargs))
        if on_fault != "status":
            return result
        flags, _, limits = hooks.test_outputs(recording.inputs, outs)
        return result, flags.as_status([recording.layout.name(i) for i in limits], [])

    return with_jit_methods(checked_fun, fun)
