"""Edits in plain JAX that keep an operand away from the values at which an operation fails.

    jnp.sqrt(jnp.where(is_open, level, 1))      by a mask that the code already applies to the result
    jnp.sqrt(off_zero(squares, 1e-14))          by a negligible offset where it is exactly 0

Both also work on the arguments of a function that the operation is in, which may be a library's.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from ..._jaxpr.sites import Site
from ..._ops import stable_functions
from ..._ops.forms import SYNONYMS
from ..._report.evidence.proof import ChangeKind, CodeChange
from .rewrites import Candidate, Expression
from .source.elementwise import is_elementwise
from .source.file import UNKNOWN, SourceFile
from .source.masks import Mask, masks_over
from .source.patterns import PatternMatcher, jax_name, receiver
from .source.templates import add_function, written
from .source.writing import EditWriter

MAX_CALLERS = 3  # functions, from the innermost, in which a mask is looked for
MAX_MASKS = 2  # in each of them
MAX_OPERANDS = 3  # of one call, that are tried one at a time

# A masked operand becomes 1, unless that is no ordinary point of the primitive.
_HARMLESS = dict.fromkeys(["acos", "asin", "atanh", "erf_inv", "exp", "expm1", "sinh", "cosh"], "0") | {"acosh": "2"}


def masked_operands(calls: Sequence[Expression], site: Site, by_factors: bool) -> Iterator[Candidate]:
    """Guard the operands of a failing operation, or of a call around it, by a mask over its result.

    Args:
        by_factors: Use the masks that the result is multiplied by, instead of those of a `where`.
    """
    for depth, (file, node) in enumerate(calls[:MAX_CALLERS]):
        if not (is_elementwise(file, node) or _is_norm(file, node)):
            continue  # at another rank, the mask might not line up with the operand
        masks = [mask for mask in masks_over(file, node) if mask.is_factor == by_factors]
        values = [_HARMLESS.get(site.name, "1")]
        if depth > 0 or not (_is_primitive(file, node, site) or _is_norm(file, node)):
            values.insert(0, "0.5")  # that is inside the domain of more functions, such as `logit`
        for mask in masks[:MAX_MASKS]:
            for operands in _operand_groups(file, node):
                for value in values:
                    yield _masked(file, node, operands, mask, value)


def _masked(file: SourceFile, node: Any, operands: Sequence[ast.AST], mask: Mask, value: str) -> Candidate:
    writer, condition = EditWriter(file), mask.text
    if _reduces_last_axis(file, node):
        condition = f"{writer.name('jnp.expand_dims', node)}({condition}, -1)"
    for operand in operands:
        opening = f"{writer.name('jnp.where', node)}({condition}, "
        writer.splice(
            operand, [opening, operand, f", {value})"] if mask.keeps_true else [f"{opening}{value}, ", operand, ")"]
        )
    return Candidate(CodeChange(ChangeKind.MASK, "a mask", mask.text), list(dict.fromkeys(writer.edits)))


def flattened_call(file: SourceFile, node: Any) -> Iterator[Candidate]:
    """For an elementwise function of JAX's that has no guard of its own, such as `cbrt`, or is outside its domain."""
    match node:
        case ast.Call(func=function, args=[operand], keywords=[]) if jax_name(file, function):
            edits = written(file, node, "flat_where_steep(f, x)", {"f": function, "x": operand})
            if edits and is_elementwise(file, node):
                yield Candidate(CodeChange(ChangeKind.GUARD, "a guard"), edits)


def offset_operands(file: SourceFile, node: Any, site: Site) -> Iterator[Candidate]:
    """Move an operand off 0. Unlike a slope of 0, that keeps the true slope of a function like `cos(sqrt(x))`."""
    change = CodeChange(ChangeKind.OFFSET, "an offset")
    if site.name == "log" and _is_primitive(file, node, site):
        return  # that would make a logarithm of 0 finite for every caller
    if _is_norm(file, node):
        if PatternMatcher(file, node).fit("norm(x, *options)"):  # so it has no `ord`, and is Euclidean
            writer = EditWriter(file)
            writer.splice(node.func, [add_function(writer, stable_functions.norm_off_zero, node)])
            yield Candidate(change, writer.edits)
        return
    # A third derivative of the root of 1e-14 just fits float32. Inside a function the offset may be squared first.
    offset = "1e-14" if _is_primitive(file, node, site) else "1e-7"
    for operands in _operand_groups(file, node):
        if len(operands) == 1:
            writer = EditWriter(file)
            writer.splice(
                operands[0], [f"{add_function(writer, stable_functions.off_zero, node)}(", operands[0], f", {offset})"]
            )
            yield Candidate(change, writer.edits)


def _is_primitive(file: SourceFile, node: Any, site: Site) -> bool:
    """Whether an expression is just the failing primitive, and not a function that holds it."""
    if not isinstance(node, ast.Call):
        return True
    name = jax_name(file, node.func) or ""
    return SYNONYMS.get(name, name) == SYNONYMS.get(site.name, site.name)


def _is_norm(file: SourceFile, node: Any) -> bool:
    return isinstance(node, ast.Call) and jax_name(file, node.func) == "norm"


def _operand_groups(file: SourceFile, node: Any) -> list[list[ast.AST]]:
    """The operands to guard: each one that isn't a constant by itself, the likeliest first, and then all together."""
    match node:
        case ast.BinOp():
            operands = [node.left, node.right] if isinstance(node.op, ast.Pow) else [node.right, node.left]
        case ast.AugAssign():
            operands = [node.value]
        case ast.Call():
            operands = [*filter(None, [receiver(file, node)]), *node.args]
        case _:
            return []
    arrays: list[ast.AST] = [operand for operand in operands if _may_be_an_array(file, operand)]
    return [[operand] for operand in arrays[:MAX_OPERANDS]] + [arrays] * (len(arrays) > 1)


def _may_be_an_array(file: SourceFile, operand: ast.AST) -> bool:
    if isinstance(operand, ast.UnaryOp):
        return _may_be_an_array(file, operand.operand)
    if isinstance(operand, ast.Constant | ast.Starred | ast.Lambda | ast.Dict | ast.Tuple | ast.List):
        return False
    value = file.value_of(operand)
    return value is UNKNOWN or hasattr(value, "shape")


def _reduces_last_axis(file: SourceFile, node: Any) -> bool:
    """Whether a call is like `norm(x, axis=-1)`. A mask over its result then lacks an axis of its operand."""
    options = {keyword.arg: ast.unparse(keyword.value) for keyword in getattr(node, "keywords", ())}
    return options.get("axis") == "-1" and options.get("keepdims") != "True"
