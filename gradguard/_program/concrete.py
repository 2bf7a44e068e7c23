"""Tracing of Python code that branches on array values, as it may under an eager `jax.grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from . import compat


class _Known(compat.Tracer):
    """A value that is being recorded into a jaxpr, together with what it is in this call."""

    __slots__ = ("recorded", "value")

    def __init__(self, trace: "_Recorder", recorded: Any, value: Any) -> None:
        super().__init__(trace, jax.typeof(recorded))
        self.recorded, self.value = recorded, value

    def to_concrete_value(self) -> Any:
        return self.value

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self.value, *args, **kwargs)

    def __float__(self) -> float:
        return float(self.value)


class _Recorder(jax.core.Trace):
    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent = parent
        # Otherwise JAX replaces a hijax primitive by its body before this trace sees it, and so loses its rule.
        self.requires_low = False

    def _both(self, args: Sequence[Any], record: Callable[..., Any], compute: Callable[..., Any]) -> Any:
        with compat.set_current_trace(self.parent):
            recorded = record(*(x.recorded if isinstance(x, _Known) else x for x in args))
        with jax.core.eval_context():
            values = compute(*(x.value if isinstance(x, _Known) else x for x in args))
        if isinstance(recorded, list | tuple):
            return [_Known(self, *pair) for pair in zip(recorded, values)]
        return _Known(self, recorded, values)

    def stage_value(self, val: Any) -> Any:
        return val if isinstance(val, _Known) else self._both([val], self.parent.stage_value, jax.numpy.asarray)

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        def bind(*args: Any) -> Any:
            return primitive.bind(*args, **params)

        def compute(*args: Any) -> Any:
            # The values are still needed, so a jitted function must not donate them.
            kept = {"donated_invars": (False,) * len(args)} if "donated_invars" in params else {}
            return primitive.bind(*args, **(params | kept))

        return self._both(tracers, bind, compute)

    def _custom(self, primitive: Any, funs: tuple[Any, ...], tracers: Any, params: Any) -> Any:
        def record(*args: Any) -> Any:
            return compat.bind_custom(primitive, funs, args, params)

        with compat.set_current_trace(self.parent):
            recorded = record(*(x.recorded if isinstance(x, _Known) else x for x in tracers))
        for store in funs[0].stores:  # the function runs a second time, and may fill each store only once
            if store is not None:
                store.reset()
        return self._both(tracers, lambda *_: recorded, funs[0].call_wrapped)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        return self._custom(primitive, (fun, jvp), tracers, params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        return self._custom(primitive, (fun, fwd, bwd), tracers, params)


def with_known_values(fun: Callable[..., list[Any]], values: Sequence[Any]) -> Callable[..., list[Any]]:
    """`fun`, to be traced, with tracers that give up `values` when asked. Only the path taken is recorded."""

    def recording(*tracers: Any) -> list[Any]:
        with compat.take_current_trace() as parent:
            trace = _Recorder(parent)
            with jax.core.eval_context():
                arrays = [jax.numpy.asarray(value) for value in values]
            with compat.set_current_trace(trace):
                outs = fun(*(_Known(trace, *pair) for pair in zip(tracers, arrays)))
        return [out.recorded if isinstance(out, _Known) else out for out in outs]

    return recording
