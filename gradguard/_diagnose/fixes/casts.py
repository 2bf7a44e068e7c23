"""Edits that compute a 16-bit expression in float32. For operands of any other type they change nothing.

jnp.mean((upcast(y) - target) ** 2)
cast_back(jnp.mean((upcast(y) - target) ** 2), y, target)      if the result has to keep its dtype
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ..._jax.arrays import is_inexact
from ..._jaxpr.sites import Site
from ..._ops import stable_functions
from ..._report.evidence.proof import ChangeKind, CodeChange
from .rewrites import Candidate
from .source.file import SourceFile, SourceFiles, bindings
from .source.patterns import assigned_value, is_pure, jax_name, receiver
from .source.templates import add_function
from .source.writing import EditWriter


def casts(sources: SourceFiles, sites: Sequence[Site | None]) -> Iterator[Candidate]:
    """Cast the first operand of each site's expression, the innermost first: a later cast can't undo a rounding."""
    for site in filter(None, sites):
        for file, node in sources.calls_of(site)[:1] if has_16_bits(site) else ():
            operands, inner = [], node
            while inner := _first_operand(file, inner):
                operands.append(inner)
            for operand in dict.fromkeys([*operands[-1:], *operands[:1]]):
                writer = EditWriter(file)
                writer.splice(operand, [f"{add_function(writer, stable_functions.upcast, operand)}(", operand, ")"])
                cast = Candidate(
                    CodeChange(ChangeKind.CAST, "float32", _in_words(operand)), writer.edits, is_identity=True
                )
                yield cast._replace(cast_back=list(_cast_back(file, cast, operand)))


def _cast_back(file: SourceFile, cast: Candidate, operand: ast.AST) -> Iterator[Candidate]:
    """The same cast, with the old dtype restored in what the function returns, or else in the statement's value."""
    definition = file.function_around(operand)
    if definition is None:
        return
    if isinstance(definition, ast.Lambda):
        results = [definition.body]
    else:
        last = [each for each in definition.body[-1:] if isinstance(each, ast.Return)]
        results = [getattr(statement, "value", None) for statement in [*last, file.statement_of(operand)]]
    for result in dict.fromkeys(filter(None, results)):
        promoted = _DtypeSources(file, definition, operand, result).of(result)
        if promoted:
            writer = EditWriter(file)
            name = add_function(writer, stable_functions.cast_back, result)
            writer.splice(result, [f"{name}(", result, f", {', '.join(dict.fromkeys(promoted))})"])
            yield cast._replace(edits=[*cast.edits, *writer.edits])


class _DtypeSources:
    """Finds the variables whose dtypes decided that of a `result`, before an `operand` was cast."""

    def __init__(self, file: SourceFile, definition: ast.AST, operand: ast.AST, result: ast.AST) -> None:
        self._file, self._definition, self._result = file, definition, result
        self._cast_at = file.start(
            definition.body if isinstance(definition, ast.Lambda) else file.statement_of(operand)
        )

    def of(self, node: ast.AST) -> list[str] | None:
        """Their source text. None if the dtype doesn't follow from promotion alone, or one can't be evaluated again."""
        file = self._file
        match node:
            case ast.Constant() | ast.Compare():
                return []
            case ast.Name() | ast.Attribute() | ast.Subscript() if self._is_untouched(node) and is_pure(file, node):
                return [ast.unparse(node)]
            case ast.Name() if value := assigned_value(file, node, self._result):
                parts = [value]
            case ast.BinOp():
                parts = [node.left, node.right]
            case ast.UnaryOp():
                parts = [node.operand]
            case ast.Subscript():
                parts = [node.value]
            case ast.Call() if jax_name(file, node.func) or receiver(file, node):
                if any(keyword.arg not in ("axis", "keepdims") for keyword in node.keywords):
                    return None
                parts = [*filter(None, [receiver(file, node)]), *node.args]
            case _:
                return None
        found = list(map(self.of, parts))
        return None if None in found else [text for texts in found for text in texts or ()]

    def _is_untouched(self, node: ast.AST) -> bool:
        """Whether all variables in an expression got their values before the cast."""
        names = (inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
        binders = (binder for name in names for binder in bindings(self._definition, name))
        statement = self._file.statement_of(self._result)
        # The result's own statement binds its targets only afterwards.
        return all(
            self._file.start(binder) < self._cast_at
            or self._file.start(binder) > self._file.start(statement)
            or self._file.statement_of(binder) is statement
            for binder in binders
        )


def has_16_bits(site: Site) -> bool:
    avals: list[Any] = [var.aval for var in [*site.eqn.invars, *site.eqn.outvars]]
    return any(is_inexact(aval) and jnp.finfo(aval.dtype).bits <= 16 for aval in avals)


def _first_operand(file: SourceFile, node: ast.AST) -> ast.AST | None:
    operands: list[Any] = []
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Subscript):
        operands = [node.value]
    elif isinstance(node, ast.Call):
        operands = [receiver(file, node), *node.args]
    return next((each for each in operands if each and not isinstance(each, ast.Constant | ast.Starred)), None)


def _in_words(node: ast.AST) -> str:
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else "the operand"
