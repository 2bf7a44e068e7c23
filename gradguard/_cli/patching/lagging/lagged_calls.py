"""Dispatches the lagged calls of one session, checks them a few calls later, and makes them again after a fault."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core

from ...._calls.call import TracedCall
from ...._checked.discarded.failure_tracker import FailureTracker
from ...._checked.discarded.fault_filter import HeldFault
from ...._delivery import waiting
from ...._delivery.worker import in_background, is_foreign
from ...._device.tripwire import is_set
from ...._jax.config import is_debugging
from ...._jax.tracebacks import as_if_called_from
from ...._jax.tracing import is_in_callback
from ...._jaxpr.finiteness import NAN, worst
from ...._process.fork import after_fork
from ...._report import GradientError, Report
from ...._report.enums import Kind
from ...._report.evidence.unlocated import Flagged, NotLocated
from ...._report.messages import describe
from ...._settings import settings
from ...._source.frames import frames_of, user_frames
from ...._watch.history.recorder import LAG, LEFT_RUNNING
from ..program import JittedCall
from ..session import OuterCall, Session
from .call_history import CallHistory, LaggedCall
from .gates import gates
from .plans import CallPlan, CallPlans

# After a fault, or a history that wasn't worth its snapshot, so many calls get the ordinary check. That bounds the work
# that is done twice in a program which discards a bad step now and then.
PAUSE = 128

NOT_LAGGED: Any = object()


class LaggedCalls:
    """The lagged calls of one session. Only the main thread makes them, but any thread may have them checked.

    It is a `waiting.Watcher`, so that `gg.wait()` checks them too.
    """

    def __init__(self, session: Session) -> None:
        self._session, self.thread = session, threading.main_thread()
        self._gates: contextlib.ExitStack | None = None
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._busy: threading.Thread | None = None  # the one that is making or checking a call
        self._history: CallHistory | None = None
        self._checked = 0  # how many of the history's calls are known to be healthy
        self._pause = 0
        self._deferring: dict[FailureTracker, bool] = {}  # the `gradients` of the history's plans
        self._deferred: dict[FailureTracker, HeldFault] = {}
        self._is_dispatching = self._has_seen_a_fault = False
        # The error that has stopped the script. It stays *due* until a jitted call has raised it, since an error from
        # reading an array is easily swallowed: `logging` does that, and so does NumPy.
        self._error: GradientError | None = None
        self._is_due = False

    def call(self, plans: CallPlans, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call, and return its result. Returns `NOT_LAGGED`, without calling, if it needs the ordinary check."""
        if threading.current_thread() is not self.thread or is_debugging() or not settings.enabled:
            return NOT_LAGGED
        with self._lock:
            if self._busy or self._is_due:
                return NOT_LAGGED
            if self._pause:
                self._pause -= 1
                return NOT_LAGGED
            leaves, tree = jax.tree.flatten((args, kwargs))
            if (plan := plans.find(leaves, tree)) is None:
                return NOT_LAGGED
            self._busy = self.thread
            try:
                return self._call(plan, plans, leaves, JittedCall(plan.plain, args, kwargs))
            except GradientError:
                self._is_due = False
                raise
            finally:
                self._busy = None

    def _call(self, plan: CallPlan, plans: CallPlans, leaves: list[Any], program: JittedCall) -> Any:
        # Earlier calls are checked first. If that raises, this call's arguments have not been donated yet.
        if self._history and self._history.is_full:
            self._end_history()
        elif self._history and len(self._history.calls) - self._checked >= LAG:
            self._check(leaving=LEFT_RUNNING)
        if self._pause:
            return NOT_LAGGED
        history = self._history or self._begin_history()
        if (arguments := history.keep(plan, leaves, plans.passed_before)) is None:
            self._end_history()
            self._pause = PAUSE
            return NOT_LAGGED

        self._deferring |= plan.gradients
        result = self._dispatch(program)
        results = jax.tree.leaves(result)
        history.append(plan, arguments, results, has_a_nan := plan.has_a_nan(results))
        self._session.calls += 1
        if isinstance(has_a_nan, bool) or self._deferred:
            self._check(leaving=0)
        return result

    def _dispatch(self, program: JittedCall) -> Any:
        """Call the plain function. JAX may compile it anew, and its gradients then ask the session for the call."""
        before = self._session.replace_outer_call(OuterCall(program, None))
        self._is_dispatching = True
        try:
            return program.fun(*program.args, **program.kwargs)
        finally:
            self._is_dispatching = False
            self._session.replace_outer_call(before)

    def _begin_history(self) -> CallHistory:
        self._history, self._checked, self._error = CallHistory(), 0, None
        if self._gates is None:
            self._gates = contextlib.ExitStack()
            self._gates.enter_context(gates(self._before_output, self._before_delete))
            waiting.add_watcher(self)
        return self._history

    def defers(self, tracker: FailureTracker, fault: HeldFault) -> bool:
        """In a callback: take a gradient's fault if it is from a lagged call. Making that call again will judge it."""
        self._has_seen_a_fault = True
        thread = threading.current_thread()
        may_be_lagged = is_foreign(thread) or (thread is self.thread and self._is_dispatching)
        if not may_be_lagged or tracker not in self._deferring:
            return False
        self._deferred.setdefault(tracker, fault)
        return True

    def _check(self, leaving: int) -> None:
        """Check the calls in order, except for the latest `leaving`."""
        if (history := self._history) is None or not history.calls:
            return
        try:
            end = len(history.calls) - leaving
            if any(map(LaggedCall.has_failed, history.calls[self._checked : end])) or self._deferred:
                self._on_fault(history)
            else:
                self._checked = end
        except GradientError as error:
            self._error, self._is_due = error, True
            raise
        except Exception:  # a call has failed on the device
            self._drop_history()
            raise

    def _end_history(self) -> None:
        self._check(leaving=0)
        self._drop_history()

    def _drop_history(self) -> None:
        self._history, self._deferring, self._deferred = None, {}, {}

    def _on_fault(self, history: CallHistory) -> None:
        """Make the history's calls again, with the ordinary check."""
        session = self._session
        failing = [call for call in history.calls[self._checked :] if call.has_failed()]
        deferred = [(fault, self._deferring[tracker]) for tracker, fault in self._deferred.items()]
        self._drop_history()
        self._pause, self._has_seen_a_fault, count = PAUSE, False, session.calls
        traced: dict[CallPlan, TracedCall] = {}

        def make_call(call: LaggedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if call.plan not in traced:
                # If JAX has to trace it anew, its operations must not be given the line that is set below.
                traced[call.plan] = JittedCall(call.plan.plain, args, kwargs).traced
            with self._called_as(call):
                result = call.plan.judged(*args, **kwargs)
            self._has_seen_a_fault |= is_set(call.plan.test.flag(jax.tree.leaves(result)))
            return result

        try:
            with jax.core.eval_context(), jax.transfer_guard("allow"):
                if history.is_complete:
                    history.repeat(make_call)
                if not self._has_seen_a_fault:
                    self._on_unrepeated(failing[0] if failing else history.calls[-1], deferred)
        finally:
            session.calls = count

    def _on_unrepeated(self, call: LaggedCall, deferred: list[tuple[HeldFault, bool]]) -> None:
        """Report a fault that didn't come again. A GPU's scatters, for one, add in another order each time.

        A gradient's fault has brought its own arguments along. If the program can discard such a step, the next calls
        show whether it has.
        """
        with self._called_as(call):
            for held, can_be_discarded in deferred:
                if not can_be_discarded and not self._session.is_allowed_now():
                    held.deliver(held.fault)
            if not deferred:
                reason = "this call returned a NaN, and gradguard could not repeat that."
                finding = describe(NotLocated(Flagged(Kind.NONFINITE), reason))
                finding.frames = user_frames([call.traceback])
                self._session.tell(Report([finding]))

    @contextlib.contextmanager
    def _called_as(self, call: LaggedCall) -> Iterator[None]:
        """A context in which reports and `--allow` see the lines that made a call, and not those that are running."""
        stack = [(frame.file, frame.line) for frame in frames_of(call.traceback)]
        with as_if_called_from(call.traceback), self._session.called_from(stack):
            yield

    def _must_stand_back(self) -> bool:
        """Whether this thread is gradguard's or XLA's, or is in the middle of making or checking a call."""
        thread = threading.current_thread()
        return thread is self._busy or in_background() or is_foreign(thread)

    def _try(self, check: Callable[[], None]) -> None:
        """Make a check on any thread. Its error is only kept."""
        with self._lock, contextlib.suppress(GradientError):
            self._busy = threading.current_thread()
            try:
                check()
            finally:
                self._busy = None

    def _cut_short(self) -> None:
        if self._history and len(self._history.calls) < LAG and not self._history.is_full:
            self._pause = PAUSE
        self._end_history()

    def end(self) -> None:
        """Check all calls, and drop the history. This comes before any other check, so faults keep their order."""
        if (self._history or self._is_due or self._busy) and not self._must_stand_back():
            self._try(self._cut_short)
            if self._error and self._is_due and threading.current_thread() is self.thread:
                self._is_due = False
                raise self._error

    @property
    def _has_unchecked_calls(self) -> bool:
        return (history := self._history) is not None and self._checked < len(history.calls)

    def _before_output(self, array: jax.Array | None) -> None:
        """Check all calls before the script reads an array, overwrites a file or exits."""
        if not (self._has_unchecked_calls or self._error or self._busy) or self._must_stand_back():
            return
        if _looking.at_array or is_in_callback():
            return
        # Another thread is stopped only at a NaN. It may be a data loader, for which the script would wait for ever.
        if threading.current_thread() is not self.thread and array is not None and not _holds_a_nan(array):
            return
        self._try(lambda: self._check(leaving=0))
        if self._error and (self._is_due or (array is not None and _holds_a_nan(array))):
            raise self._error

    def _before_delete(self) -> None:
        if self._history and not self._must_stand_back():
            self._try(self._cut_short)

    def close(self) -> None:
        """Forget all calls, checked or not, and take the gates out."""
        self._drop_history()
        self._error, self._is_due = None, False
        if self._gates:
            self._gates.close()
            self._gates = None

    @property
    def is_done(self) -> bool:
        return self._gates is None

    def catch_up(self, is_ending: bool = False) -> None:
        """Check all calls. Unlike `end`, this raises no error that has been raised before."""
        if self._has_unchecked_calls:
            self.end()

    def end_without_replays(self) -> None:
        """With several processes no call is lagged, so there is nothing to do."""


class _Looking(threading.local):
    at_array = False


_looking = _Looking()


def _holds_a_nan(array: jax.Array) -> bool:
    _looking.at_array = True  # this is a read too, which must pass the gate
    try:
        with jax.core.eval_context(), jax.transfer_guard("allow"):
            return not array.is_deleted() and worst(array) == NAN
    finally:
        _looking.at_array = False
