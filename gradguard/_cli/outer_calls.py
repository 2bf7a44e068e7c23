"""The checks that `gradguard run` puts around whole calls: of jitted functions, of trainers' steps, and of solvers."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._program import compat
from .._program.calls import Call, Layout
from .._program.finiteness import INF, Finiteness
from .._program.graph import Graph, is_inexact
from .._program.library_errors import is_library_error
from .._program.nan_tests import Handling, NanTests
from .._program.subject import Subject
from .._report import Report
from .._report.evidence import NonFinite
from .._report.messages import evidence_of
from .._runtime.alarm import Alarm
from .._runtime.faults import Fault, PlainFault
from .._runtime.placement import Placement
from .._runtime.screen import Hold, Screen
from .._runtime.streaks import Streak
from .._transforms.checked import watching
from .._transforms.raised import explain_if_uncaught
from .._transforms.recording import identity
from .._transforms.step_fault import StepFault
from .callers import handling_by_callers
from .session import Session
from .stand_ins import Function


class _OuterScreen(Screen):
    """For the outputs of a jitted call. Its faults come in eager code, so they can be looked at first."""

    def __init__(self, session: Session, jitted: Function) -> None:
        shared = session.screen(identity(jitted), is_inner=False)
        super().__init__(shared.streak, shared.on_fault, shared.now)
        self._session, self.faults = session, 0
        self._dropped: tuple[Fault, Callable[[], None]] | None = None  # with what reports the gradient's own fault
        self._known: dict[tuple[str, ...], Handling] = {}

    def was_healthy(self) -> None:
        self._dropped = None
        self.streak.note_healthy()

    def holder(self, alarm: Alarm, deliver: Callable[[Fault], None], placement: Placement, is_of_value: bool) -> Hold:
        def hold(fault: Fault) -> Fault | None:
            self.faults += 1
            if self.now() is None:
                return None
            call, earlier, self._dropped = self._session.outer_call, self._dropped, None
            if earlier and fault.bad_state() - earlier[0].bad_state():
                # What the step before returned has come back in, so its NaN was not discarded after all.
                earlier[1]()
                return None
            if call and self._session.inner_faults > call.inner_faults:
                # A gradient's check has seen it first, and only a bad value that came into that has an earlier cause.
                if self._session.held:
                    self._dropped = fault, self._session.held
                return fault if call.symptom else None
            return self.hold(fault, max(handling_by_callers(), self._handling_of_outputs(fault)), deliver)

        return hold

    def _handling_of_outputs(self, fault: Fault) -> Handling:
        """A sampler returns its rejected proposal, for the record. That comes from a NaN which it has tested itself."""
        assert isinstance(fault, StepFault)
        names = fault.bad_outputs()
        if names not in self._known:
            self._known[names] = _handling_of_culprit(fault)
        if self._known[names] is Handling.DISCARDED_LATER:
            self.streak.was_ever_healthy = True  # one call holds many steps, which needn't all have failed
        return self._known[names]


def _handling_of_culprit(fault: StepFault) -> Handling:
    subject = fault.subject()
    graph = subject and Graph(subject.traced.jaxpr)
    if graph is None or not (tests := NanTests(graph)).has_any():
        return Handling.NONE
    findings = fault.explain(is_known=lambda finding: True).findings  # for a known fault, no fix is looked for
    if not findings or not findings[0].frames:
        return Handling.NONE
    guilty = [node for node in graph.nodes if not node.link and node.site.frames[:1] == findings[0].frames[:1]]
    handling = tests.handling(slot for node in guilty for slot in node.outs)
    return handling if handling >= Handling.DISCARDED else Handling.NONE


def check_outermost_calls(jitted: Function, session: Session) -> Function:
    """`jitted`, checked for the NaNs that it makes whenever it is called outside all other transforms."""

    def on_fault(report: Report) -> None:
        # Missing data that passes through, and a NaN that is returned on purpose, are not faults.
        evidence = evidence_of(report.findings[0])
        if not (isinstance(evidence, NonFinite) and evidence.was_given):
            session.on_outer_report(report)

    def nans_alone(layout: Layout, outs: Sequence[Any]) -> dict[int, Finiteness]:
        floats = [i for i in range(layout.count) if is_inexact(outs[i])]
        return {i: INF for i in floats if not session.allowed.covers_output(layout.name(i))}

    @functools.cache  # made on first use, since many jitted functions are only ever called inside others
    def checked_jitted() -> tuple[Function, _OuterScreen]:
        screen = _OuterScreen(session, jitted)
        return watching(jitted, on_fault, nans_alone, quiet=True, screen=screen), screen

    inner_streaks: set[Streak] = set()  # their gradients may have been compiled with no heartbeat

    def call(*args: Any, **kwargs: Any) -> Any:
        if not compat.is_untransformed():
            return jitted(*args, **kwargs)
        checked, screen = checked_jitted()
        faults = screen.faults
        session.calls += 1
        with session.outermost() as outer:
            result = checked(*args, **kwargs)
        if session.inner_faults == outer.inner_faults:
            while inner_streaks:
                inner_streaks.pop().note_healthy()
        inner_streaks.update(outer.held)
        if screen.faults == faults:
            screen.was_healthy()
        return result

    return call


def stop_after_a_fault(jitted: Function, session: Session) -> Function:
    """A library's own jitted step. Its results are its own business, but it isn't run on past a gradient's fault."""
    has_gradient = False

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_gradient
        if not compat.is_untransformed():
            return jitted(*args, **kwargs)
        with session.outermost() as outer:
            result = jitted(*args, **kwargs)
        has_gradient |= outer.has_traced_a_gradient
        session.calls += has_gradient
        session.catch_up()
        return result

    return call


def _has_succeeded(solution: Any) -> bool:
    """Each library has a `RESULTS` of its own. For Diffrax, an event is an end as good as any."""
    library = sys.modules[type(solution).__module__.partition(".")[0]]
    is_okay = getattr(library, "is_okay", lambda result: result == library.RESULTS.successful)
    return bool(is_okay(solution.result))


def checked_solve(solver: Function, args: tuple[Any, ...], kwargs: dict[str, Any], session: Session) -> Any:
    """Call a solver, and look for the NaN behind its failure, unless the program goes on to a solve that succeeds."""
    if not compat.is_untransformed():
        return solver(*args, **kwargs)

    def subject() -> Subject:
        # Under `throw=False` a failure is only a status, so the replay is asked to raise.
        traced = Call(lambda: solver(*args, **kwargs | {"throw": True}), (), {}).trace_to_diagnose()
        return Subject(traced, {i: INF for i, var in enumerate(traced.jaxpr.outvars[:1]) if is_inexact(var.aval)})

    def explain(_: None) -> Report:
        from .._transforms.explain import Options, explained  # a healthy solve doesn't import the diagnosis

        report = explained(subject(), Options())
        return report if report.findings and isinstance(evidence_of(report.findings[0]), NonFinite) else Report()

    def deliver(fault: Fault) -> None:
        if (report := fault.explain(lambda finding: False)).findings:
            session.tell(report)

    session.calls += 1
    try:
        with session.outermost():
            solution = solver(*args, **kwargs)
    except Exception as error:
        if is_library_error(error):
            explain_if_uncaught(error, subject)
        raise
    screen = session.screen((solver.__name__, identity(args[0]) if args else None), is_inner=False)
    if _has_succeeded(solution):
        screen.streak.note_healthy()
    elif not screen.streak.is_reported and (
        lasting := screen.hold(PlainFault(None, lambda: None, explain), Handling.TESTED, deliver)
    ):
        deliver(lasting)
    return solution
