"""A hard limit on a diagnosis's time."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

import jax

from .._program import compat
from .._program.tape import OutOfTime, set_deadline
from .worker import enter_background


def within(seconds: float, task: Callable[[], None], x64: bool) -> None:
    """Run a task on a thread of its own, clear of the caller's JAX contexts, and raise what it raises.

    After `seconds`, raise OutOfTime. The task then stops by itself, once the operation that it is in returns.
    """
    errors: list[BaseException] = []
    deadline = [time.monotonic() + seconds]

    def run() -> None:
        set_deadline(deadline)
        quiet = jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow")
        with contextlib.ExitStack() as stack:
            for context in (jax.enable_x64(x64), compat.lenient(), *quiet):
                stack.enter_context(context)
            task()

    def apart() -> None:
        enter_background()
        try:
            run()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=apart, name="gradguard-replay", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it exits
        return run()
    try:
        thread.join(None if math.isinf(seconds) else seconds)
    finally:
        deadline[0] = 0
    if thread.is_alive():
        stragglers.append(thread)
        raise OutOfTime
    if errors:
        raise errors[0]
    return None


stragglers: list[threading.Thread] = []  # Python aborts if one of these is still inside XLA when it exits


def join_stragglers() -> None:
    """Called as Python exits."""
    for thread in stragglers:
        thread.join(60)
