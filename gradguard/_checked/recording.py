"""Running a user's function so that it can be replayed after a fault.

Its Python code runs once, as it would unchecked.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.extend import core

from .._calls.call import Call, TracedCall
from .._calls.detached import Adopt, detached
from .._calls.layout import ResultLayout
from .._calls.leaks import leaving_no_tracer
from .._calls.logging_trace import run_logged
from .._calls.lru_cache import LruCache
from .._calls.operation_log import OperationLog
from .._calls.wrapping import donated_leaves, is_jitted
from .._check.observer import has_checks, run_with_checks_as_data
from .._delivery.catcher import FaultCatcher
from .._jax.arrays import is_traced
from .._jax.config import is_jit_disabled
from .._jax.equations import jaxpr_and_consts
from .._jax.tracebacks import call_with_own_lines
from .._jax.tracing import is_staging, is_untransformed
from .._jaxpr.flat import substituted
from .._jaxpr.identify.library_errors import error_calls
from .._jaxpr.interpreter import Interpreter, evaluate
from .._jaxpr.rewrite.side_effects import USES_A_REF, NotReplayable
from .._jaxpr.sites import Site, binders
from .donation import copies


class Recording:
    """One call, as a flat function `run` of `values`, with the means to rebuild it on the host.

    `trace_maker`, `call_maker` and `namer` return functions that are kept until a step fails. That may be long after
    the trace has ended, so they refer to no tracer.

    Attributes:
        values: The arrays that the function closes over, followed by those in its arguments.
        layout: The pytree structure of its result. It is filled in when the function runs.
        sent: The positions of the values that the host needs after a fault.
        undonated: If the call donates some values: all values, with copies in place of those.
        offset: The position of the first argument among the values.
        out_avals: The types of the outputs, if they are known before `run`.
        checks: Whether the function has `gg.check`s, whose outcome `run` returns.
        pure: Whether none of the values is a mutable array.
        log: The operations of a function that isn't jitted. A replay comes from these, so that its Python code doesn't
            run twice.
        before_error: Under `jit`, is called with the values and the predicate of each `eqx.error_if`, and returns the
            predicate.
    """

    call: Call
    values: list[Any]
    layout: ResultLayout
    sent: list[int]
    undonated: list[Any] | None = None
    offset = 0
    out_avals: list[Any] | None = None
    checks = False
    pure = True
    log: OperationLog | None = None
    before_error: Callable[[Sequence[Any], Any], Any] | None = None

    @property
    def inputs(self) -> list[Any]:
        """The values, in a form that can still be read after the call."""
        return self.undonated or self.values

    def run(self, *values: Any) -> list[Any]:
        """Return the flat outputs. If `checks` is true, they are followed by whether a `gg.check` has failed."""
        raise NotImplementedError

    def trace_maker(self, on_request: bool = False) -> Callable[[Sequence[Any]], TracedCall]:
        """A function that makes the traced call from the values that were sent.

        Args:
            on_request: The user has asked for all that can be found, so run the Python code again even if there is a
                `log`.
        """
        raise NotImplementedError

    def trace(self, values: Sequence[Any]) -> TracedCall:
        """Trace the call that has just run on these values, which may be tracers."""
        raise NotImplementedError

    def namer(self) -> Callable[[], list[str]]:
        """A function that returns the names of the values."""
        blank = self._without_arrays()
        return lambda: [*blank.closure.names, *blank.names]

    def call_maker(self) -> Callable[[Sequence[Any]], Call]:
        """A function that makes the `Call` from the values that were sent."""
        blank = self._without_arrays()

        def call(sent: Sequence[Any]) -> Call:
            first = len(sent) - len(blank.positions)
            return blank.replaced(sent[first:], closed=sent[first - len(blank.closed) : first])

        return call

    def _without_arrays(self) -> Call:
        return self.call.replaced([None] * len(self.call.positions), closed=[None] * len(self.call.closed))


class StagedRecording(Recording):
    """A call under `jit` or its like.

    The function is traced to a jaxpr, which also finds the tracers that it closes over.
    """

    def __init__(self, call: Call) -> None:
        self.call, self.traced = call, call.trace()
        self.values, self.layout, self.offset = self.traced.values, self.traced.layout, self.traced.closed
        plain = lambda value: isinstance(jax.typeof(value), jax.core.ShapedArray)
        self.pure = all(map(plain, self.values))
        # Constants that aren't tracers are on the host already.
        self.sent = [i for i, x in enumerate(self.values) if plain(x) and (i >= self.offset or is_traced([x]))]
        self.checks = has_checks(self.traced.jaxpr)
        self.out_avals = [var.aval for var in self.traced.jaxpr.outvars]

    def run(self, *values: Any) -> list[Any]:
        jaxpr, before_error = self.traced.jaxpr, self.before_error
        if self.checks:
            return run_with_checks_as_data(jaxpr, values)
        if before_error is None or not (calls := error_calls(jaxpr)):
            return evaluate(jaxpr, values)

        def after_sending(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
            position = calls[site.path]
            return interpreter.default(
                site, substituted(operands, [position], [before_error(values, operands[position])])
            )

        return evaluate(jaxpr, values, lambda site: after_sending if site.path in calls else None)

    def trace(self, values: Sequence[Any]) -> TracedCall:
        return self.traced

    def _without_arrays(self) -> Call:
        blank = super()._without_arrays()
        del blank.fun  # the jaxpr has replaced it, and it may close over tracers
        return blank

    def namer(self) -> Callable[[], list[str]]:
        names = [name or "a closed-over array" for name in self.traced.names]
        return lambda: names

    def trace_maker(self, on_request: bool = False) -> Callable[[Sequence[Any]], TracedCall]:
        sent, pure = self.sent, self.pure
        blank = self.traced.on([None if i in sent or is_traced([x]) else x for i, x in enumerate(self.values)])
        make_fun = detached(self.call.fun, self.values[: self.offset])
        blank = dataclasses.replace(blank, again=functools.partial(_trace_again, self._without_arrays(), make_fun))

        def traced(arrays: Sequence[Any]) -> TracedCall:
            if not pure:
                raise NotReplayable(USES_A_REF)
            # Inside a `shard_map` the arrays arrive with a leading dimension for each mesh axis. The constants need
            # them too.
            lead = ()
            if sent:
                aval: Any = binders(blank.jaxpr)[sent[0]].aval
                lead = jnp.shape(arrays[0])[: jnp.ndim(arrays[0]) - aval.ndim]
            kept = [jnp.broadcast_to(x, (*lead, *jnp.shape(x))) if lead and x is not None else x for x in blank.values]
            return blank.on(substituted(kept, sent, arrays))

        return traced


def _trace_again(blank: Call, make_fun: Callable[..., Any], traced: TracedCall, adopt: Adopt) -> TracedCall:
    """Trace a staged call's function anew, as a trial does with edited source.

    The tracers that it closed over were inputs of the first trace, `traced`, and are inputs of the new one too.
    """

    def flat(*values: Any) -> list[Any]:
        arrays = values[traced.closed :]
        call = blank.replaced(arrays)
        call.fun = make_fun(values[: traced.closed], adopt)
        with leaving_no_tracer([call.fun, *call.leaves]):
            return call_with_own_lines(call.flat()[0], *arrays)

    jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(flat)(*(var.aval for var in binders(traced.jaxpr))))
    jaxpr = jaxpr.replace(constvars=[], invars=binders(jaxpr))
    values, names = [*consts, *traced.values], [*[None] * len(consts), *traced.names]
    return TracedCall(jaxpr, values, names, len(consts) + traced.closed, traced.layout)


class FinishedCall(NamedTuple):
    """A call of a jitted function that `FastPath` has made without recording it.

    Attributes:
        args: With `kwargs`, its arguments. Unless it was healthy, the donated ones are replaced by their copies.
        catcher: Has the faults that were reported from inside it.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    catcher: FaultCatcher
    is_healthy: bool


