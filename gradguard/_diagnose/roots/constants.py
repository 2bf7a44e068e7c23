"""Constants that the user wrote: a mask's -1e4, which is meant to underflow, and an epsilon, which is not."""

import ast
from collections.abc import Sequence

import numpy as np

from ..._jaxpr.graph import Node
from ..._jaxpr.sites import MOVES
from ..._source.syntax import parse_expression
from .single_entries import SingleEntry, operands_of

MASK_SIZE = 1e8  # no score is this large, so it is a mask even if it was passed in
_MAX_OPERATIONS = 12  # between a mask's constant and the `exp` of a softmax
_KEEP_A_MASK_LARGE = MOVES | set("add div max min mul neg select_n sub".split())


def is_mask(entry: SingleEntry) -> bool:
    """Whether a number owes its size to a large constant, as in `where(mask, scores, -1e4)`."""
    size = abs(entry.value)
    if size >= MASK_SIZE:
        return True
    for _ in range(_MAX_OPERATIONS):
        node = entry.maker
        if node is None or node.name not in _KEEP_A_MASK_LARGE or not (operands := operands_of(entry, node)):
            break
        entry = max(operands, key=lambda operand: abs(operand.value))
    return entry.slot in entry.scope.graph.constants and size / 2 < abs(entry.value) < 2 * size


def vanished_constant(node: Node, operands: Sequence[SingleEntry]) -> float | None:
    """A constant in an operation's source that is 0 in its dtype, such as the `1e-8` of `variance + 1e-8` in float16.

    JAX rounds it as it traces, so the jaxpr has just a 0. Only the source still has the number.
    """
    zeros = [entry for entry in operands if entry.value == 0 and entry.slot in entry.scope.graph.constants]
    frame = node.site.frames[0] if node.site.frames else None
    if not zeros or frame is None or frame.span is None:
        return None
    try:
        expression = parse_expression(frame.source[slice(*frame.span)]).body
    except SyntaxError:
        return None
    for part in ast.iter_child_nodes(expression):
        written = part.value if isinstance(part, ast.keyword) else part
        number = written.value if isinstance(written, ast.Constant) else None
        if isinstance(number, float) and number != 0 and np.asarray(number, zeros[0].dtype) == 0:
            return number
    return None
