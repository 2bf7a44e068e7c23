"""Finding the masks that a function applies to the result of an expression, so that they can guard its operands too.

    flow = jnp.sqrt(level)
    return jnp.where(is_open, 2 * flow, 0)      # `is_open` is a mask over `jnp.sqrt(level)`

A mask counts only if it is applied whichever Python branches are taken, if it can be evaluated before the expression,
and if the function doesn't also hand out the unmasked result. A trial can't test those. It tests all the rest.
"""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .file import SourceFile, bindings, block_of
from .patterns import assigned_value, is_pure, jax_name, receiver

_MAY_NOT_RUN = ast.IfExp | ast.BoolOp | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_STATIC_ATTRIBUTES = ("shape", "ndim", "size", "dtype")


class Mask(NamedTuple):
    """A condition as source text, and whether the result is kept where it is true or where it is false.

    Attributes:
        is_factor: It is no condition, but a factor of the result that may be 0.
    """

    text: str
    keeps_true: bool
    is_factor: bool


class _Masking(NamedTuple):
    """An expression that lets `value` through only where `condition` is as `keeps_true` says."""

    condition: ast.expr
    keeps_true: bool
    value: ast.expr


def masks_over(file: SourceFile, node: Any) -> list[Mask]:
    """The masks over an expression or an augmented assignment, in the order in which its function applies them."""
    scope = file.function_around(node)
    if scope is None:
        return []
    everything, masks = _Spread(file, scope, node, None), []
    for later in sorted(_own_nodes(scope), key=lambda each: (file.end(each), -each.col_offset)):
        for masking in _maskings(file, later) if later is not node else ():
            if not everything.reaches(masking.value) or not _always_follows(file, node, later):
                continue
            condition = _as_evaluated_at(file, masking.condition, node, later)
            if condition and not _Spread(file, scope, node, masking).escapes():
                masks.append(Mask(ast.unparse(condition), masking.keeps_true, isinstance(later, ast.BinOp)))
    return list(dict.fromkeys(masks))


def _own_nodes(scope: ast.AST) -> Iterator[Any]:
    """The statements and expressions of a function, without those of the functions that it defines."""
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.stmt | ast.expr):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from _own_nodes(child)