class EagerRecording(Recording):
    """A call outside `jit`. After a fault a jitted function is traced, and any other is rebuilt from its `log`.

    Args:
        call: The function with its arguments.
        recorder: That of the checked function.
        donated: The positions of the values that the call donates.
        finished: Given if the call has been made already. `run` then only returns its result.
    """

    def __init__(
        self, call: Call, recorder: "CallRecorder", donated: Sequence[int] = (), finished: FinishedCall | None = None
    ) -> None:
        self.call, self.values, self.offset = call, [*call.closed, *call.arrays], len(call.closed)
        self._recorder, self._finished = recorder, finished
        self.log = None if recorder.is_compiled else OperationLog()
        self._flat, self.layout = call.flat()
        self.sent = list(range(len(self.values)))
        if donated:
            self.undonated = substituted(self.values, donated, copies([self.values[i] for i in donated]))

    def run(self, *values: Any) -> list[Any]:
        if self._finished:
            outs, catcher = self.layout.fill(self._finished.result), self._finished.catcher
        else:
            catcher = FaultCatcher(self._recorder, checks_only=not is_jitted(self.call.fun))
            with catcher:
                outs = run_logged(self.log, self._flat, values) if self.log else self._flat(*values)
                if not is_traced(outs):
                    jax.block_until_ready(outs)
        catcher.deliver(checks=False)
        if not any(fault.is_check for fault in catcher.caught.values()):
            return outs
        # A `gg.check` has failed. Run the program's checks again, to learn whether that was in a lane that counts.
        try:
            traced = self.trace(self.undonated or values)
            failed = _check_tester(traced.jaxpr)(*traced.values) if has_checks(traced.jaxpr) else None
        except (
            NotReplayable,
            TypeError,
            ValueError,
            RuntimeError,
            IndexError,
        ):  # it can't be told, so report the failed checks
            failed = None
        if failed is None:
            catcher.deliver(checks=True)
            return outs
        self.checks = True
        return [*outs, failed]

    def trace(self, values: Sequence[Any]) -> TracedCall:
        call = self.call_maker()(values)
        return call.trace_log(self.log, self.layout) if self.log else call.trace_anyhow()

    def trace_maker(self, on_request: bool = False) -> Callable[[Sequence[Any]], TracedCall]:
        make_call, log, layout = self.call_maker(), self.log, self.layout
        if log and not on_request:
            return lambda arrays: make_call(arrays).trace_log(log, layout)

        def traced(arrays: Sequence[Any]) -> TracedCall:
            found = make_call(arrays).trace_to_diagnose()
            if is_traced(found.values):
                raise NotReplayable(
                    "the function closes over a transformed value. Pass it as an argument, or use jax.jit"
                )
            return found

        return traced


