"""The user's files: their syntax trees, what their names stand for, and the expression that an equation comes from."""

import ast
import builtins
import dataclasses
import gc
import itertools
import linecache
import os
import re
import sys
import types
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from ...._jax.tracebacks import frame_position, raw_frames
from ...._jaxpr.identify.libraries import library_frames
from ...._jaxpr.sites import Site
from ...._process.code_switch import code_of
from ...._report.edits import Edit, Position, digest, excerpt
from ...._report.evidence.proof import Proof
from ...._report.finding import Frame
from ...._source import frames
from ...._source.files import USER, authorship, package_of
from ...._source.syntax import parse_module

Definition = ast.FunctionDef | ast.Lambda
UNKNOWN = object()  # what a name stands for, if only running the code would tell


def all_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A code object, and those of the functions that are defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from all_codes(constant)


class SourceFile:
    """A file or a notebook cell.

    Attributes:
        functions: The living functions that were defined in it.
    """

    def __init__(self, name: str, functions: list[types.FunctionType]) -> None:
        self.name, self.functions = name, functions
        self.lines = linecache.getlines(name)
        self.tree = parse_module("".join(self.lines))
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._digest = digest(self.lines)
        self._new_names: dict[Hashable, str] = {}

    @property
    def namespace(self) -> dict[str, Any]:
        """Its global variables. If it has been run more than once, those of the last run that is still imported."""
        spaces = [function.__globals__ for function in self.functions]
        imported = [space for space in spaces if _is_imported(space)]
        return (imported or spaces or [{}])[-1]

    @cached_property
    def imports_gradguard(self) -> bool:
        """Whether the file, or an earlier cell of its notebook, does. If not, an edit had better not make it."""
        names = [value.__name__ for value in list(self.namespace.values()) if isinstance(value, types.ModuleType)]
        for node in self.parents:
            if isinstance(node, ast.alias):
                names.append(getattr(self.parents[node], "module", None) or node.name)
        return any(name.partition(".")[0] == "gradguard" for name in names)

    def start(self, node: Any) -> Position:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: Any) -> Position:
        return self._position(node.end_lineno, node.end_col_offset)

    def _position(self, line: int, byte: int) -> Position:
        """`ast` counts columns in bytes of UTF-8, and an edit counts characters."""
        return line, len(self.lines[line - 1].encode()[:byte].decode())

    def between(self, start: Position, end: Position) -> str:
        text = "".join(self.lines[start[0] - 1 : end[0] - 1]) + self.lines[end[0] - 1][: end[1]]
        return text[start[1] :]

    def text(self, node: ast.AST) -> str:
        return self.between(self.start(node), self.end(node))

    def edit(self, start: Position, end: Position, text: str, order: int = 0) -> Edit:
        return Edit(self.name, self._digest, start, end, text, order)

    def new_name(self, stem: str, purpose: Hashable) -> str:
        """A name that nothing in the file uses. Edits that need one for the same purpose get the same."""
        if purpose not in self._new_names:
            taken = {*re.findall(r"\w+", "".join(self.lines)), *self.namespace, *self._new_names.values()}
            names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
            self._new_names[purpose] = next(name for name in names if name not in taken)
        return self._new_names[purpose]

    def may_run_without_jax(self, node: ast.AST) -> bool:
        """Whether a node's statement uses a name that is imported from JAX or, as a fallback, from NumPy or the like.

        An edit that calls JAX would break the fallback.
        """
        names = (inner.id for inner in ast.walk(self.statement_of(node)) if isinstance(inner, ast.Name))
        return not self._names_with_a_fallback.isdisjoint(names)

    @cached_property
    def _names_with_a_fallback(self) -> set[str]:
        packages: dict[str, set[str]] = {}
        for node, parent in self.parents.items():
            if isinstance(node, ast.alias) and not self.definitions_around(node):
                module = getattr(parent, "module", None) or node.name
                packages.setdefault(bound_name(node), set()).add(module.partition(".")[0])
        return {name for name, own in packages.items() if "jax" in own and len(own) > 1}

    def node_at(self, extent: frames.Extent) -> ast.expr | ast.AugAssign | None:
        """The expression at the position that Python records for a bytecode instruction.

        For a method that is called on a later line than its object, that position starts at the method's name. So this
        is the smallest expression that has the same end and covers the start.
        """
        line, byte, *end = extent
        ending = [node for node in self._by_end.get(tuple(end), ()) if (node.lineno, node.col_offset) <= (line, byte)]
        return max(ending, key=lambda node: (node.lineno, node.col_offset), default=None)

    @cached_property
    def _by_end(self) -> dict[tuple[Any, ...], list[ast.expr | ast.AugAssign]]:
        index: dict[tuple[Any, ...], list[ast.expr | ast.AugAssign]] = {}
        for node in self.parents:
            if isinstance(node, ast.expr | ast.AugAssign):
                index.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        return index

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that enclose one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def definitions_around(self, node: ast.AST) -> list[Definition]:
        return [outer for outer in self.around(node) if isinstance(outer, Definition)]

    def function_around(self, node: ast.AST) -> Definition | None:
        return next(iter(self.definitions_around(node)), None)

    def statement_of(self, node: ast.AST) -> ast.AST:
        return next(outer for outer in [node, *self.around(node)] if isinstance(outer, ast.stmt))

    def value_of(self, node: ast.AST) -> Any:
        """What a dotted name such as `jnp.linalg.norm` stands for, if it is the same at every call."""
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return vars(owner).get(node.attr, UNKNOWN) if isinstance(owner, types.ModuleType) else UNKNOWN
        if not isinstance(node, ast.Name):
            return UNKNOWN
        for definition in self.definitions_around(node):
            if binders := bindings(definition, node.id):
                return self._bound_by(binders[0]) if len(binders) == 1 else UNKNOWN
        return self.namespace.get(node.id, UNKNOWN)

    def _bound_by(self, binder: ast.AST) -> Any:
        """What an import or an assignment such as `exp, log = jnp.exp, jnp.log` gives a local variable."""
        statement = self.statement_of(binder)
        if isinstance(statement, ast.Assign):
            targets, values = (getattr(side, "elts", [side]) for side in (statement.targets[0], statement.value))
            value = dict(zip(targets, values)).get(binder) if len(targets) == len(values) else None
            return self.value_of(value) if isinstance(value, ast.Attribute) else UNKNOWN
        if not isinstance(binder, ast.alias):
            return UNKNOWN
        if isinstance(statement, ast.ImportFrom):
            return getattr(sys.modules.get(statement.module or ""), binder.name, UNKNOWN)
        return sys.modules.get(binder.name if binder.asname else binder.name.partition(".")[0], UNKNOWN)


