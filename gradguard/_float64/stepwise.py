"""Running the verifier's 64-bit code: compiled whole or, for a large model, with Python taking each step.

Compiled whole, a verifier works under `jit` and `vmap`. But XLA lifts all that it can out of a loop and keeps it, which
for a large model is many 64-bit copies of the weights. So on concrete arrays, a large problem runs under
`jax.disable_jit`. Its loops are then Python's, and only the functions that are marked `always_jit` are compiled.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from .._delivery.deadline import check_deadline
from .._jax.arrays import is_traced
from .._jax.config import enable_x64
from .._jax.tracing import is_staging
from .._jaxpr.devices import current_platform
from .._process.memory import release_freed_memory
from .primitive import with_x64

MAX_COMPILED_INPUTS = 1 << 22  # entries; compiled whole, each takes about 70 bytes
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}  # on a CPU, this compiles twice as fast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def always_jit(fun: _Function) -> _Function:
    """`jax.jit`, even under `jax.disable_jit`. Pass large arrays as arguments, or they are compiled in."""
    jitted = jax.jit(fun)

    @functools.wraps(fun)
    def call(*args: Any) -> Any:
        check_deadline()
        with jax.disable_jit(False):
            return jax.block_until_ready(jitted(*args)) if _is_concrete(args) else jitted(*args)

    return cast(_Function, call)


def _is_concrete(values: Any) -> bool:
    return not is_staging() and not is_traced(jax.tree.leaves(values))


def is_stepwise(inputs: int, arguments: Any) -> bool:
    """Whether Python takes the steps, for a problem with this many differentiated entries."""
    return inputs > MAX_COMPILED_INPUTS and _is_concrete(arguments)


def run_in_64_bits(fun: Callable[..., Any], shapes: Any, arguments: list[Any], inputs: int, is_quick: bool) -> Any:
    """Call `fun` with 64-bit types switched on, and cast its result to `shapes`, a pytree of `jax.ShapeDtypeStruct`.

    Args:
        inputs: The number of differentiated entries, which decides whether it is compiled whole.
        is_quick: It runs in less time than optimizing its machine code would take.
    """
    if not is_stepwise(inputs, arguments):
        is_run_once = _is_concrete(arguments) and current_platform() == "cpu"
        options = _UNOPTIMIZED if is_quick and is_run_once else None
        return with_x64(fun, shapes, options)(*arguments)
    with enable_x64(True), jax.disable_jit():
        result = jax.tree.map(lambda x, shape: jnp.asarray(x).astype(shape.dtype), fun(*arguments), shapes)
    release_freed_memory()
    return result
