"""A call made so that it can be replayed later. The user's function runs once, as it would unchecked."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from .._diagnose.invariants import Invariants, has_checks
from .._program import compat
from .._program.calls import Call, Layout, Traced, is_traced
from .._program.derivative import substituted
from .._program.interpreter import evaluate
from .._program.local import NotReplayable
from .._program.sites import binders
from .._runtime import delivery


class Recording:
    """A call as a flat function of `values`. After its outputs, `run` gives whether a user's check failed, if any ran.

    Attributes:
        sent: The positions of the values that the host needs after a fault.
        offset: The position of the first argument among the values.
        pure: Whether none of the values is a mutable array.
    """

    call: Call
    values: list[Any]
    layout: Layout
    sent: list[int]
    offset = 0
    out_avals: list[Any] | None = None
    checks = False
    pure = True

    def run(self, *values: Any) -> list[Any]:
        raise NotImplementedError

    def replayer(self) -> Callable[[Sequence[Any]], Traced]:
        """A function from the sent values to the traced call. It holds no tracer."""
        raise NotImplementedError

    def namer(self) -> Callable[[], list[str]]:
        """A function that gives the names of the values."""
        blank = self.call.replaced([0] * len(self.call.positions))
        return lambda: blank.names

    def caller(self) -> Callable[[Sequence[Any]], Call]:
        """A function from the sent values to the call."""
        count = len(self.call.positions)
        blank = self.call.replaced([None] * count)
        return lambda sent: blank.replaced(sent[len(sent) - count :])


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
        return Invariants(self.traced.jaxpr)(*values) if self.checks else evaluate(self.traced.jaxpr, values)

    def namer(self) -> Callable[[], list[str]]:
        return [name or "a closed-over array" for name in self.traced.names].copy

    def replayer(self) -> Callable[[Sequence[Any]], Traced]:
        sent, pure = self.sent, self.pure
        blank = self.traced.on([None if i in sent or is_traced([x]) else x for i, x in enumerate(self.values)])

        def traced(arrays: Sequence[Any]) -> Traced:
            if not pure:
                raise NotReplayable("the step uses a mutable array, whose earlier contents are gone")
            lead = jnp.shape(arrays[0])[: jnp.ndim(arrays[0]) - binders(blank.jaxpr)[sent[0]].aval.ndim] if sent else ()  # pyright: ignore[reportAttributeAccessIssue]
            kept = [jnp.broadcast_to(x, (*lead, *jnp.shape(x))) if lead and x is not None else x for x in blank.values]
            return blank.on(substituted(kept, sent, arrays))

        return traced


class Direct(Recording):
    """Otherwise it is simply called, and traced only after a fault."""

    def __init__(self, call: Call, donated: Sequence[int] = ()) -> None:
        self.call, self.values = call, call.arrays
        self._flat, self.layout = call.flat()
        self.sent = list(range(len(self.values)))
        self.kept = substituted(self.values, donated, _copies([self.values[i] for i in donated])) if donated else None

    def run(self, *values: Any) -> list[Any]:
        with delivery.enclosing(checks_only=not is_jitted(self.call.fun)) as enclosure:
            try:
                outs = self._flat(*values)
                if not is_traced(outs):
                    jax.block_until_ready(outs)
            except Exception:
                _deliver(enclosure.held.values())  # a failed check often explains the error that follows it
                raise
        held = list(enclosure.held.values())
        _deliver([fault for fault in held if not fault[2]])
        if not any(is_check for _, _, is_check in held):
            return outs
        try:
            traced = self.call.replaced(self.kept or values).trace_anyhow()
            failed = _confirmation(traced)(*traced.values) if has_checks(traced.jaxpr) else None
        except (TypeError, ValueError, RuntimeError, IndexError):  # it can't be traced, so the checks stand as they are
            failed = None
        if failed is None:
            _deliver([fault for fault in held if fault[2]])
            return outs
        self.checks = True
        return [*outs, failed]

    def replayer(self) -> Callable[[Sequence[Any]], Traced]:
        caller = self.caller()

        def traced(arrays: Sequence[Any]) -> Traced:
            found = caller(arrays).trace_anyhow()
            if is_traced(found.values):
                raise NotReplayable(
                    "the function closes over a transformed value. Pass it as an argument, or use jax.jit"
                )
            return found

        return traced


def _deliver(held: Any) -> None:
    for channel, explain, _ in held:
        channel.now(explain)


_confirmations: dict[Any, Callable[..., Any]] = {}


def _confirmation(traced: Traced) -> Callable[..., Any]:
    """Whether a check really failed. Lanes that a vmapped `cond` discards ask this at every step, so it is cached."""
    fun = lambda *values: Invariants(jaxpr)(*values)[-1]
    jaxpr = traced.jaxpr
    if len(jaxpr.eqns) != 1 or jaxpr.eqns[0].primitive.name != "jit" or list(jaxpr.eqns[0].invars) != binders(jaxpr):
        return fun
    if len(_confirmations) > 16:
        _confirmations.clear()
    return _confirmations.setdefault(jaxpr.eqns[0].params["jaxpr"], jax.jit(fun))


_copies = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])


def is_jitted(fun: Any) -> bool:
    return hasattr(fun, "lower")


def donated_arrays(call: Call) -> list[int]:
    """The arrays that a jitted function will overwrite. They are copied first, so that the step can be replayed."""
    traced = call.trace()
    given = {var: i - traced.closed for i, var in enumerate(binders(traced.jaxpr))}
    donated = (zip(eqn.invars, eqn.params.get("donated_invars", ())) for eqn in traced.jaxpr.eqns)
    return [given[var] for pairs in donated for var, gone in pairs if gone and given.get(var, -1) >= 0]  # pyright: ignore[reportArgumentType]


def recorder(fun: Callable[..., Any] | None) -> Callable[[Call], Recording]:
    """Chooses how each call of a function is recorded."""
    donations: dict[Any, list[int]] = {}

    def record(call: Call) -> Recording:
        if compat.is_staging():
            return Staged(call)
        if not is_jitted(fun) or is_traced(call.arrays):
            return Direct(call)
        if call.tree not in donations:
            if len(donations) > 64:
                donations.clear()
            donations[call.tree] = donated_arrays(call)
        return Direct(call, donations[call.tree])

    return record


def wraps(fun: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`functools.wraps` without the attributes: a wrapper of a jitted function is not itself jitted."""
    return functools.wraps(fun, updated=())


def identity(fun: Any) -> Any:
    """What stays the same when a function is defined again on each turn of a loop."""
    fun = inspect.unwrap(fun)
    return getattr(fun, "__code__", None) or type(fun)
