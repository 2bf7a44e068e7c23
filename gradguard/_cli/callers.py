"""Whether the Python code that is waiting for a gradient goes on to test it for NaN.

    for batch in batches:
        grads = jax.jit(jax.grad(loss))(params, batch)
        if not all_finite(grads):    # no jaxpr holds this test
            continue

It can't be known what such code will do. So a test only puts off the report until the program has shown that.
"""

import ast
import dis
import functools
import linecache
import os
import sys
import types
from traceback import walk_stack

from .._program import compat, source
from .._program.nan_tests import TESTING_FUNCTIONS, Handling
from .._program.syntax import parse_module

_LINE_SEARCHES = os.path.join("scipy", "optimize", "")  # they back off from a point that gives a NaN


def handling_by_callers(innermost: types.FrameType | None = None) -> Handling:
    """For this thread's stack, or for that from a frame which is waiting for a compiled step."""
    waiting: set[types.CodeType] = set()  # of these, only the lines that are still to come count
    stack = list(walk_stack(innermost or sys._getframe()))
    # What the functions that are being traced do is in the jaxpr.
    in_jax = [i for i, (frame, _) in enumerate(stack) if source.is_jax(frame.f_code.co_filename)]
    first = in_jax[-1] if in_jax and not innermost and compat.is_staging() else 0
    for i, (frame, line) in enumerate(stack):
        waiting.add(frame.f_code)
        if i < first or source.is_builtin(frame.f_code.co_filename):
            continue
        if _LINE_SEARCHES in frame.f_code.co_filename or _is_compared(frame.f_code, frame.f_lasti):
            return Handling.TESTED
        has_test, names = _named_from(frame.f_code, line)
        functions = (value for value in map(frame.f_globals.get, names) if isinstance(value, types.FunctionType))
        if has_test or any(_tests(function.__code__) for function in functions if function.__code__ not in waiting):
            return Handling.TESTED
    return Handling.NONE


@functools.lru_cache(maxsize=4096)
def _is_compared(code: types.CodeType, offset: int) -> bool:
    """Whether a call of the user's is inside a comparison, as in `while not loss(trial) <= bound`. A NaN fails that."""
    if source.authorship(code.co_filename) != source.USER:
        return False
    # One for each two bytes of the code, as a start and an end in the source.
    spans = [((top or 0, left or 0), (bottom or 0, right or 0)) for top, bottom, left, right in code.co_positions()]
    start, end = spans[offset // 2]
    comparisons = (spans[step.offset // 2] for step in dis.get_instructions(code) if step.opname == "COMPARE_OP")
    return any(first <= start and end <= last for first, last in comparisons)


@functools.lru_cache(maxsize=4096)
def _named_from(code: types.CodeType, line: int) -> tuple[bool, frozenset[str]]:
    """From a line of some code to its end: whether it has a test, and the globals that it reads."""
    has_test, names = False, set()
    for step in dis.get_instructions(code):
        if not step.positions or (step.positions.lineno or 0) < line:
            continue
        if step.opcode in dis.hasname:
            has_test |= step.argval in TESTING_FUNCTIONS and step.positions.lineno not in _giving_up(code.co_filename)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(step.argval)
        if isinstance(step.argval, types.CodeType) and step.argval.co_name.startswith("<"):  # a lambda or a generator
            has_test |= _tests(step.argval)
    return has_test, frozenset(names)


@functools.lru_cache(maxsize=4096)
def _tests(code: types.CodeType) -> bool:
    """Whether a function of the user's, or one that it defines, names a test."""
    if source.authorship(code.co_filename) != source.USER:
        return False
    nested = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return not TESTING_FUNCTIONS.isdisjoint(code.co_names) or any(map(_tests, nested))


@functools.lru_cache(maxsize=256)
def _giving_up(file: str) -> frozenset[int]:
    """The lines of the tests at which a program ends its loop for a NaN, and so doesn't get over that."""
    try:
        tree = parse_module("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has changed, or is a cell that IPython has rewritten
        return frozenset()
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    in_loops = {inner for loop in loops for inner in ast.walk(loop)}
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and not _holds_for_a_nan(node.test):
            lines.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
        elif isinstance(node, ast.If) and _holds_for_a_nan(node.test):
            leaves_a_loop = node in in_loops and isinstance(node.body[-1], ast.Break | ast.Return)
            if leaves_a_loop or isinstance(node.body[-1], ast.Raise):
                lines.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
    return frozenset(lines)


def _holds_for_a_nan(test: ast.expr) -> bool:
    """`isnan(x)` and `not isfinite(x)` do."""
    nodes = list(ast.walk(test))
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}
    is_negated = sum(isinstance(node, ast.Not | ast.Invert) for node in nodes) % 2 == 1
    return names.isdisjoint({"isfinite", "is_finite"}) != is_negated
