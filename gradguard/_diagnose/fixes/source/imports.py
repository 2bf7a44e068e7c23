"""The name that an edit can use for a module, and where its import goes if the file has none.

A new import must change nothing else. It takes a name that nobody uses, and it never loads JAX earlier than the file
did, since a script's settings in `os.environ` take effect only if they come before JAX's import.
`import gradguard` by itself doesn't load JAX.
"""

import ast
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from tokenize import NEWLINE

from ...._report.edits import Edit
from ...._source.files import USER, authorship
from ...._source.syntax import tokens
from .file import SourceFile, bindings, block_of, bound_name, first_line

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
_BEFORE_OTHER_INSERTIONS = -1  # the order among edits at one position, such as a new decorator


def existing_name(file: SourceFile, module: str, at: ast.AST) -> str | None:
    """A name that is sure to stand for a module whenever the node `at` runs, if the file has one."""
    earlier = list(_imports_before(file, at))
    names = [bound_name(alias) for alias in earlier if _bound_module(file, alias) == module]
    # A star import or an earlier cell of a notebook may have given it too.
    names += [name for name, value in list(file.namespace.items()) if _is_module(value, module)]
    for name in names:
        scopes = [outer for outer in file.around(at) if isinstance(outer, _FUNCTIONS | ast.Lambda | ast.Module)]
        binders = next(filter(None, (bindings(scope, name) for scope in scopes)), [])
        is_bound_in_time = not binders or any(binder in earlier for binder in binders)
        if is_bound_in_time and _means_only(file, name, module):
            return name
    return None


def new_import(file: SourceFile, module: str, name: str, at: ast.AST) -> tuple[str, Edit]:
    """Import a module for a node, as `name` if that is free. Gives the name that it got, and the edit."""
    above = _top_level_statements_before(file, at)
    loads_jax = module.partition(".")[0] == "jax"
    is_global = not loads_jax or any(map(_imports_jax, above))
    statement = _statement_to_precede(file, at)
    function = next((outer for outer in file.around(statement) if isinstance(outer, _FUNCTIONS)), None)
    # An import in a function makes the name local there, also in the lines above it.
    used_locally = set() if is_global or function is None else set(_identifiers(function))
    while not _means_only(file, name, module) or _is_used_elsewhere(file, name, module) or name in used_locally:
        name += "_"
    text = f"import {module}" if name == module else f"import {module} as {name}"

    if is_global:
        position = _line_for_imports(file, above), 0
        return name, file.edit(position, position, text + "\n", _BEFORE_OTHER_INSERTIONS)
    # Otherwise the import goes right before the statement: on a line of its own if it can, or else with a semicolon.
    line, start = first_line(statement), file.start(statement)
    indent = file.between((start[0], 0), start)
    starts_its_line = not indent.strip() and not (line > 1 and file.lines[line - 2].endswith("\\\n"))
    if hasattr(statement, "body") or (starts_its_line and (function or not indent)):
        return name, file.edit((line, 0), (line, 0), f"{indent}{text}\n", _BEFORE_OTHER_INSERTIONS)
    return name, file.edit(start, start, text + "; ", _BEFORE_OTHER_INSERTIONS)


def loads_jax_later(file: SourceFile, definition: ast.FunctionDef) -> bool:
    """Whether a file puts off its import of JAX until after a `def`, so that a decorator there would load it early."""
    if any(_imports_jax(file.parents[alias]) for alias in _imports_before(file, definition)):
        return False
    imports = [node for node in file.parents if isinstance(node, ast.stmt) and _imports_jax(node)]
    return any(node.lineno > definition.lineno or file.definitions_around(node) for node in imports)


def _imports_before(file: SourceFile, node: ast.AST) -> Iterator[ast.alias]:
    """The imports that have run whenever a node does: those above it in its own block, or in a block around it."""
    for inner, outer in itertools.pairwise([node, *file.around(node)]):
        if (block := block_of(outer, inner)) and not isinstance(outer, ast.ClassDef):
            yield from _imports_in(block[: block.index(inner)])


def _imports_in(statements: Sequence[ast.AST]) -> Iterator[ast.alias]:
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            yield from statement.names
        elif isinstance(statement, ast.Try | ast.With):
            yield from _imports_in(statement.body)


