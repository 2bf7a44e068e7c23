"""Making the optimizer's update run after the check, so that XLA doesn't copy donated parameters.

A tripwire's conditional reads the old parameters, and the optimizer overwrites them. Nothing tells XLA which comes
first, so it copies every parameter in every step. Passing the gradients through one barrier with the conditional's
result settles the order. A GPU then also has the update to work on while Python prepares the next step.

A barrier also stops XLA from merging the arithmetic on its two sides, as in `(2 * x) * 0.1`, which can change a last
bit. So a float passes through it only if it comes from an operation that XLA never merges with the next.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax import lowering
from ..._jax.lowering import Lowered
from ..._jax.meshes import is_unreduced
from ..._jax.stablehlo import producers
from ..._jax.versions import KEEPS_BARRIERS
from ..._jaxpr.flat import substituted

_NEVER_MERGED = frozenset(
    """stablehlo.all_reduce stablehlo.case stablehlo.convolution stablehlo.custom_call stablehlo.dot_general
    stablehlo.optimization_barrier stablehlo.reduce stablehlo.reduce_scatter stablehlo.scatter
    stablehlo.while""".split()
)


def _may_wait(x: Lowered, ctx: Any) -> bool:
    """Whether a value can go through a barrier without any change in the step's rounding."""
    dtype = x.aval.dtype
    if not x.aval.size or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
        return False
    if not jnp.issubdtype(dtype, jnp.inexact):
        return True  # integers aren't rounded
    return all(name in _NEVER_MERGED for name in producers(ctx, x.value))


def _depending_on(x: jax.Array, done: jax.Array) -> jax.Array:
    """Return `x` in a way that uses `done`. XLA removes from a barrier the operands that aren't used after it."""
    # `other` is never selected. If it were zeros, XLA would share them with those that a loop starts from, and they
    # would take memory. The barrier keeps the select out of the user's kernels, where it could change their rounding.
    other = -x if jnp.issubdtype(x.dtype, jnp.inexact) else ~x
    return lax.optimization_barrier(jnp.where(done >= 0, x, other))


def after(ctx: Any, done: Lowered, values: Sequence[Lowered]) -> list[Lowered]:
    """Return the values, made to wait for `done` from `cold_branch.emit`, as far as that changes no rounding."""
    waiting = [i for i, x in enumerate(values) if _may_wait(x, ctx)]
    if not waiting or not KEEPS_BARRIERS:
        return list(values)
    # Only a few values pay for a select on `done`: the scalars and, since a step may ignore its loss and the flag, the
    # smallest array.
    selectable = [i for i in waiting if not is_unreduced(values[i].aval)]
    scalars = [i for i in selectable if values[i].aval.size == 1]
    arrays = sorted(set(selectable).difference(scalars), key=lambda i: values[i].aval.size)
    dependent = {*scalars, *arrays[:1]}

    def in_order(done: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        done, arrays = lax.optimization_barrier((done, arrays))
        return [_depending_on(x, done) if i in dependent else x for i, x in zip(waiting, arrays)]

    return substituted(values, waiting, lowering.emit(ctx, in_order, done, [values[i] for i in waiting]))
