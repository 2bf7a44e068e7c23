"""A failing step of a checked function, on the host: from what the device sent to a report."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from .._diagnose.births import Births, BirthsCache
from .._diagnose.context import shard_of
from .._diagnose.diagnosis import Options, run_stages
from .._diagnose.nonfinite import title
from .._diagnose.replay import Subject
from .._diagnose.stages import Stages, note_failure, unlocated, why_not
from .._program.calls import Call
from .._program.deadline import OutOfTime, begin_stage
from .._program.finiteness import FINITE, to_host, worst
from .._program.local import NotReplayable
from .._report import Finding, Frame, Report, number, show
from .._report.phrases import at, listed
from .._settings import settings
from . import capture
from .budget import within
from .detect import NO_MARKS, Marks
from .faults import Fault, IsKnown
from .output import warn
from .replay_site import replay_where_it_fits


class Signals(NamedTuple):
    """What the device has seen. `small` and `large` compare `norms`."""

    outputs: Marks = NO_MARKS
    gradients: Marks = NO_MARKS
    loss: Any = None
    check: Any = None
    wrong: Any = None
    norms: Sequence[Any] = ()
    small: Sequence[Any] = ()
    large: Sequence[Any] = ()


class Step(NamedTuple):
    """How to name and replay a step. The functions are called only after a fault.

    Attributes:
        label: The checked function's name, or None if a fault is not to be logged before it has been explained.
        unasked: Whether the check was put there by `gradguard run`, and not by the user.
        names: Gives those of the outputs, the gradients and the arrays that are sent.
        subject: Gives the step to diagnose, from the arrays that are sent.
        call: Gives the `Call` with its arguments, from the same arrays.
        state: Which of those arrays an earlier step may have written.
        options: What a diagnosis looks for.
        births: Shared by all calls of the checked function.
        confirm_wrong: Set if the `wrong` signal says only that the step was picked to be verified. It verifies.
    """

    label: str | None
    unasked: bool
    names: Callable[[], tuple[list[str], list[str], list[str]]]
    subject: Callable[[list[Any]], Subject]
    call: Callable[[list[Any]], Call]
    state: Sequence[int]
    options: Options
    births: BirthsCache
    confirm_wrong: Callable[[Subject], bool] | None = None


@dataclass
class Shipment:
    """What all faults from one tripwire share.

    Attributes:
        axes: The manual mesh axes around it. The data has a leading axis for each.
        size: The bytes that it sends.
        withheld: Why it sends only the index of each array's first NaN, if it does.
        shapes: Those of the arrays on the device, as are `shardings`.
        x64: Whether it was traced with 64-bit types on; `mesh` and `callers` are from then too.
        births: The program that tells its faults apart, once one was needed. False if there can be none.
        devices: The local devices of the compiled program. There are none for an eager call.
    """

    step: Step
    axes: tuple[tuple[Any, int], ...]
    size: int
    withheld: str | None
    shapes: list[tuple[int, ...]]
    shardings: list[Any]
    x64: bool
    mesh: Any
    callers: list[Frame]
    births: Births | bool | None = None
    devices: tuple[Any, ...] = ()


class StepFault(Fault):
    def __init__(self, shipment: Shipment, receive: Callable[[], Any]) -> None:
        self._shipment, self._step, self._receive = shipment, shipment.step, receive
        self.size = shipment.size
        if self._step.label is not None:
            self.line = f"gradguard: a fault in {self._step.label}. Looking for its cause."

    @cached_property
    def _data(self) -> dict[str, Any]:
        data = self._receive()
        del self._receive  # it holds a second copy
        return data

    def identity(self, finding: Finding) -> Hashable:
        """The same line is another fault if it is reached by other calls, or runs another operation."""
        frames = tuple(frame for frame in finding.frames if frame not in self._shipment.callers)
        return finding.identity, frames, finding.details.get("primitive")

    def bad_state(self) -> frozenset[int]:
        arrays = self._data["arrays"]
        if isinstance(arrays, NotReplayable):
            return frozenset()
        if self._shipment.withheld:
            return frozenset(i for i in self._step.state if np.any(arrays[i] >= 0))
        return frozenset(i for i in self._step.state if not _is_gone(arrays[i]) and worst(arrays[i]) != FINITE)

    def signature(self) -> Hashable:
        shipment, kinds = self._shipment, [finding.kind for finding in self._seen]
        seen = tuple((finding.kind, *finding.leaves) for finding in self._seen)
        if shipment.withheld:
            return seen, tuple(bool(np.any(first >= 0)) for first in self._data["arrays"])
        if shipment.births is False or not {"nonfinite", "check"}.intersection(kinds):
            return seen

        def find_births(subject: Subject) -> Hashable:
            begin_stage("comparing this step with earlier ones")
            if not isinstance(shipment.births, Births):
                shipment.births = self._step.births.of(subject)
            return shipment.births(subject)

        try:
            subject = self._subject
            task = lambda: replay_where_it_fits(subject, shipment.devices, find_births)
            return tuple(kinds), within(settings.time_budget, task, shipment.x64, subject.traced.values)
        except Exception as error:  # such a step can't be located either, and its report says why
            note_failure(error)
            shipment.births = False
            return seen

    def explain(self, is_known: IsKnown) -> Report:
        shipment = self._shipment
        if not self._seen:  # it was picked to be verified, and is right
            return Report()
        if shipment.withheld:
            report = Report([unlocated(finding, shipment.withheld) for finding in copy.deepcopy(self._seen)])
            self._name_input(report.findings[0])
        else:
            report = self._diagnosed(is_known)
        lanes = np.asarray(self._data["lane"])[(0,) * len(shipment.axes)].tolist()
        for finding in report.findings:
            finding.batch_index = [*lanes, *finding.batch_index]
        can_capture = settings.capture_dir and not shipment.withheld and not shipment.axes
        can_capture = can_capture and not isinstance(self._data["arrays"], NotReplayable)
        if can_capture and not report.ok and not is_known(report.findings[0]):
            capture.save_fault(lambda: self._step.call(self._data["arrays"]), report)
        return report

    @cached_property
    def _seen(self) -> list[Finding]:
        """The findings that need no replay."""
        signals, axes = jax.tree.map(to_host, self._data["signals"]), self._shipment.axes
        outputs, leaves, _ = self._step.names()
        having = lambda names, flags: [name for name, flag in zip(names, flags) if np.any(flag)]
        bad_outputs, bad = having(outputs, signals.outputs), having(leaves, signals.gradients)
        found = [Finding("check", "", title="A check failed")] if np.any(signals.check) else []
        if bad_outputs or bad:
            loss = None if signals.loss is None else float(np.mean(signals.loss))
            finding = Finding(
                "nonfinite", "", title=title("NaN or Inf", bad_outputs, bad, loss), leaves=bad or bad_outputs
            )
            finding.details["in_value"] = bool(bad_outputs)
            failing = (signals.outputs if bad_outputs else signals.gradients).bits.any(axis=-1)
            if axes and not failing.all():
                finding.details["shard"] = {str(axis): int(i) for (axis, _), i in zip(axes, np.argwhere(failing)[0])}
            return [*found, finding]
        if np.any(signals.wrong) and self._is_confirmed_wrong():
            found.append(
                Finding("wrong", "", title="The gradient disagrees with finite differences", leaves=list(leaves))
            )
        norms = dict(zip(leaves, map(np.max, signals.norms)))
        if zero := [name for name in having(leaves, signals.small) if norms[name] == 0]:
            found.append(Finding("zero", "", title=f"Zero gradient for {listed(zero)}", leaves=zero))
        for kind, bound, flags in (
            ("vanishing", "below min_norm", signals.small),
            ("exploding", "above max_norm", signals.large),
        ):
            if names := [name for name in having(leaves, flags) if name not in zero]:
                cause = f"The gradient of {names[0]} has norm {show(norms[names[0]])}, {bound}."
                details = {"norms": {name: number(norms[name]) for name in names}}
                heading = f"{kind.capitalize()} gradient for {listed(names)}"
                found.append(Finding(kind, cause, severity="warning", title=heading, leaves=names, details=details))
        return found

    def _is_confirmed_wrong(self) -> bool:
        if (confirm := self._step.confirm_wrong) is None:
            return True
        try:
            if self._shipment.withheld:
                raise NotReplayable(self._shipment.withheld.removesuffix("."))
            subject = self._subject
            task = lambda: replay_where_it_fits(subject, self._shipment.devices, confirm)
            return within(settings.time_budget, task, self._shipment.x64, subject.traced.values)
        except Exception as error:
            note_failure(error)
            warn(f"A step that verify= picked could not be verified: {why_not(error)}")
            return False

    def _name_input(self, finding: Finding) -> None:
        """Without a replay, it is still known whether a NaN came in."""
        shipment = self._shipment
        inputs = zip(self._step.names()[2], self._data["arrays"], shipment.shapes, shipment.shardings)
        for name, first, shape, sharding in inputs:
            if np.any(first >= 0):
                place = tuple(np.argwhere(np.asarray(first) >= 0)[0])
                element = [int(i) for i in np.unravel_index(first[place], shape)]
                finding.input = name
                finding.cause = f"{name} came in with NaN{at(element)}. {finding.cause}"
                shard = {str(axis): int(i) for (axis, _), i in zip(shipment.axes, place)}
                shard = shard or shard_of(sharding, shape, element)
                finding.details |= {"element": element, **({"shard": shard} if shard else {})}
                return

    @cached_property
    def _subject(self) -> Subject:
        shipment, arrays = self._shipment, self._data["arrays"]
        if isinstance(arrays, NotReplayable):
            raise arrays
        if any(map(_is_gone, arrays)):
            raise NotReplayable("the step's arguments were donated. Put gg.checked right around the jitted function")
        with jax.enable_x64(shipment.x64):
            subject = self._step.subject(arrays)
        if any(shipment.shardings):
            by_array = {id(x): sharding for x, sharding in zip(arrays, shipment.shardings)}
            subject = dataclasses.replace(subject, shardings=[by_array.get(id(x)) for x in subject.traced.values])
        return dataclasses.replace(subject, callers=shipment.callers, mesh=shipment.mesh)

    def _diagnosed(self, is_known: IsKnown) -> Report:
        seen = copy.deepcopy(self._seen)
        kinds = {finding.kind for finding in seen}
        flow = not kinds.isdisjoint(("zero", "vanishing", "exploding"))
        options = dataclasses.replace(self._step.options, flow=flow, verify="wrong" in kinds, repeated=is_known)
        report, failure = self._replayed(options, next((f for f in seen if f.kind == "nonfinite"), None))

        unfinished = [finding for finding in report.findings if "stage" in finding.details]
        findings = [f for f in report.findings if f not in unfinished and (f.kind in kinds or f.severity == "error")]
        found = {finding.kind for finding in findings}
        for finding in seen:
            if finding.kind in found:
                continue
            if finding.severity == "warning":
                findings.append(finding)
            elif failure or finding.kind != "zero":  # a zero that the replay doesn't object to is harmless
                findings.insert(0, unlocated(finding, failure or "not reproduced by the replay."))
                unfinished = unfinished[1:]  # the first failure has just been given as the reason
        report.findings = findings + unfinished
        return report

    def _replayed(self, options: Options, expected: Finding | None) -> tuple[Report, Exception | None]:
        """What the diagnosis found, and the first thing that went wrong in it."""
        stages = Stages(Report())
        stages.finite_is_known = True  # the device has told
        try:
            subject = self._subject
            diagnose = lambda here: run_stages(here, stages, options, expected)
            task = lambda: replay_where_it_fits(subject, self._shipment.devices, diagnose, stages)
            within(settings.time_budget, task, self._shipment.x64, subject.traced.values)
        except OutOfTime as error:
            return stages.cut_short(error), next(iter(stages.failures), error)
        except Exception as error:
            note_failure(error)
            stages.failures.append(error)
        return stages.report, next(iter(stages.failures), None)


def _is_gone(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()
