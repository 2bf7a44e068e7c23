"""From "this expression should read so" to edits that change as little text as they can.

    Writer(file).rewrite(node, "gg.safe_divide(a, b)", {"a": node.left, "b": node.right})

The parts that stay, here `a` and `b`, are not touched. Only the text between them is replaced, and comments in that
text are carried over. Modules are named as in gradguard's manual, and get the name that the file imports them under.
"""

import ast
import re
from collections.abc import Mapping, Sequence

from .._program.syntax import parse_expression
from .._report.edits import Edit, Position
from .file import SourceFile, bindings, first_line

_MODULES = {"gg": "gradguard", "jax": "jax", "jnp": "jax.numpy"}
_TIGHT = ast.Name | ast.Constant | ast.Call | ast.Attribute | ast.Subscript  # these never need brackets

Part = str | ast.AST


class Writer:
    """Collects the edits of one change to a file."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.edits: list[Edit] = []

    def name(self, dotted: str, at: ast.AST) -> str:
        """How to write a name such as `gg.safe_sqrt` at a node. Its module is imported if need be."""
        first, dot, rest = dotted.partition(".")
        module = _MODULES.get(first, first)
        return (self._imported_as(module, at) or self._add_import(module, first, at)) + dot + rest

    def _imports_before(self, node: ast.AST) -> list[ast.Import | ast.ImportFrom]:
        outermost = list(self.file.around(node))[-2:-1] or [node]
        earlier = self.file.tree.body[: self.file.tree.body.index(outermost[0])]  # pyright: ignore[reportArgumentType]
        return [statement for statement in earlier if isinstance(statement, ast.Import | ast.ImportFrom)]

    def _imported_as(self, module: str, at: ast.AST) -> str | None:
        """A global that is this module, from an import above or from an earlier cell, and that nothing hides."""
        imports = [alias for statement in self._imports_before(at) for alias in statement.names]
        for name, value in list(self.file.namespace.items()):
            if type(value) is type(ast) and value.__name__ == module:
                binders = bindings(self.file.tree, name)
                is_only_imported = all(isinstance(binder, ast.alias) for binder in binders)
                if is_only_imported and (not binders or any(binder in imports for binder in binders)):
                    return name
        return None

    def _add_import(self, module: str, alias: str, at: ast.AST) -> str:
        """It goes below the others, since a script may set up its environment before it imports JAX."""
        statement = f"import {module}" if alias == module else f"import {module} as {alias}"
        while any(not self._is_import_of(module, binder) for binder in bindings(self.file.tree, alias)):
            alias += "_"
            statement = f"import {module} as {alias}"
        above: Sequence[ast.stmt] = self._imports_before(at)
        if not above and ast.get_docstring(self.file.tree) is not None:
            above = self.file.tree.body[:1]
        line = self.file.end(above[-1])[0] + 1 if above else first_line(self.file.tree.body[0])
        self.insert((line, 0), statement + "\n", order=-1)  # above a new decorator
        return alias

    def _is_import_of(self, module: str, binder: ast.AST) -> bool:
        if not isinstance(binder, ast.alias) or not isinstance(self.file.parents[binder], ast.Import):
            return False
        return module == (binder.name if binder.asname else binder.name.partition(".")[0])

    def insert(self, position: Position, text: str, order: int = 0) -> None:
        self.edits.append(self.file.edit(position, position, text, order))

    def decorate(self, definition: ast.FunctionDef, decorator: str) -> None:
        """Add a decorator below the others, so that they wrap it."""
        indent = self.file.between((definition.lineno, 0), self.file.start(definition))
        self.insert((definition.lineno, 0), f"{indent}@{self.name(decorator, definition)}\n")

    def set_keyword(self, call: ast.Call, keyword: str, value: str) -> None:
        for given in call.keywords:
            if given.arg == keyword:
                return self.splice(given.value, [value])
        last = max([*call.args, *call.keywords], key=self.file.end)
        # Brackets round the last argument are no part of its node.
        depth = self.file.between(self.file.end(last), self.file.end(call))
        closing = re.match(r"\)*(?=[^)]*\)\Z)", re.sub(r"#.*", "", depth))
        line, column = self.file.end(last)
        return self.insert((line, column + (closing.end() if closing else 0)), f", {keyword}={value}")

    def rewrite(self, node: ast.AST, template: str, holes: Mapping[str, ast.AST | Sequence[ast.AST]]) -> None:
        """Replace an expression by a template. A hole that is written `*name` takes any number of arguments."""
        tree = parse_expression(template)
        parents = {child: outer for outer in ast.walk(tree) for child in ast.iter_child_nodes(outer)}
        names = sorted((name for name in parents if isinstance(name, ast.Name)), key=lambda name: name.col_offset)
        parts: list[Part] = []
        done = 0
        for name in names:
            before, parent, hole = template[done : name.col_offset], parents[name], holes.get(name.id)
            done = name.end_col_offset or 0
            if hole is None:
                parts += [before, self.name(name.id, node) if isinstance(parent, ast.Attribute) else name.id]
            elif isinstance(hole, Sequence):
                parts.append(before.removesuffix(", *"))
                for argument in hole:
                    parts += [", ", argument]
            elif isinstance(hole, _TIGHT) or _stands_alone(name, parent):
                parts += [before, hole]
            else:
                parts += [before, "(", hole, ")"]
        parts.append(template[done:])
        if not isinstance(tree.body, _TIGHT) or isinstance(tree.body, ast.Name):
            parts = ["(", *parts, ")"] if self._needs_brackets(node) else parts
        self.splice(node, parts)

    def _needs_brackets(self, node: ast.AST) -> bool:
        if not isinstance(self.file.parents[node], ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript):
            return False
        (line, start), (last_line, end) = self.file.start(node), self.file.end(node)
        return not (self.file.lines[line - 1][:start].endswith("(") and self.file.lines[last_line - 1][end] == ")")

    def splice(self, node: ast.AST, parts: Sequence[Part]) -> None:
        """Replace a node by text and other nodes. Those that are already in the right order inside it stay there."""
        file = self.file
        position, end, pending = file.start(node), file.end(node), ""
        depth = len(list(file.around(node)))  # an outer expression opens first and closes last
        for part in parts:
            if isinstance(part, str):
                pending += part
            elif position <= file.start(part) and file.end(part) <= end:
                self._replace(position, file.start(part), pending, order=depth)
                position, pending = file.end(part), ""
            else:
                pending += file.text(part)
        self._replace(position, end, pending, order=-depth)

    def _replace(self, start: Position, end: Position, text: str, order: int) -> None:
        old = self.file.between(start, end)
        breaks = re.findall(r"([ \t]*#.*)?\n([ \t]*)", old)
        kept = [f"{comment}\n{indent}" for comment, indent in breaks if comment]
        if breaks and not breaks[-1][0] and not kept:
            kept.append(f"\n{breaks[-1][1]}")
        if kept:  # a line may break only inside the new brackets
            text = "".join(kept) + text if order < 0 else text.rstrip() + "".join(kept)
        if text != old:
            self.edits.append(self.file.edit(start, end, text, order))


def _stands_alone(name: ast.Name, parent: ast.AST) -> bool:
    """Whether a place in a template takes any expression without brackets."""
    is_argument = isinstance(parent, ast.Call) and parent.func is not name
    return is_argument or isinstance(parent, ast.Expression | ast.Lambda | ast.keyword)
