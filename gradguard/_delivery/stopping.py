"""Stopping a loop over a compiled step that keeps failing.

Such a loop never calls gradguard's Python code again, except for the callback of each failing step. What that callback
can do depends on the devices:

- On one CPU device, the fifth failing step waits for the report and raises it.
- With several processes the same happens, on every device at once, so that none is left waiting for the others. Their
  report needs no replay.
- Elsewhere a callback must not wait for a replay. On a GPU it holds a lock that the replay's autotuning needs. On
  several devices the callbacks would occupy the threads that a replay needs, and the steps run ahead of Python, so a
  loop might never see the error. So the callback clears JAX's caches instead. The step's next call then traces the
  checked function again, and that raises. A long `scan` has no next call, so its callback raises without waiting for
  the report.
- On an accelerator a compiled loop reports only when it ends, and a `while_loop` on NaNs might never end. So it is left
  after as many failing iterations as stop a `scan` on a CPU, and the step around it then fails.
"""

import jax

from .._jax.placement import Placement
from .._settings import settings
from . import output
from .fault_queue import FaultQueue, OnFault
from .faults import Fault

STOP_AT = 5  # a loop runs on while its report is written, but not past this failing step
STOP_AT_IN_LOOP = 1000  # a shorter scan runs to its end, so that its fault can be raised as a GradientError
# XLA queues up to 32 steps for a device. If more than that fail after the caches were cleared, the program was compiled
# ahead of time or is a loop, and won't be traced again.
MAX_UNDER_WAY = 40


def must_fail_now(queue: FaultQueue, fault: Fault, placement: Placement) -> bool:
    """Whether the callback of a failing step should raise. If so, the queue has the error for it."""
    number, stop_at = queue.steps + 1, STOP_AT_IN_LOOP if placement.calls_in_loop else STOP_AT
    is_due = queue.policy == "raise" and number % stop_at == 0
    if placement.spans_processes:
        if not placement.callback_can_raise:
            return False
        # All processes must fail at the same step, so only the count may decide. Whether a report is ready, or a
        # handler has raised, can differ between them.
        if not (is_due and placement.together):
            return False
        queue.wait_for_error()
        return bool(queue.errors)

    # The step that made the error should finish, so that Python can raise a proper `GradientError` after it.
    may_be_the_same_step = placement.calls_in_loop or fault.is_check  # `jax.checkpoint` runs a check twice
    has_error = bool(queue.errors) and (number > stop_at or not may_be_the_same_step)
    if placement.devices == 1 and not placement.on_accelerator and not placement.is_repeated:
        if is_due:
            queue.wait_for_error(
                STOP_AT * settings.time_budget
            )  # enough for the steps before it, unless a handler hangs
        return has_error or (is_due and bool(queue.errors))

    if queue.cleared_caches_at is None:
        if has_error or (is_due and fault.line is not None):  # a fault without a line may turn out to be harmless
            queue.cleared_caches_at = number
            output.on_log_thread(jax.clear_caches)
        return False
    # A shard that failed alone would leave the others waiting for it.
    can_fail = placement.together and placement.callback_can_raise
    return has_error and can_fail and number > queue.cleared_caches_at + MAX_UNDER_WAY


def can_end_while_loop(placement: Placement) -> bool:
    """Whether a failing `while_loop` can be left early: all shards must leave together, and be able to raise then."""
    return placement.in_while and placement.together and placement.callback_can_raise and not placement.spans_processes


def fail_if_ended_early(policy: OnFault, fault: Fault, placement: Placement) -> None:
    """Raise in the callback if a `while_loop` was left early, so that nobody takes its results for complete."""
    is_stopping = policy == "raise" and fault.line is not None and can_end_while_loop(placement)
    if is_stopping and fault.repeats >= STOP_AT_IN_LOOP:
        raise _stopped_after(fault.repeats)


def _stopped_after(steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"gradguard stopped this loop after {steps} failing steps. "
        "The report follows in the log, and gg.wait() raises it."
    )


def fail_if_overdue(queue: FaultQueue, placement: Placement) -> None:
    """Raise in the callback of a compiled loop that is still failing long after JAX's caches were cleared.

    Such a loop keeps the replay off the devices. The queue stays open, so its report is still logged and raised.
    """
    if (
        queue.policy != "raise"
        or queue.cleared_caches_at is None
        or not (placement.calls_in_loop and placement.together)
    ):
        return
    if placement.callback_can_raise and queue.steps > queue.cleared_caches_at + MAX_UNDER_WAY:
        raise _stopped_after(queue.steps)
