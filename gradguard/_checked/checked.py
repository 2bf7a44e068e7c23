"""`checked`: any function, with its outputs watched and, if it is differentiated, its gradients too."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp

from .._calls import flax_nnx
from .._calls.call import Arguments, Call, Layout, Traced
from .._calls.derivative import check_function
from .._calls.subject import Subject
from .._calls.wrapping import with_jit_methods, wraps
from .._delivery import channel
from .._delivery.channel import OnFault
from .._device.detect import Status, are_together, marks
from .._device.lowering import hoist
from .._device.tripwire import is_set, trip
from .._jax.arrays import is_inexact, is_traced
from .._jax.tracing import is_staging
from .._jaxpr.finiteness import FINITE, INF, Finiteness, worst
from .._jaxpr.flat import present, with_gaps
from .._jaxpr.rewrite.intercept import Hooks, intercept
from .._settings import settings
from .discarded.discarding import made_if_any
from .discarded.screen import GradientScreen, Heartbeat, Screen
from .forward import tangent_name, tangents_subject, without_aux
from .nnx_state import all_names, allowance, watched_changes, watched_state, without_inherited
from .quick import QuickCalls, Watched
from .raised import explaining_errors, send_ahead_of_errors
from .recording import Direct, Recorder, Recording
from .selection import Selection, Selector
from .step import Signals
from .wrapper import Watch, Wrapper, failed, status

Function = TypeVar("Function", bound=Callable[..., Any])


def watched_outputs(layout: Layout, outs: Sequence[Any], allow_inf: Selector | None = None) -> dict[int, Finiteness]:
    floats = [i for i in range(layout.count) if is_inexact(outs[i])]
    if allow_inf is None:
        return dict.fromkeys(floats, FINITE)
    names = all_names(layout)
    may_be_infinite = allow_inf.among(lambda: names)
    return {i: INF if may_be_infinite(names[i]) else FINITE for i in floats}


def _signals(outs: list[Any], may_be_infinite: tuple[bool, ...], check: Any) -> tuple[Signals, Any]:
    signals = Signals(marks(outs, may_be_infinite), check=check)
    return signals, failed(signals)


_compiled_signals = jax.jit(_signals, static_argnums=1, inline=True)


def _like_an_output(inputs: Sequence[Any], outs: Sequence[Any]) -> list[int]:
    """The inputs that may be an earlier call's outputs, as a train step's parameters are."""
    types = {(out.shape, out.dtype) for out in outs}
    return [i for i, x in enumerate(inputs) if is_inexact(x) and (x.shape, x.dtype) in types]


def _guessed_cotangents(traced: Traced, size: Any, vmaps: int) -> list[Any]:
    """An eager call keeps only the `size` of its cotangents. What follows a scalar is taken to be a loss's `aux`."""
    avals: list[Any] = [var.aval for var in traced.jaxpr.outvars]
    floats = [i for i, aval in enumerate(avals) if is_inexact(aval)]
    count = floats[0] + 1 if avals[floats[0]].ndim == vmaps else traced.layout.count
    return [jnp.full(avals[i].shape, size, avals[i].dtype) if i < count else None for i in floats]


@dataclasses.dataclass
class _Outputs:
    """What is known of a call's outputs once it has run: which are floating-point, and which must be finite."""

    floats: Sequence[int] = ()
    finite: Sequence[int] = ()


