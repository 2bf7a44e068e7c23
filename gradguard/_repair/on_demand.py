"""A call that is traced with the step, but compiled only when it first runs.

A repair takes ten times as long to compile as the step around it, and twenty times the gradient's memory, though most
steps never need it. So on a CPU the step holds only a callback, which compiles the repair as a program of its own.

Anywhere else the call is compiled with the step. A callback would move the work from an accelerator to the host, or
gather it from all devices, and an exported program can't call Python.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .._delivery.worker import Worker
from .._jax import lowering
from .._jax.arrays import KeysAsBits, is_traced, shape_and_dtype
from .._jax.config import TracingSettings
from .._jax.cpu_runtime import separate_cpu_device
from .._jax.equations import jaxpr_and_consts, with_constants_as_inputs
from .._jax.placement import is_accelerator
from .._jax.primitives import leave_body_to_lowering
from .._jax.tracing import is_in_callback, is_staging, is_tracing_loop
from .._jaxpr.compile.contents import ContentKeys
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.one_device import uses_mesh
from .._jaxpr.sites import ON_DEMAND_CALL
from .._process.interrupts import interrupts_put_off

# A callback costs about as much as the repair of a function with this much work. A loop that repairs a lighter one in
# each iteration would take up to a hundred times as long with it.
LIGHT_WORK = 1_000_000

_compiler = Worker("gradguard-repair")


def on_demand(fun: Callable[..., Any], *args: Any, work: int) -> Any:
    """`fun(*args)`, from pytrees to a pytree of arrays. Nothing that it reads may have a derivative.

    Args:
        work: That of the function which is being repaired.
    """
    leaves, tree = jax.tree.flatten(args)
    is_eager = not is_staging() and not is_traced(leaves)
    if is_eager or (work < LIGHT_WORK and is_tracing_loop()):
        return fun(*args)
    keys, result_trees = KeysAsBits(leaves), []

    def flat(*bits: Any) -> list[Any]:
        results, result_tree = jax.tree.flatten(fun(*tree.unflatten(keys.wrap(bits))))
        result_trees.append(result_tree)
        return results

    results = _bind(flat, keys.unwrap(leaves))
    return result_trees[0].unflatten(results)


def _bind(fun: Callable[..., Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    jaxpr, consts = jaxpr_and_consts(jax.make_jaxpr(fun)(*values))
    jaxpr, operands = with_constants_as_inputs(jaxpr), [*consts, *values]
    avals: list[Any] = [var.aval for var in jaxpr.invars]
    has_plain_arrays = all(isinstance(aval.dtype, np.dtype) for aval in avals)
    if jaxpr.effects or uses_mesh(jaxpr) or not has_plain_arrays:  # it can't run apart from the step
        return Interpreter(jaxpr)(*operands)
    return _call.bind(*operands, jaxpr=jaxpr)


class _Callback:
    """Compiles a call when it first runs. It takes and gives NumPy arrays.

    Args:
        executables: Those of the step's other calls, by content. Layers that are alike share one.
    """

    def __init__(self, jaxpr: core.Jaxpr, executables: dict[Hashable, jax.stages.Compiled]) -> None:
        self._jaxpr, self._executables, self._settings = jaxpr, executables, TracingSettings.current()
        # XLA makes a callback's thread round subnormal numbers to 0, and a thread that starts from there inherits that.
        # Python's own arithmetic would then go wrong, so compiling is left to a thread that starts now.
        _compiler.start()

    @functools.cached_property
    def _executable(self) -> jax.stages.Compiled:
        return _compiler.result_of(self._compile)

    def _compile(self) -> jax.stages.Compiled:
        key = ContentKeys().of_jaxpr(self._jaxpr)
        if key not in self._executables:
            # A call inside this one is opened. As a callback, it would wait for the device that it is running on.
            program = Interpreter(self._jaxpr, lambda site: Interpreter.enter if site.name == ON_DEMAND_CALL else None)
            shapes = [shape_and_dtype(var.aval) for var in self._jaxpr.invars]
            with self._settings.applied(), jax.default_device(separate_cpu_device()), jax.no_tracing(False):
                self._executables[key] = jax.jit(lambda *values: program(*values)).lower(*shapes).compile()
        return self._executables[key]

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        # This may be the user's own thread, in the middle of a trace or with one of JAX's debugging modes on.
        with (
            interrupts_put_off(is_in_callback),  # JAX would turn a KeyboardInterrupt into a ValueError
            jax.core.eval_context(),
            self._settings.applied(),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return [_as_words(np.asarray(result)) for result in self._executable(*arrays)]


def _as_words(array: Any) -> Any:
    """A 64-bit array as 32-bit words, since JAX narrows a callback's results in a thread without 64-bit types."""
    return array.reshape(-1).view(np.uint32) if array.dtype.itemsize > 4 else array


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    return words.view(like.dtype).reshape(like.shape) if like.dtype.itemsize > 4 else words


def _lower(ctx: Any, *args: Any, jaxpr: core.Jaxpr) -> Sequence[Any]:
    if lowering.is_exporting(ctx) or is_accelerator(lowering.platform(ctx)) or lowering.device_count(ctx) > 1:
        return mlir.lower_fun(Interpreter(jaxpr).__call__, multiple_results=True)(ctx, *args)
    types = [jax.eval_shape(_as_words, aval) for aval in ctx.avals_out]
    callback = _Callback(jaxpr, lowering.memory(ctx).setdefault(_Callback, {}))
    words = lowering.emit_pure_callback(ctx, callback, args, types)
    return [x.value for x in lowering.emit(ctx, lambda words: list(map(_from_words, words, ctx.avals_out)), words)]


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, jaxpr: core.Jaxpr) -> Any:
    return _bind(jax.vmap(Interpreter(jaxpr).__call__, tuple(dims)), args), [0] * len(jaxpr.outvars)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: core.Jaxpr) -> tuple[list[Any], list[Any]]:
    results = _call.bind(*primals, jaxpr=jaxpr)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


_call = core.Primitive(ON_DEMAND_CALL)
_call.multiple_results = True
_call.def_impl(lambda *args, jaxpr: Interpreter(jaxpr)(*args))
_call.def_abstract_eval(lambda *avals, jaxpr: [var.aval for var in jaxpr.outvars])
leave_body_to_lowering(_call)
mlir.register_lowering(_call, _lower, cacheable=False)
ad.primitive_jvps[_call] = _jvp
batching.primitive_batchers[_call] = _batch
