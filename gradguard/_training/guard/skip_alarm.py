"""The guard's tripwire for too many skipped steps in a row, and the evidence for its report.

A gradient that isn't finite was made before the guard saw it, so the report can only name its leaves. But if the
optimizer makes a NaN from a finite gradient, the guard can find the line. For that the step's inputs go to the host,
and are replayed like those of a checked function.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._calls.subject import Subject
from ..._delivery.channel import Channel
from ..._delivery.faults import Fault, IsKnown, Receive
from ..._device.alarm import Alarm, Levels
from ..._device.detect import nonfinite_flags
from ..._device.transport import Bulk
from ..._jax.config import TracingSettings
from ..._jax.placement import Placement
from ..._jaxpr.entries import first_failure
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.rewrite.side_effects import NotReplayable
from ..._report import Finding, Frame, Kind, Report, SkipReason, check_version
from ..._report.evidence.guard import SkippedSteps
from ..._report.evidence.nonfinite import NonFinite
from ..._report.messages import describe, evidence_of
from ..._settings import settings
from ..._source import frames
from ..traced_step import current_tracebacks
from .inner_step import RepeatableStep
from .step_results import Group

VERSION = 1  # of `GuardState`
# `GuardState.last_reason` is an index into this, and is stored in checkpoints. So the order is fixed.
REASONS = (SkipReason.NONE, SkipReason.NONFINITE, SkipReason.OVERFLOWED, SkipReason.SPIKED)


class SkipStatus(NamedTuple):
    """The scalars at the start of the tripwire's payload.

    After them come the gradients, and the inner step's inputs.
    """

    version: Any
    in_a_row: Any
    reason: Any


def _by_name(groups: list[Group]) -> Group:
    return {name: x for group in groups for name, x in group.items()}


class SkipAlarm(Alarm):
    """Sends what the report needs. One is made in each call of the guard's `update`.

    Args:
        channel: Where the fault goes.
        names: The names of the floating-point gradients.
        step: The inner optimizer's step, if it can be run again.
    """

    together = comes_first = True

    def __init__(self, channel: Channel, names: list[str], step: RepeatableStep | None) -> None:
        self.channel, self.names, self.step = channel, names, step
        self.may_raise, self.stops_loops = channel.policy != "warn", channel.policy == "raise"
        self.arithmetic, self.mesh = TracingSettings.current(), jax.sharding.get_abstract_mesh()
        self.tracebacks = current_tracebacks()

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """In a loop or a `shard_map`, keep only a flag for each gradient, and not a copy of the optimizer's state."""
        return placement.hoisted and (placement.in_loop or bool(placement.axes))

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        is_early = self.prepares_early(payload, levels, placement)
        vmap_index, payload = first_failure(flag, payload, levels)
        count = len(SkipStatus._fields)
        grads, inputs = payload[count : count + len(self.names)], payload[count + len(self.names) :]
        data = {
            "skips": SkipStatus(*payload[:count]),
            "vmap_index": vmap_index,
            "grads": nonfinite_flags(grads).for_sending(),
        }
        size, results = sum(x.size * x.dtype.itemsize for x in inputs), []
        if self.step and not is_early:
            if not (placement.axes or placement.spans_processes or size > settings.max_host_bytes):
                data["inputs"] = Bulk(inputs) if placement.compiled and inputs else inputs
            elif self.step.results and not placement.axes:
                # The inputs can't be sent, but the devices can still tell which of the results aren't finite.
                found = _by_name(self.step.results(inputs))
                results, data["results"] = list(found), nonfinite_flags(list(found.values())).for_sending()

        sent = size if "inputs" in data else 0
        make_fault = lambda receive: _SkipFault(self, receive, results, placement.compiled, sent)
        return data, self.channel.receiver(make_fault, placement)


class _SkipFault(Fault):
    """It is made inside a callback, where JAX must not be used. So it does nothing until a method is called."""

    def __init__(
        self, alarm: SkipAlarm, receive: Callable[[], Any], results: list[str], is_compiled: bool, size: int
    ) -> None:
        self._alarm, self._receive, self._results, self.size = alarm, receive, results, size
        self.line = "gradguard: a fault in the optimizer's guard." if is_compiled else None

    @cached_property
    def _data(self) -> dict[str, Any]:
        data = self._receive()
        check_version("This state", int(data["skips"].version), VERSION)
        return data

    @property
    def _reason(self) -> SkipReason:
        return REASONS[int(self._data["skips"].reason)]

    def grouping_key(self) -> Hashable:
        return self._reason

    def explain(self, is_known: IsKnown) -> Report:
        data, callers, replayed = self._data, frames.user_frames(self._alarm.tracebacks), None
        if self._reason != SkipReason.OVERFLOWED:
            leaves = itertools.compress(self._alarm.names, data["grads"])
        elif replayed := self._replayed(callers):
            leaves = replayed.leaves
        else:
            leaves = itertools.compress(self._results, data.get("results", ()))
        found = SkippedSteps(
            count=int(data["skips"].in_a_row),
            reason=self._reason,
            leaves=list(leaves),
            callers=callers,
            vmap_index=np.asarray(data["vmap_index"]).tolist(),
        )
        if replayed and isinstance(located := evidence_of(replayed), NonFinite):
            found = dataclasses.replace(found, located=located, located_frames=replayed.frames)
        return Report([describe(found)])

    def _replayed(self, callers: list[Frame]) -> Finding | None:
        """Replay the inner step. The finding has its non-finite results as leaves, and the operation that made them."""
        # A healthy step doesn't import the diagnosis.
        from ..._diagnose.entry_points import explain_subject
        from ..._diagnose.pipeline import DiagnosisOptions
        from ..._diagnose.stages import note_failure

        alarm, inputs = self._alarm, self._data.get("inputs")
        if alarm.step is None or inputs is None or isinstance(inputs, NotReplayable):
            return None
        try:
            with alarm.arithmetic.applied():
                traced = alarm.step.traced(inputs)
                # The step's outcome, with the position of each flat output in place of its array.
                positions: dict[str, Any] = _by_name(traced.layout.result(range(traced.layout.size)).results)
                names = {position: name for name, position in positions.items()}
                watched = dict.fromkeys(names, FINITE)
                subject = Subject(traced, watched, callers=callers, mesh=alarm.mesh, output_names=names)
                findings = explain_subject(subject, DiagnosisOptions()).findings
        except Exception as error:  # the skips are to be reported all the same
            note_failure(error)
            return None
        return next((finding for finding in findings if finding.kind == Kind.NONFINITE), None)
