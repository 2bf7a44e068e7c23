"""From JAX's tracebacks to the user's own lines and expressions."""

import ast
import functools
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from traceback import walk_stack
from typing import Any

import jax
import jaxlib
from jax.extend import source_info_util

from .._jax.tracebacks import boundary, frame_position, raw_frames
from .._report import Frame
from .._report.cells import cell_number
from .._report.installed import is_in_jax, recorded_package
from .syntax import parse_module

_OWN = Path(__file__).resolve().parent.parent
_DEMO = str(_OWN / "_cli" / "demo.py")
_SAFE = str(_OWN / "_safe") + os.sep
_JAX_CORE = os.path.join(os.path.dirname(jax.__file__), "_")
_JAXLIB = tuple(folder + os.sep for folder in jaxlib.__path__)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]([^/\\]+)")
_FRAMEWORKS = frozenset(
    """jax jaxlib jaxtyping equinox flax haiku optax chex diffrax optimistix lineax numpyro numpy beartype
    typeguard pytest _pytest pluggy xdist execnet IPython ipykernel tornado traitlets""".split()
)
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.MatMult: "@", ast.Mod: "%"}
_OPERATORS |= {
    ast.FloorDiv: "//",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}

USER, INSTALLED, FRAMEWORK = range(3)
CACHED_TRACEBACKS = 8192  # a large model has a few thousand distinct ones

Extent = tuple[int, int, int, int]  # an expression's first line, first byte, last line and last byte
StackEntry = tuple[str, int, str]  # a file, a line of a function in it, and that function's name

# For each registered function that would count as the user's: the functions that are a part of it.
_library_functions: dict[types.CodeType, set[types.CodeType]] = {}
_decorators: set[types.CodeType] = set()


@functools.lru_cache(maxsize=4096)
def authorship(file: str) -> int:
    """Whose a file is: the user's, an installed package that may be the user's, or a framework's."""
    if file == _DEMO:
        return USER
    if Path(file).parent.name == "bin" and Path(file).stem in ("pytest", "gradguard"):
        return FRAMEWORK
    if package := package_of(file):
        return FRAMEWORK if package in _FRAMEWORKS or package == "gradguard" else INSTALLED
    own = os.path.realpath(file).startswith(str(_OWN) + os.sep)
    return FRAMEWORK if own or file.startswith((_STDLIB, "<frozen")) else USER


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """The installed package that a file is in, if any. JAX counts as one wherever it lies."""
    if package := _INSTALLED.search(file):
        return package[1]
    if file.startswith((_STDLIB, "<")):
        return None
    if file.startswith(_JAXLIB):
        return "jaxlib"
    return "jax" if is_in_jax(file) else recorded_package(file)


def is_jax(file: str) -> bool:
    return file.startswith(_JAX_CORE)


def is_random(file: str) -> bool:
    """Whether a file is part of `jax.random`."""
    return file.startswith(os.path.join(_JAX_CORE + "src", "random"))


def is_builtin(file: str) -> bool:
    """Whether a file is part of JAX's core or of gradguard."""
    return is_jax(file) or file.startswith(str(_OWN) + os.sep)


def is_array_function(file: str) -> bool:
    """Whether a file is part of JAX's core or of the safe primitives."""
    return is_jax(file) or file.startswith(_SAFE)


def is_machinery(file: str) -> bool:
    """Whether a file is one of gradguard's that handle a user's program."""
    return is_builtin(file) and not is_array_function(file)


def only_dispatches(file: str) -> bool:
    """Whether a file's functions pass a call on and compute nothing, as `jit`, an array's methods and `tree.map` do."""
    if not is_jax(file):
        return is_machinery(file) or (file.startswith(_STDLIB) and not package_of(file))
    path = Path(file)
    return path.parent.name in ("_src", "interpreters") or path.name in ("array_methods.py", "ufunc_api.py")


