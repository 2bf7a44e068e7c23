"""A hard limit on a diagnosis's time.

Nothing interrupts XLA while it compiles or runs. So a diagnosis gets a thread of its own, and its caller only waits:
that keeps the caller free to show progress, to give up at the deadline, and to see Ctrl-C.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import jax

from .._jax.config import TracingSettings, allow_promotion, caching_quick_compilations
from .._jax.meshes import current_mesh
from .._jaxpr.rewrite.callbacks import exit_barrier
from .._process.exit import make_safe_to_leave_behind
from .._report.display.progress import StatusLine
from .._settings import budget_on_request
from .deadline import Deadline, OutOfTime, begin_stage, current_deadline, spanned_devices, until
from .worker import enter_background, in_background

POLL_SECONDS = 0.1  # often enough that the clock on the progress line looks live
EXIT_GRACE_SECONDS = 0.5  # enough for a diagnosis that is between two operations to stop
EXIT_PATIENCE_SECONDS = 60.0  # the longest wait for a diagnosis at exit; few compilations take longer

_Result = TypeVar("_Result")

# The tasks that were given up on, and are still running. `Thread.is_alive` can't tell: it is wrong after Ctrl-C.
_abandoned: set[futures.Future[Any]] = set()


def within(seconds: float, task: Callable[[], _Result], values: Sequence[Any] = ()) -> _Result:
    """Run a task on a thread of its own, and raise what it raises.

    Of the caller's JAX contexts, only the default device and the `TracingSettings` are carried over.

    After `seconds`, raise OutOfTime. The task then stops by itself, once the operation that it is in returns. If any
    of the `values` that it works on spans processes, they all stop together, at the end of a stage.
    """
    deadline = Deadline(seconds, spanned_devices(values))
    future: futures.Future[_Result] = futures.Future()
    device, tracing = jax.default_device.value, TracingSettings.current()

    def run() -> _Result:
        with (
            until(deadline),
            tracing.applied(),
            jax.default_device(device),
            allow_promotion(),
            caching_quick_compilations(),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            return task()

    def run_in_background() -> None:
        enter_background()
        try:
            future.set_result(run())
        except BaseException as error:
            future.set_exception(error)

    try:
        try:
            threading.Thread(target=run_in_background, name="gradguard-replay", daemon=True).start()
        except RuntimeError:  # Python starts no thread while it exits
            future.cancel()
            return run()
        with StatusLine(wanted=not in_background()) as line:
            while futures.wait([future], POLL_SECONDS).not_done:
                if deadline.must_stop_now():
                    raise OutOfTime(deadline.stage)
                line.show(deadline.stage, deadline.counts, deadline.seconds_left)
    finally:
        if not future.done():
            deadline.abandoned = True
            _abandoned.add(future)
            future.add_done_callback(_abandoned.discard)
    return future.result()


class Budget:
    """The time for one call by the user, such as an audit, which all of its parts share.

    Args:
        values: The call's arrays. They tell whether several processes have to stop together.
    """

    def __init__(self, values: Sequence[Any] = ()) -> None:
        self._values = values
        self.deadline = Deadline(budget_on_request(), spanned_devices(values))

    def replay(self, task: Callable[[], _Result]) -> _Result:
        """Run a task with `within`, in the time that is left."""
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


def has_abandoned_tasks() -> bool:
    return bool(_abandoned)


def leave_abandoned_tasks() -> None:
    """At exit: see to it that Python neither waits long for a task that was given up on, nor crashes because of it."""
    if _all_end_within(EXIT_GRACE_SECONDS):
        return
    exit_barrier.shut(EXIT_PATIENCE_SECONDS)  # from here on, a replay that is about to call Python blocks for ever
    _all_end_within(EXIT_GRACE_SECONDS)  # time for a replay that is between two callbacks to get that far
    if not make_safe_to_leave_behind(EXIT_PATIENCE_SECONDS):
        _all_end_within(EXIT_PATIENCE_SECONDS)


def _all_end_within(seconds: float) -> bool:
    return not futures.wait(_abandoned.copy(), seconds).not_done
