"""Explaining a call of a checked function that raises, and so has no result to check.

JAX raises under `jax_debug_nans`, and Equinox's `error_if` does for a solver that gives up. An eager call is explained
once it has raised. A compiled step's arguments are lost by then, so it sends them to the host just before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .._calls.call import TracedCall
from .._calls.subject import Subject
from .._delivery.faults import PlainFault
from .._jax.equinox_errors import is_library_error
from .._jax.tracing import is_staging
from .._report import GradientError, Report
from .flags import StepFlags
from .recording import Recording, StagedRecording
from .reporter import Reporter
from .tripwires import CallTripwires

_EXPLAIN = "_gradguard_explain"  # an attribute that `explain_if_uncaught` sets on an error


@contextlib.contextmanager
def explaining_errors(reporter: Reporter, make_subject: Callable[[bool], Subject]) -> Iterator[None]:
    """Explain such an error from inside the block. It is raised again, unless `on_fault` raises a `GradientError`.

    `make_subject` is told whether it may run the function's Python code again. Switching on `jax_debug_nans` counts as
    asking for that.
    """
    try:
        yield
    except Exception as error:
        is_from_debug_nans = isinstance(error, FloatingPointError) and (jax.debug_nans.value or jax.debug_infs.value)
        if isinstance(error, GradientError) and is_library_error(cause := error.__context__):
            raise _as_both(error, cause) from None  # a check further in has explained it
        if isinstance(error, GradientError) or is_staging() or not (is_from_debug_nans or is_library_error(error)):
            raise
        if reporter.fault_filter and not is_from_debug_nans:
            explain_if_uncaught(error, functools.partial(make_subject, True))
            raise
        if is_from_debug_nans:
            error.add_note(
                "jax_debug_nans raised this. It also stops at harmless NaNs: switch it off to let gradguard judge."
            )
        _deliver(reporter, error, _explained(error, make_subject, on_request=is_from_debug_nans))
        raise


def _explained(error: Exception, make_subject: Callable[[bool], Subject], on_request: bool) -> Report:
    from .._diagnose.entry_points import explain_for_error  # a healthy step doesn't import the diagnosis

    return explain_for_error(error, make_subject, on_request)


def _deliver(reporter: Reporter, error: Exception, report: Report) -> None:
    if not report.findings or reporter.channel.policy == "status":
        return
    try:
        reporter.channel.deliver(PlainFault(None, lambda: report, lambda report: report))
    except GradientError as ours:
        if not is_library_error(error):
            raise
        raise _as_both(ours, error) from None


def _as_both(ours: GradientError, theirs: Any) -> GradientError:
    """A `GradientError` that is also an instance of the library's error.

    Code that catches a solver's error, to try again with more steps, must go on working.
    """
    if isinstance(ours, type(theirs)):
        return ours
    both = _subclass_of_both(type(theirs))(ours.report)
    vars(both).update(vars(theirs))
    return both


@functools.cache
def _subclass_of_both(kind: type[Exception]) -> type[GradientError]:
    members = {"__module__": GradientError.__module__, "__str__": GradientError.__str__}
    return type("GradientError", (GradientError, kind), members)


def send_ahead_of_errors(reporter: Reporter, recording: Recording, subject: Callable[[TracedCall], Subject]) -> None:
    """Have a compiled step send its arguments when a library is about to raise. The `reporter` must be quiet."""
    if not isinstance(recording, StagedRecording) or not recording.pure or reporter.channel.policy == "status":
        return

    def before_error(values: Sequence[Any], will_raise: Any) -> Any:
        tripwires, flags = CallTripwires(reporter, recording), StepFlags(raises=will_raise)
        return tripwires.trip([], will_raise, flags, values, lambda: ([], []), lambda traced, _: subject(traced))[1]

    recording.before_error = before_error


def explain_if_uncaught(error: Exception, make_subject: Callable[[], Subject]) -> None:
    """Attach the means to explain an error, for `report_on_uncaught` to use.

    `gradguard run` doesn't explain it at once, since the program may expect the error and a replay takes seconds.
    """
    setattr(error, _EXPLAIN, functools.partial(_explained, error, lambda _: make_subject(), True))


def report_on_uncaught(error: BaseException) -> Report | None:
    explain = getattr(error, _EXPLAIN, None)
    return explain() if explain else None
