"""What `checked` and `checked_grad` share: from a recording and the device's signals to a tripwire or a status."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._diagnose.diagnosis import Options, diagnose
from .._diagnose.replay import Subject
from .._program.calls import Traced, is_traced
from .._report import GradientError, Report
from .._runtime.delivery import Channel
from .._runtime.detect import Status, any_marked, mark
from .._runtime.step_alarm import Signals, Step, StepAlarm
from .._runtime.tripwire import trip
from .._runtime.worker import within
from .._settings import settings
from .recording import Recording

Names = Callable[[], tuple[list[str], list[str]]]  # of the outputs and of the gradients


def marks(arrays: Sequence[Any], may_be_infinite: Sequence[bool] = ()) -> list[Any]:
    allowed = tuple(may_be_infinite) or (False,) * len(arrays)
    return [mark(x, inf) for x, inf in zip(arrays, allowed)]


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


class Watch:
    """Sets tripwires for one recorded call."""

    def __init__(self, channel: Channel, recording: Recording, options: Options) -> None:
        self.channel, self.recording, self.options = channel, recording, options
        self._replayer, self._caller = recording.replayer(), recording.caller()

    def trip(
        self,
        through: Sequence[Any],
        flag: Any,
        signals: Signals,
        values: Sequence[Any],
        names: Names,
        subject: Callable[[Traced, list[Any]], Subject],
        extra: Sequence[Any] = (),
    ) -> tuple[list[Any], Any]:
        """`through` and `flag`. On a fault, `subject` gets the traced call and the `extra` arrays."""
        sent, replayer, caller = self.recording.sent, self._replayer, self._caller
        count, known = len(sent), self.recording.names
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
        if isinstance(error, GradientError) or is_traced(recording.values) or not (jax.debug_nans.value or jax.debug_infs.value):
            raise
        report = Report()
        try:
            found = subject(recording.replayer()(recording.values))
            within(settings.time_budget, lambda: diagnose(found, report, Options()), bool(jax.enable_x64.value))
        except Exception as failure:
            error.add_note(f"gradguard could not replay this call: {failure!r}")
        error.add_note("jax_debug_nans raised this. It also stops at harmless NaNs: switch it off to let gradguard judge.")
        if report.findings and channel.policy != "status":
            channel.now(lambda repeated: report)
        raise
