"""A failing step of a checked function, on the host: from what the device sent to a report."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np

from .._calls.subject import Subject
from .._delivery import capture, output
from .._delivery.budget import within
from .._delivery.deadline import OutOfTime, begin_stage
from .._delivery.faults import IsKnown
from .._diagnose.nonfinite.signature import Signatures
from .._diagnose.nonfinite.surroundings import shard_of
from .._diagnose.pipeline import Options, run_stages
from .._diagnose.replay_site import replay_where_it_fits
from .._diagnose.stages import Stage, Stages, note_failure, why_not
from .._jaxpr.finiteness import FINITE, to_host, worst
from .._jaxpr.rewrite.local import NotReplayable
from .._report import Finding, Report
from .._report.cells import running_shell
from .._report.evidence import Flagged, NanInput, NotLocated, SeenNonFinite, Symptom, Unfinished
from .._report.kinds import Kind, Severity
from .._report.messages import describe, evidence_of
from .._report.messages.nonfinite import location_line
from .._report.on_request import leave_rest_for_request
from .._settings import settings
from .step import Shipment, Signals

_Result = TypeVar("_Result")
_Seen = Flagged | SeenNonFinite


class FailedStep:
    """The methods of a `Fault`, for a step's `data`: its "signals", its vmap "lane", and its "arrays".

    If the shipment withholds the arrays, each is replaced by the flat index of its first NaN, or -1.
    """

    def __init__(self, shipment: Shipment, data: dict[str, Any]) -> None:
        self._shipment, self._step, self._data = shipment, shipment.step, data
        self._arrays: list[Any] | NotReplayable = data["arrays"]
        self._unverified: Unfinished | None = None  # set if the step was picked, and then couldn't be verified

    def bad_state(self) -> frozenset[int]:
        arrays = self._arrays
        if isinstance(arrays, NotReplayable):
            return frozenset()
        if self._shipment.withheld:
            return frozenset(i for i in self._step.state if np.any(arrays[i] >= 0))
        return frozenset(i for i in self._step.state if not _is_gone(arrays[i]) and worst(arrays[i]) != FINITE)

    def signature(self) -> Hashable:
        shipment, findings = self._shipment, [describe(seen) for seen in self._seen]
        if self._unverified:
            findings.append(describe(self._unverified))
        flagged = tuple((finding.kind, *finding.leaves) for finding in findings)
        if shipment.withheld:
            return flagged, tuple(bool(np.any(first >= 0)) for first in self._data["arrays"])
        kinds = tuple(finding.kind for finding in findings)
        if not shipment.can_be_compared or not {Kind.NONFINITE, Kind.CHECK}.intersection(kinds):
            return flagged
        try:
            return kinds, self._replay(self._guilty_operations)
        except Exception as error:  # such a step can't be located either, and its report says why
            note_failure(error)
            shipment.can_be_compared = False
            return flagged

    def _guilty_operations(self, subject: Subject) -> Hashable:
        begin_stage(Stage.COMPARING)
        shipment, shared = self._shipment, self._step.shared
        if shipment.signatures is None:
            # An eager function has a new shipment for each failing step, though mostly of the same program.
            if shared.signatures is None or shared.signatures.program != Signatures.program_of(subject):
                shared.signatures = Signatures(subject)
            shipment.signatures = shared.signatures
        return shipment.signatures(subject)

    def explain(self, is_known: IsKnown) -> Report:
        shipment = self._shipment
        if self._data["signals"].raises is not None:
            return self._behind_error(is_known)
        if not self._seen:  # it was picked to be verified, and wasn't found wrong
            return Report([describe(self._unverified)] if self._unverified else [])
        report = self._report(is_known)
        if subject := self._step.subject_on_request:
            step = self._step._replace(subject=subject, label=None)
            again = FailedStep(dataclasses.replace(shipment, step=step), self._data)
            leave_rest_for_request(report, lambda: again._report(is_known=lambda finding: False))

        has_arguments = not (shipment.withheld or shipment.axes or isinstance(self._arrays, NotReplayable))
        if settings.capture_dir and has_arguments and not report.ok and not is_known(report.findings[0]):
            capture.save_fault(lambda: self._step.call(self._data["arrays"]), report)
        return report

    def _report(self, is_known: IsKnown) -> Report:
        shipment = self._shipment
        report = self._without_replay(shipment.withheld) if shipment.withheld else self._diagnosed(is_known)
        lanes = np.asarray(self._data["lane"])[(0,) * len(shipment.axes)].tolist()
        for finding in report.findings:
            finding.batch_index = [*lanes, *finding.batch_index]
            if np.any(self._data.get("spares_lanes", False)):
                finding.details["spares_lanes"] = True
        return report

    def _behind_error(self, is_known: IsKnown) -> Report:
        """The library's error has reached the user, so only a NaN behind it is news."""
        report = Report() if self._shipment.withheld else self._run_stages(Options(is_known=is_known))[0]
        return report if report.findings and report.findings[0].kind == Kind.NONFINITE else Report()

    @cached_property
    def _seen(self) -> list[_Seen]:
        """What the signals say, with no replay."""
        signals: Signals = jax.tree.map(to_host, self._data["signals"])
        names = self._step.names()
        found: list[_Seen] = [Flagged(Kind.CHECK)] if np.any(signals.check) else []
        outputs, leaves = _flagged(names.outputs, signals.outputs), _flagged(names.leaves, signals.gradients)
        if outputs or leaves:
            loss = None if signals.loss is None else float(np.mean(signals.loss))
            shard = self._first_failing_shard((signals.outputs if outputs else signals.gradients).bits)
            return [*found, SeenNonFinite(Symptom("NaN or Inf", outputs, leaves, loss), shard)]

        if np.any(signals.wrong) and self._is_confirmed_wrong():
            found.append(Flagged(Kind.WRONG, names.leaves))
        norms = {name: np.max(norm) for name, norm in zip(names.leaves, signals.norms)}
        zero = [name for name in _flagged(names.leaves, signals.small) if norms[name] == 0]
        if zero:
            found.append(Flagged(Kind.ZERO, zero))
        for kind, flags in ((Kind.VANISHING, signals.small), (Kind.EXPLODING, signals.large)):
            if leaves := [name for name in _flagged(names.leaves, flags) if name not in zero]:
                found.append(Flagged(kind, leaves, [norms[name] for name in leaves]))
        return found

    def _first_failing_shard(self, bits: np.ndarray) -> dict[str, int]:
        """Inside a `shard_map`, unless all shards fail."""
        failing = bits.any(axis=-1)
        if not self._shipment.axes or failing.all():
            return {}
        return self._named_axes(np.argwhere(failing)[0])

    def _named_axes(self, coordinates: Any) -> dict[str, int]:
        return {str(axis): int(i) for (axis, _), i in zip(self._shipment.axes, coordinates)}

    def _is_confirmed_wrong(self) -> bool:
        if (confirm := self._step.confirm_wrong) is None:
            return True
        try:
            if self._shipment.withheld:
                raise NotReplayable(self._shipment.withheld.removesuffix("."))
            return self._replay(confirm)
        except Exception as error:
            note_failure(error)
            self._unverified = Unfinished(Stage.VERIFYING, why_not(error), finite_is_known=True)
            return False

    def _without_replay(self, reason: str) -> Report:
        first, *others = self._seen
        evidence = [NotLocated(first, reason, self._nan_input()), *(NotLocated(seen, reason) for seen in others)]
        return Report([describe(each) for each in evidence])

    def _nan_input(self) -> NanInput | None:
        shipment = self._shipment
        inputs = zip(self._step.names().arrays, self._data["arrays"], shipment.shapes, shipment.shardings)
        for name, first_nan, shape, sharding in inputs:
            if np.any(first_nan >= 0):
                coordinates = tuple(np.argwhere(np.asarray(first_nan) >= 0)[0])
                element = tuple(int(i) for i in np.unravel_index(first_nan[coordinates], shape))
                return NanInput(name, element, self._named_axes(coordinates) or shard_of(sharding, shape, element))
        return None

    @cached_property
    def _subject(self) -> Subject:
        shipment, arrays = self._shipment, self._arrays
        if isinstance(arrays, NotReplayable):
            raise arrays
        if any(map(_is_gone, arrays)):
            raise NotReplayable("the step's arguments were donated. Put gg.checked right around the jitted function")
        with shipment.arithmetic.applied():
            subject = self._step.subject(arrays)
        if any(shipment.shardings):
            by_array = {id(array): sharding for array, sharding in zip(arrays, shipment.shardings)}
            subject = dataclasses.replace(subject, shardings=[by_array.get(id(x)) for x in subject.traced.values])
        return dataclasses.replace(subject, callers=shipment.callers, mesh=shipment.mesh)

    def _replay(self, task: Callable[[Subject], _Result], stages: Stages | None = None) -> _Result:
        """Run a task on this step, within the time budget and on a device that has room."""
        subject, shipment = self._subject, self._shipment

        def placed() -> _Result:
            return replay_where_it_fits(subject, shipment.devices, task, stages)

        with shipment.arithmetic.applied():
            return within(settings.time_budget, placed, subject.traced.values)

    def _diagnosed(self, is_known: IsKnown) -> Report:
        """The diagnosis's findings of the kinds that were flagged, and its errors. No flag goes unanswered."""
        flagged = {describe(seen).kind: seen for seen in self._seen}
        options = Options(
            flow=not flagged.keys().isdisjoint((Kind.ZERO, Kind.VANISHING, Kind.EXPLODING)),
            verify=Kind.WRONG in flagged,
            frozen=self._step.frozen,
            is_known=is_known,
            on_located=self._announce,
        )
        report, failure = self._run_stages(options)

        findings, unfinished = [], []
        for finding in report.findings:
            if isinstance(stopped := evidence_of(finding), Unfinished):
                # The device has made the checks that were asked for. These stages only explain its flags.
                unfinished.append(describe(dataclasses.replace(stopped, was_asked_for=False)))
            elif finding.kind in flagged or finding.severity == Severity.ERROR:
                findings.append(finding)
        # One flag stands for both ways in which a gradient can fail its verification.
        explained = {Kind.WRONG if finding.kind == Kind.INACCURATE else finding.kind for finding in findings}
        for kind, seen in flagged.items():
            if kind in explained:
                continue
            if kind in (Kind.VANISHING, Kind.EXPLODING):  # the bound that was passed is cause enough
                findings.append(describe(seen))
            elif failure or kind != Kind.ZERO:  # a zero that the replay doesn't object to is harmless
                reason = why_not(failure) if failure else "not reproduced by the replay."
                findings.insert(0, describe(NotLocated(seen, reason)))
                unfinished = unfinished[1:]  # the first failure has just been given as the reason
        report.findings = findings + unfinished
        return report

    def _run_stages(self, options: Options) -> tuple[Report, Exception | None]:
        """What the diagnosis found, and the first thing that went wrong in it."""
        symptom = next((seen.symptom for seen in self._seen if isinstance(seen, SeenNonFinite)), None)
        stages = Stages(Report())
        stages.finite_is_known = True  # the device has told
        try:
            self._replay(lambda subject: run_stages(subject, stages, options, symptom), stages)
        except OutOfTime as error:
            return stages.cut_short(error), next(iter(stages.failures), error)
        except Exception as error:
            note_failure(error)
            stages.failures.append(error)
        return stages.report, next(iter(stages.failures), None)

    def _announce(self, finding: Finding) -> None:
        if self._step.label is None or running_shell():  # a cell's output would have the cause twice
            return
        line = location_line(finding)
        if self._shipment.devices:  # a later step of a compiled program may be waiting for this thread
            output.aside(lambda: output.log_line(line))
        else:
            output.log_line(line)


def _flagged(names: list[str], flags: Any) -> list[str]:
    return [name for name, flag in zip(names, flags) if np.any(flag)]


def _is_gone(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()
