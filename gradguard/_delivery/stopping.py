"""How a loop over a failing compiled step is stopped, although it never gives gradguard control again.

- On one CPU device, the fifth failing step waits for the report and fails with it.
- Several processes do the same, on every device at once, so that none is left waiting for the others. Their report
  needs no replay.
- Elsewhere a callback must not wait for a replay. On a GPU it holds a lock that the replay's autotuning needs. On
  several devices the callbacks would occupy the threads that a replay needs, and the steps run ahead of Python, so a
  loop might never see the error. There the step is *recalled*: JAX's caches are cleared, so its next call traces the
  checked function again, and that raises. A long `scan` has no next call, so it is made to fail without waiting for
  the report.
- On an accelerator a loop reports only when it ends. A `while_loop` might never, so it is left after as many failing
  iterations as stop a `scan` on a CPU, and its step then fails.
"""

import jax

from .._jax.placement import Placement
from .._settings import settings
from . import output
from .faults import Fault
from .runs import OnFault, Run

STOP_AT = 5  # a loop runs on while its report is written, but not past this failing step
STOP_AT_IN_LOOP = 1000  # a shorter scan runs to its end, so that its fault can be raised as a GradientError
MAX_UNDER_WAY = 40  # XLA queues up to 32 steps for a device; any more after a recall were compiled ahead of time


def must_fail_now(run: Run, fault: Fault, placement: Placement) -> bool:
    """Called in the callback of each failing step. If it says so, the run has an error for that callback to raise."""
    number, stop_at = run.steps + 1, STOP_AT_IN_LOOP if placement.calls_in_loop else STOP_AT
    is_due = run.policy == "raise" and number % stop_at == 0
    if placement.spans_processes:
        if not placement.callback_can_raise:
            return False
        # Only the count is the same in every process. A report may be ready in just some, and a handler raise in some.
        if not (is_due and placement.together):
            return False
        run.wait_for_error()
        return bool(run.errors)

    may_be_the_same_step = placement.calls_in_loop or fault.is_check  # `jax.checkpoint` runs a check twice
    has_error = bool(run.errors) and (number > stop_at or not may_be_the_same_step)
    if placement.devices == 1 and not placement.on_accelerator and not placement.is_repeated:
        if is_due:
            run.wait_for_error(STOP_AT * settings.time_budget)  # enough for the steps before it, unless a handler hangs
        return has_error or (is_due and bool(run.errors))

    if run.recalled_at is None:
        if has_error or (is_due and fault.line is not None):  # a fault without a line may turn out to be harmless
            run.recalled_at = number
            output.aside(jax.clear_caches)
        return False
    # A shard that failed alone would leave the others waiting for it.
    can_fail = placement.together and placement.callback_can_raise
    return has_error and can_fail and number > run.recalled_at + MAX_UNDER_WAY


def can_end_while_loop(placement: Placement) -> bool:
    """Whether a `while_loop` that reports only when it ends may be ended early: all shards leave it, and then fail."""
    return placement.in_while and placement.together and placement.callback_can_raise and not placement.spans_processes


def fail_if_ended_early(policy: OnFault, fault: Fault, placement: Placement) -> None:
    """Spoil the results of a step whose `while_loop` was ended for failing, so that nobody takes them for whole."""
    is_stopping = policy == "raise" and fault.line is not None and can_end_while_loop(placement)
    if is_stopping and fault.repeats >= STOP_AT_IN_LOOP:
        raise _stopped_after(fault.repeats)


def _stopped_after(steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"gradguard stopped this loop after {steps} failing steps. "
        "The report follows in the log, and gg.wait() raises it."
    )


def fail_if_overdue(run: Run, placement: Placement) -> None:
    """End a compiled loop that has gone on failing after its recall, and keeps the devices from the replay.

    The run stays open, so its report is still logged and raised.
    """
    if run.policy != "raise" or run.recalled_at is None or not (placement.calls_in_loop and placement.together):
        return
    if placement.callback_can_raise and run.steps > run.recalled_at + MAX_UNDER_WAY:
        raise _stopped_after(run.steps)