class _Checks(Hooks):
    reports_faults = True

    def __init__(self, watch: Watch, watched: Watched, allow_inf: Selector | None) -> None:
        self.watch, self.watched, self.allow_inf = watch, watched, allow_inf
        self.screen = watch.wrapper.screen
        self._seen = _Outputs()  # shared with the copies that `vmap` makes

    def signals(self, inputs: Sequence[Any], outs: list[Any]) -> tuple[Signals, Any, dict[int, Finiteness]]:
        """What the outputs and the changed NNX variables show, whether that is a fault, and which outputs those are."""
        layout = self.watch.layout
        changes, allowed = watched_changes(layout), allowance(layout, self.allow_inf)
        returned = self.watched(layout, outs)
        watched = returned | {change.output: allowed(change) for change in changes}
        check = outs[-1] if len(outs) > layout.size else None

        def measure(arrays: list[Any]) -> tuple[Signals, Any, dict[int, Finiteness]]:
            test = _compiled_signals if arrays and are_together(arrays) else _signals
            signals, flag = test(arrays, tuple(limit >= INF for limit in watched.values()), check)
            return signals, flag, watched

        arrays = [outs[i] for i in watched]
        if not changes:
            return measure(arrays)
        if not is_staging() and not is_traced(arrays):
            # An eager step whose state is all finite needn't read the old values.
            signals, flag, _ = measure(arrays)
            if not is_traced([flag]) and not is_set(flag):
                return signals, flag, watched
        arguments = inputs[self.watch.offset :]
        state = [without_inherited(change, outs[change.output], arguments) for change in changes]
        return measure([*arrays[: len(returned)], *state])

    def output_names(self, watched: Sequence[int]) -> list[str]:
        return [self.watch.layout.name(i) for i in watched]

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        signals, flag, watched = self.signals(inputs, outs)
        self._seen.floats = [i for i, out in enumerate(outs) if is_inexact(out)]
        self._seen.finite = [i for i, limit in watched.items() if limit == FINITE and i < self.watch.layout.count]
        if not is_traced([flag]) and not is_set(flag):
            return outs, flag
        offset, allow_inf = self.watch.offset, self.allow_inf
        returned = {i: limit for i, limit in watched.items() if i < self.watch.layout.count}
        is_loss = list(returned) == [0] and not jnp.shape(outs[0]) and not jnp.iscomplexobj(outs[0])
        # A loss that has failed is diagnosed as a loss, whatever has become of the state beside it.
        loss = outs[:1] if is_loss and moving and len(watched) > 1 else []

        failing = [] if is_traced([flag]) else [i for i, is_bad in zip(watched, signals.outputs) if is_bad]

        def subject(traced: Traced, loss: list[Any]) -> Subject:
            has_gradient = is_loss and (traced.log is None or traced.log.has_all_rules)
            wrt = [traced.closed - offset + i for i in moving] if has_gradient else ()
            if loss and worst(loss[0]) > returned[0]:
                return Subject(traced, returned, wrt)
            if self.screen and not moving:  # missing data passes there, and must not hide a NaN that the call has made
                return Subject(traced, made_if_any(traced, returned, failing))
            # A jitted function is traced only now, and its variables may have other positions in that trace.
            return Subject(traced, returned | watched_state(traced, allow_inf), wrt)

        names = lambda: (self.output_names(list(watched)), [])
        state = moving or _like_an_output(inputs, [outs[i] for i in watched])
        return self.watch.trip(outs, flag, signals, inputs, names, subject, state, loss)

    def check_tangents(self, inputs: list[Any], moving: list[int], found: list[Any], flag: Any) -> list[Any]:
        layout, offset, floats = self.watch.layout, self.watch.offset, self._seen.floats
        outputs = self._seen.finite if self.watch.exact else without_aux(layout, self._seen.finite)
        if not outputs:
            return found
        signals = Signals(marks([found[floats.index(i)] for i in outputs]))

        def subject(traced: Traced, _: list[Any]) -> Subject:
            return tangents_subject(traced, [traced.closed - offset + i for i in moving], outputs)

        names = lambda: ([tangent_name(layout, i) for i in outputs], [])
        return self.watch.trip(found, failed(signals) & ~flag, signals, inputs, names, subject, moving, (), self)[0]

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        offset, exact, watched = self.watch.offset, self.watch.exact, self.watched
        # A fault in the value is reported already, and one that comes back from the caller is not this function's.
        signals = Signals(gradients=marks(found))
        has_failed = failed(signals)
        if isinstance(screen := self.screen, GradientScreen):
            found, _ = trip(found, ~has_failed & ~flag, [], Heartbeat(screen))
        flag = has_failed & ~flag & ~failed(Signals(marks(present(given))))
        gaps = [None if ct is None else True for ct in given]  # `subject` outlives the trace, so it holds no tracer

        def subject(traced: Traced, cts: list[Any]) -> Subject:
            avals: list[Any] = [var.aval for var in traced.jaxpr.outvars]
            cts = with_gaps(gaps, cts) if exact else _guessed_cotangents(traced, jnp.ravel(cts[0])[0], len(self.vmaps))
            return Subject(traced, watched(traced.layout, avals), [traced.closed - offset + i for i in moving], cts)

        names = lambda: ([], [self.watch.names()[i] for i in moving])
        return self.watch.trip(found, flag, signals, inputs, names, subject, moving, present(given), self)[0]