def _maskings(file: SourceFile, node: ast.AST) -> Iterator[_Masking]:
    """The ways in which one expression may be masking another: `where(m, x, y)`, `sum(x, where=m)` or `m * x`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for factor, value in [(node.left, node.right), (node.right, node.left)]:
            if _may_be_a_mask(file, factor):
                yield _Masking(factor, True, value)
    if not isinstance(node, ast.Call):
        return
    name = jax_name(file, node.func)
    if name in ("where", "select") and len(node.args) == 3:
        yield _Masking(node.args[0], True, node.args[1])
        yield _Masking(node.args[0], False, node.args[2])
    operand = node.args[0] if name and node.args else node.func  # for a method, that holds the array
    for keyword in node.keywords:
        if keyword.arg == "where" and (name or receiver(file, node)):
            yield _Masking(keyword.value, True, operand)


def _may_be_a_mask(file: SourceFile, factor: ast.AST) -> bool:
    """Whether a factor is written as masks are: `valid`, `batch["mask"][:, None]`, `(x > 0)` or `(1 - done)`."""
    match factor:
        case ast.Compare():
            return True
        case ast.Name():
            return any(bindings(definition, factor.id) for definition in file.definitions_around(factor))
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.UnaryOp(op=ast.Invert(), operand=inner):
            return _may_be_a_mask(file, inner)
        case ast.BinOp(left=ast.Constant(value=1), op=ast.Sub(), right=inner):
            return _may_be_a_mask(file, inner)
        case ast.Call(func=ast.Attribute(attr="astype", value=inner)):
            return _may_be_a_mask(file, inner)
    return False


def _always_follows(file: SourceFile, first: ast.AST, later: ast.AST) -> bool:
    """Whether `later` is evaluated whenever `first` has been, short of an early return."""
    around_first = [first, *file.around(first)]
    apart = itertools.takewhile(lambda outer: outer not in around_first, file.around(later))
    if any(isinstance(outer, _MAY_NOT_RUN) for outer in apart):
        return False
    statement = file.statement_of(later)
    return any(outer in block_of(file.parents[statement], statement) for outer in around_first)


def _as_evaluated_at(file: SourceFile, condition: ast.expr, node: ast.AST, use: ast.AST) -> ast.expr | None:
    """An expression that gives, before `node`, what `condition` gives at its `use`. None if there is none.

    A variable that is assigned between the two is replaced by its value.
    """
    if not is_pure(file, condition) or node in set(ast.walk(condition)):
        return None
    # If only `node` is in a loop, all of that loop runs between its first evaluation and the use.
    loops = [outer for outer in file.around(node) if isinstance(outer, ast.For | ast.While)]
    first = [file.statement_of(node), *(loop for loop in loops if loop not in set(file.around(use)))][-1]
    since, until, scope = file.start(first), file.start(file.statement_of(use)), file.function_around(node)
    replacements: dict[int, Any] = {}
    for name in (each for each in ast.walk(condition) if isinstance(each, ast.Name)):
        if any(since <= file.start(binder) < until for binder in bindings(scope or file.tree, name.id)):
            value = assigned_value(file, name, use)
            replacements[id(name)] = value and _as_evaluated_at(file, value, node, use)
            if replacements[id(name)] is None:
                return None
    return copy.deepcopy(condition, replacements)  # its memo maps each of those names to what takes its place


class _Spread:
    """Follows the result of an expression through the later statements of its function.

    Args:
        stopped_by: It is not followed through expressions that mask it as this one does.
    """

    def __init__(self, file: SourceFile, scope: Any, source: ast.AST, stopped_by: _Masking | None) -> None:
        self._file, self._scope, self._source, self._stopped_by = file, scope, source, stopped_by
        self._reads: set[ast.Name] = set()  # of variables that hold something computed from it
        holding: set[str] = set()
        statements = [node for node in _own_nodes(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
        for statement in statements:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            self._reads.update(name for name in names if name.id in holding)
            assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            if self.reaches(statement):
                holding |= assigned
            elif _always_follows(file, source, statement):
                holding -= assigned

    def reaches(self, node: ast.AST) -> bool:
        if node is self._source:
            return True
        match node:
            case ast.Name():
                is_updated = isinstance(self._file.parents[node], ast.AugAssign)
                return node in self._reads and (is_updated or isinstance(node.ctx, ast.Load))
            case ast.Compare():
                return False
            case ast.Attribute() if node.attr in _STATIC_ATTRIBUTES:
                return False
            case ast.Call() if self._stopped_by and not (jax_name(self._file, node.func) or receiver(self._file, node)):
                return False  # another function may apply the mask. If it doesn't, the trial shows that
        masked = [each.value for each in _maskings(self._file, node) if self._is_the_mask(each)]
        return any(self.reaches(child) for child in ast.iter_child_nodes(node) if child not in masked)

    def _is_the_mask(self, masking: _Masking) -> bool:
        mask = self._stopped_by
        if mask is None or mask.keeps_true != masking.keeps_true:
            return False
        return ast.dump(mask.condition) == ast.dump(masking.condition)

    def escapes(self) -> bool:
        """Whether the function returns it, or stores it in an object."""
        if isinstance(self._scope, ast.Lambda):
            return self.reaches(self._scope.body)
        for node in _own_nodes(self._scope):
            is_stored = any(isinstance(each, ast.Attribute | ast.Subscript) for each in getattr(node, "targets", ()))
            if (is_stored or isinstance(node, ast.Return | ast.Yield)) and self.reaches(node):
                return True
        return False
