"""Finding the masks that a function applies to the result of an expression, so that they can guard its operands too.

    flow = jnp.sqrt(level)
    return jnp.where(is_open, 2 * flow, 0)      # `is_open` is a mask over `jnp.sqrt(level)`

A trial runs the function with one set of shapes and Python options, and other callers have others. So a mask counts
only if the source shows that it is always applied, that it can be evaluated before the expression, and that the result
gets to it through elementwise operations alone.
"""

import ast
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .elementwise import called_definition, is_elementwise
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
    value: ast.AST
    is_factor: bool = False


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
            if condition and _Spread(file, scope, node, masking).stays_in_its_entries():
                masks.append(Mask(ast.unparse(condition), masking.keeps_true, masking.is_factor))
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
                yield _Masking(factor, True, value, is_factor=True)
    if not isinstance(node, ast.Call):
        return
    yield from _maskings_by_helper(file, node)
    name = jax_name(file, node.func)
    if name in ("where", "select") and len(node.args) == 3:
        yield _Masking(node.args[0], True, node.args[1])
        yield _Masking(node.args[0], False, node.args[2])
    operand = node.args[0] if name and node.args else node.func  # for a method, that holds the array
    for keyword in node.keywords:
        if keyword.arg == "where" and (name or receiver(file, node)):
            yield _Masking(keyword.value, True, operand)


def _maskings_by_helper(file: SourceFile, call: ast.Call) -> Iterator[_Masking]:
    """For a call like `masked_mean(x, mask)`, of a function that does nothing with `x` but mask it."""
    definition = called_definition(file, call)
    if definition is None or any(isinstance(each, ast.Starred) for each in call.args):
        return
    passed: dict[Any, ast.expr] = dict(zip((each.arg for each in definition.args.args), call.args))
    passed |= {keyword.arg: keyword.value for keyword in call.keywords}
    for node in _own_nodes(definition):
        if isinstance(node, ast.Call) and called_definition(file, node):
            continue  # one level is enough, and the function may call itself
        for masking in _maskings(file, node):
            condition, value = (getattr(each, "id", "") for each in (masking.condition, masking.value))
            uses = [each for each in ast.walk(definition) if isinstance(each, ast.Name) and each.id == value]
            if {condition, value} <= passed.keys() and len(uses) == len(bindings(definition, condition)) == 1:
                yield masking._replace(condition=passed[condition], value=passed[value])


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
        self._file, self._source, self._stopped_by = file, source, stopped_by
        self._reads: set[ast.Name] = set()  # of variables that hold something computed from it
        holding: set[str] = set()
        statements = [node for node in _own_nodes(scope) if isinstance(node, ast.stmt)]
        loops = [outer for outer in file.around(source) if isinstance(outer, ast.For | ast.While)]
        again = [node for loop in loops[-1:] for node in _own_nodes(loop) if isinstance(node, ast.stmt)]
        last = statements.index(again[-1]) + 1 if again and again[-1] in statements else 0
        for statement in [*statements[:last], *again, *statements[last:]]:
            names = [node for node in _without_blocks(statement) if isinstance(node, ast.Name)]
            self._reads.update(name for name in names if name.id in holding and _is_read(file, name))
            assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            if not hasattr(statement, "body") and self.reaches(statement):
                holding |= assigned
            elif _always_follows(file, source, statement):
                holding -= assigned

    def reaches(self, node: ast.AST) -> bool:
        if node is self._source or node in self._reads:
            return True
        return any(self.reaches(child) for child in ast.iter_child_nodes(node) if not self._ends_in(node, child))

    def _ends_in(self, node: ast.AST, operand: ast.AST) -> bool:
        """Whether the masked entries of an operand have no part in the result of an expression."""
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Attribute) and node.attr in _STATIC_ATTRIBUTES):
            return True
        if (mask := self._stopped_by) is None:
            return False
        condition = ast.dump(mask.condition)
        for other in _maskings(self._file, node):
            if (other.value, other.keeps_true, ast.dump(other.condition)) == (operand, mask.keeps_true, condition):
                return True
        # A function that gets the mask too is taken to apply it. The trial shows whether it does.
        if isinstance(node, ast.Call) and called_definition(self._file, node):
            return any(ast.dump(each) == condition for each in [*node.args, *(each.value for each in node.keywords)])
        return False

    def stays_in_its_entries(self) -> bool:
        """Whether it only goes through elementwise operations and local variables, until it is masked."""
        return all(map(self._is_masked_or_assigned, [self._source, *self._reads]))

    def _is_masked_or_assigned(self, start: ast.AST) -> bool:
        if isinstance(start, ast.AugAssign):
            return isinstance(start.target, ast.Name)
        for operand, node in itertools.pairwise([start, *self._file.around(start)]):
            if self._ends_in(node, operand):
                return True
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                is_local = all(
                    isinstance(each, ast.Name) for target in targets for each in getattr(target, "elts", [target])
                )
                return is_local and (not isinstance(node, ast.AugAssign) or is_elementwise(self._file, node))
            outer = self._file.parents[node]
            is_part_of_outer = isinstance(node, ast.keyword) or getattr(outer, "func", None) is node
            is_unpacked = isinstance(node, ast.Tuple) and isinstance(outer, ast.Assign)
            if not (is_part_of_outer or is_unpacked or is_elementwise(self._file, node)):
                break
        return False


def _is_read(file: SourceFile, name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load) or isinstance(file.parents[name], ast.AugAssign)


def _without_blocks(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, but for the statements inside it. Those of a function that it defines do count."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return ast.walk(statement)
    parts = (child for child in ast.iter_child_nodes(statement) if not isinstance(child, ast.stmt))
    return (node for part in parts for node in ast.walk(part))
