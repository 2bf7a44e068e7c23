"""Faults from inside a checked call that isn't compiled, held for that call to deal with when it returns.

That is how `gg.checked(jax.jit(step))` raises an inner check's report at the failing call.
"""

import threading
from collections.abc import Hashable

from .faults import Fault


class Enclosure:
    """One call. It takes faults for as long as its `with` block lasts.

    Attributes:
        wrapper: Stands for the checked function that is being called.
        checks_only: Whether it takes only the user's own checks. It takes all faults if it waits for a compiled step.
        held: The first fault from each source.
    """

    def __init__(self, wrapper: Hashable, checks_only: bool) -> None:
        self.wrapper, self.checks_only = wrapper, checks_only
        self.thread = threading.current_thread()
        self.held: dict[Hashable, Fault] = {}

    def __enter__(self) -> None:
        _open.append(self)

    def __exit__(self, *exception: object) -> None:
        _open.remove(self)

    def take(self, source: Hashable, fault: Fault) -> bool:
        if self.checks_only and not fault.is_check:
            return False
        self.held.setdefault(source, fault)
        return True


_open: list[Enclosure] = []  # of all threads, the innermost last


def on_thread(thread: threading.Thread) -> Enclosure | None:
    return next((enclosure for enclosure in _open[::-1] if enclosure.thread is thread), None)


def of_wrapper(wrapper: Hashable) -> Enclosure | None:
    return next((enclosure for enclosure in _open[::-1] if enclosure.wrapper is wrapper), None)
