"""From a watched step that failed, or a loss that rose, to a report."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ..._calls.call import Call
from ..._calls.subject import Subject
from ..._delivery import capture
from ..._delivery.budget import Budget
from ..._delivery.deadline import OutOfTime, until
from ..._diagnose.nonfinite.reproduce import NotReproduced
from ..._diagnose.pipeline import Options, run_stages
from ..._diagnose.replay_site import replay_where_it_fits
from ..._diagnose.stages import Stages, note_failure, why_not
from ..._jax.arrays import is_inexact
from ..._jaxpr.finiteness import FINITE, NAN, Finiteness
from ..._report import Chart, Finding, Report
from ..._report.evidence import NonFinite, NotLocated, SeenNonFinite, Symptom, Unfinished
from ..._report.evidence.origin import (
    Disagreement,
    Drift,
    GuiltyBatch,
    Origin,
    Recovery,
    RunFault,
    Spike,
    UnknownOrigin,
)
from ..._report.messages import describe, evidence_of
from ..._report.messages.origin import run_charts
from ..._settings import settings
from ..history.journal import Entry
from ..history.spikes import Rise
from .instability import last_ordinary_step
from .loss import Loss
from .rerun import Rerun, State
from .search import disagreement, origin_of_failure, origin_of_rise


class Incident:
    """Trouble at the step `index` of a journal. The origin is looked for first, since it decides which fixes apply.

    Attributes:
        origin: None for a rise of the loss that turned out to be harmless.
    """

    def __init__(self, rerun: Rerun, index: int) -> None:
        self.rerun, self.index, self.entry = rerun, index, rerun.entries[index]
        self.origin: Origin | None = None
        self._disagreement: Disagreement | None = None
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        """Replays run on the caller's thread, so that several processes start their collectives in one order."""
        try:
            with until(Budget([self.rerun.past.placed]).deadline):
                yield
        except Exception as error:
            note_failure(error)
            self._failure = error

    def _symptom(self, report: Report) -> NonFinite | NotLocated | Spike:
        raise NotImplementedError

    def report(self, recovery: Recovery | None = None) -> Report:
        assert self.origin is not None
        report = Report()
        found = RunFault(
            step=self.entry.number,
            symptom=self._symptom(report),
            origin=self.origin,
            disagreement=self._disagreement,
            recovery=recovery,
            is_logged=self.entry.program is not None,
        )
        report.findings.insert(0, describe(found))
        report.charts = self._charts(found)
        if settings.capture_dir and not self._failure:
            capture.save_fault(self._call_to_capture, report)
        return report

    def _charts(self, found: RunFault) -> list[Chart]:
        entries = self.rerun.entries[: self._last_shown() + 1]
        readings = [entry.reading for entry in entries]
        losses = [loss for reading in readings if (loss := reading.loss) is not None]
        sizes = [float(np.max(reading.sizes, initial=0)) for reading in readings]
        steps = [entry.number for entry in entries]
        return run_charts(found, steps, losses if len(losses) == len(steps) else None, sizes)

    def _last_shown(self) -> int:
        return self.index

    def _call_to_capture(self) -> Call:
        """The guilty batch, or else the failing one, and the state before it."""
        index = self.rerun.index_of(self.origin.step) if isinstance(self.origin, GuiltyBatch) else self.index
        entry = self.rerun.entries[index]
        data = [leaf.get() for leaf in entry.data[: len(entry.inputs.data)]]
        leaves = entry.inputs.joined(self.rerun.state_before(index), data)
        return Call(self.rerun.stepper.step.fun, *entry.inputs.shape.build(leaves).tree)


