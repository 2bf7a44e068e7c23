"""The guard's report, once it has skipped too many steps in a row.

A gradient that isn't finite was made before the guard saw it, so the report can only name its leaves. A NaN that the
optimizer makes from a finite gradient is the guard's to explain. For that the step's inputs go to the host, and are
replayed like those of a checked function.
"""

import dataclasses
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._calls.subject import Subject
from ..._delivery.channel import Channel
from ..._delivery.faults import Fault, IsKnown, Receive
from ..._device.alarm import Alarm, Levels
from ..._device.detect import marks
from ..._device.transport import Bulk
from ..._jax.config import TracingSettings
from ..._jax.placement import Placement
from ..._jaxpr.entries import first_failure
from ..._jaxpr.finiteness import FINITE
from ..._jaxpr.rewrite.local import NotReplayable
from ..._report import Finding, Frame, Kind, Report, SkipReason, check_version
from ..._report.phrases import listed
from ..._settings import settings
from ..._source import frames
from ..rehearsal import current_tracebacks
from .inner_step import Repeatable
from .step_results import PARAMS, STATE, Group

VERSION = 1  # of `GuardState`
# `GuardState.last_reason` is an index into this, and is stored in checkpoints. So the order is fixed.
REASONS = (SkipReason.NONE, SkipReason.NONFINITE, SkipReason.OVERFLOWED, SkipReason.SPIKED)

_FIX_GRADIENT = (
    "To get the guilty line, take the gradient with gg.checked_grad(loss, on_fault='warn'). If the guard is inside an "
    "accumulator such as optax.MultiSteps, put it around that instead, or one bad batch spoils all later steps."
)
_FIX_SPIKE = "Look at the batches of these steps. If the new size is right, raise spike= or max_skips=."
_FIX_PARAMETERS = "Lower the learning rate, clip with max_norm=, or keep the parameters in a wider dtype."
_FIX_OPTIMIZER = "Look at the optimizer's schedule and its epsilon, and clip a huge gradient with max_norm=."
_FIX_BAD_PARAMETER = (
    "If {name} is meant to be infinite, leave it out of weight decay and whatever else reads the parameters, with "
    "mask= or optax.masked. Otherwise restore it from a checkpoint in which it is finite."
)
_FIX_BAD_STATE = "Restore the optimizer's state from a checkpoint in which {name} is finite, or start it anew."
_FIND_LINE = "To get the guilty line, call gg.explain(inner.update, argnums=None)(grads, state.inner, params)."


class Skips(NamedTuple):
    """The scalars that the guard's tripwire holds. After them come the gradients, and then the step's inputs."""

    version: Any
    in_a_row: Any
    reason: Any


def _by_name(groups: list[Group]) -> Group:
    return {name: x for group in groups for name, x in group.items()}


def _fix_for(replayed: Finding) -> str:
    """The advice for what a replay of the optimizer's step has found."""
    came_in_bad = replayed.input or ""
    if came_in_bad.startswith(PARAMS):
        return _FIX_BAD_PARAMETER.format(name=came_in_bad)
    if came_in_bad.startswith(STATE):
        return _FIX_BAD_STATE.format(name=came_in_bad)
    # Only advice that a replay has tried is better than the general one.
    return replayed.fix if "proof" in replayed.details else _FIX_OPTIMIZER


