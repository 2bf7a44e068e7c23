"""A hard limit on a diagnosis's time.

Nothing interrupts XLA while it compiles or runs. So a diagnosis gets a thread of its own, and its caller only waits:
that keeps the caller free to show progress, to give up at the deadline, and to see Ctrl-C.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from .._jax.config import TracingSettings, lenient
from .._jax.meshes import current_mesh
from .._jaxpr.rewrite.callbacks import gate
from .._process.exit import make_safe_to_leave_behind
from .._report.display.progress import StatusLine
from .._settings import budget_on_request
from .deadline import Deadline, OutOfTime, begin_stage, current_deadline, spanned_devices, until
from .worker import enter_background, in_background

POLL_SECONDS = 0.1  # often enough that the clock on the progress line looks live
EXIT_GRACE_SECONDS = 0.5  # enough for a diagnosis that is between two operations to stop
EXIT_PATIENCE_SECONDS = 60.0  # where it isn't safe to leave one behind; few compilations take longer

_Result = TypeVar("_Result")

# An event for each task that was given up on, set when its thread leaves. `Thread.is_alive` is wrong after Ctrl-C.
_stragglers: list[threading.Event] = []


def within(seconds: float, task: Callable[[], _Result], values: Sequence[Any] = ()) -> _Result:
    """Run a task on a thread of its own, and raise what it raises.

    Of the caller's JAX contexts, only the default device and the `TracingSettings` are carried over.

    After `seconds`, raise OutOfTime. The task then stops by itself, once the operation that it is in returns. If any
    of the `values` that it works on spans processes, they all stop together, at the end of a stage.
    """
    deadline = Deadline(seconds, spanned_devices(values))
    results: list[_Result] = []
    errors: list[BaseException] = []
    done = threading.Event()
    device, arithmetic = jax.default_device.value, TracingSettings.current()

    def run() -> _Result:
        callers = arithmetic.applied(), jax.default_device(device), lenient()
        quiet = jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow")
        with contextlib.ExitStack() as stack:
            for context in (until(deadline), *callers, *quiet):
                stack.enter_context(context)
            return task()

    def apart() -> None:
        enter_background()
        try:
            results.append(run())
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    try:
        try:
            threading.Thread(target=apart, name="gradguard-replay", daemon=True).start()
        except RuntimeError:  # Python starts no thread while it exits
            done.set()
            return run()
        _wait(done, deadline)
    finally:
        if not done.is_set():
            deadline.abandoned = True
            _stragglers.append(done)
    if errors:
        raise errors[0]
    return results[0]


def _wait(done: threading.Event, deadline: Deadline) -> None:
    with StatusLine(wanted=not in_background()) as line:
        while not done.wait(POLL_SECONDS):
            if deadline.must_stop_now():
                raise OutOfTime(deadline.stage)
            line.show(deadline.stage)


class Budget:
    """The time for one call by the user, such as an audit, which all of its parts share. `values` are its arrays."""

    def __init__(self, values: Sequence[Any] = ()) -> None:
        self._values = values
        self.deadline = Deadline(budget_on_request(), spanned_devices(values))

    def replay(self, task: Callable[[], _Result]) -> _Result:
        """`within` the time that is left."""
        return within(self.deadline.seconds_left, task, self._values)

    def run(self, stage: str, task: Callable[[], _Result]) -> _Result:
        """Like `replay`, for a single stage that runs on the caller's mesh."""
        if current_deadline():  # it is one step of a larger task, which already has its thread
            return task()
        mesh = current_mesh()

        def staged() -> _Result:
            begin_stage(stage)
            with jax.set_mesh(mesh):
                return jax.block_until_ready(task())

        return self.replay(staged)


def has_stragglers() -> bool:
    return not _all_leave_within(0)


def join_stragglers() -> None:
    """Called as Python exits, which must neither wait for a task that was given up on, nor crash because of it."""
    if _all_leave_within(EXIT_GRACE_SECONDS):
        return
    gate.shut(EXIT_PATIENCE_SECONDS)
    _all_leave_within(EXIT_GRACE_SECONDS)  # a replay that is between two callbacks reaches the gate meanwhile
    if not make_safe_to_leave_behind(EXIT_PATIENCE_SECONDS):
        _all_leave_within(EXIT_PATIENCE_SECONDS)


def _all_leave_within(seconds: float) -> bool:
    end = time.monotonic() + seconds
    return all(done.wait(max(end - time.monotonic(), 0)) for done in _stragglers)
