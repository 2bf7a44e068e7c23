"""Makes the report for a watched step that failed, or for a loss that rose."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ..._calls.call import Call
from ..._calls.subject import Subject
from ..._delivery import capture
from ..._delivery.budget import Budget
from ..._delivery.deadline import OutOfTime, begin_stage, until
from ..._diagnose.nonfinite.reproduce import NotReproduced
from ..._diagnose.pipeline import DiagnosisOptions, run_stages
from ..._diagnose.replay_device import replay_where_it_fits
from ..._diagnose.stages import Stage, Stages, note_failure, why_not
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import FINITE, NAN, Finiteness
from ..._report import Chart, Finding, Report
from ..._report.evidence.nonfinite import NonFinite, Symptom
from ..._report.evidence.origin import (
    Disagreement,
    Drift,
    GuiltyBatch,
    LossClimb,
    LossSpike,
    Origin,
    Recovery,
    RunFault,
    UnknownOrigin,
)
from ..._report.evidence.unlocated import NotLocated, SeenNonFinite, Unfinished
from ..._report.messages import describe, evidence_of
from ..._report.messages.origin import run_charts
from ..._settings import settings
from ..history.spikes import LossRise
from ..history.step_history import StepRecord
from ..history.trend import SlowRise
from .divergence import divergence
from .history_replay import HistoryReplay, State
from .instability import last_ordinary_step
from .loss_graph import LossGraph
from .search import disagreement, origin_of_failure, origin_of_rise


class Investigation:
    """The search for what went wrong at the step with this `number`, and its report.

    The origin is looked for first, when this is made, since it decides which fixes of the failing line make sense.

    Attributes:
        origin: None for a rise of the loss that turned out to be harmless.
    """

    def __init__(self, replay: HistoryReplay, number: int) -> None:
        self.replay, self.index = replay, replay.index_of(number)
        self.record, self._last = replay.records[self.index], self.index  # `_last` is where the charts end
        self.origin: Origin | None = None
        self._disagreement: Disagreement | None = None
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        """Apply the time budget, and keep any error for the report.

        Replays run on the caller's thread, so that several processes start their collectives in the same order.
        """
        try:
            with until(Budget([self.replay.past.placed]).deadline):
                yield
        except Exception as error:
            note_failure(error)
            self._failure = error

    def _symptom(self, report: Report) -> NonFinite | NotLocated | LossSpike | LossClimb:
        """What went wrong in the step itself. Further findings about it are added to `report`."""
        raise NotImplementedError

    def report(self, recovery: Recovery | None = None) -> Report:
        assert self.origin is not None
        report = Report()
        found = RunFault(
            step=self.record.number,
            symptom=self._symptom(report),
            origin=self.origin,
            disagreement=self._disagreement,
            recovery=recovery,
            is_logged=self.record.program is not None,
        )
        report.findings.insert(0, describe(found))
        report.charts = self._charts(found)
        if settings.capture_dir and not self._failure:
            capture.save_fault(self._call_to_capture, report)
        return report

    def _charts(self, found: RunFault) -> list[Chart]:
        records = self.replay.records[: self._last + 1]
        summaries = [record.summary for record in records]
        losses = [loss for summary in summaries if (loss := summary.loss) is not None]
        sizes = [float(np.max(summary.sizes, initial=0)) for summary in summaries]
        steps = [record.number for record in records]
        return run_charts(found, steps, losses if len(losses) == len(steps) else None, sizes)

    def _call_to_capture(self) -> Call:
        """The step with the guilty batch, or else the failing step, with the state that it got."""
        index = self.replay.index_of(self.origin.step) if isinstance(self.origin, GuiltyBatch) else self.index
        record = self.replay.records[index]
        data = [leaf.get() for leaf in record.data[: len(record.inputs.data)]]
        leaves = record.inputs.joined(self.replay.state_before(index), data)
        return Call(self.replay.runner.step.fun, *record.inputs.structure.build(leaves).tree)


class FailureInvestigation(Investigation):
    """For a step that left a NaN or an infinity."""

    def __init__(self, replay: HistoryReplay, number: int) -> None:
        super().__init__(replay, number)
        index = self.index
        self._state: State | None = None
        self.origin = UnknownOrigin()
        with self._searching():
            state = replay.state_before(index)
            self._disagreement = disagreement(replay, index, state)
            if self._disagreement in (None, Disagreement.OTHER_NUMBERS):
                self._state = state
                self.origin = origin_of_failure(replay, index, state)
        if self._failure:
            self.origin = UnknownOrigin(reason=why_not(self._failure))
        if isinstance(self.origin, UnknownOrigin):
            self.origin = dataclasses.replace(self.origin, last_ordinary=last_ordinary_step(replay, index))

    def _symptom(self, report: Report) -> NonFinite | NotLocated:
        seen = _seen(self.record, self.replay.past.allowed)
        if self._state is None:
            reason = why_not(self._failure) if self._failure else "a replay of the step was finite."
            return NotLocated(SeenNonFinite(seen), reason)
        stages = Stages(Report())
        stages.finite_is_known = True
        try:
            state, self._state = self._state, None  # a rewind will need the memory
            self._locate(state, seen, stages)
        except OutOfTime as error:
            stages.report = stages.cut_short(error)
            stages.failures.append(error)
        except Exception as error:
            note_failure(error)
            stages.failures.append(error)

        findings: Sequence[Finding] = stages.report.findings
        located = next((found for found in map(evidence_of, findings) if isinstance(found, NonFinite)), None)
        if located is None:
            return NotLocated(SeenNonFinite(seen), why_not(next(iter(stages.failures), NotReproduced())))
        report.graph = stages.report.graph
        report.findings += [finding for finding in findings if isinstance(evidence_of(finding), Unfinished)]
        # If the line itself is to be fixed, the faults that show up once it is are reported too.
        if isinstance(self.origin, UnknownOrigin) and self.origin.last_ordinary is None:
            behind = [finding for finding in findings if isinstance(evidence_of(finding), NonFinite)][1:]
            report.findings[:0] = behind
        return dataclasses.replace(located, symptom=seen)

    def _line_may_be_at_fault(self) -> bool:
        """False if the state was damaged on the way here, or the data is plainly corrupt."""
        origin = self.origin
        if isinstance(origin, GuiltyBatch):
            return origin.step == self.record.number and not origin.is_corrupt
        return isinstance(origin, Drift | UnknownOrigin)

    def _locate(self, state: State, seen: Symptom, stages: Stages) -> None:
        """Find the failing step's guilty line, as `gg.explain` would. The findings go to `stages`."""
        traced, positions = self.replay.traced(self.index, state)
        outputs, allowed = self.record.outputs, self.replay.past.allowed
        checked = [*((i, FINITE) for i in outputs.losses), *zip(outputs.state, map(Finiteness, allowed))]
        watched = {positions[i]: worst for i, worst in checked if i in positions and worst < NAN}
        watched = {i: worst for i, worst in watched.items() if is_inexact(traced.jaxpr.outvars[i].aval)}
        subject = Subject(traced, watched, mesh=jax.sharding.get_abstract_mesh())
        options = DiagnosisOptions(
            is_known=lambda finding: not self._line_may_be_at_fault()
        )  # if it is known, no fix is tried

        def task(here: Subject) -> None:
            run_stages(here, stages, options, seen)

        Budget(traced.values).replay(lambda: replay_where_it_fits(subject, (), task, stages, on_request=True))


