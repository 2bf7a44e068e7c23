"""Keeping a replay's `pure_callback`s from running while Python exits.

A replay that was given up on may still be running then. If it is inside a Python callback, or enters one, while the
interpreter is being taken down, the process aborts. So each callback passes a barrier, which is shut at exit. The next
callback then waits there for ever.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from jax.extend import core

from ..._jax.equations import with_params


class _ExitBarrier:
    """A context manager that counts the callbacks inside it, and blocks new ones once it is shut."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside, self._open = 0, True

    def __enter__(self) -> None:
        with self._changed:
            if self._open:
                self._inside += 1
                return
        threading.Event().wait()  # until the process ends

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    def shut(self, seconds: float) -> None:
        """Let no more callbacks in, and wait up to `seconds` for those inside to return."""
        with self._changed:
            self._open = False
            self._changed.wait_for(lambda: not self._inside, seconds)


exit_barrier = _ExitBarrier()


@dataclasses.dataclass(frozen=True)
class _BehindBarrier:
    """A callback that passes the barrier first. It is equal for equal callbacks, so that JAX's caches still work."""

    callback: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        with exit_barrier:
            return self.callback(*args)


def with_exit_barrier(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr whose `pure_callback`s pass the barrier, at any depth."""

    def changes(eqn: core.JaxprEqn) -> dict[str, Any]:
        if eqn.primitive.name != "pure_callback" or isinstance(eqn.params["callback"], _BehindBarrier):
            return {}
        return {"callback": _BehindBarrier(eqn.params["callback"])}

    return with_params(jaxpr, changes)
