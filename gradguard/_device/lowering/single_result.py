"""Keeping XLA's GPU compiler from aborting on a checked program that returns a single array.

XLA makes that array the root of its computation, without a tuple around it. Only a side effect can give a root further
users, as a check does when it tests the array. The pass `multi_output_fusion` then fuses the array with that test,
fails an assertion, and ends the process. So the array is returned through a barrier, which has no other user. Nothing
is computed after the barrier, so it changes no rounding.

A `while_loop`'s test has such a root too, and so has its body if it carries a single array.
"""

from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ..._jax.patches.lowering_rules import when_lowered
from ..._jax.stablehlo import loops, returning

_MAY_HOLD_A_CHECK = ("func.call", "stablehlo.case", "stablehlo.while")


def protect(ctx: Any) -> None:
    """Put in the barriers once the program has been lowered. Use it in a lowering rule that emits a side effect."""
    when_lowered(ctx, _add_barriers)


def _add_barriers(main: Any) -> None:
    blocks = [main.entry_block]
    for loop in loops(main.operation.parent):
        test, body = (region.blocks[0] for region in loop.regions)
        blocks.append(body)
        # Only a test that can hold a check gets a barrier, which would hide a `scan`'s length from XLA.
        if any(op.operation.name in _MAY_HOLD_A_CHECK for op in test.operations):
            blocks.append(test)
    for block in blocks:
        op = returning(block)
        if len(op.operands) == 1:
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = stablehlo.OptimizationBarrierOp([op.operands[0]]).results[0]
