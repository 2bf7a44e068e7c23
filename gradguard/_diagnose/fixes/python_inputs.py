"""Whether a failing operand depends on a Python number in a variable, or on a Python `if`.

    jnp.arcsin(n1 / n2 * jnp.sin(angle))        with n1 = n2 = 1.0

No array takes this operand out of the domain, so `gg.safe_arcsin` passes all tests at other inputs. But with n1 = 1.5
it would hide a real fault.
"""

import ast
import itertools
from typing import Any

from ..._jaxpr.graph import Node
from ..._jaxpr.sites import PRODUCTS
from ..._replay.run import Run
from ..nonfinite.culprit import Culprit
from .hidden_rounding import NEAREST_OPERATIONS, constant_operands
from .source.file import UNKNOWN, SourceFile, SourceFiles, bindings


def depends_on_python(run: Run, culprit: Culprit, sources: SourceFiles) -> bool:
    """Look at the failing operation and at those before it, as far back as one could change the operand's sign."""
    graph, own = run.replay.graph, list(run.replay.primal_nodes_of(culprit.expression))
    before = graph.search((slot for node in own for slot in node.ins), False, _passes_signs_on)
    expressions = set()  # repeated layers have thousands of operations, and few expressions
    for node in [*own, *filter(_passes_signs_on, itertools.islice(before, NEAREST_OPERATIONS))]:
        for file, expression in sources.calls_of(node.site)[:1]:
            if constant_operands(graph, node) and combines_variables(file, expression):
                return True
            expressions.add((file, expression))
    return any(_is_chosen_by_a_branch(file, operand) for file, each in expressions for operand in _operands(each))


def _passes_signs_on(node: Node) -> bool:
    """False for a square or the like, and for a matrix product, to which random inputs already give any sign."""
    is_even_power = node.name == "integer_pow" and node.site.eqn.params["y"] % 2 == 0
    return not is_even_power and node.name not in {"abs", "square", "exp", *PRODUCTS}


def _operands(expression: ast.AST) -> list[Any]:
    match expression:
        case ast.BinOp():
            return [expression.left, expression.right]
        case ast.AugAssign():
            return [expression.target, expression.value]
        case ast.Call():
            return expression.args
    return []


def combines_variables(file: SourceFile, expression: ast.AST) -> bool:
    """Whether an expression is arithmetic with no number written out, such as `2` or `jnp.pi / 2`, on either side."""

    def is_written_out(operand: ast.AST) -> bool:
        if isinstance(operand, ast.BinOp):
            return all(map(is_written_out, _operands(operand)))
        if isinstance(operand, ast.UnaryOp):
            return is_written_out(operand.operand)
        is_from_a_module = isinstance(operand, ast.Attribute) and file.value_of(operand) is not UNKNOWN
        return isinstance(operand, ast.Constant) or is_from_a_module

    return isinstance(expression, ast.BinOp | ast.AugAssign) and not any(map(is_written_out, _operands(expression)))


def _is_chosen_by_a_branch(file: SourceFile, operand: ast.AST) -> bool:
    if not isinstance(operand, ast.Name):
        return isinstance(operand, ast.IfExp)
    for definition in file.definitions_around(operand):
        for binder in bindings(definition, operand.id):
            statement = file.statement_of(binder)
            blocks = itertools.takewhile(lambda outer: not isinstance(outer, ast.FunctionDef), file.around(binder))
            if any(isinstance(outer, ast.If | ast.Match) for outer in blocks):
                return True
            if isinstance(statement, ast.Assign | ast.AugAssign) and isinstance(statement.value, ast.IfExp):
                return True
    return False
