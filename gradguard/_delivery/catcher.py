"""Catching the faults that are reported from inside a call, so that the caller can deal with them when it returns.

That is how `gg.checked(jax.jit(step))` raises the report of a check inside `step` at the very call that failed, and not
later from a background thread.
"""

import threading
from collections.abc import Hashable
from typing import Any

from .faults import Fault


class FaultCatcher:
    """A context manager around one call of a checked function from Python.

    If the call raises, the faults that were caught are delivered first, since a failed check often explains the error.

    Attributes:
        owner: Any object that is the same for all calls of this checked function.
        checks_only: Catch only failed `gg.check`s. It is false around a jitted function, where all faults are caught.
        caught: The first fault for each `Channel`.
    """

    def __init__(self, owner: Hashable, checks_only: bool) -> None:
        self.owner, self.checks_only = owner, checks_only
        self.thread = threading.current_thread()
        self.caught: dict[Any, Fault] = {}

    def __enter__(self) -> None:
        _active.append(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _active.remove(self)
        if isinstance(error, Exception):
            for channel, fault in self.caught.items():
                channel.deliver(fault)

    def catch(self, channel: Hashable, fault: Fault) -> bool:
        """Keep a fault that was on its way to `channel`. Returns False for one that this doesn't catch."""
        if self.checks_only and not fault.is_check:
            return False
        self.caught.setdefault(channel, fault)
        return True

    def deliver(self, *, checks: bool) -> None:
        """Pass on either the failed `gg.check`s or the other faults."""
        for channel, fault in self.caught.items():
            if fault.is_check == checks:
                channel.deliver(fault)


_active: list[FaultCatcher] = []  # of all threads, the innermost last


def catcher_on(thread: threading.Thread) -> FaultCatcher | None:
    return next((catcher for catcher in _active[::-1] if catcher.thread is thread), None)


def catcher_of(owner: Hashable) -> FaultCatcher | None:
    return next((catcher for catcher in _active[::-1] if catcher.owner is owner), None)
