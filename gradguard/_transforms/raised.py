"""An eager call of a checked function that raises, and so has no result to check.

JAX does that under `jax_debug_nans`, and Equinox's `error_if` does it for a solver that gives up.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from .._program import compat
from .._program.library_errors import is_library_error
from .._program.subject import Subject
from .._report import GradientError, Report
from .._runtime.faults import PlainFault
from .watch import Wrapper

_EXPLAIN = "_gradguard_explain"  # the attribute of an error that is explained only if nothing catches it


@contextlib.contextmanager
def explaining_errors(wrapper: Wrapper, make_subject: Callable[[], Subject]) -> Iterator[None]:
    """Around a call. The error goes on as it was, unless the call's `on_fault` raises another."""
    try:
        yield
    except Exception as error:
        is_jaxs = isinstance(error, FloatingPointError) and (jax.debug_nans.value or jax.debug_infs.value)
        if isinstance(error, GradientError) or not (is_jaxs or is_library_error(error)):
            raise
        if compat.is_staging():
            raise
        if wrapper.screen and not is_jaxs:
            explain_if_uncaught(error, make_subject)
            raise
        if is_jaxs:
            error.add_note(
                "jax_debug_nans raised this. It also stops at harmless NaNs: switch it off to let gradguard judge."
            )
        _deliver(wrapper, error, _explained(error, make_subject))
        raise


def _explained(error: Exception, make_subject: Callable[[], Subject]) -> Report:
    from .explain import explain_for_error  # a healthy step doesn't import the diagnosis

    return explain_for_error(error, make_subject)


def _deliver(wrapper: Wrapper, error: Exception, report: Report) -> None:
    if not report.findings or wrapper.channel.policy == "status":
        return
    try:
        wrapper.channel.deliver(PlainFault(None, lambda: report, lambda report: report))
    except GradientError as ours:
        if not is_library_error(error):
            raise
        both = _also_a(type(error))(ours.report)
        vars(both).update(vars(error))
        raise both from None


@functools.cache
def _also_a(kind: type[Exception]) -> type[GradientError]:
    """Code that catches a solver's error, to try again with more steps, must go on working."""
    members = {"__module__": GradientError.__module__, "__str__": GradientError.__str__}
    return type("GradientError", (GradientError, kind), members)


def explain_if_uncaught(error: Exception, make_subject: Callable[[], Subject]) -> None:
    """For a check that the user didn't ask for. Their program may expect the error, and a replay takes seconds."""
    setattr(error, _EXPLAIN, functools.partial(_explained, error, make_subject))


def report_on_uncaught(error: BaseException) -> Report | None:
    explain = getattr(error, _EXPLAIN, None)
    return explain() if explain else None
