"""A trace that looks at eager JAX code without changing how that code behaves.

JAX shows each operation to the current trace, and has no other hook. But some code asks whether there is a trace. Flax
refuses to change a module under another trace than it was made under, and `jax.set_mesh` refuses to work under any. So
a trace that only looks has to pass for the one around it.
"""

import functools
import inspect
import sys
import weakref
from typing import Any

import jax

from ..custom_traces import OperationTrace
from ..tracing import current_trace, is_untransformed, trace_state


class UnseenTrace(OperationTrace):
    """A trace without tracers of its own, which Flax and `jax.set_mesh` take for the one around it."""

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        _let_meshes_be_set()

    @property
    def _weakref(self) -> Any:
        """What JAX tells traces apart by.

        Flax asks through `get_opaque_trace_state`, and gets that of the trace around this one. `jit` must get this
        trace's own, or it would run a cached call without showing it to this trace.
        """
        if sys._getframe(1).f_code is not trace_state.__code__:
            return self._own_reference
        trace = self.parent_trace
        while isinstance(trace, UnseenTrace):
            trace = trace.parent_trace
        return trace._weakref

    @_weakref.setter
    def _weakref(self, reference: weakref.ref[Any]) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._own_reference = reference


@functools.cache
def _let_meshes_be_set() -> None:
    """Replace JAX's `trace_state_clean` by one that overlooks an `UnseenTrace` when `jax.set_mesh` is asking."""
    core, mesh_file = trace_state.__globals__, inspect.getfile(jax.set_mesh)
    is_clean = core["trace_state_clean"]

    def trace_state_clean() -> bool:
        return is_clean() or (sys._getframe(1).f_code.co_filename == mesh_file and is_untransformed())

    core["trace_state_clean"] = trace_state_clean