def frame_at(traceback: Any, code: Any, instruction: int) -> Frame:
    line, start, last_line, end = frame_position(traceback, code, instruction)
    source = linecache.getline(code.co_filename, line).rstrip()
    span = None
    if source and (start or end):
        encoded = source.encode()
        end = end if last_line == line else len(encoded)
        span = (len(encoded[:start].decode(errors="ignore")), len(encoded[:end].decode(errors="ignore")))
    return Frame(code.co_filename, line, code.co_name, source, span, cell_number(code.co_filename))


@functools.lru_cache(maxsize=CACHED_TRACEBACKS)
def _frames(traceback: Any) -> tuple[Frame, ...]:
    found = []
    for code, instruction in raw_frames(traceback):
        if code is boundary.__code__:
            break
        if authorship(code.co_filename) != FRAMEWORK:
            found.append(frame_at(traceback, code, instruction))
    return tuple(found)


def user_frames(tracebacks: Iterable[Any]) -> list[Frame]:
    """The user's call stack, from the tracebacks of an equation and of those that enclose it, innermost first.

    Installed packages count as the user's code only where there is no other.
    """
    joined: list[Frame] = []
    for traceback in tracebacks:
        frames = list(_frames(traceback))
        if frames and joined[-len(frames) :] != frames:
            joined += frames
    if _library_functions:
        joined = joined[library_depth([(frame.file, frame.line, frame.function) for frame in joined]) :]
    return [frame for frame in joined if authorship(frame.file) == USER] or joined


def extents(tracebacks: Iterable[Any]) -> dict[Frame, Extent]:
    """The whole expression of each of the user's frames. A `Frame` has only the part that is on its first line."""
    found: dict[Frame, Extent] = {}
    for traceback in tracebacks:
        for code, instruction in raw_frames(traceback):
            if authorship(code.co_filename) != FRAMEWORK:
                frame = frame_at(traceback, code, instruction)
                found.setdefault(frame, frame_position(traceback, code, instruction))
    return found


def library_depth(stack: Sequence[StackEntry]) -> int:
    """How many of the calls on a stack, from the innermost, lie inside the library call on the user's line."""
    author = USER if any(authorship(file) == USER for file, _, _ in stack) else INSTALLED
    users = [i for i, (file, _, _) in enumerate(stack) if authorship(file) == author]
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
    """The name alone won't do, since one file may have many methods or lambdas of the same name."""
    file, line, name = entry
    if (file, name) != (code.co_filename, code.co_name):
        return False
    return line == code.co_firstlineno or any(line == own for _, _, own in code.co_lines())


def treat_as_library(function: types.CodeType, parts: set[types.CodeType], decorators: set[types.CodeType]) -> None:
    """Blame a function's callers, and not its own lines, even if it isn't installed as a package."""
    _library_functions[function] = parts
    _decorators.update(decorators)


def innermost_code(traceback: Any) -> types.CodeType | None:
    """That of the first frame that is not a framework's."""
    return next((code for code, _ in raw_frames(traceback) if authorship(code.co_filename) != FRAMEWORK), None)


def current_traceback() -> Any:
    return source_info_util.current().traceback


def calling_line() -> tuple[types.CodeType, int] | None:
    """The innermost line on this thread's stack that is not a framework's."""
    for frame, line in walk_stack(sys._getframe()):
        if authorship(frame.f_code.co_filename) != FRAMEWORK:
            return frame.f_code, line
    return None


def definition(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function, linecache.getline(file, line).rstrip(), cell=cell_number(file))


def written_as(frame: Frame) -> str | None:
    """The operation at a frame in the user's words: `jnp.sqrt`, `x.std`, `**`. Show it, and decide nothing by it."""
    if frame.span is None:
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
            return "." + func.attr if isinstance(func, ast.Attribute) and len(name) > 40 else name
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.Compare(ops=[op]):
            return _OPERATORS.get(type(op))  # pyright: ignore[reportArgumentType]
        case ast.Subscript():
            return text
    return None


def called_by_user(traceback: Any) -> bool:
    """Whether an operation was asked for by the user's code or by JAX on its behalf, and not by another library."""
    for code, _ in raw_frames(traceback):
        if package_of(code.co_filename) != "jax" and not code.co_filename.startswith(_STDLIB + "contextlib"):
            return authorship(code.co_filename) != FRAMEWORK
    return False
