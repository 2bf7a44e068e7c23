"""The Python traceback that JAX keeps with each equation: reading it, and setting it while tracing."""

import contextlib
import itertools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import core, source_info_util

from . import hijax
from .versions import JAX_FOLDER


def without_lines(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr whose own equations are credited to whoever evaluates it."""
    return jaxpr.replace(eqns=[eqn.replace(source_info=source_info_util.new_source_info()) for eqn in jaxpr.eqns])


@contextlib.contextmanager
def provenance(eqn: core.JaxprEqn, traceback: Any) -> Iterator[None]:
    """Credit whatever is traced inside to the scopes of `eqn` and to `traceback`. None keeps the current line."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(traceback, name_stack=names):
        yield


class _NoTraceback:
    """`user_context` ignores None, but JAX takes a fresh traceback whenever the current one is false."""

    def __bool__(self) -> bool:
        return False

    def as_python_traceback(self) -> None:
        return None


def boundary(fun: Callable[..., Any], *args: Any) -> Any:
    """Call `fun` so that what it traces is credited to its own lines. Tracebacks are read up to this frame."""
    cleared: Any = _NoTraceback()
    with source_info_util.user_context(cleared):
        return fun(*args)


def raw_frames(traceback: Any) -> Iterator[tuple[Any, int]]:
    """The code object and instruction of each frame of a JAX traceback, innermost first.

    They end where the tracing of the equation's jaxpr began. Older JAX goes on to whoever traced it first, which may
    have been another program, since jaxprs are cached.
    """
    frames = zip(*traceback.raw_frames()) if traceback else ()
    return itertools.takewhile(lambda frame: not _begins_jaxpr(frame[0]), frames)


def _begins_jaxpr(code: types.CodeType) -> bool:
    return code.co_name in ("trace_to_jaxpr", "trace_to_jaxpr_dynamic") and code.co_filename.startswith(JAX_FOLDER)


def is_custom_call(traceback: Any) -> bool:
    """Whether a traceback ends in the call of a `custom_jvp` or `custom_vjp` function."""
    codes = (code for code, _ in raw_frames(traceback))
    inside_jax = itertools.takewhile(lambda code: code.co_filename.startswith(JAX_FOLDER), codes)
    return any(
        os.path.basename(code.co_filename) == "custom_derivatives.py" or code.co_qualname in hijax.CUSTOM_CALLS
        for code in inside_jax
    )


def frame_position(traceback: Any, code: Any, instruction: int) -> tuple[int, int, int, int]:
    """The first line, first byte, last line and last byte of an instruction's expression."""
    return type(traceback).code_addr2location(code, instruction)
