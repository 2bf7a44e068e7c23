"""The one conditional that holds all of a step's calls to the host.

A conditional around a Python callback can't be part of a CUDA graph. The host must read its predicate, and so waits
for the device, in every step. Several tripwires would mean several waits, so they share one conditional:

    if due_1 or due_2:          # a healthy step waits here, and nowhere else
        if due_1: call_1()
        if due_2: call_2()

JAX lowers one equation at a time, and doesn't say which is the last tripwire. So each moves the shared conditional
down to where it stands, and adds its own to it. A StableHLO branch can use any value that was made before it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ..._jax import lowering
from ..._jax.lowering import Lowered
from ..._jax.stablehlo import last_operation
from ..alarm import PendingCall
from . import single_result


@dataclass
class _Conditional:
    """A `stablehlo.case` with two branches. The second is taken if `index` is 1, and each returns its own number.

    Attributes:
        is_shared: Whether it is the outer conditional, which holds those of several tripwires.
    """

    op: Any
    index: Any
    is_shared: bool = False

    @classmethod
    def on(cls, index: Any, body: Callable[[], object] = lambda: None) -> "_Conditional":
        """Emit one. `body` emits the operations of its second branch."""
        op = stablehlo.CaseOp([index.type], index=index, num_branches=2)
        for number, region in enumerate(op.regions):
            with ir.InsertionPoint(region.blocks.append()):
                result = mlir.ir_constant(np.int32(number))
                if number == 1:
                    body()  # before the block is closed, since older JAX can only add to the end of one
                stablehlo.return_([result])
        return cls(op, index)

    @property
    def done(self) -> Lowered:
        """The number of the branch that was taken, which is ready once that has run."""
        return Lowered(self.op.results[0], jax.core.ShapedArray((), np.int32))

    @property
    def taken(self) -> Any:
        """The block that runs when the call is due."""
        return self.op.regions[1].blocks[0]

    def take_in(self, other: "_Conditional") -> None:
        """Move another conditional to the end of the branch that runs when a call is due."""
        other.op.operation.move_before(last_operation(self.taken))


def emit(ctx: Any, pending: PendingCall, shared: bool) -> Lowered:
    """Emit a conditional that makes a call to the host if it is due. Use it in a lowering rule.

    Args:
        ctx: The rule's context.
        pending: The call, with `Lowered` values for its arrays.
        shared: Put it into one conditional with the earlier calls of the same block.

    Returns:
        A number that is 0 or 1. An operation that uses it runs after the conditional.
    """
    if pending.spec.placement.on_accelerator:
        single_result.protect(ctx)
    index = lowering.emit(ctx, lambda call: call.is_due().astype(jnp.int32), pending)
    pending = lowering.emit(ctx, PendingCall.for_a_branch, pending)
    own = _Conditional.on(index.value, lambda: lowering.emit(ctx, PendingCall.call_host, pending))
    if not shared:
        return own.done

    conditionals, key = lowering.memory(ctx), (__name__, ir.InsertionPoint.current.block)
    if (earlier := conditionals.get(key)) is None:
        conditionals[key] = own
        return own.done
    # The earlier conditional is about to move down, past the operations that use its result. Its index is the same
    # number, and stays where it is.
    earlier.done.value.replace_all_uses_with(earlier.index)
    either = stablehlo.OrOp(earlier.index, own.index)
    if earlier.is_shared:
        outer = earlier
        outer.op.operation.move_after(either.operation)
        outer.op.operands[0] = outer.index = either.result
    else:
        outer = conditionals[key] = _Conditional.on(either.result)
        outer.is_shared = True
        outer.take_in(earlier)
    outer.take_in(own)
    return outer.done
