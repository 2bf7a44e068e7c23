"""What `checked` and `checked_grad` share: from a recording and the device's signals to a tripwire or a status."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._diagnose.diagnosis import Options, diagnose
from .._diagnose.replay import Subject
from .._program.calls import Traced, is_traced
from .._program.derivative import substituted
from .._program.intercept import Hooks
from .._report import GradientError, Report
from .._runtime.budget import within
from .._runtime.delivery import Channel
from .._runtime.detect import Status, any_marked
from .._runtime.step_alarm import Signals, Step, StepAlarm
from .._runtime.tripwire import trip
from .._settings import settings
from .recording import Recording

Names = Callable[[], tuple[list[str], list[str]]]  # of the outputs and of the gradients


def failures(signals: Signals) -> list[Any]:
    return [x for x in (signals.check, signals.wrong, *signals.small, *signals.large) if x is not None]


def failed(signals: Signals) -> jax.Array:
    flag = any_marked([*signals.outputs, *signals.gradients])
    return flag | jnp.any(jnp.stack(others)) if (others := failures(signals)) else flag


def status(signals: Signals, names: Names) -> Status:
    outputs, leaves = names()
    passed = {name: ~jnp.isnan(x) for name, x in zip([*outputs, *leaves], [*signals.outputs, *signals.gradients])}
    for flags in (signals.small, signals.large):
        passed |= {name: passed[name] & ~flag for name, flag in zip(leaves, flags)}
    passed |= {name: ~flag for name, flag in (("checks", signals.check), ("verify", signals.wrong)) if flag is not None}
    return Status(~failed(signals), passed)


def _all_lanes(
    replayer: Callable[..., Traced], hooks: Hooks, sent: list[int], count: int, arrays: Sequence[Any]
) -> Traced:
    lane = arrays
    for dims, _, _ in reversed(hooks.vmaps):
        lane = [x if dims[i] is None else jnp.take(x, 0, dims[i]) for i, x in zip(sent, lane)]
    traced = replayer(lane)
    values = substituted(traced.values, [len(traced.values) - count + i for i in sent], arrays)
    return dataclasses.replace(traced, jaxpr=hooks.mapped(traced.jaxpr, values), values=values)


class Watch:
    """Sets tripwires for one recorded call. It outlives the trace, so it holds no tracer."""

    def __init__(self, channel: Channel, recording: Recording, options: Options) -> None:
        self.channel, self.options, self.layout, self.offset = channel, options, recording.layout, recording.offset
        self.exact, self._sent = recording.out_avals is not None, recording.sent
        self._replayer, self._caller, self.names = recording.replayer(), recording.caller(), recording.namer()

    def trip(
        self,
        through: Sequence[Any],
        flag: Any,
        signals: Signals,
        values: Sequence[Any],
        names: Names,
        subject: Callable[[Traced, list[Any]], Subject],
        extra: Sequence[Any] = (),
        hooks: Hooks | None = None,
    ) -> tuple[list[Any], Any]:
        """`through` and `flag`. On a fault, `subject` gets the traced call and the `extra` arrays.

        Given `hooks`, the values hold all lanes of their vmaps.
        """
        sent, replayer, caller = self._sent, self._replayer, self._caller
        if hooks and hooks.vmaps:
            replayer = functools.partial(_all_lanes, replayer, hooks, sent, len(values))
        count, known = len(sent), self.names
        if is_traced([flag]):
            fixed = (*names(), [known()[i] for i in sent] if sent else [])
            all_names = lambda: fixed
        elif flag:
            all_names = lambda: (*names(), known())
        else:
            return list(through), flag
        step = Step(all_names, lambda xs: subject(replayer(xs[:count]), xs[count:]), lambda xs: caller(xs[:count]))
        payload = [*jax.tree.leaves(signals), *(values[i] for i in sent), *extra]
        return trip(through, flag, payload, StepAlarm(self.channel, step, signals, self.options))


@contextlib.contextmanager
def beside_debug_nans(channel: Channel, recording: Recording, subject: Callable[[Traced], Subject]) -> Iterator[None]:
    """With `jax_debug_nans` on, JAX raises inside an eager call before gradguard sees the result. Explain it anyway."""
    try:
        yield
    except FloatingPointError as error:
        if (
            isinstance(error, GradientError)
            or is_traced(recording.values)
            or not (jax.debug_nans.value or jax.debug_infs.value)
        ):
            raise
        report = Report()
        try:
            found = subject(recording.replayer()(recording.values))
            within(settings.time_budget, lambda: diagnose(found, report, Options()), bool(jax.enable_x64.value))
        except Exception as failure:
            error.add_note(f"gradguard could not replay this call: {failure!r}")
        error.add_note(
            "jax_debug_nans raised this. It also stops at harmless NaNs: switch it off to let gradguard judge."
        )
        if report.findings and channel.policy != "status":
            channel.now(lambda repeated: report)
        raise
