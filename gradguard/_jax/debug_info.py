"""What a jaxpr says about the Python function that it was traced from. JAX keeps that for its own error messages."""

import types
from typing import Any

from jax.extend import core

from .source_files import private_path

_CHECKPOINT_FILE = private_path("ad_checkpoint.py")


def file_of(jaxpr: core.Jaxpr) -> str:
    """The file of the function, or "" if that isn't known."""
    return jaxpr.debug_info.func_filename or ""


def name_of(jaxpr: core.Jaxpr) -> str:
    return jaxpr.debug_info.func_name


def definition_of(holder: Any) -> tuple[str, int, str]:
    """The file, line and name of the function behind a jaxpr, or behind a function that a primitive holds."""
    return place_in(holder.debug_info)


def place_in(info: Any) -> tuple[str, int, str]:
    """The file, line and name in one of JAX's `DebugInfo`s. What isn't known is "" or 0."""
    return info.func_filename or "", info.func_lineno or 0, info.func_name


def is_traced_from(jaxpr: core.Jaxpr, code: types.CodeType) -> bool:
    info = jaxpr.debug_info
    return (code.co_filename, code.co_firstlineno) == (info.func_filename, info.func_lineno)


def argument_names_of(jaxpr: core.Jaxpr) -> list[str]:
    """The names of the function's arguments. There are none once the jaxpr has been transformed."""
    return [name for name in jaxpr.debug_info.arg_names or () if name]


def takes_closed_over(jaxpr: core.Jaxpr) -> bool:
    """Whether this is the body of a custom call, with inputs for the arrays that its function closes over."""
    return not is_jitted_body(jaxpr) and "" in (jaxpr.debug_info.arg_names or ())


def is_jitted_body(jaxpr: core.Jaxpr) -> bool:
    """Whether JAX traced the function as `jit` does, and so keeps the jaxpr in a cache, with its source lines."""
    return jaxpr.debug_info.traced_for == "jit"


def is_recomputation(jaxpr: core.Jaxpr) -> bool:
    """Whether this is what a hijax checkpoint computes again in the backward pass. Its lines are copied, not traced."""
    return is_jitted_body(jaxpr) and file_of(jaxpr) == _CHECKPOINT_FILE
