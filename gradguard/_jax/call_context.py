"""The settings under which a jitted function is called, so that the call can be made again later and elsewhere.

Under other settings JAX would miss its cache, and trace the function anew. It has no public way to list them all.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from .config import TracingSettings
from .meshes import current_mesh

_trace_context: Callable[[], Hashable] | None = getattr(sys.modules["jaxlib._jax"].config, "trace_context", None)


def cache_context() -> Hashable:
    """All settings that are part of the key of `jit`'s cache. None if this JAX doesn't tell them."""
    return _trace_context and _trace_context()


class CallContext(NamedTuple):
    """The settings that a script commonly sets around its calls."""

    tracing: TracingSettings
    mesh: Any
    device: Any

    @staticmethod
    def current() -> "CallContext | None":
        """None if this thread has other settings too, which `applied` wouldn't bring back."""
        context = CallContext(TracingSettings.current(), current_mesh(), jax.default_device.value)

        def restored() -> Hashable:
            with context.applied():
                return cache_context()

        try:
            with ThreadPoolExecutor(1) as fresh_thread:
                return context if _trace_context and fresh_thread.submit(restored).result() == cache_context() else None
        except RuntimeError:  # Python starts no thread while it exits
            return None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        # Setting an empty mesh where there is none would change the cache's key.
        mesh = jax.set_mesh(self.mesh) if self.mesh != current_mesh() else contextlib.nullcontext()
        device = jax.default_device(self.device)
        with mesh, device, self.tracing.applied(), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            yield
