"""An update that comes after the check, so that donated parameters aren't copied for it.

A tripwire's conditional reads the old parameters, and the optimizer overwrites them. Nothing tells XLA which comes
first, so it copies every parameter in every step. Passing the gradients through one barrier with the conditional's
result settles that. A GPU then also has the update to work on while Python prepares the next step.

A barrier also stops XLA from merging the arithmetic on its two sides, as in `(2 * x) * 0.1`, which can change a last
bit. So only those values pass through it that come from an operation which is never merged with the next.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir import ir

from ..._jax import lowering
from ..._jax.lowering import Lowered
from ..._jax.versions import KEEPS_BARRIERS
from ..._jaxpr.flat import substituted

_NEVER_MERGED = frozenset(
    """stablehlo.all_reduce stablehlo.case stablehlo.convolution stablehlo.custom_call stablehlo.dot_general
    stablehlo.optimization_barrier stablehlo.reduce stablehlo.reduce_scatter stablehlo.scatter
    stablehlo.while""".split()
)
_ONLY_MOVES = frozenset(
    "sdy.sharding_constraint stablehlo.concatenate stablehlo.reshape stablehlo.slice stablehlo.transpose".split()
)


def _only_widens(op: Any) -> bool:
    """Whether an operation converts to a wider float, as the gradient of a 16-bit product is converted."""
    if op.name != "stablehlo.convert":
        return False
    old, new = (ir.ShapedType(value.type).element_type for value in (op.operands[0], op.results[0]))
    return isinstance(old, ir.FloatType) and isinstance(new, ir.FloatType) and old.width < new.width


def _is_never_merged(value: Any, ctx: Any) -> bool:
    """Whether a value comes from such an operation, or is a sum of those, as a shared parameter's gradient is."""
    functions = ctx.module_context.symbol_table
    todo, seen = [value], set()
    while todo:
        if (value := todo.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(value.owner, ir.Block):  # an argument, which the caller may have made in any way
            return False
        op = value.owner.operation
        if op.name in _ONLY_MOVES or op.name == "stablehlo.add" or _only_widens(op):
            todo += op.operands
        elif op.name == "func.call" and (callee := ir.FlatSymbolRefAttr(op.attributes["callee"]).value) in functions:
            (body,) = functions[callee].regions[0].blocks
            returned = body.operations[len(body.operations) - 1].operands
            todo.append(returned[ir.OpResult(value).result_number])
        elif op.name not in _NEVER_MERGED:
            return False
    return True


def _may_wait(x: Lowered, ctx: Any) -> bool:
    dtype = x.aval.dtype
    if not x.aval.size or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
        return False
    return not jnp.issubdtype(dtype, jnp.inexact) or _is_never_merged(x.value, ctx)  # integers aren't rounded


def _kept(x: jax.Array, done: jax.Array) -> jax.Array:
    """`x`, in a way that needs `done`. XLA takes out of a barrier what isn't used after it."""
    # Zeros would be shared with those that a loop starts from, and take memory. The barrier keeps the select out of the
    # user's kernels, where it could change which product of a sum is rounded.
    other = -x if jnp.issubdtype(x.dtype, jnp.inexact) else ~x
    return lax.optimization_barrier(jnp.where(done >= 0, x, other))


def after(ctx: Any, done: Lowered, values: Sequence[Lowered]) -> list[Lowered]:
    """The values, made to wait for a conditional where that is harmless. `done` is the number of its branch."""
    waiting = [i for i, x in enumerate(values) if _may_wait(x, ctx)]
    if not waiting or not KEEPS_BARRIERS:
        return list(values)
    # A step may drop a loss or a flag, so the smallest of the arrays keeps `done` in the program too.
    scalars = [i for i in waiting if values[i].aval.size == 1]
    arrays = sorted(set(waiting).difference(scalars), key=lambda i: values[i].aval.size)
    anchors = {*scalars, *arrays[:1]}

    def in_order(done: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        done, arrays = lax.optimization_barrier((done, arrays))
        return [_kept(x, done) if i in anchors else x for i, x in zip(waiting, arrays)]

    return substituted(values, waiting, lowering.emit(ctx, in_order, done, [values[i] for i in waiting]))
