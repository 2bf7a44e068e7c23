"""A call made so that it can be replayed later. The user's function runs once, as it would unchecked."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp

from .._calls.call import Call, Layout, Traced
from .._calls.detached import Adopt, detached
from .._calls.leaks import leaving_no_tracer
from .._calls.logging_trace import run_logged
from .._calls.operation_log import OperationLog
from .._calls.wrapping import donated_leaves, is_jitted
from .._check.observer import has_checks, run_with_checks_as_data
from .._delivery.enclosure import Enclosure
from .._delivery.faults import Fault
from .._jax.arrays import is_traced
from .._jax.equations import opened
from .._jax.tracebacks import boundary
from .._jax.tracing import is_staging, is_untransformed
from .._jaxpr.flat import substituted
from .._jaxpr.identify.library_errors import error_calls
from .._jaxpr.interpreter import Interpreter, evaluate
from .._jaxpr.rewrite.local import USES_A_REF, NotReplayable
from .._jaxpr.sites import Site, binders

MAX_SIGNATURES = 64  # of one jitted function, for which it is remembered what they donate


class Recording:
    """A call as a flat function of `values`. After its outputs, `run` gives whether a user's check failed, if any ran.

    Attributes:
        sent: The positions of the values that the host needs after a fault.
        offset: The position of the first argument among the values.
        pure: Whether none of the values is a mutable array.
        log: That of a function whose Python code runs eagerly, and so must run only once.
        before_error: Under `jit`, gets the values and the predicate of each `eqx.error_if`, and gives that back.
    """

    call: Call
    values: list[Any]
    layout: Layout
    sent: list[int]
    offset = 0
    out_avals: list[Any] | None = None
    checks = False
    pure = True
    log: OperationLog | None = None
    before_error: Callable[[Sequence[Any], Any], Any] | None = None

    def run(self, *values: Any) -> list[Any]:
        raise NotImplementedError

    def replayer(self, on_request: bool = False) -> Callable[[Sequence[Any]], Traced]:
        """A function from the sent values to the traced call. It holds no tracer.

        Args:
            on_request: The user has asked for all that can be found, so even a function with a `log` is run again.
        """
        raise NotImplementedError

    def trace(self, values: Sequence[Any]) -> Traced:
        """The call that has just run on these values, which may be tracers."""
        raise NotImplementedError

    def namer(self) -> Callable[[], list[str]]:
        """A function that gives the names of the values."""
        blank = self._blank()
        return lambda: [*blank.closure.names, *blank.names]

    def caller(self) -> Callable[[Sequence[Any]], Call]:
        """A function from the sent values to the call."""
        blank = self._blank()

        def call(sent: Sequence[Any]) -> Call:
            first = len(sent) - len(blank.positions)
            return blank.replaced(sent[first:], closed=sent[first - len(blank.closed) : first])

        return call

    def _blank(self) -> Call:
        return self.call.replaced([None] * len(self.call.positions), closed=[None] * len(self.call.closed))


class Staged(Recording):
    """Under `jit` and its like, the function is traced to a jaxpr, which also finds the tracers that it closes over."""

    def __init__(self, call: Call) -> None:
        self.call, self.traced = call, call.trace()
        self.values, self.layout, self.offset = self.traced.values, self.traced.layout, self.traced.closed
        plain = lambda value: isinstance(jax.typeof(value), jax.core.ShapedArray)
        self.pure = all(map(plain, self.values))
        self.sent = [i for i, x in enumerate(self.values) if plain(x) and (i >= self.offset or is_traced([x]))]
        self.checks = has_checks(self.traced.jaxpr)
        self.out_avals = [var.aval for var in self.traced.jaxpr.outvars]

    def run(self, *values: Any) -> list[Any]:
        jaxpr, warn = self.traced.jaxpr, self.before_error
        if self.checks:
            return run_with_checks_as_data(jaxpr, values)
        if warn is None or not (calls := error_calls(jaxpr)):
            return evaluate(jaxpr, values)

        def after_warning(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
            position = calls[site.path]
            return interpreter.default(site, substituted(operands, [position], [warn(values, operands[position])]))

        return evaluate(jaxpr, values, lambda site: after_warning if site.path in calls else None)

    def trace(self, values: Sequence[Any]) -> Traced:
        return self.traced

    def _blank(self) -> Call:
        blank = super()._blank()
        del blank.fun  # the jaxpr has replaced it, and it may close over tracers
        return blank

    def namer(self) -> Callable[[], list[str]]:
        return [name or "a closed-over array" for name in self.traced.names].copy

    def replayer(self, on_request: bool = False) -> Callable[[Sequence[Any]], Traced]:
        sent, pure = self.sent, self.pure
        blank = self.traced.on([None if i in sent or is_traced([x]) else x for i, x in enumerate(self.values)])
        make_fun = detached(self.call.fun, self.values[: self.offset])
        blank = dataclasses.replace(blank, again=functools.partial(_trace_again, self._blank(), make_fun))

        def traced(arrays: Sequence[Any]) -> Traced:
            if not pure:
                raise NotReplayable(USES_A_REF)
            lead = jnp.shape(arrays[0])[: jnp.ndim(arrays[0]) - binders(blank.jaxpr)[sent[0]].aval.ndim] if sent else ()  # pyright: ignore[reportAttributeAccessIssue]
            kept = [jnp.broadcast_to(x, (*lead, *jnp.shape(x))) if lead and x is not None else x for x in blank.values]
            return blank.on(substituted(kept, sent, arrays))

        return traced


def _trace_again(blank: Call, make_fun: Callable[..., Any], traced: Traced, adopt: Adopt) -> Traced:
    """For a staged call. The tracers that its function closed over were inputs of the first trace, and stay so."""

    def flat(*values: Any) -> list[Any]:
        arrays = values[traced.closed :]
        call = blank.replaced(arrays)
        call.fun = make_fun(values[: traced.closed], adopt)
        with leaving_no_tracer([call.fun, *call.leaves]):
            return boundary(call.flat()[0], *arrays)

    jaxpr, consts = opened(jax.make_jaxpr(flat)(*(var.aval for var in binders(traced.jaxpr))))
    jaxpr = jaxpr.replace(constvars=[], invars=binders(jaxpr))
    values, names = [*consts, *traced.values], [*[None] * len(consts), *traced.names]
    return Traced(jaxpr, values, names, len(consts) + traced.closed, traced.layout)


class Finished(NamedTuple):
    """A call of a jitted function that was made before it was recorded.

    Attributes:
        args: With `kwargs`, its arguments. Unless it was healthy, copies stand for those that were donated.
        enclosure: Holds the faults that were reported from inside it.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    enclosure: Enclosure
    is_healthy: bool


