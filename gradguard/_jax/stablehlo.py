"""Finding operations in the StableHLO that JAX has emitted so far, such as those that have made a value.

A lowering rule is given only its operands. To look further back, this reads the module that JAX is building, and relies
on how JAX lowers: a nested `jit` becomes a `func.call` of a function in the context's symbol table.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir

_PLACEMENT = "annotate_device_placement"
_ONLY_MOVES = frozenset(
    "sdy.sharding_constraint stablehlo.concatenate stablehlo.reshape stablehlo.slice stablehlo.transpose".split()
)


def _only_widens(op: Any) -> bool:
    """Whether an operation converts to a wider float, as the gradient of a 16-bit product is converted."""
    if op.name != "stablehlo.convert":
        return False
    old, new = (ir.ShapedType(value.type).element_type for value in (op.operands[0], op.results[0]))
    return isinstance(old, ir.FloatType) and isinstance(new, ir.FloatType) and old.width < new.width


def producers(ctx: Any, value: Any) -> Iterator[str | None]:
    """The names of the operations that have computed a value, or the terms of which it is the sum.

    It looks through calls, reshapes and the like, which change no number. None stands for an argument of a function,
    which its caller may have computed in any way.
    """
    functions = ctx.module_context.symbol_table
    todo, seen = [value], set()
    while todo:
        if (value := todo.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(value.owner, ir.Block):
            yield None
            continue
        op = value.owner.operation
        if op.name in _ONLY_MOVES or op.name == "stablehlo.add" or _only_widens(op):
            todo += op.operands
        elif op.name == "func.call" and (callee := ir.FlatSymbolRefAttr(op.attributes["callee"]).value) in functions:
            (body,) = functions[callee].regions[0].blocks
            todo.append(last_operation(body).operands[ir.OpResult(value).result_number])
        else:
            yield op.name


def last_operation(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def returning(block: Any) -> Any:
    """The operation that takes a block's results: its return, or the call that says in which memory the only one is."""
    op = last_operation(block)
    if len(op.operands) == 1 and isinstance(op.operands[0].owner, ir.Operation | ir.OpView):
        maker = op.operands[0].owner.operation
        is_call = maker.name == "stablehlo.custom_call"
        if is_call and ir.StringAttr(maker.attributes["call_target_name"]).value == _PLACEMENT:
            return maker
    return op


def loops(module: Any) -> list[Any]:
    """The `while` operations in all functions of a module, at any depth."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.while":
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.walk(visit)
    return found
