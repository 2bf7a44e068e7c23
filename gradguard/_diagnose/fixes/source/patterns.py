"""Matching an expression against a pattern, whatever the names in it and however it is spread over statements.

    e = exp(scores)                       # with `from jax.numpy import exp`
    return e / e.sum(-1, keepdims=True)

This fits `exp(x) / sum(exp(x), axis=a, keepdims=True)`, whose letters are *holes* that any expression can fill. A
function is known by what its name stands for. A variable is replaced by its value only if nothing can have changed it,
or the variables that it was made from, since it was assigned.
"""

import ast
import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ...._ops.forms import SYNONYMS
from ...._source.syntax import parse_expression
from .file import UNKNOWN, SourceFile, bindings, block_of

_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power"}
_COMMUTATIVE = ("add", "multiply")
_OPTIONS = ("axis", "keepdims")  # only the first may be given by position
_USUAL_AXIS = {"softmax": -1}  # what a pattern means if it names none; for other functions that is all axes

Holes = Mapping[str, Any]  # a node for each letter, and a list of nodes for `*options`


class PatternFit(NamedTuple):
    """What the letters of a pattern stand for, and the nodes that its operations were found at."""

    holes: Holes
    operations: tuple[ast.AST, ...]


class WrittenOperation(NamedTuple):
    """A call, a method call or an operator in one common form, so that `x * y` equals `jnp.multiply(x, y)`."""

    name: str
    operands: Sequence[ast.AST]
    options: Mapping[str, ast.AST] = {}
    as_written: Sequence[ast.AST] = ()  # the options as arguments, with their keywords


def jax_name(file: SourceFile, node: ast.AST) -> str | None:
    """The name of the function of JAX's that a node stands for, if it does."""
    value = file.value_of(node)
    module = getattr(value, "__module__", None) or ""
    return getattr(value, "__name__", None) if module.partition(".")[0] == "jax" else None


def receiver(file: SourceFile, call: ast.Call) -> ast.AST | None:
    """The array in a call such as `x.std()`."""
    method = call.func
    if not isinstance(method, ast.Attribute) or not hasattr(jax.Array, method.attr):
        return None
    return method.value if file.value_of(method) is UNKNOWN else None


def is_pure(file: SourceFile, node: ast.AST) -> bool:
    """Whether an expression gives the same each time. A call of anything but JAX may not: dropout draws a new mask."""
    if any(isinstance(inner, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await) for inner in ast.walk(node)):
        return False
    return all(
        jax_name(file, call.func) or receiver(file, call) for call in ast.walk(node) if isinstance(call, ast.Call)
    )


def assigned_value(file: SourceFile, name: ast.Name, at: ast.AST) -> ast.expr | None:
    """The expression that a local variable was assigned, if evaluating it again at the node `at` would give the same.

    That node is where the name is read, or a later one that uses a value made from it.
    """
    scope = file.function_around(name)
    if scope is None:
        return None
    reading, use = file.statement_of(name), file.statement_of(at)
    earlier = [node for node in bindings(scope, name.id) if file.end(node) <= file.start(reading)]
    assignment = file.parents[max(earlier, key=file.start)] if earlier else None
    if not isinstance(assignment, ast.Assign) or not all(isinstance(each, ast.Name) for each in assignment.targets):
        return None
    block = block_of(file.parents[assignment], assignment)
    follower = next((outer for outer in [use, *file.around(use)] if outer in block), None)
    if follower is None or not any(outer in block for outer in [reading, *file.around(reading)]):
        return None  # the assignment may not have run
    if any(isinstance(outer, ast.GeneratorExp) for outer in file.around(name)):
        return None  # it may run at any later time

    # Inside a loop or a comprehension, what comes later in the text may have run before.
    is_simple = follower is use and not hasattr(use, "body")
    is_simple &= not any(isinstance(node, ast.comprehension | ast.NamedExpr) for node in ast.walk(use))
    limit = file.start(use) if is_simple else file.end(follower)
    shared = {each for node in ast.walk(scope) if isinstance(node, ast.Nonlocal | ast.Global) for each in node.names}
    for variable in (node for node in [name, *ast.walk(assignment.value)] if isinstance(node, ast.Name)):
        since = file.end(assignment) if variable is name else file.start(assignment)
        changes = [*bindings(scope, variable.id), *_changes_in_place(file, scope, variable.id)]
        if variable.id in shared or any(since <= file.start(change) < limit for change in changes):
            return None
    return assignment.value


def _changes_in_place(file: SourceFile, scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """What may change the object that a variable holds: `x[0] = 1`, `x.scale = 2`, `x.fill(0)` or `shuffle(x)`."""
    for node in ast.walk(scope):
        is_target = isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load)
        is_command = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if is_target or (is_command and not jax_name(file, node.value.func)):  # pyright: ignore[reportAttributeAccessIssue]
            uses = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name) and inner.id == name)
            if any(not isinstance(file.value_of(use), types.ModuleType) for use in uses):
                yield node


