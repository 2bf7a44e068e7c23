"""Noticing that JAX compiles something.

JAX has no public hook for that. It does time each lowering of a jaxpr to MLIR, and sends the duration to the listeners
of `jax.monitoring` under a name that is private. Lowering happens once for each new program, even if the executable is
then found in the persistent cache.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .config import listening


@contextlib.contextmanager
def record_compilations() -> Iterator[list[str]]:
    """Yield a list that gets an item for each program that JAX lowers in the block."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    with listening(listen):
        yield events
