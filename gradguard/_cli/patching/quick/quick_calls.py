"""Makes the quick calls of one session, and makes one that has failed again with the full check."""

import threading
from collections.abc import Sequence
from typing import Any

import jax

from ...._checked.discarded.failure_tracker import FailureTracker
from ...._checked.discarded.fault_filter import HeldFault
from ...._delivery.worker import is_foreign
from ...._jax.config import is_debugging
from ...._jax.tracebacks import current_traceback
from ...._process.fork import after_fork
from ...._report import Report
from ...._report.enums import Kind
from ...._report.evidence.unlocated import Flagged, NotLocated
from ...._report.messages import describe
from ...._settings import settings
from ...._source.frames import user_frames
from ..program import JittedCall
from ..session import OuterCall, Session
from .call_history import CallHistory
from .plans import CallPlan, CallPlans

# After a fault, or a history that wasn't worth its snapshot, so many calls get the full check. That bounds the work
# that is done twice in a program which discards a bad step now and then.
PAUSE = 128

NEEDS_FULL_CHECK: Any = object()


class QuickCalls:
    """The quick calls of one session. Only the main thread makes them."""

    def __init__(self, session: Session) -> None:
        self._session, self._pause = session, 0
        self._running: CallPlan | None = None
        self._deferred: dict[FailureTracker, HeldFault] = {}  # the faults of the running call's gradients
        self._has_seen_a_fault = False
        self.drop_history()
        after_fork(self.drop_history)

    def drop_history(self) -> None:
        self._history: CallHistory | None = None

    def call(self, plans: CallPlans, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make a call, and return its result. Returns `NEEDS_FULL_CHECK`, without calling, if it can't be quick."""
        if threading.current_thread() is not threading.main_thread() or is_debugging() or not settings.enabled:
            return NEEDS_FULL_CHECK
        if self._pause:
            self._pause -= 1
            return NEEDS_FULL_CHECK
        leaves, tree = jax.tree.flatten((args, kwargs))
        if (plan := plans.find(leaves, tree)) is None:
            return NEEDS_FULL_CHECK
        # The history is given back only after a healthy call. So any error, Ctrl-C included, drops it.
        history, self._history = self._history, None
        if plan.donated:
            history = history if history and history.can_go_on else CallHistory()
            if not history.add_call(plan, leaves, plans.passed_before):
                self._pause = PAUSE
                return NEEDS_FULL_CHECK

        self._running, self._deferred = plan, {}
        try:
            result = self._plain_call(plan, args, kwargs)
            results = jax.tree.leaves(result)
            has_failed = plan.has_a_nan(results) or self._deferred
        finally:
            self._running = None
        if has_failed:
            self._pause = PAUSE
            if history and plan.donated:
                with jax.transfer_guard("allow"):
                    args, kwargs = history.last_arguments(self._plain_call)
            self._judge_again(plan, args, kwargs)
            return result
        if history and plan.donated:
            history.add_results(results)
        self._history = history
        self._session.calls += 1
        return result

    def _plain_call(self, plan: CallPlan, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """JAX may compile the function anew, and its gradients then ask the session for the call."""
        before = self._session.replace_outer_call(OuterCall(JittedCall(plan.plain, tuple(args), kwargs), None))
        try:
            return plan.plain(*args, **kwargs)
        finally:
            self._session.replace_outer_call(before)

    def defers(self, tracker: FailureTracker, fault: HeldFault) -> bool:
        """In a callback: take a gradient's fault if it is from a quick call. Making that call again will judge it."""
        self._has_seen_a_fault = True
        thread, plan = threading.current_thread(), self._running
        if not (plan and tracker in plan.gradients and (is_foreign(thread) or thread is threading.main_thread())):
            return False
        self._deferred.setdefault(tracker, fault)
        return True

    def _judge_again(self, plan: CallPlan, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        deferred, self._deferred, self._has_seen_a_fault = self._deferred, {}, False
        result = plan.judged(*args, **kwargs)
        if self._has_seen_a_fault or plan.has_a_nan(jax.tree.leaves(result)) or self._session.is_allowed_now():
            return
        # The fault didn't come again. A GPU's scatters, for one, add in another order each time.
        for tracker, held in deferred.items():
            if not plan.gradients[tracker]:
                held.deliver(held.fault)  # it has brought its own arguments along
        if not deferred:
            reason = "this call returned a NaN, and gradguard could not repeat that."
            finding = describe(NotLocated(Flagged(Kind.NONFINITE), reason))
            finding.frames = user_frames([current_traceback()])
            self._session.tell(Report([finding]))
