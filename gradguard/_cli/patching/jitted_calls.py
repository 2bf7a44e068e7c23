"""The checks that `gradguard run` puts around each call of a jitted function, or of a loop such as `lax.scan`."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from ..._calls.layout import ResultLayout
from ..._calls.logging_trace import is_being_logged
from ..._calls.wrapping import identity
from ..._checked.checked import make_checked
from ..._checked.discarded.failure_tracker import Deliver
from ..._checked.discarded.fault_filter import FaultFilter, HeldFault
from ..._delivery.faults import Fault, KeepBack
from ..._jax.arrays import is_inexact
from ..._jax.placement import Placement
from ..._jax.tracing import is_staging, is_untransformed
from ..._jaxpr.finiteness import INF, NAN, Finiteness, worst
from ..._report import Report
from ..._report.evidence.nonfinite import NonFinite
from ..._report.evidence.unlocated import NotLocated
from ..._report.messages import evidence_of
from .program import JittedCall, JittedLowering
from .quick.plans import CallPlans
from .quick.quick_calls import NEEDS_FULL_CHECK, QuickCalls
from .session import Session
from .wrappers import Function


class _ResultsFilter(FaultFilter):
    """Keeps a NaN in a jitted call's results from being reported at once, so that `ResultsJudge` can decide."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def for_tripwire(self, deliver: Deliver, placement: Placement) -> KeepBack:
        def hold(fault: Fault) -> None:
            if (call := self._session.outer_call) and not self._session.is_allowed_now():
                call.returned_a_nan = HeldFault(fault, deliver)

        return hold


def _judged_call(
    fun: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session, key: Hashable, checked: Any = None
) -> Any:
    """Call a jitted function, and then report the faults of the gradients in it, unless it has discarded them.

    Args:
        key: The same for all calls of one function.
        checked: `fun` with a check of its own results, to call in its place.
    """
    if is_staging():  # it is being traced into another compiled call, which will be judged as a whole
        return fun(*args, **kwargs)
    judge, program = session.judge(key), JittedCall(fun, args, kwargs)
    bad_arguments = judge.bad_arguments(program)
    with session.outermost(program) as call:
        result = (checked or fun)(*args, **kwargs)
        judge.has_gradient |= call.has_traced_a_gradient
        session.calls += bool(checked or judge.has_gradient)
        if judge.has_gradient and not checked:
            jax.block_until_ready(result)
            session.catch_up()
        judge.after_call(program, result, call.failed, call.returned_a_nan, bad_arguments)
        # If a gradient's inputs were already bad, the cause is earlier in the call, so report the whole call's fault.
        if call.symptom and (own := call.returned_a_nan):
            own.deliver(own.fault)
    return result


def checked_loop(loop: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session, key: Hashable) -> Any:
    """`_judged_call` for one of JAX's loops."""
    if loop.__name__ != "map" or is_staging():
        return _judged_call(loop, args, kwargs, session, key)
    # Judging the call traces it again, and only under a `jit` does JAX cache the trace of a `map`'s body.
    options = inspect.signature(loop).bind(*args, **kwargs).arguments
    xs = options.pop("xs")
    return _judged_call(jax.jit(lambda xs: loop(xs=xs, **options)), (xs,), {}, session, key)


def check_outermost_calls(jitted: Function, session: Session) -> Function:
    """`jitted`, checked for the NaNs that it makes whenever it is called outside all other transforms."""

    def on_fault(report: Report) -> None:
        # Missing data that passes through, and a NaN that is returned on purpose, are not faults.
        evidence = evidence_of(report.findings[0])
        if isinstance(evidence, NonFinite) and evidence.was_given:
            return
        if isinstance(evidence, NotLocated) and _was_given_a_nan(session):
            return
        session.on_outer_report(report)

    def nans_alone(layout: ResultLayout, outs: Sequence[Any]) -> dict[int, Finiteness]:
        """Select the outputs to check. Each may be infinite, but not NaN."""
        floats = [i for i in range(layout.count) if is_inexact(outs[i])]
        return {i: INF for i in floats if not session.allowed.covers_output(layout.name(i))}

    @functools.cache  # made on first use, since many jitted functions are only ever called inside others
    def checked_jitted() -> Function:
        return make_checked(jitted, on_fault, nans_alone, quiet=True, fault_filter=_ResultsFilter(session))

    def judged(*args: Any, **kwargs: Any) -> Any:
        return _judged_call(jitted, args, kwargs, session, key, checked_jitted())

    key, plans = identity(jitted), CallPlans(jitted, judged, nans_alone)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_untransformed():
            return _judged_call(jitted, args, kwargs, session, key)
        judge = session.judge(key)
        if plans.is_warm and judge.was_healthy and _may_be_quick(session):
            if not isinstance(session.quick_calls, QuickCalls):
                session.quick_calls = QuickCalls(session)
            if (result := session.quick_calls.call(plans, args, kwargs)) is not NEEDS_FULL_CHECK:
                return result
        result = judged(*args, **kwargs)
        plans.note(JittedCall(jitted, args, kwargs), result, judge.was_healthy)
        return result

    def lower(*args: Any, **kwargs: Any) -> Any:
        """Tells the gradients inside that their calls' results won't be seen, since `.compile()` isn't wrapped."""
        with session.outermost(JittedLowering(jitted, args, kwargs)) as lowering:
            lowering.is_only_lowered = True
            lowered = plain.lower(*args, **kwargs)
        session.calls += lowering.has_traced_a_gradient
        return lowered

    plain: Any = jitted
    if hasattr(plain, "trace"):  # `JittedLowering` needs that method
        vars(call)["lower"] = lower
    return call


def _may_be_quick(session: Session) -> bool:
    """Whether a call could be made again: it is inside no other, and needs no other process."""
    return session.outer_call is None and not is_being_logged() and _is_only_process()


@functools.cache
def _is_only_process() -> bool:
    return jax.process_count() == 1


def _was_given_a_nan(session: Session) -> bool:
    """Whether the current call's arguments hold a NaN. If it can't be replayed, that NaN is taken to be the cause."""
    call = session.outer_call
    arrays = call.program.taken_apart().arrays if call and call.program else []
    return any(worst(x) == NAN for x in arrays if not (isinstance(x, jax.Array) and x.is_deleted()))


def check_gradients_only(jitted: Function, session: Session) -> Function:
    """Wrap a library's own jitted step. A NaN in its results is reported only if it comes from a gradient."""
    return lambda *args, **kwargs: _judged_call(jitted, args, kwargs, session, identity(jitted))
