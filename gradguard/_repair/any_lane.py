"""A flag that all elements of a `vmap`'s batch share.

`vmap` turns a `cond` on a batched flag into a `select`, which runs both branches. On a shared flag it stays a `cond`.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir


def in_any_lane(flag: Any) -> Any:
    """Whether a scalar flag is set for some element of the batches of all enclosing `vmap`s."""
    return _any_lane.bind(flag)


def _batch(args: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, None]:
    return in_any_lane(jnp.any(args[0])), None


_any_lane = core.Primitive("any_lane")
_any_lane.def_impl(lambda flag: flag)
_any_lane.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_any_lane, lambda ctx, flag: [flag])
batching.primitive_batchers[_any_lane] = _batch
