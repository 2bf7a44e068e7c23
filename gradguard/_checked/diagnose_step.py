"""Diagnosing a checked function's failing step on the host: from what the device has sent to a report."""

import contextlib
import dataclasses
import threading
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
from .._delivery.pause import devices_of_paused, wait_for_pause
from .._diagnose.nonfinite.failing_operations import FailingOperations
from .._diagnose.nonfinite.shards import shard_of
from .._diagnose.pipeline import DiagnosisOptions, run_stages
from .._diagnose.replay_device import replay_on_mesh, replay_where_it_fits
from .._diagnose.stages import Stage, Stages, note_failure, why_not
from .._jaxpr.finiteness import FINITE, to_host
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._report import Finding, Report
from .._report.cells import running_shell
from .._report.deferred import defer_rerun
from .._report.enums import Kind, Severity
from .._report.evidence.nonfinite import Symptom
from .._report.evidence.unlocated import Flagged, NanInput, NotLocated, SeenNonFinite, Unfinished
from .._report.messages import describe, evidence_of
from .._report.messages.nonfinite import location_line
from .._settings import settings
from .donation import is_deleted
from .fault_info import SentData, TripwireInfo
from .flags import StepFlags
from .sent_arrays import on_own_devices, should_go_back, whole, worst_of_sent

_Result = TypeVar("_Result")
_DeviceEvidence = Flagged | SeenNonFinite


