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
from typing import Any

from .._program import source
from .._program.nan_tests import TESTING_FUNCTIONS, Handling


def handling_by_callers() -> Handling:
    for frame, line in walk_stack(sys._getframe()):
        if source.is_builtin(frame.f_code.co_filename):
            continue
        names, helpers = _named_from(frame.f_code, line)
        if names or any(_tests(getattr(frame.f_globals.get(name), "__code__", None)) for name in helpers):
            return Handling.TESTED
    return Handling.NONE


@functools.lru_cache(maxsize=4096)
def _named_from(code: types.CodeType, line: int) -> tuple[bool, frozenset[str]]:
    """From a line of some code to its end: whether it names a test, and the globals that it reads."""
    later = [step for step in dis.get_instructions(code) if step.positions and (step.positions.lineno or 0) >= line]
    is_inline = lambda value: (
        isinstance(value, types.CodeType) and value.co_name in ("<genexpr>", "<lambda>", "<listcomp>")
    )
    names = {step.argval for step in later if step.opcode in dis.hasname}
    has_test = not TESTING_FUNCTIONS.isdisjoint(names) or any(
        is_inline(step.argval) and _tests(step.argval) for step in later
    )
    return has_test, frozenset(step.argval for step in later if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


@functools.lru_cache(maxsize=4096)
def _tests(code: Any) -> bool:
    """Whether a function of the user's, or one that it defines, names a test."""
    if not isinstance(code, types.CodeType) or source.authorship(code.co_filename) != source.USER:
        return False
    nested = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return not TESTING_FUNCTIONS.isdisjoint(code.co_names) or any(map(_tests, nested))
