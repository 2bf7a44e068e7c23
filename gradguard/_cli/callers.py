"""Whether the Python code that is waiting for a gradient goes on to test it for NaN.

    for batch in batches:
        grads = jax.jit(jax.grad(loss))(params, batch)
        if not all_finite(grads):    # no jaxpr holds this test
            continue

It can't be known what such code will do. So a test only puts off the report until the program has shown that.
"""

import dis
import functools
import sys
import types
from traceback import walk_stack

from .._program import source
from .._program.nan_tests import TESTING_FUNCTIONS, Handling


def handling_by_callers() -> Handling:
    waiting: set[types.CodeType] = set()  # of these, only the lines that are still to come count
    for frame, line in walk_stack(sys._getframe()):
        waiting.add(frame.f_code)
        if source.is_builtin(frame.f_code.co_filename):
            continue
        has_test, names = _named_from(frame.f_code, line)
        functions = (value for value in map(frame.f_globals.get, names) if isinstance(value, types.FunctionType))
        if has_test or any(_tests(function.__code__) for function in functions if function.__code__ not in waiting):
            return Handling.TESTED
    return Handling.NONE


@functools.lru_cache(maxsize=4096)
def _named_from(code: types.CodeType, line: int) -> tuple[bool, frozenset[str]]:
    """From a line of some code to its end: whether it names a test, and the globals that it reads."""
    has_test, names = False, set()
    for step in dis.get_instructions(code):
        if not step.positions or (step.positions.lineno or 0) < line:
            continue
        if step.opcode in dis.hasname:
            has_test |= step.argval in TESTING_FUNCTIONS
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