class FailedStep:
    """Does the work of a `StepFault`. See `Fault` for its public methods.

    Args:
        info: What was known before the step ran.
        data: What it has sent.
        thread: The one that runs the step, if that is known.
        on_request: The user has asked for the rest of an eager call's diagnosis, which may run its Python code again.
    """

    def __init__(
        self, info: TripwireInfo, data: SentData, thread: threading.Thread | None = None, on_request: bool = False
    ) -> None:
        self._thread = thread
        self._info, self._step, self._data, self._on_request = info, info.step, data, on_request
        self._unverified: Unfinished | None = None  # set if the step was picked, and then couldn't be verified

    def bad_state(self) -> frozenset[int]:
        arrays = self._data.arrays
        if isinstance(arrays, NotReplayable):
            return frozenset()
        if self._info.withheld:
            return frozenset(i for i in self._step.state if np.any(arrays[i] >= 0))
        return frozenset(
            i for i in self._step.state if not is_deleted(arrays[i]) and worst_of_sent(arrays[i]) != FINITE
        )

    def grouping_key(self) -> Hashable:
        info, findings = self._info, [describe(seen) for seen in self._seen]
        if self._unverified:
            findings.append(describe(self._unverified))
        flagged = tuple((finding.kind, *finding.leaves) for finding in findings)
        if info.withheld:  # without a replay, all that is known is which arguments held a NaN
            return flagged, tuple(bool(np.any(first >= 0)) for first in self._data.arrays)
        kinds = tuple(finding.kind for finding in findings)
        if not info.can_be_grouped or not {Kind.NONFINITE, Kind.CHECK}.intersection(kinds):
            return flagged
        try:
            return kinds, self._replay(self._guilty_operations)
        except Exception as error:  # such a step can't be located either, and its report says why
            note_failure(error)
            info.can_be_grouped = False
            return flagged

    def _guilty_operations(self, subject: Subject) -> Hashable:
        """A key for the operations that made this step's NaN or failed a check, from a single replay."""
        begin_stage(Stage.COMPARING)
        info, reporter = self._info, self._step.reporter
        if info.fault_grouping is None:
            # Each failing call of an eager function has a new tripwire, but usually the same program as the last one.
            if reporter.fault_grouping is None or reporter.fault_grouping.program != FailingOperations.program_of(
                subject
            ):
                reporter.fault_grouping = FailingOperations(subject)
            info.fault_grouping = reporter.fault_grouping
        return info.fault_grouping(subject)

    def explain(self, is_known: IsKnown) -> Report:
        info = self._info
        if self._data.flags.raises is not None:
            return self._report_behind_error(is_known)
        if not self._seen:  # it was picked to be verified, and wasn't found wrong
            return Report([describe(self._unverified)] if self._unverified else [])
        report = self._report(is_known)
        if self._step.subject_on_request:
            again = FailedStep(info, self._data, on_request=True)
            defer_rerun(report, lambda: again._report(is_known=lambda finding: False))

        has_arguments = not (info.withheld or info.placement.axes or isinstance(self._data.arrays, NotReplayable))
        if settings.capture_dir and has_arguments and not report.ok and not is_known(report.findings[0]):
            capture.save_fault(lambda: self._step.call(whole(self._data.arrays)), report)
        return report

    def _report(self, is_known: IsKnown) -> Report:
        info = self._info
        report = self._without_replay(info.withheld) if info.withheld else self._diagnosed(is_known)
        # All shards have the same lane, so take the first shard's.
        lanes = np.asarray(self._data.lane)[(0,) * len(info.placement.axes)].tolist()
        for finding in report.findings:
            finding.batch_index = [*lanes, *finding.batch_index]
            if np.any(self._data.spares_lanes):
                finding.details["spares_lanes"] = True
        return report

    def _report_behind_error(self, is_known: IsKnown) -> Report:
        """Report a NaN that has caused a library's error, if there is one. The user has the error itself already."""
        report = Report() if self._info.withheld else self._run_stages(DiagnosisOptions(is_known=is_known))[0]
        return report if report.findings and report.findings[0].kind == Kind.NONFINITE else Report()

    @cached_property
    def _seen(self) -> list[_DeviceEvidence]:
        """The evidence in the step's flags.

        It is empty for a step that was picked to be verified and wasn't found wrong.
        """
        flags: StepFlags = jax.tree.map(to_host, self._data.flags)
        names = self._step.names
        found: list[_DeviceEvidence] = [Flagged(Kind.CHECK)] if np.any(flags.check) else []
        outputs, leaves = _flagged_names(names.outputs, flags.outputs), _flagged_names(names.leaves, flags.gradients)
        if outputs or leaves:
            loss = None if flags.loss is None else float(np.mean(flags.loss))
            shard = self._first_failing_shard((flags.outputs if outputs else flags.gradients).bits)
            return [*found, SeenNonFinite(Symptom("NaN or Inf", outputs, leaves, loss), shard)]

        if np.any(flags.wrong) and self._is_confirmed_wrong():
            found.append(Flagged(Kind.WRONG, names.leaves))
        norms = {name: np.max(norm) for name, norm in zip(names.leaves, flags.norms)}
        zero = [name for name in _flagged_names(names.leaves, flags.small) if norms[name] == 0]
        if zero:
            found.append(Flagged(Kind.ZERO, zero))
        for kind, beyond in ((Kind.VANISHING, flags.small), (Kind.EXPLODING, flags.large)):
            if leaves := [name for name in _flagged_names(names.leaves, beyond) if name not in zero]:
                found.append(Flagged(kind, leaves, [norms[name] for name in leaves]))
        return found

    def _first_failing_shard(self, bits: np.ndarray) -> dict[str, int]:
        """Inside a `shard_map`, the mesh coordinates of the first failing shard. Empty if all shards fail."""
        failing = bits.any(axis=-1)
        if not self._info.placement.axes or failing.all():
            return {}
        return self._named_axes(np.argwhere(failing)[0])

    def _named_axes(self, coordinates: Any) -> dict[str, int]:
        return {str(axis): int(i) for (axis, _), i in zip(self._info.placement.axes, coordinates)}

    def _is_confirmed_wrong(self) -> bool:
        if (confirm := self._step.confirm_wrong) is None:
            return True
        try:
            if self._info.withheld:
                raise NotReplayable(self._info.withheld.removesuffix("."))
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
        """For a step whose arguments were withheld: the first that held a NaN, if any did."""
        info = self._info
        inputs = zip(self._step.names.arrays, self._data.arrays, info.shapes, info.shardings)
        for name, first_nan, shape, sharding in inputs:
            if np.any(first_nan >= 0):
                coordinates = tuple(np.argwhere(np.asarray(first_nan) >= 0)[0])
                element = tuple(int(i) for i in np.unravel_index(first_nan[coordinates], shape))
                return NanInput(name, element, self._named_axes(coordinates) or shard_of(sharding, shape, element))
        return None

    @cached_property
    def _arrays(self) -> list[Any]:
        arrays = self._data.arrays
        if isinstance(arrays, NotReplayable):
            raise arrays
        if any(map(is_deleted, arrays)):
            raise NotReplayable("the step's arguments were donated. Put gg.checked right around the jitted function")
        return arrays

    @cached_property
    def _gathered_subject(self) -> Subject:
        return self._subject_on(whole(self._arrays))

    def _subject_on(self, arrays: list[Any]) -> Subject:
        info = self._info
        make_subject = (self._on_request and self._step.subject_on_request) or self._step.subject
        with info.tracing.applied():
            subject = make_subject(arrays)
        if any(info.shardings) or self._may_use_mesh:
            by_array = {id(array): sharding for array, sharding in zip(arrays, info.shardings)}
            subject = dataclasses.replace(subject, shardings=[by_array.get(id(x)) for x in subject.traced.values])
        return dataclasses.replace(subject, callers=info.callers, mesh=info.mesh)

    def _replay(self, task: Callable[[Subject], _Result], stages: Stages | None = None) -> _Result:
        """Run a task on this step, within the time budget and on a device that has room."""
        info, thread = self._info, self._thread

        def gathered() -> _Result:
            return replay_where_it_fits(self._gathered_subject, info.placement.local_devices, task, stages)

        if thread is None or not self._may_use_mesh:
            values = self._gathered_subject.traced.values
            with info.tracing.applied():
                return within(settings.time_budget, gathered, values)

        is_callers_own = thread is threading.current_thread()  # then nothing trains until this returns

        def on_mesh_if_free() -> _Result:
            with contextlib.nullcontext(True) if is_callers_own else devices_of_paused(thread) as is_free:
                if is_free:
                    sharded = lambda: self._subject_on(on_own_devices(self._arrays, info))
                    return replay_on_mesh(sharded, task, stages, otherwise=gathered)
            return gathered()

        if stages and not is_callers_own:  # a whole diagnosis is worth waiting for, and a comparison of faults isn't
            wait_for_pause(thread)
        with info.tracing.applied():
            return within(settings.time_budget, on_mesh_if_free)

    @cached_property
    def _may_use_mesh(self) -> bool:
        return should_go_back(self._arrays, self._info)

    def _diagnosed(self, is_known: IsKnown) -> Report:
        """Run the diagnosis, and keep its errors and its findings of the kinds that the device flagged.

        A flag that the diagnosis doesn't explain gets a finding too, which says why it wasn't located.
        """
        flagged = {describe(seen).kind: seen for seen in self._seen}
        options = DiagnosisOptions(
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

    def _run_stages(self, options: DiagnosisOptions) -> tuple[Report, Exception | None]:
        """Returns what the diagnosis has found, and the first exception that cut it short, if any."""
        symptom = next((seen.symptom for seen in self._seen if isinstance(seen, SeenNonFinite)), None)
        stages = Stages(Report())
        stages.finite_is_known = True  # the device has tested that
        try:
            self._replay(lambda subject: run_stages(subject, stages, options, symptom), stages)
        except OutOfTime as error:
            return stages.cut_short(error), next(iter(stages.failures), error)
        except Exception as error:
            note_failure(error)
            stages.failures.append(error)
        return stages.report, next(iter(stages.failures), None)

    def _announce(self, finding: Finding) -> None:
        if finding.input:  # its line is only the first use, and a check further out may find where it was made
            return
        # In a notebook the report follows in the same cell, which would then show the cause twice.
        if self._step.reporter.label is not None and not self._on_request and not running_shell():
            output.log_line(location_line(finding), may_hold_up_a_step=bool(self._info.placement.local_devices))


def _flagged_names(names: list[str], flags: Any) -> list[str]:
    return [name for name, flag in zip(names, flags) if np.any(flag)]
