"""Turning the new form of an expression into edits that change as little text as they can.

    Writer(file).rewrite(node, "gg.safe_divide(a, b)", {"a": node.left, "b": node.right})

The parts that stay, here `a` and `b`, are not touched. Only the text between them is replaced, and comments in that
text are carried over. Modules are named as in gradguard's manual, and get the name that the file imports them under.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from tokenize import COMMENT, NL

from ...._report.edits import Edit, Position, applied
from ...._source.syntax import parse_expression, parse_module, tokens
from .file import SourceFile
from .imports import existing_name, loads_jax_later, new_import

_MODULES = {"gg": "gradguard", "jax": "jax", "jnp": "jax.numpy"}
_TIGHT = ast.Name | ast.Constant | ast.Call | ast.Attribute | ast.Subscript  # these never need brackets

Part = str | ast.AST


class EditWriter:
    """Collects the edits of one change to a file."""

    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.edits: list[Edit] = []

    def name(self, dotted: str, at: ast.AST) -> str:
        """How to write a name such as `gg.safe_sqrt` at a node. Its module is imported if need be."""
        first, dot, rest = dotted.partition(".")
        module = _MODULES.get(first, first)
        name = existing_name(self.file, module, at)
        if name is None:
            name, edit = new_import(self.file, module, first, at)
            self.edits.append(edit)
        return name + dot + rest

    def insert(self, position: Position, text: str, order: int = 0) -> None:
        self.edits.append(self.file.edit(position, position, text, order))

    def decorate(self, definition: ast.FunctionDef, decorator: str) -> None:
        """Add a decorator below the others, so that they wrap it. None is added where it would load JAX too early."""
        if loads_jax_later(self.file, definition):
            return
        indent = self.file.between((definition.lineno, 0), self.file.start(definition))
        self.insert((definition.lineno, 0), f"{indent}@{self.name(decorator, definition)}\n")

    def set_keyword(self, call: ast.Call, keyword: str, value: str) -> None:
        for given in call.keywords:
            if given.arg == keyword:
                return self.splice(given.value, [value])
        # Brackets round the last argument are no part of its node, so this goes by the last token.
        end = self.file.end(call)
        inside = [token for token in tokens(self.file.lines) if token.end < end and token.type not in (COMMENT, NL)]
        text = {",": " {},", "(": "{}"}.get(inside[-1].string, ", {}")
        return self.insert(inside[-1].end, text.format(f"{keyword}={value}"))

    def rewrite(self, node: ast.AST, template: str, holes: Mapping[str, ast.AST | Sequence[ast.AST]]) -> None:
        """Replace an expression or an `x /= y` by a template. A hole written `*name` takes any number of arguments."""
        tree = parse_expression(template)
        parents = {child: outer for outer in ast.walk(tree) for child in ast.iter_child_nodes(outer)}
        names = sorted((name for name in parents if isinstance(name, ast.Name)), key=lambda name: name.col_offset)
        parts: list[Part] = [f"{self.file.text(node.target)} = "] if isinstance(node, ast.AugAssign) else []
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
        edits = self._spliced(node, parts)
        if isinstance(node, ast.expr):
            # Without brackets, a line break that was kept may end the statement, or a neighbour may bind more tightly.
            bracketed = self._spliced(node, ["(", *parts, ")"])
            if (meant := self._meaning(bracketed)) is not None and self._meaning(edits) != meant:
                edits = bracketed
        self.edits += edits

    def _meaning(self, edits: Sequence[Edit]) -> str | None:
        """The syntax tree of the file with some edits, as a string to compare. None for a syntax error."""
        try:
            return ast.dump(parse_module(applied(self.file.lines, edits)))
        except SyntaxError:
            return None

    def _spliced(self, node: ast.AST, parts: Sequence[Part]) -> list[Edit]:
        file, edits = self.file, []
        position, end, pending = file.start(node), file.end(node), ""
        depth = len(list(file.around(node)))  # an outer expression opens first and closes last
        for part in parts:
            if isinstance(part, str):
                pending += part
            elif position <= file.start(part) and file.end(part) <= end:
                edits += self._replacement(position, file.start(part), pending, order=depth)
                position, pending = file.end(part), ""
            else:
                pending += file.text(part)
        return edits + self._replacement(position, end, pending, order=-depth)

    def _replacement(self, start: Position, end: Position, text: str, order: int) -> list[Edit]:
        """The edit, if one is needed, that replaces some text and keeps the comments and a line break in it."""
        old = self.file.between(start, end)
        breaks = re.findall(r"([ \t]*#.*)?\n([ \t]*)", old)
        kept = [f"{comment}\n{indent}" for comment, indent in breaks if comment]
        if breaks and not breaks[-1][0] and not kept:
            kept.append(f"\n{breaks[-1][1]}")
        if kept:  # a line may break only inside the new brackets
            text = "".join(kept) + text if order < 0 else text.rstrip() + "".join(kept)
        return [] if text == old else [self.file.edit(start, end, text, order)]


def _stands_alone(name: ast.Name, parent: ast.AST) -> bool:
    """Whether a place in a template takes any expression without brackets."""
    is_argument = isinstance(parent, ast.Call) and parent.func is not name
    return is_argument or isinstance(parent, ast.Expression | ast.Lambda | ast.keyword | ast.NamedExpr)
