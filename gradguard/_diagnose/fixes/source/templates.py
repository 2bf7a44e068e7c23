"""Writing a formula in place of an expression, so that each operand is still evaluated once, and in its turn.

An operand may be a call with side effects, as dropout is. So one that is needed twice, or that stands in an earlier
statement, gets a name where it is evaluated:

    p = jax.nn.sigmoid(model(x))        p = jax.nn.sigmoid(z := model(x))
    return jnp.log(1 - p)               return jax.nn.log_sigmoid(-z)
"""

import ast
import inspect
import re
import types
from collections.abc import Sequence

from ...._ops import stable_functions
from ...._report.edits import Edit
from .file import SourceFile, bindings, first_line
from .imports import existing_name
from .patterns import Holes, is_pure
from .writing import EditWriter


def written(file: SourceFile, node: ast.AST, template: str, holes: Holes) -> list[Edit]:
    """The edits that replace a node by a template, or none if they would change what is evaluated.

    The template may call a function of `stable_functions` by its bare name. The edits then copy that into the file.
    """
    writer, inside = EditWriter(file), set(ast.walk(node))
    used = [name for name in dict.fromkeys(_words(template)) if name in holes]
    parts = {name: holes[name] if isinstance(holes[name], Sequence) else [holes[name]] for name in used}
    with_effects = [part for name in used for part in parts[name] if part in inside and not is_pure(file, part)]
    if with_effects != sorted(with_effects, key=file.start):
        return []  # the template would change the order of their side effects

    # From here on, the names in the template are the file's. So the holes get names that no file has.
    template = _with_words(template, {name: f"_hole_{name}" for name in used})
    for name in used:
        hole = f"_hole_{name}"
        is_in_place = inside.issuperset(parts[name])
        if (is_in_place and _words(template).count(hole) == 1) or all(_is_plain(file, part) for part in parts[name]):
            continue
        if isinstance(holes[name], Sequence):
            return []
        variable = file.new_name("z", holes[name])
        template = _with_words(template, {hole: variable})
        if is_in_place:
            template = re.sub(rf"\b{variable}\b", f"({variable} := {hole})", template, count=1)
            template = template.replace(f"(({variable} := {hole}))", f"({variable} := {hole})")
        else:
            _name_in_place(writer, holes[name], variable)

    for name in re.findall(r"(?<![\w.])(\w+)\(", template):
        template = _with_words(template, {name: add_function(writer, getattr(stable_functions, name), node)})
    writer.rewrite(node, template, {f"_hole_{name}": holes[name] for name in used})
    return writer.edits


def defines_function(edit: Edit) -> bool:
    return edit.start == edit.end and edit.text.startswith("def ")


_WORD = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!=[^=])")  # neither an attribute nor a keyword


def _words(template: str) -> list[str]:
    return _WORD.findall(template)


def _with_words(template: str, replacements: dict[str, str]) -> str:
    return _WORD.sub(lambda word: replacements.get(word[0], word[0]), template)


def _is_plain(file: SourceFile, node: ast.AST) -> bool:
    """Whether an operand can be written again at no cost: a number, a module, a local variable, or a tuple of those."""
    match node:
        case ast.Constant():
            return True
        case ast.Name() | ast.Attribute() if isinstance(file.value_of(node), types.ModuleType):
            return True
        case ast.Name():
            return any(bindings(definition, node.id) for definition in file.definitions_around(node))
        case ast.UnaryOp(operand=ast.Constant()):
            return True
        case ast.keyword():
            return _is_plain(file, node.value)
        case ast.Tuple():
            return all(_is_plain(file, each) for each in node.elts)
    return False


def _name_in_place(writer: EditWriter, operand: ast.AST, variable: str) -> None:
    parent = writer.file.parents[operand]
    is_argument = isinstance(parent, ast.Call) and operand in parent.args
    writer.splice(operand, [f"{variable} := ", operand] if is_argument else [f"({variable} := ", operand, ")"])


def add_function(writer: EditWriter, function: types.FunctionType, at: ast.AST) -> str:
    """Put a copy of a function above the module's statement that holds a node. Returns its name there."""
    file = writer.file
    statements = [each for each in file.tree.body if each.col_offset == 0 and first_line(each) <= file.start(at)[0]]
    line = first_line(statements[-1])
    end_of_previous = max((each.end_lineno or 0 for each in file.tree.body if each.lineno < line), default=line)
    while line - 1 > end_of_previous and file.lines[line - 2].startswith("#"):
        line -= 1  # a comment stays with its statement

    # The copy has no annotations, and calls JAX by the names that this file has for it.
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    _, docstring, body = inspect.getsource(function).split("\n", 2)
    for alias, module in {"jnp": "jax.numpy", "jax": "jax"}.items():
        if name := existing_name(file, module, statements[-1]):
            body = re.sub(rf"\b{alias}(?=\.)", name, body)
        elif f"{alias}." in body:  # at the top of the file, an import might load JAX before its settings are made
            body = f"    import {module}" + f" as {alias}" * (alias != module) + f"\n{body}"
    body = f"{docstring}\n{body}"
    if f"def {function.__name__}{signature}:\n{body}" in "".join(file.lines[:line]):
        return function.__name__  # an earlier patch has added it
    name = file.new_name(function.__name__, function)
    writer.insert((line, 0), f"def {name}{signature}:\n{body}\n\n", order=-1)  # above a new decorator
    return name