class Failure(Incident):
    """A step that left a NaN or an infinity."""

    def __init__(self, rerun: Rerun, index: int) -> None:
        super().__init__(rerun, index)
        self._state: State | None = None
        self.origin = UnknownOrigin()
        with self._searching():
            state = rerun.state_before(index)
            self._disagreement = disagreement(rerun, index, state)
            if self._disagreement in (None, Disagreement.OTHER_NUMBERS):
                self._state = state
                self.origin = origin_of_failure(rerun, index, state)
        if self._failure:
            self.origin = UnknownOrigin(reason=why_not(self._failure))
        if isinstance(self.origin, UnknownOrigin):
            self.origin = dataclasses.replace(self.origin, last_ordinary=last_ordinary_step(rerun, index))

    def _symptom(self, report: Report) -> NonFinite | NotLocated:
        seen = _seen(self.entry, self.rerun.past.allowed)
        if self._state is None:
            reason = why_not(self._failure) if self._failure else "a replay of the step was finite."
            return NotLocated(SeenNonFinite(seen), reason)
        stages = Stages(Report())
        stages.finite_is_known = True
        try:
            state, self._state = self._state, None  # a rewind needs the room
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
        # A fix for this line may need those for the faults behind it.
        if isinstance(self.origin, UnknownOrigin) and self.origin.last_ordinary is None:
            behind = [finding for finding in findings if isinstance(evidence_of(finding), NonFinite)][1:]
            report.findings[:0] = behind
        return dataclasses.replace(located, symptom=seen)

    def _line_may_be_at_fault(self) -> bool:
        """Not if the state was wrecked on the way here, or the data is plainly corrupt."""
        origin = self.origin
        if isinstance(origin, GuiltyBatch):
            return origin.step == self.entry.number and not origin.is_corrupt
        return isinstance(origin, Drift | UnknownOrigin)

    def _locate(self, state: State, seen: Symptom, stages: Stages) -> None:
        traced, positions = self.rerun.traced(self.index, state)
        outputs, allowed = self.entry.outputs, self.rerun.past.allowed
        checked = [*((i, FINITE) for i in outputs.losses), *zip(outputs.state, map(Finiteness, allowed))]
        watched = {positions[i]: worst for i, worst in checked if i in positions and worst < NAN}
        watched = {i: worst for i, worst in watched.items() if is_inexact(traced.jaxpr.outvars[i].aval)}
        subject = Subject(traced, watched, mesh=jax.sharding.get_abstract_mesh())
        options = Options(is_known=lambda finding: not self._line_may_be_at_fault())  # if it is known, no fix is tried

        def task(here: Subject) -> None:
            run_stages(here, stages, options, seen)

        Budget(traced.values).replay(lambda: replay_where_it_fits(subject, (), task, stages, on_request=True))


def unexplained(entry: Entry, allowed: np.ndarray) -> Report:
    """For a failing step that one of several processes sees only as it ends."""
    reason = "a replay needs all processes, and this one is ending. Call step.settle in each, after the loop."
    symptom = NotLocated(SeenNonFinite(_seen(entry, allowed)), reason)
    return Report([describe(RunFault(step=entry.number, symptom=symptom, origin=UnknownOrigin()))])


def _seen(entry: Entry, allowed: np.ndarray) -> Symptom:
    reading, state_names = entry.reading, entry.inputs.state_names
    bad, names = reading.bad(allowed), [*state_names, *entry.outputs.loss_names]
    losses_first = sorted(bad, key=lambda i: i < len(state_names))
    return Symptom("NaN" if np.isnan(reading.values[bad]).any() else "Inf", [names[i] for i in losses_first])


class Rising(Incident):
    """A loss that jumped, and stayed high."""

    def __init__(self, rerun: Rerun, rise: Rise) -> None:
        super().__init__(rerun, rerun.index_of(rise.step))
        self._rise, self._last = rise, rerun.index_of(rise.last)
        with self._searching():
            self.origin = origin_of_rise(rerun, self.index, self._last, rise)
        if self._failure and rise.is_severe:
            self.origin = UnknownOrigin(reason=why_not(self._failure))

    def _last_shown(self) -> int:
        return self._last

    def _symptom(self, report: Report) -> Spike:
        losses = [entry.reading.loss or 0.0 for entry in self.rerun.entries[self.index : self._last + 1]]
        frames = () if self._failure else Loss(self.rerun, self.index, self.rerun.state_before(self.index)).frames
        return Spike(self._rise.usual, max(losses), self._rise.level, self._last - self.index, frames)