_check_testers: LruCache[Callable[..., Any]] = LruCache(16)


def _check_tester(jaxpr: core.Jaxpr) -> Callable[..., Any]:
    """A function of a jaxpr's inputs that says whether one of its checks fails in a lane that counts.

    A check in lanes that a vmapped `cond` discards makes this run at every step. So if the jaxpr is just one call of a
    jitted function, it is compiled and cached.
    """
    fun = lambda *values: run_with_checks_as_data(jaxpr, values)[-1]
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive.name != "jit" or list(jaxpr.eqns[0].invars) != binders(jaxpr):
        return fun
    return _check_testers.get(jaxpr.eqns[0].params["jaxpr"], lambda: jax.jit(fun))


class CallRecorder:
    """Makes the right kind of `Recording` for each call of one checked function."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._is_jitted = is_jitted(fun)
        self._donated: LruCache[set[int]] = LruCache()

    @property
    def is_compiled(self) -> bool:
        """Whether the function's Python code is only ever traced, and so may be traced again."""
        return self._is_jitted and not is_jit_disabled()

    def __call__(self, call: Call) -> Recording:
        if is_staging():
            return StagedRecording(call.in_place())
        if not is_untransformed():
            return EagerRecording(call.with_closure(), self)
        if not self.is_compiled:
            return EagerRecording(call, self)
        key = call.tree, tuple(isinstance(leaf, jax.Array) for leaf in call.leaves)
        donated = self._donated.get(key, lambda: donated_leaves(call))
        return EagerRecording(call, self, [k for k, i in enumerate(call.positions) if i in donated])
