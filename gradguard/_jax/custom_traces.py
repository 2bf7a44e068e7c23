"""Base classes for a JAX trace and its tracers. JAX doesn't document the methods that they must have.

Most primitives reach a trace through `process_primitive`. A few hold Python functions instead of jaxprs, and each of
those has a method of its own: `custom_jvp`, `custom_vjp`, `shard_map`, and on older JAX `pmap` and plain calls.
`OperationTrace` brings them into one form.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import linear_util

from .tracing import current_trace

# Hands a primitive that holds Python functions to the current trace: `process(*functions, operands)`.
Process = Callable[..., Any]


class Tracer(jax.core.Tracer):
    """A base for gradguard's own tracers. Newer JAX is given a tracer's type, and older JAX asks for it."""

    if "aval" in inspect.signature(jax.core.Tracer.__init__).parameters:
        __slots__ = ()
    else:
        __slots__ = ("aval",)

        def __init__(self, trace: Any, aval: Any) -> None:
            self._trace, self.aval = trace, aval

    @property
    def own_trace(self) -> Any:
        return self._trace


class CallKind(enum.Enum):
    """The primitives that hold Python functions, and what those functions are."""

    CUSTOM_JVP = enum.auto()  # the function and its rule, which takes the primals and then the tangents
    CUSTOM_VJP = enum.auto()  # the function and two rules. The forward one takes a flag after each primal
    BODY = enum.auto()  # the body of a `shard_map` or of a plain call
    PMAP = enum.auto()  # the body of a classic `pmap`


class OperationTrace(jax.core.Trace):
    """A trace that is shown every operation through `on_primitive`, `on_call` or `stage_value`."""

    def __init__(self) -> None:
        super().__init__()
        # Otherwise JAX replaces a hijax primitive by its body before this trace sees it, and so loses its rule.
        self.requires_low = False

    def on_primitive(self, primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
        """The results of an ordinary primitive, as a list even if there is just one."""
        raise NotImplementedError

    def on_call(self, kind: CallKind, process: Process, funs: Sequence[Any], operands: Sequence[Any]) -> Any:
        """The results of a primitive that holds the Python functions `funs`, in the form that `process` gives."""
        raise NotImplementedError

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        outs = self.on_primitive(primitive, params, tracers)
        return outs if primitive.multiple_results else outs[0]

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        process = lambda *args: current_trace().process_custom_jvp_call(primitive, *args, **params)
        return self.on_call(CallKind.CUSTOM_JVP, process, [fun, jvp], tracers)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        process = lambda *args: current_trace().process_custom_vjp_call(primitive, *args, **params)
        return self.on_call(CallKind.CUSTOM_VJP, process, [fun, fwd, bwd], tracers)

    def process_shard_map(self, primitive: Any, fun: Any, tracers: Any, /, **params: Any) -> Any:
        process = lambda *args: current_trace().process_shard_map(primitive, *args, **params)
        return self.on_call(CallKind.BODY, process, [fun], tracers)

    def process_call(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        process = lambda *args: current_trace().process_call(primitive, *args, params)
        return self.on_call(CallKind.BODY, process, [fun], tracers)

    def process_map(self, primitive: Any, fun: Any, tracers: Any, params: Any, /) -> Any:
        process = lambda *args: current_trace().process_map(primitive, *args, params)
        return self.on_call(CallKind.PMAP, process, [fun], tracers)


def binder(primitive: Any, params: dict[str, Any]) -> Callable[..., list[Any]]:
    """The operation that `on_primitive` is shown, as a function from its operands to a list of results."""
    return functools.partial(_bind, primitive, params)


def _bind(primitive: Any, params: dict[str, Any], *operands: Any) -> list[Any]:
    result = primitive.bind(*operands, **params)
    return list(result) if primitive.multiple_results else [result]


def allow_another_call(fun: Any) -> None:
    """A function that a primitive holds stores its result's structure, and raises on a second call unless reset."""
    for store in filter(None, getattr(fun, "stores", ())):
        store.reset()


def call_held(fun: Any, args: Sequence[Any]) -> Any:
    """Call a function that a primitive holds, perhaps not for the first time."""
    allow_another_call(fun)
    return getattr(fun, "call_wrapped", fun)(*args)


def debug_info_of(fun: Any) -> Any:
    """What JAX has noted about a function that a primitive holds. None if that is a plain Python function."""
    return getattr(fun, "debug_info", None)


def as_held(fun: Callable[..., Any], debug_info: Any) -> Any:
    """A Python function in the form that a primitive holds, to stand for the one that has this `debug_info`."""
    if debug_info is None:
        return fun
    # Older JAX would ask the function for the names of its results, though only its rule may have run.
    return linear_util.wrap_init(fun, debug_info=debug_info._replace(result_paths=None))


def flatten_results(results: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of what a held function returns, and a function that puts others in their places.

    That function keeps no leaf alive.
    """
    if hasattr(results, "update"):  # newer JAX has a class of its own for a `shard_map`'s results
        return list(results), results.update([None] * len(results)).update
    leaves, tree = jax.tree.flatten(results)
    return leaves, tree.unflatten


def results_like(results: Any, outs: list[Any]) -> Any:
    """`outs` in the form of the `results` that a `Process` gave."""
    return results.update(outs) if hasattr(results, "update") else outs


def is_zero_marker(value: Any) -> bool:
    """Whether a value is what JAX passes to a derivative rule for a tangent that it knows to be zero."""
    return type(value).__name__ in ("Zero", "SymbolicZero")
