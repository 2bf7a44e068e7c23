"""A call of a checked function that raises, and so has no result to check.

JAX does that under `jax_debug_nans`, and Equinox's `error_if` does it for a solver that gives up. An eager call
is explained once it has raised. A compiled one is gone by then, so it sends its arguments just before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .._calls.call import Traced
from .._calls.subject import Subject
from .._delivery.faults import PlainFault
from .._jax.tracing import is_staging
from .._jaxpr.identify.library_errors import is_library_error
from .._report import GradientError, Report
from .recording import Recording, Staged
from .step import Signals
from .wrapper import Watch, Wrapper

_EXPLAIN = "_gradguard_explain"  # the attribute of an error that is explained only if nothing catches it


@contextlib.contextmanager
def explaining_errors(wrapper: Wrapper, make_subject: Callable[[bool], Subject]) -> Iterator[None]:
    """Around a call. The error goes on as it was, unless the call's `on_fault` raises another.

    `make_subject` is told whether the user has asked for all that can be found, as `jax_debug_nans` does.
    """
    try:
        yield
    except Exception as error:
        is_jaxs = isinstance(error, FloatingPointError) and (jax.debug_nans.value or jax.debug_infs.value)
        if isinstance(error, GradientError) and is_library_error(cause := error.__context__):
            raise _as_both(error, cause) from None  # a check further in has explained it
        if isinstance(error, GradientError) or not (is_jaxs or is_library_error(error)):
            raise
        if is_staging():
            raise
        if wrapper.screen and not is_jaxs:
            explain_if_uncaught(error, functools.partial(make_subject, True))
            raise
        if is_jaxs:
            error.add_note(
                "jax_debug_nans raised this. It also stops at harmless NaNs: switch it off to let gradguard judge."
            )
        _deliver(wrapper, error, _explained(error, make_subject, on_request=is_jaxs))
        raise


def _explained(error: Exception, make_subject: Callable[[bool], Subject], on_request: bool) -> Report:
    from .._diagnose.reports import explain_for_error  # a healthy step doesn't import the diagnosis

    return explain_for_error(error, make_subject, on_request)


def _deliver(wrapper: Wrapper, error: Exception, report: Report) -> None:
    if not report.findings or wrapper.channel.policy == "status":
        return
    try:
        wrapper.channel.deliver(PlainFault(None, lambda: report, lambda report: report))
    except GradientError as ours:
        if not is_library_error(error):
            raise
        raise _as_both(ours, error) from None


def _as_both(ours: GradientError, theirs: Any) -> GradientError:
    """Code that catches a solver's error, to try again with more steps, must go on working."""
    if isinstance(ours, type(theirs)):
        return ours
    both = _also_a(type(theirs))(ours.report)
    vars(both).update(vars(theirs))
    return both


@functools.cache
def _also_a(kind: type[Exception]) -> type[GradientError]:
    members = {"__module__": GradientError.__module__, "__str__": GradientError.__str__}
    return type("GradientError", (GradientError, kind), members)


def send_ahead_of_errors(wrapper: Wrapper, recording: Recording, subject: Callable[[Traced], Subject]) -> None:
    """Have a staged call send its arguments when a library is about to raise. `wrapper` must be a quiet one."""
    if not isinstance(recording, Staged) or not recording.pure or wrapper.channel.policy == "status":
        return

    def before_error(values: Sequence[Any], will_raise: Any) -> Any:
        watch, signals = Watch(wrapper, recording), Signals(raises=will_raise)
        return watch.trip([], will_raise, signals, values, lambda: ([], []), lambda traced, _: subject(traced))[1]

    recording.before_error = before_error


def explain_if_uncaught(error: Exception, make_subject: Callable[[], Subject]) -> None:
    """For a check that the user didn't ask for. Their program may expect the error, and a replay takes seconds."""
    setattr(error, _EXPLAIN, functools.partial(_explained, error, lambda _: make_subject(), True))


def report_on_uncaught(error: BaseException) -> Report | None:
    explain = getattr(error, _EXPLAIN, None)
    return explain() if explain else None
