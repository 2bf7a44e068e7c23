"""Tracing Python code that needs the values of arrays, as it may under an eager `jax.grad`.

    def loss(x):
        return jnp.sum(x[x > 0]) if x[0] > 0 else 0.0

Each operation is recorded into the jaxpr as usual, and also kept so that it can be computed later. That happens only
when the code asks for a value, so a function that never does is merely traced. The jaxpr holds the path that was taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.custom_traces import CallKind, OperationTrace, Process, Tracer, binder, results_like
from .._jax.equations import jaxpr_and_consts, with_params
from .._jax.tracebacks import without_lines
from .._jax.tracing import current_trace, is_probing_a_cast, set_current_trace, take_current_trace
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import quiet_rule

Compute = Callable[[core.Jaxpr, Sequence[Any]], Sequence[Any]]  # evaluates a jaxpr on arrays


def _without_prints(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[Any]:
    """Evaluate a jaxpr without its prints, since the recorded program will print when it runs."""
    kept = with_params(jaxpr, _without_donation)
    return Interpreter(kept, lambda site: None if site.name == "io_callback" else quiet_rule(site))(*values)


def _without_donation(eqn: core.JaxprEqn) -> dict[str, Any]:
    """Parameters with which a jitted function doesn't donate its operands, which are still needed."""
    return {"donated_invars": (False,) * len(eqn.invars)} if any(eqn.params.get("donated_invars", ())) else {}


@dataclass(eq=False)
class _LazyOperation:
    """An operation, with its results once they are computed. A result that can't be known is None."""

    fun: Callable[..., list[Any]]
    operands: Sequence[Any]
    results: Sequence[Any] | None = None


class _ValueTracer(Tracer):
    """A value that is being recorded into a jaxpr, and that can tell what it is in this call.

    Attributes:
        recorded: The tracer of the trace that records the jaxpr.
        position: Which result of its `operation` it is.
        has_tangent: Whether a transformation around the call differentiates it. As under `jax.grad`, Python may then
            branch on it, but not turn it into a float or a NumPy array, which would silently drop the derivative.
    """

    __slots__ = ("has_tangent", "position", "recorded", "operation")

    def __init__(
        self, trace: "_ValueTrace", recorded: Any, operation: _LazyOperation, position: int, has_tangent: bool
    ) -> None:
        super().__init__(trace, jax.typeof(recorded))
        self.recorded, self.operation, self.position = recorded, operation, position
        self.has_tangent = has_tangent and is_inexact(self.aval)

    def to_concrete_value(self) -> Any:
        return None if is_probing_a_cast() else self.own_trace.value_of(self)

    def _as_numpy(self) -> np.ndarray:
        if self.has_tangent or (value := self.to_concrete_value()) is None:
            raise jax.errors.TracerArrayConversionError(self)
        return np.asarray(value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self._as_numpy(), *args, **kwargs)

    def __float__(self) -> float:
        return float(self._as_numpy())

    def __complex__(self) -> complex:
        return complex(self._as_numpy())

    def __format__(self, spec: str) -> str:
        return format(self._as_numpy(), spec) if spec else str(self)

    def tolist(self) -> Any:
        return self._as_numpy().tolist()


