"""Keeping XLA's GPU compiler from aborting on a checked program that returns a single array.

XLA makes that array the root of its computation, without a tuple around it. Only a side effect can give a root further
users, as a check does when it tests the array. The pass `multi_output_fusion` then fuses the array with that test,
fails an assertion, and ends the process. So the array is returned through a barrier, which has no other user. Nothing
is computed after the barrier, so it changes no rounding.

The body of a `while_loop` that carries a single array has such a root too.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ..._jax.patches.lowering_rules import when_lowered
from ..._jax.stablehlo import loop_bodies, returning


def protect(ctx: Any) -> None:
    """Put in the barriers once the program has been lowered. Use it in a lowering rule that emits a side effect."""
    when_lowered(ctx, _add_barriers)


def _add_barriers(main: Any) -> None:
    for block in [main.entry_block, *loop_bodies(main.operation.parent)]:
        op = returning(block)
        if len(op.operands) == 1:
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = stablehlo.OptimizationBarrierOp([op.operands[0]]).results[0]