def defaults_of(function: Any) -> dict[str, Any]:
    """The default of each parameter that has one, in the order of the signature."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@functools.cache
def _parsed(pattern: str) -> ast.expr:
    return parse_expression(pattern).body


class PatternMatcher:
    """Matches patterns against one expression of a file."""

    def __init__(self, file: SourceFile, node: ast.AST) -> None:
        self._file, self._node = file, node
        self.resolved = functools.cache(self._resolved)
        self._operation = functools.cache(self._as_operation)

    def fit(self, pattern: str) -> PatternFit | None:
        if self._operation(self._node) is None:
            return None  # for a variable, its assignment is the place to change
        return next(self._fits(_parsed(pattern), self._node, PatternFit({}, ())), None)

    def _resolved(self, node: ast.AST) -> ast.AST:
        """The expression that a variable was assigned, if that still holds. Any other node stays as it is."""
        while isinstance(node, ast.Name) and (value := assigned_value(self._file, node, self._node)):
            node = value
        return node

    def _is_same(self, first: Any, second: Any) -> bool:
        if isinstance(first, Mapping):
            return first.keys() == second.keys() and all(self._is_same(first[key], second[key]) for key in first)
        first, second = self.resolved(first), self.resolved(second)
        return first is second or (ast.dump(first) == ast.dump(second) and is_pure(self._file, first))

    def _as_operation(self, node: ast.AST) -> WrittenOperation | None:
        found = self._call(node) if isinstance(node, ast.Call) else _operator(node)
        if found and len(found.operands) == 2:
            left, right = found.operands
            is_second_power = found.name == "power" and isinstance(right, ast.Constant) and right.value == 2
            if is_second_power or (found.name == "multiply" and self._is_same(left, right)):
                return WrittenOperation("square", [left])
        return found

    def _call(self, call: ast.Call) -> WrittenOperation | None:
        name, arguments = jax_name(self._file, call.func), list(call.args)
        defaults = defaults_of(self._file.value_of(call.func)) if name else {"axis": None}
        if array := receiver(self._file, call):
            name, arguments = call.func.attr, [array, *arguments]  # pyright: ignore[reportAttributeAccessIssue]
        if name is None or any(isinstance(argument, ast.Starred) for argument in arguments):
            return None
        name = SYNONYMS.get(name, name)
        count = 2 if name in _OPERATORS.values() else 1
        options = {keyword.arg or "": keyword.value for keyword in call.keywords}
        if not count <= len(arguments) <= count + 1 or not set(options) <= set(_OPTIONS):
            return None
        if arguments[count:] and list(defaults)[:1] != ["axis"]:
            return None  # such as the `ord` of a norm
        options |= dict(zip(_OPTIONS, arguments[count:]))
        if defaults.get("axis") != _USUAL_AXIS.get(name):  # SciPy's softmax runs over all axes
            options.setdefault("axis", ast.Constant(defaults.get("axis")))
        return WrittenOperation(name, arguments[:count], options, [*arguments[count:], *call.keywords])

    def _fits(self, pattern: ast.AST, node: ast.AST, so_far: PatternFit) -> Iterator[PatternFit]:
        """Yield each way in which a node fits a part of a pattern, given the holes that are filled `so_far`."""
        if isinstance(pattern, ast.Name):
            if pattern.id not in so_far.holes:
                yield so_far._replace(holes={**so_far.holes, pattern.id: node})
            elif self._is_same(so_far.holes[pattern.id], node):
                yield so_far
            return
        node = self.resolved(node)
        if isinstance(pattern, ast.Constant):
            if isinstance(node, ast.Constant) and node.value == pattern.value:
                yield so_far
        elif isinstance(pattern, ast.Subscript):
            if isinstance(node, ast.Subscript) and ast.dump(node.slice) == ast.dump(pattern.slice):
                yield from self._fits(pattern.value, node.value, so_far)
        else:
            yield from self._operation_fits(pattern, node, so_far)

    def _operation_fits(self, pattern: ast.AST, node: ast.AST, so_far: PatternFit) -> Iterator[PatternFit]:
        wanted = _pattern_call(pattern) if isinstance(pattern, ast.Call) else _operator(pattern)
        found = self._operation(node)
        if wanted is None or found is None or wanted.name != found.name:
            return
        so_far = so_far._replace(operations=(*so_far.operations, node))
        if wanted.as_written:  # the pattern says `*options`, which takes any, as long as they are the same everywhere
            are_written = len(found.as_written) == len(found.options)
            if not are_written or not self._is_same(so_far.holes.get("by keyword", found.options), found.options):
                return
            holes = {"options": found.as_written, "by keyword": found.options, **so_far.holes}
            so_far, options = so_far._replace(holes=holes), []
        elif wanted.options.keys() == found.options.keys():
            options = [(wanted.options[key], found.options[key]) for key in found.options]
        else:
            return
        yield from self._all_fit([*zip(wanted.operands, found.operands), *options], so_far)
        if found.name in _COMMUTATIVE:
            yield from self._all_fit([*zip(wanted.operands, reversed(found.operands)), *options], so_far)

    def _all_fit(self, pairs: list[tuple[ast.AST, ast.AST]], so_far: PatternFit) -> Iterator[PatternFit]:
        if not pairs:
            yield so_far
            return
        for fit in self._fits(*pairs[0], so_far):
            yield from self._all_fit(pairs[1:], fit)


def _operator(node: ast.AST) -> WrittenOperation | None:
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return WrittenOperation(_OPERATORS[type(node.op)], [node.left, node.right])  # pyright: ignore[reportArgumentType]
    if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS and isinstance(node.target, ast.Name):
        return WrittenOperation(_OPERATORS[type(node.op)], [node.target, node.value])  # pyright: ignore[reportArgumentType]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return WrittenOperation("negative", [node.operand])
    return None


def _pattern_call(call: ast.Call) -> WrittenOperation:
    options = {keyword.arg or "": keyword.value for keyword in call.keywords}
    return WrittenOperation(ast.unparse(call.func), call.args[:1], options, call.args[1:])