def first_line(statement: ast.stmt) -> int:
    """The line on which a statement begins, counting its decorators."""
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])


def _is_imported(namespace: dict[str, Any]) -> bool:
    return namespace is getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None)


def block_of(parent: ast.AST, child: ast.AST) -> list[Any]:
    """The list in a node that holds a child, such as the `else` block of an `if`. It is empty if none does."""
    return next((block for _, block in ast.iter_fields(parent) if isinstance(block, list) and child in block), [])


def bound_name(alias: ast.alias) -> str:
    """The variable that an import binds: `jax` for `import jax.numpy`, and `jnp` if `as jnp` follows."""
    return alias.asname or alias.name.partition(".")[0]


def bindings(scope: ast.AST, name: str) -> list[ast.AST]:
    """Everything within a function or a module, at any depth, that gives a name a value."""

    def binds(node: ast.AST) -> bool:
        match node:
            case ast.Name(ctx=ast.Store()):
                return node.id == name
            case ast.arg():
                return node.arg == name
            case ast.alias():
                return bound_name(node) == name
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return node.name == name and node is not scope
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
                return node.name == name
        return False

    return list(filter(binds, ast.walk(scope)))


class SourceFiles:
    """The files that one search for a fix has opened.

    Args:
        in_packages: Open the files of installed packages instead of the user's. An edit of those is tried like any
            other, and is shown for the package's maintainers. It never goes into a patch.
    """

    def __init__(self, in_packages: bool = False) -> None:
        self.in_packages = in_packages
        self._files: dict[str, SourceFile | None] = {}

    def file(self, name: str) -> SourceFile | None:
        """The file with this name. None if it is someone else's, or can't be read."""
        if name not in self._files:
            self._files[name] = self._open(name)
        return self._files[name]

    def _open(self, name: str) -> SourceFile | None:
        if (authorship(name) != USER) != self.in_packages or not linecache.getlines(name):
            return None
        try:
            return SourceFile(name, [function for function in self._functions if code_of(function).co_filename == name])
        except SyntaxError:  # it has been changed since it was imported, or is a cell with a notebook's own syntax
            return None

    @cached_property
    def _functions(self) -> list[types.FunctionType]:
        """All Python functions that are alive in this process.

        To try an edit, every function made from the edited text has to get the new code. Many can't be reached from
        their module: closures, lambdas, and functions that only a decorator or a `jit` still holds. A traceback has
        just their code objects, and Python has no way from those to the functions but the garbage collector.
        """
        # Every function refers to the builtins. `gc.get_objects` would also hand out the tuples that other threads are
        # still building, and CPython then raises a SystemError in those threads.
        return [found for found in gc.get_referrers(vars(builtins)) if type(found) is types.FunctionType]

    def calls_of(self, site: Site) -> list[tuple[SourceFile, ast.expr | ast.AugAssign]]:
        """The expression that an equation comes from, and each call that led to it, as far as they can be edited."""
        stack = library_frames(site) if self.in_packages else site.frames
        extents, found = _extents(site, {frame.file for frame in stack}), []
        for frame in stack:
            file = self.file(frame.file)
            node = file.node_at(extents[frame]) if file else None
            if file is None or node is None or file.may_run_without_jax(node):
                break
            found.append((file, node))
        return found

    def with_edits(self, proof: Proof, edits: Sequence[Edit], can_be_applied: bool = True) -> Proof:
        """A proof with the edits that it is about: as lines to show and, if they may be applied, for a patch."""
        files = [file for name in dict.fromkeys(edit.file for edit in edits) if (file := self.file(name))]
        if not files:
            return proof
        package = package_of(files[0].name) if self.in_packages else None
        is_patch = can_be_applied and not self.in_packages and all(os.path.isfile(file.name) for file in files)
        diff = [line for file in files for line in excerpt(file.lines, [e for e in edits if e.file == file.name])]
        return dataclasses.replace(proof, edits=edits if is_patch else (), diff=diff, package=package)


def _extents(site: Site, files: set[str]) -> dict[Frame, frames.Extent]:
    """The whole expression of each of a site's frames in some files. A `Frame` has only the part on its first line."""
    found: dict[Frame, frames.Extent] = {}
    for traceback in (outer.traceback for outer in site.lineage):
        for code, instruction in raw_frames(traceback):
            if code.co_filename in files:
                frame = frames.frame_at(traceback, code, instruction)
                found.setdefault(frame, frame_position(traceback, code, instruction))
    return found