class _ValueTrace(OperationTrace):
    """Passes each operation on to the `parent` trace, and keeps it as `pending` until its value is asked for."""

    def __init__(self, parent: Any, compute: Compute) -> None:
        super().__init__()
        # Under the name `parent_trace`, JAX would find the `jit` around this trace, and `is_staging` would be true.
        self.parent, self._compute = parent, compute
        self.pending: list[_LazyOperation] = []

    def value_of(self, tracer: _ValueTracer) -> Any:
        """Compute the pending operations that a tracer depends on, and give its value."""
        if tracer.operation.results is None:
            needed = {tracer.operation}
            for operation in reversed(self.pending):
                if operation in needed or any(map(_is_mutable, operation.operands)):
                    needed |= {operation, *(x.operation for x in operation.operands if isinstance(x, _ValueTracer))}
            with jax.core.eval_context():
                for operation in self.pending:
                    if operation in needed:
                        operation.results = self._results(operation)
            self.pending = [operation for operation in self.pending if operation.results is None]
        return _value(tracer)

    def _results(self, operation: _LazyOperation) -> Sequence[Any]:
        """Compute one operation. Its constant operands stay constants of its jaxpr, as they are of the recorded one."""
        traced = [i for i, x in enumerate(operation.operands) if isinstance(x, jax.core.Tracer)]
        values = [_value(operation.operands[i]) for i in traced]
        if any(value is None for value in values):
            return ()

        def fun(*tracers: Any) -> list[Any]:
            given = dict(zip(traced, tracers))
            return operation.fun(*(given.get(i, x) for i, x in enumerate(operation.operands)))

        jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(fun)(*(jax.typeof(operation.operands[i]) for i in traced)))
        return self._compute(jaxpr, [*consts, *values])

    def _record(self, fun: Callable[..., list[Any]], operands: Sequence[Any], keeps_tangent: bool = True) -> list[Any]:
        with set_current_trace(self.parent):
            recorded = fun(*(x.recorded if isinstance(x, _ValueTracer) else x for x in operands))
        self.pending.append(operation := _LazyOperation(fun, operands))
        has_tangent = keeps_tangent and any(map(_has_tangent, operands))
        return [_ValueTracer(self, out, operation, i, has_tangent) for i, out in enumerate(recorded)]

    def stage_value(self, val: Any) -> Any:
        if isinstance(val, _ValueTracer):
            return val
        return self._record(lambda x: [current_trace().stage_value(x)], [val])[0]

    def on_primitive(self, primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
        return self._record(binder(primitive, params), operands, keeps_tangent=primitive.name != "stop_gradient")

    def on_call(self, kind: CallKind, process: Process, funs: Sequence[Any], operands: Sequence[Any]) -> Any:
        """The functions must run only once, so they are traced to a jaxpr, which is both recorded and computed."""
        results = []

        def call(*args: Any) -> list[Any]:
            results.append(process(*funs, list(args)))
            return list(results[0])

        with set_current_trace(self.parent):
            jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(call)(*map(jax.typeof, operands)))
        # The equation's own traceback would end at `call`, without the user's line.
        outs = self._record(Interpreter(without_lines(jaxpr)), [*consts, *operands])
        return results_like(results[0], outs)


def _value(tracer: Any) -> Any:
    if not isinstance(tracer, _ValueTracer):
        return tracer.to_concrete_value()  # it belongs to a transformation around the call
    return tracer.operation.results[tracer.position] if tracer.operation.results else None


def _has_tangent(value: Any) -> bool:
    return value.has_tangent if isinstance(value, _ValueTracer) else isinstance(value, jax.core.Tracer)


def _is_mutable(value: Any) -> bool:
    """Whether this is a mutable array that the function has made. Whatever has written to it must be computed too."""
    return isinstance(value, _ValueTracer) and not isinstance(value.aval, jax.core.ShapedArray)


def with_known_values(
    fun: Callable[..., list[Any]], values: Sequence[Any], compute: Compute | None = None
) -> Callable[..., list[Any]]:
    """`fun`, to be traced, with tracers that give their values when asked.

    Args:
        values: The values of its arguments. They may be tracers of an eager transformation, as may what it closes over.
        compute: Evaluates the jaxpr of each operation, for example in 64 bits. By default it runs without its prints.
    """

    def recording(*tracers: Any) -> list[Any]:
        with take_current_trace() as parent:
            trace = _ValueTrace(parent, compute or _without_prints)
            with jax.core.eval_context():
                arrays = [x.to_concrete_value() if _has_tangent(x) else jax.numpy.asarray(x) for x in values]
            given = _LazyOperation(list, (), arrays)
            inputs = [_ValueTracer(trace, x, given, i, _has_tangent(values[i])) for i, x in enumerate(tracers)]
            with set_current_trace(trace):
                outs = fun(*inputs)
            trace.pending.clear()  # the operations hold tracers, which JAX would take for leaks
        return [out.recorded if isinstance(out, _ValueTracer) else out for out in outs]

    return recording