def _inputs(recording: Recording) -> list[Any]:
    """A call's values after it has run, with copies for those that it donated."""
    kept = recording.kept if isinstance(recording, Direct) else None
    return kept or recording.values


def _values(recording: Recording) -> list[Any]:
    """The same, without the tangents that they have under an eager `grad`."""
    return [jax.lax.stop_gradient(value) if is_traced([value]) else value for value in _inputs(recording)]


def _run(recording: Recording, checks: _Checks) -> list[Any]:
    if recording.pure and (is_staging() or is_traced(recording.values)):
        hoist.get_ready()
        checks.has_users_checks = recording.checks
        return intercept(recording.run, recording.values, recording.out_avals, checks)
    outs = recording.run(*recording.values)
    outs, flag = checks.outputs(_inputs(recording), outs, [])
    if not is_traced([flag]) and not is_set(flag):
        checks.watch.wrapper.channel.was_healthy()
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
    return watching(
        fun, on_fault, functools.partial(watched_outputs, allow_inf=allowed), with_state=True, allow_inf=allowed
    )


def watching(
    fun: Callable[..., Any],
    on_fault: OnFault,
    choose: Watched,
    quiet: bool = False,
    screen: Screen | None = None,
    with_state: bool = False,
    allow_inf: Selector | None = None,
) -> Callable[..., Any]:
    """`checked`, for the outputs that `choose` gives. `quiet` and `screen` are as for `Wrapper`.

    `with_state`, it also watches the NNX variables that are changed, of which `allow_inf` chooses some.
    """
    check_function(fun)
    wrapper, record = Wrapper(fun, on_fault, quiet=quiet, screen=screen), Recorder(fun)
    # Under `gradguard run` an error is explained only if the program doesn't catch it.
    by_error = None if screen else Wrapper(fun, on_fault, "errors", quiet=True)
    function, module = flax_nnx.unbound(fun)
    quick_call = QuickCalls(fun, choose, record)

    def subject(traced: Traced) -> Subject:
        returned = choose(traced.layout, [var.aval for var in traced.jaxpr.outvars])
        return Subject(traced, returned | watched_state(traced, allow_inf))

    def explaining(arguments: Callable[[], Arguments]) -> contextlib.AbstractContextManager[None]:
        return explaining_errors(wrapper, lambda _: subject(Call(fun, *arguments()).trace_to_diagnose()))

    @wraps(fun)
    def checked_fun(*args: Any, **kwargs: Any) -> Any:
        if not settings.enabled:
            result = fun(*args, **kwargs)
            return (result, Status(jnp.bool_(True), {})) if on_fault == "status" else result
        wrapper.channel.raise_pending()
        finished = None if module or on_fault == "status" else quick_call(args, kwargs, explaining)
        if finished and finished.is_healthy:
            wrapper.channel.was_healthy()
            return finished.result
        if finished:
            recording = Direct(Call(fun, finished.args, finished.kwargs), record, finished=finished)
        else:
            args = (*module, *args)
            call = Call(function, args, kwargs)
            recording = record(call.noting_changes() if with_state else call)
        if by_error:
            send_ahead_of_errors(by_error, recording, subject)
        checks = _Checks(Watch(wrapper, recording), choose, allow_inf)
        with explaining_errors(wrapper, lambda on_request: subject(recording.replayer(on_request)(_values(recording)))):
            outs = recording.run(*recording.values) if on_fault == "status" else _run(recording, checks)
        result = recording.layout.result(outs, (args, kwargs))
        if on_fault != "status":
            return result
        signals, _, watched = checks.signals(_inputs(recording), outs)
        return result, status(signals, lambda: (checks.output_names(list(watched)), []))

    return with_jit_methods(checked_fun, fun)
