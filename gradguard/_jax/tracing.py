"""Which transformations are under way on this thread."""

import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from traceback import walk_stack
from typing import Any

import jax
import jax.core

from .source_files import private_path
from .versions import from_core

set_current_trace = from_core("set_current_trace")
take_current_trace = from_core("take_current_trace")
trace_state = from_core("get_opaque_trace_state")
_find_top_trace = from_core("find_top_trace")
_is_under_jit = from_core("unsafe_am_i_under_a_jit_DO_NOT_USE")
_LOOPS_FILE = private_path("lax", "control_flow", "loops.py")
with jax.core.eval_context():
    _UNTRANSFORMED = trace_state()


def current_trace() -> Any:
    return _find_top_trace(())


def is_untransformed() -> bool:
    """Whether no JAX transformation at all is under way."""
    return trace_state() == _UNTRANSFORMED


def is_staging() -> bool:
    """Whether operations are being recorded into a jaxpr, as under `jit`, so that even constants give tracers."""
    return _is_under_jit()


def is_live(tracer: jax.core.Tracer) -> bool:
    """Whether a tracer belongs to a transformation that is under way, and not to one that has ended."""
    trace = current_trace()
    while trace is not None and trace is not tracer._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_from_current_trace(tracer: jax.core.Tracer) -> bool:
    return tracer._trace is current_trace()


def is_tracing_loop() -> bool:
    """Whether the body of a `scan` or `while_loop` is being traced."""
    return any(code.co_filename == _LOOPS_FILE for code in _running_code())


def is_transposing() -> bool:
    """Whether `jax.linear_transpose` is tracing its function."""
    api = inspect.getfile(inspect.unwrap(jax.linear_transpose))
    return any(code.co_filename == api and code.co_name.endswith("linear_transpose") for code in _running_code())


def is_probing_a_cast() -> bool:
    """Whether JAX asks for a tracer's value only to see if it can skip a cast, as it does at nearly every cast.

    Call this straight from a tracer's `to_concrete_value`, since only the nearest frames are searched.
    """
    return any(code.co_name == "_convert_element_type" for code in itertools.islice(_running_code(), 7))


def is_in_callback() -> bool:
    """Whether a compiled program has called the Python code that is running."""
    return any(code.co_name == "_wrapped_callback" for code in _running_code())


def _running_code() -> Iterator[types.CodeType]:
    """The code of each frame on this thread's stack. JAX has no other way to tell what a trace is for."""
    return (frame.f_code for frame, _ in walk_stack(sys._getframe()))