def _imports_jax(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return not node.level and (node.module or "").partition(".")[0] == "jax"
    return isinstance(node, ast.Import) and any(alias.name.partition(".")[0] == "jax" for alias in node.names)


def _bound_module(file: SourceFile, alias: ast.alias) -> str | None:
    statement = file.parents[alias]
    if not isinstance(statement, ast.ImportFrom):
        return alias.name if alias.asname else bound_name(alias)
    if not statement.level and (name := f"{statement.module}.{alias.name}") in sys.modules:
        return name
    value = file.namespace.get(bound_name(alias))  # a module that another one passes on
    return value.__name__ if isinstance(value, types.ModuleType) else None


def _is_module(value: object, module: str) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__ == module


def _means_only(file: SourceFile, name: str, module: str) -> bool:
    """Whether nothing in the file gives a name another meaning than this module, or deletes it."""
    for node in file.parents:
        if isinstance(node, ast.alias):
            if bound_name(node) == name and _bound_module(file, node) != module:
                return False
        elif name in _own_identifiers(node) and not isinstance(getattr(node, "ctx", None), ast.Load):
            return False
    return name not in file.namespace or _is_module(file.namespace[name], module)


def _is_used_elsewhere(file: SourceFile, name: str, module: str) -> bool:
    """Whether a new global could clash through a star import, in this file or in one that imports from it."""
    if not bindings(file.tree, name) and name not in file.namespace and name in _identifiers(file.tree):
        return True
    spaces = [vars(other) for other in list(sys.modules.values()) if type(other) is types.ModuleType]
    clashing = [space.get("__file__") for space in spaces if name in space and not _is_module(space[name], module)]
    return any(path and authorship(path) == USER for path in clashing)


def _identifiers(scope: ast.AST) -> Iterator[str]:
    for node in ast.walk(scope):
        yield from [bound_name(node)] if isinstance(node, ast.alias) else _own_identifiers(node)


def _own_identifiers(node: ast.AST) -> list[str]:
    """The variable that a node reads or binds: as a name, a parameter, a definition, an exception or a pattern."""
    fields = () if isinstance(node, ast.keyword) else ("id", "arg", "name", "rest")
    return [value for field in fields if isinstance(value := getattr(node, field, None), str)]


def _top_level_statements_before(file: SourceFile, node: ast.AST) -> list[ast.stmt]:
    """The top-level statements that end on an earlier line than the one around a node begins."""
    outermost = [node, *file.around(node)][-2]
    assert isinstance(outermost, ast.stmt)
    earlier = file.tree.body[: file.tree.body.index(outermost)]
    while earlier and _line_after(file, earlier[-1]) > first_line(outermost):
        earlier.pop()
    return earlier


def _line_for_imports(file: SourceFile, above: Sequence[ast.stmt]) -> int:
    """The line below the last import, even one in a `try` or an `if`. Without one, below the docstring or comments."""
    for statement in reversed(above):
        inside = [] if isinstance(statement, _FUNCTIONS | ast.ClassDef) else ast.walk(statement)
        if any(isinstance(node, ast.alias) for node in inside):
            return _line_after(file, statement)
    has_docstring = above and ast.get_docstring(file.tree) is not None
    return _line_after(file, above[0]) if has_docstring else first_line(file.tree.body[0])


def _line_after(file: SourceFile, statement: ast.stmt) -> int:
    """The first line that is no part of a statement, nor of any that a semicolon joins to it."""
    end = file.end(statement)
    return next(token.start[0] for token in tokens(file.lines) if token.type == NEWLINE and token.start >= end) + 1


def _statement_to_precede(file: SourceFile, node: ast.AST) -> ast.stmt:
    """The innermost statement around a node that an import can stand before. One in a class wouldn't be visible."""
    statements = (outer for outer in [node, *file.around(node)] if isinstance(outer, ast.stmt))
    for statement in statements:
        scope = next(
            outer for outer in file.around(statement) if isinstance(outer, _FUNCTIONS | ast.ClassDef | ast.Module)
        )
        is_elif = isinstance(statement, ast.If) and file.text(statement).startswith("elif")
        if not is_elif and not isinstance(scope, ast.ClassDef):
            return statement
    raise AssertionError("a module's own statements all qualify")