class SkipAlarm(Alarm):
    """Made while the guard's `update` runs.

    Args:
        channel: Where the fault goes.
        names: Those of the floating-point gradients.
        step: The inner optimizer's step, if it can be run again.
    """

    together = comes_first = True

    def __init__(self, channel: Channel, names: list[str], step: Repeatable | None) -> None:
        self.channel, self.names, self.step = channel, names, step
        self.may_raise, self.stops_loops = channel.policy != "warn", channel.policy == "raise"
        self.arithmetic, self.mesh = TracingSettings.current(), jax.sharding.get_abstract_mesh()
        self.tracebacks = current_tracebacks()

    def prepares_early(self, payload: list[Any], levels: Levels, placement: Placement) -> bool:
        """A loop would have to keep a copy of the optimizer's state. It keeps just a flag for each gradient."""
        return placement.hoisted and (placement.in_loop or bool(placement.axes))

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        is_early = self.prepares_early(payload, levels, placement)
        lane, payload = first_failure(flag, payload, levels)
        count = len(Skips._fields)
        grads, inputs = payload[count : count + len(self.names)], payload[count + len(self.names) :]
        data = {"skips": Skips(*payload[:count]), "lane": lane, "grads": marks(grads).for_sending()}
        size, results = sum(x.size * x.dtype.itemsize for x in inputs), []
        if self.step and not is_early:
            if not (placement.axes or placement.spans_processes or size > settings.max_host_bytes):
                data["inputs"] = Bulk(inputs) if placement.compiled and inputs else inputs
            elif self.step.results and not placement.axes:
                # The inputs stay on the devices, which can still tell which of the results are bad.
                found = _by_name(self.step.results(inputs))
                results, data["results"] = list(found), marks(list(found.values())).for_sending()

        sent = size if "inputs" in data else 0
        make_fault = lambda receive: _SkipFault(self, receive, results, placement.compiled, sent)
        return data, self.channel.receiver(make_fault, placement)


class _SkipFault(Fault):
    """Made inside a callback, so it does nothing until one of its methods is called."""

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

    def signature(self) -> Hashable:
        return self._reason

    def explain(self, is_known: IsKnown) -> Report:
        data, callers = self._data, frames.user_frames(self._alarm.tracebacks)
        if self._reason == SkipReason.OVERFLOWED:
            finding = self._born_in_optimizer(callers)
        else:
            leaves = [name for name, is_bad in zip(self._alarm.names, data["grads"]) if is_bad]
            fix = _FIX_SPIKE if self._reason == SkipReason.SPIKED else _FIX_GRADIENT
            finding = Finding(Kind.SKIPPED, f"Affected: {listed(leaves)}." if leaves else "", fix, leaves=leaves)
        count = int(data["skips"].in_a_row)
        if count == 1:
            title = "A step was skipped"
            opening = f"The guard skipped it, since {self._reason}. So the parameters are unharmed."
        else:
            title = f"{count} steps in a row were skipped"
            opening = f"The guard skipped them all, so the parameters are unharmed. In the last, {self._reason}."
        finding = dataclasses.replace(
            finding,
            kind=Kind.SKIPPED,
            title=title,
            cause=f"{opening} {finding.cause}".strip(),
            frames=finding.frames or callers,
            batch_index=[*np.asarray(data["lane"]).tolist(), *finding.batch_index],
        )
        return Report([finding])

    def _born_in_optimizer(self, callers: list[Frame]) -> Finding:
        replayed = self._replayed(callers)
        bad = [name for name, is_bad in zip(self._results, self._data.get("results", ())) if is_bad]
        bad = replayed.leaves if replayed else bad
        if bad and all(name.startswith(PARAMS) for name in bad):
            cause = f"The gradient and the update were finite, but adding the update would overflow {listed(bad)}."
            return Finding(Kind.SKIPPED, cause, _FIX_PARAMETERS, leaves=bad)

        # A parameter is bad wherever its update is, which says nothing more.
        bad = [name for name in bad if not name.startswith(PARAMS)]
        cause = "The gradient was finite, so the fault is in the optimizer."
        if bad:
            cause = f"The gradient was finite, but the optimizer made a NaN or an infinity in {listed(bad)}."
        if replayed is None or not replayed.details.get("located", True):
            return Finding(Kind.SKIPPED, cause, f"{_FIX_OPTIMIZER} {_FIND_LINE}", leaves=bad)
        # An optimizer's step has neither a forward pass nor layers.
        details = {key: value for key, value in replayed.details.items() if key != "layer"}
        cause, fix = f"{cause} {replayed.cause}", _fix_for(replayed)
        return dataclasses.replace(replayed, cause=cause, fix=fix, leaves=bad, phase=None, details=details)

    def _replayed(self, callers: list[Frame]) -> Finding | None:
        """What a replay finds: the step's bad results, and the operation that made them."""
        # A healthy step doesn't import the diagnosis.
        from ..._diagnose.pipeline import Options
        from ..._diagnose.reports import explained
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
                findings = explained(subject, Options()).findings
        except Exception as error:  # the skips are to be reported all the same
            note_failure(error)
            return None
        return next((finding for finding in findings if finding.kind == Kind.NONFINITE), None)
