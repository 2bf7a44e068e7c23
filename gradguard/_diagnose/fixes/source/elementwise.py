"""Whether an expression works entry by entry, whatever the shapes of its operands and the Python branches around it."""

import ast

import numpy as np

from ...._jaxpr.sites import ELEMENTWISE
from .file import SourceFile, bindings
from .patterns import jax_name, receiver

# Besides the primitives, and the functions that are ufuncs in NumPy.
_FUNCTIONS = ELEMENTWISE | set(
    """array asarray astype betaln celu clip elu entr erfinv expit gammaln gelu leaky_relu log_ndtr log_sigmoid logit
    nan_to_num ndtr ndtri relu select selu sigmoid silu sinc softplus where xlog1py xlogy""".split()
)


def is_elementwise(file: SourceFile, node: ast.AST, depth: int = 2) -> bool:
    """Whether one operator or call is. A function of the same file is looked into, down to `depth` calls."""
    match node:
        case ast.BinOp() | ast.AugAssign():
            return not isinstance(node.op, ast.MatMult)
        case ast.UnaryOp() | ast.IfExp():
            return True
        case ast.Attribute():
            return node.attr in ("real", "imag")
        case ast.Call(func=ast.Attribute(attr=name)) if receiver(file, node):
            return name in _FUNCTIONS
        case ast.Call() if name := jax_name(file, node.func):
            ufunc = getattr(np, name, None)
            return name in _FUNCTIONS or (isinstance(ufunc, np.ufunc) and ufunc.signature is None)
        case ast.Call() if depth and (definition := called_definition(file, node)):
            body = definition.body if isinstance(definition.body, list) else [definition.body]
            inner = [each for statement in body for each in ast.walk(statement)]
            operations = (each for each in inner if isinstance(each, ast.Call | ast.BinOp | ast.Subscript))
            return all(is_elementwise(file, each, depth - 1) for each in operations)
    return False


def called_definition(file: SourceFile, call: ast.Call) -> ast.FunctionDef | ast.Lambda | None:
    """The function of this file that a call is sure to run."""
    if not isinstance(call.func, ast.Name):
        return None
    scopes = [*file.definitions_around(call), file.tree]
    match next(filter(None, (bindings(scope, call.func.id) for scope in scopes)), []):
        case [ast.FunctionDef() as definition]:
            return definition
        case [ast.Name() as name] if isinstance(value := getattr(file.parents[name], "value", None), ast.Lambda):
            return value
    return None
