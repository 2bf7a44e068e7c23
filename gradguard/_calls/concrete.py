"""Tracing of Python code that needs the values of arrays, as it may under an eager `jax.grad`.

    def loss(x):
        return jnp.sum(x[x > 0]) if x[0] > 0 else 0.0

Each operation is recorded into the jaxpr as usual, and also noted as a step. Steps are computed only when the code
asks for a value, so a function that never does is merely traced. The jaxpr holds the path that was taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core

from .._jax.arrays import is_inexact
from .._jax.equations import opened, with_params
from .._jax.tracebacks import without_lines
from .._jax.tracing import Tracer, current_trace, is_probing_a_cast, set_current_trace, take_current_trace
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.local import quiet_rule

Compute = Callable[[core.Jaxpr, Sequence[Any]], Sequence[Any]]  # evaluates a jaxpr on arrays


def _without_prints(jaxpr: core.Jaxpr, values: Sequence[Any]) -> list[Any]:
    """The recorded program will print, when it runs."""
    kept = with_params(jaxpr, _without_donation)
    return Interpreter(kept, lambda site: None if site.name == "io_callback" else quiet_rule(site))(*values)


def _without_donation(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The operands of a jitted function are still needed."""
    return {"donated_invars": (False,) * len(eqn.invars)} if any(eqn.params.get("donated_invars", ())) else {}


@dataclass(eq=False)
class _Step:
    """An operation, with its results once they are computed. A result that can't be known is None."""

    fun: Callable[..., list[Any]]
    operands: Sequence[Any]
    results: Sequence[Any] | None = None


class _Known(Tracer):
    """A value that is being recorded into a jaxpr, and that can tell what it is in this call.

    Attributes:
        has_tangent: Whether a transformation around the call differentiates it. As under `jax.grad`, Python may then
            branch on it, but not turn it into a float or a NumPy array, which would silently drop the derivative.
    """

    __slots__ = ("has_tangent", "position", "recorded", "step")

    def __init__(self, trace: "_Recorder", recorded: Any, step: _Step, position: int, has_tangent: bool) -> None:
        super().__init__(trace, jax.typeof(recorded))
        self.recorded, self.step, self.position = recorded, step, position
        self.has_tangent = has_tangent and is_inexact(self.aval)

    def to_concrete_value(self) -> Any:
        trace: Any = self._trace
        return None if is_probing_a_cast() else trace.value_of(self)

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


