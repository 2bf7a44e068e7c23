"""The checks that `gradguard run` puts around whole calls: of jitted functions, of loops, and of solvers."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax

from ..._calls.call import Call, Layout
from ..._calls.subject import Subject
from ..._calls.wrapping import identity
from ..._checked.checked import watching
from ..._checked.discarded.screen import Held, Screen
from ..._checked.discarded.streaks import LONG_STREAK, Deliver
from ..._checked.raised import explain_if_uncaught
from ..._delivery.faults import Fault, Hold, PlainFault
from ..._jax.arrays import is_inexact
from ..._jax.placement import Placement
from ..._jax.tracing import is_staging, is_untransformed
from ..._jaxpr.finiteness import INF, NAN, Finiteness, worst
from ..._jaxpr.identify.library_errors import is_library_error
from ..._report import Report
from ..._report.evidence import NonFinite, NotLocated
from ..._report.messages import evidence_of
from .results import CallOfProgram, LoweringOfProgram
from .session import OuterCall, Session
from .stand_ins import Function


class _ResultsScreen(Screen):
    """For the results of a jitted call. Its fault is left with the call, which has all that is needed to judge it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def holder(self, deliver: Deliver, placement: Placement) -> Hold:
        def hold(fault: Fault) -> None:
            if (call := self._session.outer_call) and not self._session.is_allowed_now():
                call.returned_a_nan = Held(fault, deliver)

        return hold


def judged_call(
    fun: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session, key: Hashable, checked: Any = None
) -> Any:
    """Call a compiled function, and let its results decide about the faults of the gradients in it.

    Args:
        key: The same for all calls of one function.
        checked: Is called in its place, to check the results themselves.
    """
    if is_staging():
        return fun(*args, **kwargs)
    results, program = session.results(key), CallOfProgram(fun, args, kwargs)
    bad_arguments = results.bad_arguments(program)
    with session.outermost(program) as call:
        result = (checked or fun)(*args, **kwargs)
        results.has_gradient |= call.has_traced_a_gradient
        session.calls += bool(checked or results.has_gradient)
        if results.has_gradient and not checked:
            jax.block_until_ready(result)
            session.catch_up()
        results.judge(program, result, call.failed, call.returned_a_nan, bad_arguments)
        # A bad value that came into a gradient has an earlier cause, which the check of the whole call may find.
        if call.symptom and (own := call.returned_a_nan):
            own.deliver(own.fault)
    return result


def judged_loop(loop: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session, key: Hashable) -> Any:
    """The same for one of JAX's loops. Only under a `jit` does JAX keep the trace of a `map`'s body."""
    if loop.__name__ != "map" or is_staging():
        return judged_call(loop, args, kwargs, session, key)
    options = inspect.signature(loop).bind(*args, **kwargs).arguments
    xs = options.pop("xs")
    return judged_call(jax.jit(lambda xs: loop(xs=xs, **options)), (xs,), {}, session, key)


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

    def nans_alone(layout: Layout, outs: Sequence[Any]) -> dict[int, Finiteness]:
        floats = [i for i in range(layout.count) if is_inexact(outs[i])]
        return {i: INF for i in floats if not session.allowed.covers_output(layout.name(i))}

    @functools.cache  # made on first use, since many jitted functions are only ever called inside others
    def checked_jitted() -> Function:
        return watching(jitted, on_fault, nans_alone, quiet=True, screen=_ResultsScreen(session))

    key = identity(jitted)

    def call(*args: Any, **kwargs: Any) -> Any:
        return judged_call(jitted, args, kwargs, session, key, checked_jitted() if is_untransformed() else None)

    def lower(*args: Any, **kwargs: Any) -> Any:
        with session.outermost(LoweringOfProgram(jitted, args, kwargs)) as lowering:
            lowering.is_only_lowered = True
            lowered = plain.lower(*args, **kwargs)
        session.calls += lowering.has_traced_a_gradient
        return lowered

    if hasattr(plain := cast(Any, jitted), "trace"):
        vars(call)["lower"] = lower
    return call


def _was_given_a_nan(session: Session) -> bool:
    """For a call that can't be replayed. Nothing then shows that it has made a NaN of its own."""
    call = session.outer_call
    arrays = call.program.taken_apart().arrays if call and call.program else []
    return any(worst(x) == NAN for x in arrays if not (isinstance(x, jax.Array) and x.is_deleted()))


def judge_gradients_in(jitted: Function, session: Session) -> Function:
    """A library's own jitted step. A NaN in its results is its own business, unless that comes from a gradient."""
    return lambda *args, **kwargs: judged_call(jitted, args, kwargs, session, identity(jitted))


def judged_run(run: Callable[[], Any], session: Session) -> Any:
    """NumPyro's `SVI.run`, which takes all the steps. Its parameters show whether it has got over a fault."""
    with session.outermost(None) as call:
        result = jax.block_until_ready(run())
        session.calls += 1
        session.catch_up()
        _judge_by(result.params, call)
    return result


def _judge_by(outcome: Any, call: OuterCall) -> None:
    """For a library's call, whose program isn't known. A solver pads its outcome with infinities."""
    is_spoiled = call.failed and any(worst(leaf) == NAN for leaf in jax.tree.leaves(outcome))
    for streak, held in call.failed.items():
        if is_spoiled and not streak.is_reported:
            streak.report(held.fault, held.deliver)
        streak.note_discarded(rows_count=True)


def _has_succeeded(solution: Any) -> bool:
    """Each library has a `RESULTS` of its own. For Diffrax, an event is an end as good as any."""
    library = sys.modules[type(solution).__module__.partition(".")[0]]
    is_okay = getattr(library, "is_okay", lambda result: result == library.RESULTS.successful)
    return bool(is_okay(solution.result))


def checked_solve(solver: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session) -> Any:
    """Call a solver, and look for the NaN behind its failure, unless the program goes on to a solve that succeeds."""
    if not is_untransformed():
        return solver(*args, **kwargs)

    def subject() -> Subject:
        # Under `throw=False` a failure is only a status, so the replay is asked to raise.
        traced = Call(lambda: solver(*args, **kwargs | {"throw": True}), (), {}).trace_to_diagnose()
        return Subject(traced, {i: INF for i, var in enumerate(traced.jaxpr.outvars[:1]) if is_inexact(var.aval)})

    def explain(_: None) -> Report:
        from ..._diagnose.reports import explained  # a healthy solve doesn't import the diagnosis
        from ..._explain.explain import Options

        report = explained(subject(), Options())
        return report if report.findings and isinstance(evidence_of(report.findings[0]), NonFinite) else Report()

    def deliver(fault: Fault) -> None:
        if (report := fault.explain(lambda finding: False)).findings:
            session.tell(report)

    session.calls += 1
    try:
        with session.outermost(None) as call:
            solution = solver(*args, **kwargs)
            _judge_by(jax.block_until_ready(solution), call)
    except Exception as error:
        if is_library_error(error):
            explain_if_uncaught(error, subject)
        raise
    streak = session.streak((solver.__name__, identity(args[0]) if args else None))
    if _has_succeeded(solution):
        streak.note_healthy()
    elif not streak.is_reported and (
        lasting := streak.add(PlainFault(None, lambda: None, explain), deliver, LONG_STREAK)
    ):
        deliver(lasting)
    return solution
