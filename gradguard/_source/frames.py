"""From JAX's tracebacks to the user's own lines and expressions.

A function that is registered with `gg.extend` counts as a library, even in the user's own file: a fault inside it is
blamed on the line that calls it.
"""

import ast
import functools
import linecache
import re
import sys
import types
from collections.abc import Iterable, Sequence
from traceback import walk_stack
from typing import Any

from .._jax.tracebacks import frame_position, own_frames, raw_frames
from .._report import Frame
from .._report.cells import cell_number
from .files import (
    INSTALLED,
    USER,
    authorship,
    is_framework,
    only_relays,
)
from .syntax import parse_module

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.MatMult: "@", ast.Mod: "%"}
_OPERATORS |= {ast.FloorDiv: "//", ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<="}
_OPERATORS |= {ast.Eq: "==", ast.NotEq: "!="}

CACHED_TRACEBACKS = 8192  # a large model has a few thousand distinct ones

Extent = tuple[int, int, int, int]  # an expression's first line, first byte, last line and last byte
StackEntry = tuple[str, int, str]  # a file, a line of a function in it, and that function's name

# For each registered function that would count as the user's: the functions that are a part of it.
_library_functions: dict[types.CodeType, set[types.CodeType]] = {}
_decorators: set[types.CodeType] = set()


def frame_at(traceback: Any, code: Any, instruction: int) -> Frame:
    """The `Frame` for one entry of a traceback, with its source line and the columns of its expression."""
    line, start, last_line, end = frame_position(traceback, code, instruction)
    source = linecache.getline(code.co_filename, line).rstrip()
    span = None
    if not source and (start or end):  # the columns still tell the expressions of one line apart
        span = start, end
    elif start or end:
        encoded = source.encode()  # Python counts columns in bytes, and a `Frame` in characters
        end = end if last_line == line else len(encoded)
        span = (len(encoded[:start].decode(errors="ignore")), len(encoded[:end].decode(errors="ignore")))
    return Frame(code.co_filename, line, code.co_name, source, span, cell_number(code.co_filename))


@functools.lru_cache(maxsize=CACHED_TRACEBACKS)
def frames_of(traceback: Any) -> tuple[Frame, ...]:
    """The frames of one traceback that are not a framework's, innermost first."""
    calls = [(code, instruction) for code, instruction in own_frames(traceback) if not is_framework(code.co_filename)]
    return tuple(frame_at(traceback, code, instruction) for code, instruction in calls)


def user_frames(tracebacks: Iterable[Any]) -> list[Frame]:
    """The user's call stack, from the tracebacks of an equation and of those that enclose it, innermost first.

    Installed packages count as the user's code only where there is no other.
    """
    joined: list[Frame] = []
    for traceback in tracebacks:
        frames = list(frames_of(traceback))
        # An enclosing equation may repeat the frames that its body's equations already have.
        if frames and joined[-len(frames) :] != frames:
            joined += frames
    if _library_functions:
        joined = joined[library_depth([(frame.file, frame.line, frame.function) for frame in joined]) :]
    return [frame for frame in joined if authorship(frame.file) == USER] or joined


def library_depth(stack: Sequence[StackEntry]) -> int:
    """How many of the calls on a stack, from the innermost, lie inside the library call on the user's line."""
    author = USER if any(authorship(file) == USER for file, _, _ in stack) else INSTALLED
    users = [i for i, (file, _, _) in enumerate(stack) if authorship(file) == author]
    # The outermost registered function counts as a library, if the user's own code calls it.
    for k in reversed(range(len(users) - 1)):
        for function, parts in list(_library_functions.items()):
            if not _is_in(stack[users[k]], function):
                continue
            # A function that was passed in, such as a vector field, is not a part, and keeps its own lines.
            if all(any(_is_in(stack[i], part) for part in parts) for i in users[:k]):
                callers = users[k + 1 :]
                return next((i for i in callers if not is_decorator(stack[i])), callers[0])
    return users[0] if users else len(stack)


def is_decorator(entry: StackEntry) -> bool:
    """Whether a call is that of a wrapper around a registered function."""
    return any(_is_in(entry, code) for code in list(_decorators))


def _is_in(entry: StackEntry, code: types.CodeType) -> bool:
    """Whether a stack entry is a call of `code`. The line counts too, since a file may have many lambdas."""
    file, line, name = entry
    if (file, name) != (code.co_filename, code.co_name):
        return False
    return line == code.co_firstlineno or any(line == own for _, _, own in code.co_lines())


def treat_as_library(function: types.CodeType, parts: set[types.CodeType], decorators: set[types.CodeType]) -> None:
    """Blame a function's callers, and not its own lines, even if it isn't installed as a package."""
    _library_functions[function] = parts
    _decorators.update(decorators)


def innermost_code(traceback: Any) -> types.CodeType | None:
    """The code of the first frame of a traceback that is not a framework's."""
    return next((code for code, _ in raw_frames(traceback) if not is_framework(code.co_filename)), None)


def calling_line() -> tuple[types.CodeType, int] | None:
    """The innermost line on this thread's stack that is not a framework's."""
    for frame, line in walk_stack(sys._getframe()):
        if not is_framework(frame.f_code.co_filename):
            return frame.f_code, line
    return None


def definition(file: str, line: int, function: str) -> Frame:
    """The `Frame` of a whole line, such as a function's `def`."""
    return Frame(file, line, function, linecache.getline(file, line).rstrip(), cell=cell_number(file))


def written_as(frame: Frame) -> str | None:
    """The operation at a frame as the user spells it: `jnp.sqrt`, `x.std`, `**`.

    It is only for showing. Any function can be imported under any name, so nothing may be decided by it.
    """
    if frame.span is None or not frame.source:
        return None
    text = frame.source[frame.span[0] : frame.span[1]]
    try:
        node: Any = parse_module(text).body[0]
    except (SyntaxError, IndexError):
        opening = re.match(r"[\w.]+(?=\()", text)  # a call that goes on over several lines
        return opening[0] if opening else None
    node = node.value if isinstance(node, ast.Expr) else node
    match node:
        case ast.Call(func=func):
            name = ast.unparse(func)
            if isinstance(func, ast.Call) and len(name) > 40:  # as in `pl.pallas_call(kernel, ...)(x)`
                return ast.unparse(func.func)
            return "." + func.attr if isinstance(func, ast.Attribute) and len(name) > 40 else name
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.Compare(ops=[op]):
            return _OPERATORS.get(type(op))  # pyright: ignore[reportArgumentType]
        case ast.Subscript():
            return text
    return None


def called_by_user(traceback: Any) -> bool:
    """Whether an operation was asked for by the user's code or by JAX on its behalf, and not by another library."""
    for code, _ in raw_frames(traceback):
        if not only_relays(code.co_filename):
            return not is_framework(code.co_filename)
    return False
