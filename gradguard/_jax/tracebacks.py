"""The Python traceback and the named scopes that JAX keeps with each equation: reading and setting them."""

import contextlib
import itertools
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from jax.extend import core, source_info_util

from . import hijax
from .source_files import JAX_FOLDER, is_custom_derivatives

RECOMPUTED = "rematted_computation"  # the scope of what a checkpoint computes again in the backward pass


def current_traceback() -> Any:
    """The traceback that JAX would give an equation that is traced here."""
    return source_info_util.current().traceback


def raw_frames(traceback: Any) -> Iterator[tuple[Any, int]]:
    """The code object and instruction of each frame of a JAX traceback, innermost first.

    They end where the tracing of the equation's jaxpr began. Older JAX goes on to whoever traced it first, which may
    have been another program, since jaxprs are cached.
    """
    frames = zip(*traceback.raw_frames()) if traceback else ()
    return itertools.takewhile(lambda frame: not _begins_jaxpr(frame[0]), frames)


def _begins_jaxpr(code: types.CodeType) -> bool:
    """Whether this is one of JAX's functions that trace a Python function to a jaxpr."""
    return code.co_name in ("trace_to_jaxpr", "trace_to_jaxpr_dynamic") and code.co_filename.startswith(JAX_FOLDER)


def own_frames(traceback: Any) -> Iterator[tuple[types.CodeType, int]]:
    """The `raw_frames` up to the innermost `call_with_own_lines`.

    Those beyond it belong to whoever called gradguard.
    """
    return itertools.takewhile(lambda frame: frame[0] is not call_with_own_lines.__code__, raw_frames(traceback))


def frame_position(traceback: Any, code: Any, instruction: int) -> tuple[int, int, int, int]:
    """The first line, first byte, last line and last byte of an instruction's expression."""
    return type(traceback).code_addr2location(code, instruction)


def is_custom_call(traceback: Any) -> bool:
    """Whether a traceback ends in the call of a `custom_jvp` or `custom_vjp` function."""
    codes = (code for code, _ in raw_frames(traceback))
    inside_jax = itertools.takewhile(lambda code: code.co_filename.startswith(JAX_FOLDER), codes)
    return any(is_custom_derivatives(code.co_filename) or code.co_qualname in hijax.CUSTOM_CALLS for code in inside_jax)


def scopes_of(eqn: core.JaxprEqn) -> list[str]:
    """The `scope_names` around an equation, within its own jaxpr."""
    return scope_names(eqn.source_info.name_stack)


def scope_names(name_stack: Any) -> list[str]:
    """A name stack, outermost first. A transformation ends in a parenthesis: `["jvp(", "my_scope"]`."""
    return [item.name + "(" * (type(item).__name__ == "Transform") for item in name_stack.stack]


def scopes_inside(outer: Any) -> Any:
    """The part of the current name stack that has been entered since it was `outer`."""
    scopes, depth = source_info_util.current_name_stack(), len(outer.stack)
    return scopes[depth:] if scopes.stack[:depth] == outer.stack else scopes


def is_differentiated(names: Collection[str]) -> bool:
    """Whether `scope_names` are those of an equation that was traced under a derivative, in either mode."""
    return "jvp(" in names


def is_backward_pass(names: Collection[str]) -> bool:
    """Whether `scope_names` are those of a backward pass, and not of a forward value that is computed again there."""
    return "transpose(" in names and RECOMPUTED not in names


def derivative_levels(names: Iterable[str]) -> list[bool]:
    """For each derivative in some `scope_names`, outermost first: whether they are those of its backward pass."""
    transforms = ["", *(name for name in names if name in ("jvp(", "transpose("))]
    return [outer == "transpose(" for outer, name in itertools.pairwise(transforms) if name == "jvp("]


def traced_like(eqn: core.JaxprEqn, traceback: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which whatever is traced gets the scopes of `eqn`, and `traceback` unless that is None."""
    return traced_at(traceback, eqn.source_info.name_stack)


def traced_at(traceback: Any, scopes: Any) -> contextlib.AbstractContextManager[Any]:
    """The same, with a name stack that is added to the current one."""
    return source_info_util.user_context(traceback, name_stack=source_info_util.current_name_stack() + scopes)


def without_lines(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr whose equations have no traceback, so that they get the line of whoever evaluates it."""
    return jaxpr.replace(eqns=[eqn.replace(source_info=source_info_util.new_source_info()) for eqn in jaxpr.eqns])


def call_with_own_lines(fun: Callable[..., Any], *args: Any) -> Any:
    """Call `fun` so that what it traces gets its own source lines.

    Inside `traced_like` or a derivative rule, it would otherwise get the line that is set there. This function's frame
    also marks where `own_frames` stops reading a traceback.
    """
    cleared: Any = _NoTraceback()
    with source_info_util.user_context(cleared):
        return fun(*args)


class _NoTraceback:
    """Clears the current traceback.

    `user_context` ignores None, but JAX takes a fresh traceback whenever the current one is false.
    """

    def __bool__(self) -> bool:
        return False

    def as_python_traceback(self) -> None:
        return None
