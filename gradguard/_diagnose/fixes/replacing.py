"""Edits that call another function in place of an operation: a safe primitive, its copy, or a library's remedy."""

import ast
import inspect
import sys
import types
from typing import Any

import gradguard

from ... import _ops
from ..._ops import Remedy, plain_safe
from ..._report.edits import Edit
from .source.file import UNKNOWN, SourceFile
from .source.patterns import defaults_of, is_pure, jax_name, receiver
from .source.templates import add_function
from .source.writing import EditWriter


def plain_version(remedy: Remedy) -> types.FunctionType | None:
    """The function in plain JAX that can be copied into a file in place of a safe primitive, if there is one."""
    return getattr(plain_safe, remedy.name.removeprefix("gg."), None) if _ops.is_built_in(remedy) else None


def calling_instead(file: SourceFile, node: Any, remedy: Remedy, is_whole: bool, plain: bool) -> list[Edit]:
    """The edits that put a remedy in place of an operation. There are none if it is inside a library's function.

    Args:
        is_whole: The remedy is for the very operator or function at `node`.
        plain: Add the remedy's `plain_version` to the file, and call that.
    """
    writer, new = EditWriter(file), None  # a library that registers a remedy has to match the defaults itself
    if plain and (new := plain_version(remedy)):
        name = add_function(writer, new, node)
    elif _ops.is_built_in(remedy):
        name, new = writer.name(remedy.name, node), getattr(gradguard, remedy.name.removeprefix("gg."))
    elif (name := _reachable(writer, remedy.name, node)) is None:
        return []

    # The function may be handed to another, as in `jax.vmap(jnp.linalg.norm)(x)`.
    callee = node.func if isinstance(node, ast.Call) else node
    replaced = remedy.name.rpartition("safe_")[2]
    handed_on = [*ast.walk(callee), *node.args] if isinstance(node, ast.Call) else []
    named = [other for other in handed_on if jax_name(file, other) == replaced]

    if is_whole and isinstance(node, ast.BinOp):
        writer.splice(node, [f"{name}(", node.left, ", ", node.right, ")"])
    elif is_whole and isinstance(node, ast.AugAssign) and is_pure(file, node.target):  # it is written twice
        writer.splice(node, [node.target, f" = {name}({file.text(node.target)}, ", node.value, ")"])
    elif is_whole and isinstance(node, ast.Call) and (array := receiver(file, node)):
        arguments = [part for argument in [*node.args, *node.keywords] for part in (", ", argument)]
        writer.splice(node, [f"{name}(", array, *arguments, ")"])
    elif len(named) == 1 or (is_whole and (jax_name(file, callee) or _is_library_function(file, callee, remedy))):
        old = named[0] if len(named) == 1 else callee
        missing = _defaults_to_pass(file.value_of(old), new, node if old is callee else None) if new else {}
        if missing is None:
            return []
        writer.splice(old, [name])
        for keyword, value in missing.items():
            assert isinstance(node, ast.Call)  # only a call has defaults
            writer.set_keyword(node, keyword, repr(value))
    else:
        return []
    return writer.edits


def _defaults_to_pass(old: Any, new: Any, call: Any) -> dict[str, Any] | None:
    """The keywords that a safe primitive needs to mean what a call of `old` did, or None if there is no such way.

    SciPy's softmax runs over all axes, and `gg.safe_softmax` over the last. For a vector, no replay could tell.
    """
    theirs, ours = defaults_of(old), defaults_of(new)
    missing = {keyword: value for keyword, value in theirs.items() if ours.get(keyword, value) != value}
    if not isinstance(call, ast.Call):  # the function is handed to another, which calls it
        return None if missing else {}
    by_position = list(inspect.signature(old).parameters)[: len(call.args)]
    options = [keyword for keyword in by_position if keyword in theirs]
    is_unpacked = any(isinstance(each, ast.Starred) for each in call.args) or not all(k.arg for k in call.keywords)
    if options != list(ours)[: len(options)] or (missing and is_unpacked):
        return None
    given = {*options, *(keyword.arg for keyword in call.keywords)}
    return {keyword: value for keyword, value in missing.items() if keyword not in given}


def _is_library_function(file: SourceFile, callee: ast.AST, remedy: Remedy) -> bool:
    """A variable that holds the function at this step may hold another at the next, so only a global will do."""
    return not _ops.is_built_in(remedy) and file.value_of(callee) is not UNKNOWN


def _reachable(writer: EditWriter, name: str, at: ast.AST) -> str | None:
    """How to write the name of a library's remedy. It is None if that is no function which the file can reach."""
    first, *attributes = name.split(".")
    is_global = first in writer.file.namespace
    value = writer.file.namespace[first] if is_global else sys.modules.get(first)
    for attribute in attributes:
        value = getattr(value, attribute, None)
    if not callable(value):
        return None
    return name if is_global else writer.name(name, at)
