"""`checked`: any function, with its outputs watched and, if it is differentiated, its gradients too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp

from .._program import compat, flax_nnx
from .._program.calls import Call, Layout, Traced, is_traced
from .._program.derivative import check_function, present, with_gaps
from .._program.finiteness import FINITE, INF, Finiteness
from .._program.graph import is_inexact
from .._program.intercept import Hooks, intercept
from .._program.subject import Subject
from .._runtime import delivery, hoist
from .._runtime.delivery import OnFault
from .._runtime.detect import Status, are_together, marks
from .._runtime.step import Signals
from .._runtime.tripwire import is_set
from .._settings import settings
from .quick import QuickCalls, Watched
from .recording import Direct, Recorder, Recording, with_jit_methods, wraps
from .selection import Selection, Selector
from .watch import Watch, Wrapper, beside_debug_nans, failed, status

Function = TypeVar("Function", bound=Callable[..., Any])


def watched_outputs(layout: Layout, outs: Sequence[Any], allow_inf: Selector | None = None) -> dict[int, Finiteness]:
    floats = [i for i in range(layout.count) if is_inexact(outs[i])]
    if allow_inf is None:
        return dict.fromkeys(floats, FINITE)
    names = [f"output{path}" for path in layout.paths]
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


class _Checks(Hooks):
    reports_faults = True

    def __init__(self, watch: Watch, watched: Watched) -> None:
        self.watch, self.watched = watch, watched

    def signals(self, outs: list[Any]) -> tuple[Signals, Any, dict[int, Finiteness]]:
        watched = self.watched(self.watch.layout, outs)
        check = outs[-1] if len(outs) > self.watch.layout.size else None
        arrays, may_be_infinite = [outs[i] for i in watched], tuple(worst == INF for worst in watched.values())
        measure = _compiled_signals if arrays and are_together(arrays) else _signals
        signals, flag = measure(arrays, may_be_infinite, check)
        return signals, flag, watched

    def output_names(self, watched: Sequence[int]) -> list[str]:
        return [f"output{self.watch.layout.paths[i]}" for i in watched]

    def outputs(self, inputs: list[Any], outs: list[Any], moving: list[int]) -> tuple[list[Any], Any]:
        signals, flag, watched = self.signals(outs)
        if not is_traced([flag]) and not is_set(flag):
            return outs, flag
        offset = self.watch.offset
        is_loss = list(watched) == [0] and not jnp.shape(outs[0]) and not jnp.iscomplexobj(outs[0])

        def subject(traced: Traced, _: Any) -> Subject:
            return Subject(traced, watched, [traced.closed - offset + i for i in moving] if is_loss else ())

        names = lambda: (self.output_names(list(watched)), [])
        state = moving or _like_an_output(inputs, [outs[i] for i in watched])
        return self.watch.trip(outs, flag, signals, inputs, names, subject, state)

    def cotangents(self, inputs: list[Any], moving: list[int], given: list[Any], found: list[Any], flag: Any) -> Any:
        offset, exact, watched = self.watch.offset, self.watch.exact, self.watched
        # A fault in the value is reported already, and one that comes back from the caller is not this function's.
        signals = Signals(gradients=marks(found))
        flag = failed(signals) & ~flag & ~failed(Signals(marks(present(given))))
        gaps = [None if ct is None else True for ct in given]  # `subject` outlives the trace, so it holds no tracer

        def subject(traced: Traced, cts: list[Any]) -> Subject:
            avals: list[Any] = [var.aval for var in traced.jaxpr.outvars]
            cts = with_gaps(gaps, cts) if exact else _guessed_cotangents(traced, jnp.ravel(cts[0])[0], len(self.vmaps))
            return Subject(traced, watched(traced.layout, avals), [traced.closed - offset + i for i in moving], cts)

        names = lambda: ([], [self.watch.names()[i] for i in moving])
        return self.watch.trip(found, flag, signals, inputs, names, subject, moving, present(given), self)[0]


def _run(recording: Recording, checks: _Checks) -> list[Any]:
    if recording.pure and (compat.is_staging() or is_traced(recording.values)):
        hoist.get_ready()
        return intercept(recording.run, recording.values, recording.out_avals, checks)
    outs = recording.run(*recording.values)
    kept = recording.kept if isinstance(recording, Direct) else None
    outs, flag = checks.outputs(kept or recording.values, outs, [])
    if not is_traced([flag]) and not is_set(flag):
        checks.watch.wrapper.channel.was_healthy()
    return outs


@overload
def checked(fun: Function, *, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Function: ...
@overload
def checked(*, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Callable[[Function], Function]: ...
def checked(fun: Any = None, *, on_fault: OnFault = "raise", allow_inf: Selection = False) -> Any:
    """Report the guilty line when a function's outputs, or the gradients that flow back through it, aren't finite.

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
            `"log_prob"`, or a test of a name. Names look like `output[1]['log_prob']`.

    Returns:
        A function with the arguments and the result of `fun`. With `on_fault="status"` it returns `(result, Status)`.
        Without `fun`, a decorator that has these options.
    """
    delivery.check_policy(on_fault)
    allowed = Selector(allow_inf, "allow_inf") if allow_inf else None
    if fun is None:
        return functools.partial(checked, on_fault=on_fault, allow_inf=allow_inf)
    return watching(fun, on_fault, functools.partial(watched_outputs, allow_inf=allowed))


def watching(
    fun: Callable[..., Any], on_fault: OnFault, choose: Watched, quiet: bool = False, unasked: bool = False
) -> Callable[..., Any]:
    """`checked`, for the outputs that `choose` gives. The options are those of `Wrapper`."""
    check_function(fun)
    wrapper, record = Wrapper(fun, on_fault, quiet=quiet, unasked=unasked), Recorder()
    function, module = flax_nnx.unbound(fun)
    quick_call = QuickCalls(fun, choose, record)

    def subject(traced: Traced) -> Subject:
        return Subject(traced, choose(traced.layout, [var.aval for var in traced.jaxpr.outvars]))

    @wraps(fun)
    def checked_fun(*args: Any, **kwargs: Any) -> Any:
        if not settings.enabled:
            result = fun(*args, **kwargs)
            return (result, Status(jnp.bool_(True), {})) if on_fault == "status" else result
        wrapper.channel.raise_pending()
        finished = None if module or on_fault == "status" else quick_call(args, kwargs)
        if finished and finished.is_healthy:
            wrapper.channel.was_healthy()
            return finished.result
        if finished:
            recording = Direct(Call(fun, finished.args, finished.kwargs), record, finished=finished)
        else:
            args = (*module, *args)
            recording = record(Call(function, args, kwargs))
        checks = _Checks(Watch(wrapper, recording), choose)
        with beside_debug_nans(wrapper.channel, recording, subject):
            outs = recording.run(*recording.values) if on_fault == "status" else _run(recording, checks)
        result = recording.layout.result(outs, (args, kwargs))
        if on_fault != "status":
            return result
        signals, _, watched = checks.signals(outs)
        return result, status(signals, lambda: (checks.output_names(list(watched)), []))

    return with_jit_methods(checked_fun, fun)
