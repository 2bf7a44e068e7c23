"""The checks that `gradguard run` puts around a solver such as `diffrax.diffeqsolve`, and NumPyro's `SVI.run`."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from ..._calls.call import Call
from ..._calls.subject import Subject
from ..._calls.wrapping import identity
from ..._checked.discarded.failure_tracker import MAX_FAILURES_IN_A_ROW
from ..._checked.raised import explain_if_uncaught
from ..._delivery.faults import Fault, PlainFault
from ..._jax.arrays import is_inexact
from ..._jax.equinox_errors import is_library_error
from ..._jax.tracing import is_untransformed
from ..._jaxpr.finiteness import INF, NAN, worst
from ..._report import Report
from ..._report.evidence.nonfinite import NonFinite
from ..._report.messages import evidence_of
from .session import OuterCall, Session
from .wrappers import Function


def checked_svi_run(run: Callable[[], Any], session: Session) -> Any:
    """Call `SVI.run`, which takes all the steps. Its final parameters show whether it has recovered from a fault."""
    with session.outermost(None) as call:
        result = jax.block_until_ready(run())
        session.calls += 1
        session.catch_up()
        _judge_by(result.params, call)
    return result


def _judge_by(outcome: Any, call: OuterCall) -> None:
    """Report the faults in a library's call if `outcome` has a NaN. Infinities pass: a solver pads with them."""
    is_spoiled = call.failed and any(worst(leaf) == NAN for leaf in jax.tree.leaves(outcome))
    for failures, held in call.failed.items():
        if is_spoiled and not failures.is_reported:
            failures.report(held.fault, held.deliver)
        failures.note_discarded(rows_count=True)


def _has_succeeded(solution: Any) -> bool:
    """Ask the solution's own library. Diffrax has `is_okay`, which also accepts a solve that an event has ended."""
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
        from ..._diagnose.entry_points import explain_subject  # a healthy solve doesn't import the diagnosis
        from ..._diagnose.pipeline import DiagnosisOptions

        report = explain_subject(subject(), DiagnosisOptions())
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
    failures = session.failures_of((solver.__name__, identity(args[0]) if args else None))
    if _has_succeeded(solution):
        failures.note_healthy()
    elif not failures.is_reported:
        # The program may try again, as with a smaller step. So only a long run of failures is reported before its end.
        lasting = failures.add(PlainFault(None, lambda: None, explain), deliver, MAX_FAILURES_IN_A_ROW)
        if lasting:
            deliver(lasting)
    return solution
