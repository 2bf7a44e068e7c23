"""A call from a compiled program to Python, which gets its operands as NumPy arrays.

`jax.debug.callback` puts them on a CPU device first. That fails under `JAX_PLATFORMS=cuda`, narrows 64-bit values,
and makes reading them a JAX operation, which can deadlock inside a callback.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from .._jax import lowering

_EFFECT = jax.debug.DebugEffect()  # it has no order, and JAX allows it in all control flow

_callback = core.Primitive("gradguard-callback")
_callback.multiple_results = True
_callback.def_effectful_abstract_eval(lambda *avals, **params: ([], {_EFFECT}))


def _lower(ctx: Any, *args: Any, function: Callable[..., Any], partitioned: bool) -> list[Any]:
    lowering.emit_callback(ctx, function, args, partitioned)
    return []


mlir.register_lowering(_callback, _lower, cacheable=False)


def call_host(function: Callable[[Any], None], operands: Any, platform: str, partitioned: bool = False) -> None:
    """Trace a call of a Python function on a pytree of arrays.

    Args:
        function: Is called by each device, and must copy the arrays that it keeps. Unless the call is `partitioned`,
            the program must have only one device, or be inside a `shard_map` over all axes.
        operands: A pytree of arrays.
        platform: What the program is lowered for.
        partitioned: Let each device pass its own shards, however XLA has laid them out. A TPU can't.
    """
    if platform == "tpu":  # there a callback is lowered to sends, which need shardings that only JAX can set
        jax.debug.callback(lambda operands: function(jax.tree.map(np.asarray, operands)), operands)
        return
    leaves, tree = jax.tree.flatten(operands)

    def flat_function(*arrays: Any) -> tuple[()]:
        function(tree.unflatten(arrays))
        return ()

    _callback.bind(*leaves, function=flat_function, partitioned=partitioned)