class _Recorder(jax.core.Trace):
    def __init__(self, parent: Any, compute: Compute) -> None:
        super().__init__()
        self.parent, self._compute = parent, compute
        self.pending: list[_Step] = []
        # Otherwise JAX replaces a hijax primitive by its body before this trace sees it, and so loses its rule.
        self.requires_low = False

    def value_of(self, tracer: _Known) -> Any:
        if tracer.step.results is None:
            needed = {tracer.step}
            for step in reversed(self.pending):
                if step in needed or any(map(_is_mutable, step.operands)):
                    needed |= {step, *(x.step for x in step.operands if isinstance(x, _Known))}
            with jax.core.eval_context():
                for step in self.pending:
                    if step in needed:
                        step.results = self._results(step)
            self.pending = [step for step in self.pending if step.results is None]
        return _value(tracer)

    def _results(self, step: _Step) -> Sequence[Any]:
        """Constants stay a part of the step's jaxpr, as they are of the recorded one."""
        traced = [i for i, x in enumerate(step.operands) if isinstance(x, jax.core.Tracer)]
        values = [_value(step.operands[i]) for i in traced]
        if any(value is None for value in values):
            return ()

        def fun(*tracers: Any) -> list[Any]:
            given = dict(zip(traced, tracers))
            return step.fun(*(given.get(i, x) for i, x in enumerate(step.operands)))

        jaxpr, consts = opened(jax.make_jaxpr(fun)(*(jax.typeof(step.operands[i]) for i in traced)))
        return self._compute(jaxpr, [*consts, *values])

    def _record(self, fun: Callable[..., list[Any]], operands: Sequence[Any], keeps_tangent: bool = True) -> list[Any]:
        with set_current_trace(self.parent):
            recorded = fun(*(x.recorded if isinstance(x, _Known) else x for x in operands))
        self.pending.append(step := _Step(fun, operands))
        has_tangent = keeps_tangent and any(map(_has_tangent, operands))
        return [_Known(self, out, step, i, has_tangent) for i, out in enumerate(recorded)]

    def stage_value(self, val: Any) -> Any:
        if isinstance(val, _Known):
            return val
        return self._record(lambda x: [current_trace().stage_value(x)], [val])[0]

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        def bind(*args: Any) -> list[Any]:
            result = primitive.bind(*args, **params)
            return list(result) if primitive.multiple_results else [result]

        outs = self._record(bind, tracers, keeps_tangent=primitive.name != "stop_gradient")
        return outs if primitive.multiple_results else outs[0]

    def _record_call(self, process: Callable[[Any, list[Any]], Any], tracers: Sequence[Any]) -> Any:
        """For a primitive that holds Python functions. They must run only once, and may close over known values."""
        results = []

        def call(*args: Any) -> list[Any]:
            results.append(process(current_trace(), list(args)))
            return list(results[0])

        with set_current_trace(self.parent):
            jaxpr, consts = opened(jax.make_jaxpr(call)(*map(jax.typeof, tracers)))
        # The equation's own traceback would end at `call`, without the user's line.
        blank = without_lines(jaxpr)
        outs = self._record(Interpreter(blank, lambda site: None), [*consts, *tracers])
        return results[0].update(outs) if hasattr(results[0], "update") else outs

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        return self._record_call(lambda to, xs: to.process_custom_jvp_call(primitive, fun, jvp, xs, **params), tracers)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        return self._record_call(
            lambda to, xs: to.process_custom_vjp_call(primitive, fun, fwd, bwd, xs, **params), tracers
        )

    def process_shard_map(self, primitive: Any, fun: Any, tracers: Any, /, **params: Any) -> Any:
        return self._record_call(lambda to, xs: to.process_shard_map(primitive, fun, xs, **params), tracers)

    def process_call(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        return self._record_call(lambda to, xs: to.process_call(primitive, fun, xs, params), tracers)

    def process_map(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        return self._record_call(lambda to, xs: to.process_map(primitive, fun, xs, params), tracers)


def _value(tracer: Any) -> Any:
    if not isinstance(tracer, _Known):
        return tracer.to_concrete_value()  # it belongs to a transformation around the call
    return tracer.step.results[tracer.position] if tracer.step.results else None


def _has_tangent(value: Any) -> bool:
    return value.has_tangent if isinstance(value, _Known) else isinstance(value, jax.core.Tracer)


def _is_mutable(value: Any) -> bool:
    """Whether this is a mutable array that the function has made. Whatever has written to it must be computed too."""
    return isinstance(value, _Known) and not isinstance(value.aval, jax.core.ShapedArray)


def with_known_values(
    fun: Callable[..., list[Any]], values: Sequence[Any], compute: Compute | None = None
) -> Callable[..., list[Any]]:
    """`fun`, to be traced, with tracers that give their values when asked.

    Args:
        values: Those of its arguments. They may be tracers of an eager transformation, as may what it closes over.
        compute: In place of evaluating each step as it was traced.
    """

    def recording(*tracers: Any) -> list[Any]:
        with take_current_trace() as parent:
            trace = _Recorder(parent, compute or _without_prints)
            with jax.core.eval_context():
                arrays = [x.to_concrete_value() if _has_tangent(x) else jax.numpy.asarray(x) for x in values]
            given = _Step(list, (), arrays)
            inputs = [_Known(trace, x, given, i, _has_tangent(values[i])) for i, x in enumerate(tracers)]
            with set_current_trace(trace):
                outs = fun(*inputs)
            trace.pending.clear()  # the steps hold tracers, which JAX would take for leaks
        return [out.recorded if isinstance(out, _Known) else out for out in outs]

    return recording