class Direct(Recording):
    """Otherwise it is simply called. After a fault a jitted function is traced, and any other has left a log."""

    def __init__(
        self, call: Call, wrapper: "Recorder", donated: Sequence[int] = (), finished: Finished | None = None
    ) -> None:
        self.call, self.values, self.offset = call, [*call.closed, *call.arrays], len(call.closed)
        self._wrapper, self._finished = wrapper, finished
        self.log = None if wrapper.is_compiled else OperationLog()
        self._flat, self.layout = call.flat()
        self.sent = list(range(len(self.values)))
        self.kept = substituted(self.values, donated, copies([self.values[i] for i in donated])) if donated else None

    def run(self, *values: Any) -> list[Any]:
        if self._finished:
            outs, enclosure = self.layout.fill(self._finished.result), self._finished.enclosure
        else:
            enclosure = Enclosure(self._wrapper, checks_only=not is_jitted(self.call.fun))
            with delivering_on_error(enclosure):
                outs = run_logged(self.log, self._flat, values) if self.log else self._flat(*values)
                if not is_traced(outs):
                    jax.block_until_ready(outs)
        checks = [(channel, fault) for channel, fault in enclosure.held.items() if fault.is_check]
        _deliver((channel, fault) for channel, fault in enclosure.held.items() if not fault.is_check)
        if not checks:
            return outs
        try:
            traced = self.trace(self.kept or values)
            failed = _confirmation(traced)(*traced.values) if has_checks(traced.jaxpr) else None
        except (NotReplayable, TypeError, ValueError, RuntimeError, IndexError):  # the checks then stand as they are
            failed = None
        if failed is None:
            _deliver(checks)
            return outs
        self.checks = True
        return [*outs, failed]

    def trace(self, values: Sequence[Any]) -> Traced:
        call = self.caller()(values)
        return call.trace_log(self.log, self.layout) if self.log else call.trace_anyhow()

    def replayer(self, on_request: bool = False) -> Callable[[Sequence[Any]], Traced]:
        caller, log, layout = self.caller(), self.log, self.layout
        if log and not on_request:
            return lambda arrays: caller(arrays).trace_log(log, layout)

        def traced(arrays: Sequence[Any]) -> Traced:
            found = caller(arrays).trace_to_diagnose()
            if is_traced(found.values):
                raise NotReplayable(
                    "the function closes over a transformed value. Pass it as an argument, or use jax.jit"
                )
            return found

        return traced


@contextlib.contextmanager
def delivering_on_error(enclosure: Enclosure) -> Iterator[None]:
    """Open an enclosure for a call. If that raises, its faults come first: a failed check often explains the error."""
    try:
        with enclosure:
            yield
    except Exception:
        _deliver(enclosure.held.items())
        raise


def _deliver(held: Iterable[tuple[Any, Fault]]) -> None:
    for channel, fault in held:
        channel.deliver(fault)


_confirmations: dict[Any, Callable[..., Any]] = {}


def _confirmation(traced: Traced) -> Callable[..., Any]:
    """Whether a check really failed. Lanes that a vmapped `cond` discards ask this at every step, so it is cached."""
    fun = lambda *values: run_with_checks_as_data(jaxpr, values)[-1]
    jaxpr = traced.jaxpr
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive.name != "jit" or list(jaxpr.eqns[0].invars) != binders(jaxpr):
        return fun
    if len(_confirmations) > 16:
        _confirmations.clear()
    return _confirmations.setdefault(jaxpr.eqns[0].params["jaxpr"], jax.jit(fun))


copies = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])


class Recorder:
    """Chooses how each call of one checked function is recorded."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._is_jitted = is_jitted(fun)
        self._donated: dict[Hashable, set[int]] = {}

    @property
    def is_compiled(self) -> bool:
        """Whether the function's Python code is only ever traced, and so may be traced again."""
        return self._is_jitted and not jax.config.values["jax_disable_jit"]

    def __call__(self, call: Call) -> Recording:
        if is_staging():
            return Staged(call.in_place())
        if not is_untransformed():
            return Direct(call.with_closure(), self)
        if not self.is_compiled:
            return Direct(call, self)
        signature = call.tree, tuple(isinstance(leaf, jax.Array) for leaf in call.leaves)
        if (donated := self._donated.get(signature)) is None:
            if len(self._donated) >= MAX_SIGNATURES:
                self._donated.clear()
            donated = self._donated[signature] = donated_leaves(call)
        return Direct(call, self, [k for k, i in enumerate(call.positions) if i in donated])