def unexplained(record: StepRecord, allowed: np.ndarray) -> Report:
    """The report for a failing step that one of several processes sees only as it exits, too late for a replay."""
    reason = "a replay needs all processes, and this one is ending. Call step.settle in each, after the loop."
    symptom = NotLocated(SeenNonFinite(_seen(record, allowed)), reason)
    return Report([describe(RunFault(step=record.number, symptom=symptom, origin=UnknownOrigin()))])


def _seen(record: StepRecord, allowed: np.ndarray) -> Symptom:
    """Which results of a step aren't finite, losses first."""
    summary, state_names = record.summary, record.inputs.state_names
    bad, names = summary.bad(allowed), [*state_names, *record.outputs.loss_names]
    losses_first = sorted(bad, key=lambda i: i < len(state_names))
    return Symptom("NaN" if np.isnan(summary.values[bad]).any() else "Inf", [names[i] for i in losses_first])


class RiseInvestigation(Investigation):
    """For a loss that jumped, and stayed high."""

    def __init__(self, replay: HistoryReplay, rise: LossRise) -> None:
        super().__init__(replay, rise.step)
        self._rise, self._last = rise, replay.index_of(rise.last)
        with self._searching():
            self.origin = origin_of_rise(replay, self.index, self._last, rise)
        if self._failure and rise.is_severe:
            self.origin = UnknownOrigin(reason=why_not(self._failure))

    def _symptom(self, report: Report) -> LossSpike:
        replay, index = self.replay, self.index
        losses = [record.summary.loss or 0.0 for record in replay.records[index : self._last + 1]]
        frames = () if self._failure else LossGraph(replay, index, replay.state_before(index)).frames
        return LossSpike(self._rise.usual, max(losses), self._rise.level, self._last - self.index, frames)


class SlowRiseInvestigation(Investigation):
    """For a loss that has risen slowly, and stays high."""

    def __init__(self, replay: HistoryReplay, rise: SlowRise) -> None:
        super().__init__(replay, rise.step)
        self._rise = rise
        with self._searching():
            begin_stage(Stage.DRIFT)
            self.origin = divergence(replay, rise)

    def _symptom(self, report: Report) -> LossClimb:
        lowest, latest = self._rise.lowest, self._rise.samples[-1]
        return LossClimb(lowest.step, lowest.level, latest.level)

    def _charts(self, found: RunFault) -> list[Chart]:
        """The rise may have begun long before the history, so these show the samples of the whole run."""
        samples = self._rise.samples
        return run_charts(found, [each.step for each in samples], [each.level for each in samples], ())
