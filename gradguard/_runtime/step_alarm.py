"""The alarm of a checked function: it sends the step's arguments to the host, and has them diagnosed there."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._diagnose.context import shard_of
from .._diagnose.diagnosis import Options, diagnose, unlocated
from .._diagnose.invariants import first_failure
from .._diagnose.nonfinite import title
from .._diagnose.replay import Subject
from .._diagnose.words import at, listed
from .._program import source
from .._program.graph import is_inexact
from .._program.local import NotReplayable
from .._program.tape import FINITE, OutOfTime, to_host, worst
from .._report import Finding, Report, number, show
from .._settings import settings
from . import capture, delivery
from .budget import within
from .tripwire import Alarm, Levels, Setting
from .worker import log


class Signals(NamedTuple):
    """What the device has seen. `outputs` and `gradients` hold marks; `small` and `large` compare `norms`."""

    outputs: Sequence[Any] = ()
    gradients: Sequence[Any] = ()
    loss: Any = None
    check: Any = None
    wrong: Any = None
    norms: Sequence[Any] = ()
    small: Sequence[Any] = ()
    large: Sequence[Any] = ()


class Step(NamedTuple):
    """How to name and replay a step. All three are called only after a fault.

    Attributes:
        names: Gives those of the outputs, the gradients and the arrays that are sent.
        subject: Gives the step to diagnose, from the arrays that are sent.
        call: Gives the `Call` with its arguments, from the same arrays.
    """

    names: Callable[[], tuple[list[str], list[str], list[str]]]
    subject: Callable[[list[Any]], Subject]
    call: Callable[[list[Any]], Any]


class StepAlarm(Alarm):
    together = True

    def __init__(self, channel: delivery.Channel, step: Step, signals: Signals, options: Options) -> None:
        self.channel, self.step, self.options = channel, step, options
        self._tree = jax.tree.structure(signals)
        self._x64, self._mesh = bool(jax.enable_x64.value), jax.sharding.get_abstract_mesh()
        self._traceback = source.current_traceback()

    def prepare(
        self, flag: Any, payload: list[Any], levels: Levels, setting: Setting
    ) -> tuple[Any, Callable[..., None]]:
        lane, payload = first_failure(flag, payload, levels) if levels else (np.zeros(0, np.int32), payload)
        signals, arrays = self._tree.unflatten(payload[: self._tree.num_leaves]), payload[self._tree.num_leaves :]
        shards = math.prod(size for _, size in setting.axes)
        size = shards * sum(x.size * x.dtype.itemsize for x in arrays) if setting.compiled else 0
        withheld = None
        if setting.spans_processes or size > settings.max_host_bytes:
            why = "spans several processes" if setting.spans_processes else "is above max_host_bytes"
            withheld = f"the step {why}, so it is not replayed on the host. Call gg.explain on the same arguments"
            withheld += ", in every process." if setting.spans_processes else "."
        shapes = [jnp.shape(x) for x in arrays]
        shardings: list[Any] = [None] * len(arrays)
        if setting.devices > 1 and not setting.axes:
            for i, x in enumerate(arrays):
                if shapes[i] and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                    jax.debug.inspect_array_sharding(x, callback=lambda s, i=i: shardings.__setitem__(i, s))
        data = {"lane": lane, "signals": signals, "arrays": [_first_nan(x) for x in arrays] if withheld else arrays}
        for axis, _ in reversed(setting.axes):
            data = jax.tree.map(lambda x, axis=axis: lax.all_gather(x, axis), data)

        def explain(receive: Callable[[], Any], repeated: Callable[[Finding], bool]) -> Report:
            got = receive()
            lanes = np.asarray(got["lane"])[(0,) * len(setting.axes)].tolist()
            seen = self._seen(jax.tree.map(to_host, got["signals"]), setting)
            if withheld:
                report = Report([unlocated(finding, withheld) for finding in seen])
                self._name_input(report.findings[0], got["arrays"], shapes, shardings, setting)
            else:
                report = self._diagnosed(got["arrays"], shardings if any(shardings) else None, seen, repeated, setting)
            for finding in report.findings:
                finding.batch_index = [*lanes, *finding.batch_index]
            if (
                settings.capture_dir
                and not withheld
                and not setting.axes
                and not report.ok
                and not repeated(report.findings[0])
            ):
                capture.save_fault(lambda: self.step.call(got["arrays"]), report)
            return report

        return data, delivery.receiver(self.channel, explain, setting)

    def _seen(self, signals: Signals, setting: Setting) -> list[Finding]:
        """The findings that need no replay."""
        outputs, leaves, _ = self.step.names()
        having = lambda names, flags: [name for name, flag in zip(names, flags) if np.any(flag)]
        bad_outputs, bad = (
            having(outputs, map(np.isnan, signals.outputs)),
            having(leaves, map(np.isnan, signals.gradients)),
        )
        found = [Finding("check", "", title="A check failed")] if np.any(signals.check) else []
        if bad_outputs or bad:
            loss = None if signals.loss is None else float(np.mean(signals.loss))
            finding = Finding(
                "nonfinite", "", title=title("NaN or Inf", bad_outputs, bad, loss), leaves=bad or bad_outputs
            )
            finding.details["in_value"] = bool(bad_outputs)
            failing = np.isnan(sum(signals.outputs if bad_outputs else signals.gradients))
            if setting.axes and not failing.all():
                finding.details["shard"] = {
                    str(axis): int(i) for (axis, _), i in zip(setting.axes, np.argwhere(failing)[0])
                }
            return [*found, finding]
        if np.any(signals.wrong):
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

    def _name_input(self, finding: Finding, firsts: Any, shapes: Any, shardings: Any, setting: Setting) -> None:
        for name, first, shape, sharding in zip(self.step.names()[2], firsts, shapes, shardings):
            if np.any(first >= 0):
                place = tuple(np.argwhere(np.asarray(first) >= 0)[0])
                element = [int(i) for i in np.unravel_index(first[place], shape)]
                finding.input = name
                finding.cause = f"{name} came in with NaN{at(element)}. {finding.cause}"
                shard = {str(axis): int(i) for (axis, _), i in zip(setting.axes, place)} or shard_of(
                    sharding, shape, element
                )
                finding.details |= {"element": element, **({"shard": shard} if shard else {})}
                return

    def _diagnosed(
        self, arrays: list[Any], shardings: Any, seen: list[Finding], repeated: Any, setting: Setting
    ) -> Report:
        kinds, report = {finding.kind for finding in seen}, Report()
        flow = not kinds.isdisjoint(("zero", "vanishing", "exploding"))
        options = dataclasses.replace(self.options, flow=flow, verify="wrong" in kinds, repeated=repeated)
        expected = next((finding for finding in seen if finding.kind == "nonfinite"), None)
        failure: BaseException | None = None
        try:
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
                raise NotReplayable(
                    "the step's arguments were donated. Put gg.checked right around the jitted function"
                )
            with jax.enable_x64(self._x64):
                subject = self.step.subject(arrays)
            spoiled = (worst(subject.traced.values[i]) != FINITE for i in subject.moving)
            if repeated(inherited := Finding("nonfinite", "", details={"inherited": True})) and any(spoiled):
                return Report([inherited])
            if shardings:
                by_array = {id(x): sharding for x, sharding in zip(arrays, shardings)}
                subject = dataclasses.replace(subject, shardings=[by_array.get(id(x)) for x in subject.traced.values])
            subject = dataclasses.replace(subject, callers=source.user_frames([self._traceback]), mesh=self._mesh)
            within(settings.time_budget, lambda: diagnose(subject, report, options, expected), self._x64)
        except Exception as error:
            log.debug("The diagnosis stopped", exc_info=error)
            failure = error
        # A diagnosis that is out of time may still be writing to its report.
        report = copy.deepcopy(report) if isinstance(failure, OutOfTime) else report
        found = {finding.kind for finding in report.findings}
        for finding in seen:
            if finding.kind in found:
                continue
            if finding.severity == "warning":
                report.findings.append(finding)
            elif failure or finding.kind != "zero":  # a zero that the replay doesn't object to is harmless
                report.findings.insert(0, unlocated(finding, failure or "not reproduced by the replay."))
        report.findings = [
            finding for finding in report.findings if finding.kind in kinds or finding.severity == "error"
        ]
        return report


def _first_nan(x: Any) -> jax.Array:
    if not is_inexact(x) or not x.size or x.size >= 2**31:
        return jnp.int32(-1)
    strides = np.cumprod([1, *x.shape[:0:-1]])[::-1]
    flat = sum(
        (lax.broadcasted_iota(jnp.int32, x.shape, d) * int(stride) for d, stride in zip(range(x.ndim), strides)),
        jnp.int32(0),
    )
    first = jnp.min(jnp.where(jnp.isnan(x), flat, x.size))
    return jnp.where(first == x.size, -1, first).astype(jnp.int32)
