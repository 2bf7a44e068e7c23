"""What `checked` and `checked_grad` share: from a recording and the device's signals to a tripwire or a status."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Traced
from .._calls.subject import Subject
from .._calls.wrapping import identity
from .._delivery import channel
from .._delivery.channel import OnFault
from .._device.detect import NO_MARKS, Status
from .._device.tripwire import is_set, trip
from .._jax.arrays import is_traced
from .._jax.tracing import is_staging
from .._jaxpr.flat import substituted
from .._jaxpr.rewrite.intercept import Hooks
from .._source import frames
from .discarded.screen import Screen
from .recording import Recording
from .step import Names, Shared, Signals, Step
from .step_alarm import StepAlarm

ResultNames = Callable[[], tuple[list[str], list[str]]]  # of the outputs and of the gradients


class Wrapper:
    """What all calls of one checked function share.

    Args:
        fun: The function.
        on_fault: What to do with its faults.
        kind: Tells apart those that one function keeps separate counts of.
        quiet: Log nothing before a step has been explained, since it may turn out to be harmless.
        screen: For a check that `gradguard run` has put there. Nothing is said where that has to be left out.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        on_fault: OnFault,
        kind: str = "",
        quiet: bool = False,
        screen: Screen | None = None,
    ) -> None:
        self.channel = channel.channel((identity(fun), kind), on_fault)
        self.label = None if quiet else _label(fun)
        self.screen = screen
        self.shared = Shared()


def _label(fun: Any) -> str:
    """A function's name, and where it is defined."""
    fun = inspect.unwrap(fun)
    if isinstance(fun, functools.partial):
        return _label(fun.func)
    if code := getattr(fun, "__code__", None):
        return f"{code.co_name} ({frames.definition(code.co_filename, code.co_firstlineno, code.co_name).place})"
    return type(fun).__name__


def failed(signals: Signals) -> Any:
    """Whether any signal is set. Those that aren't traced are joined on the host, where that takes no compiling."""
    flags = [signals.outputs.any, signals.gradients.any, signals.check, signals.wrong, *signals.small, *signals.large]
    flags = [flag for flag in flags if flag is not None and flag is not NO_MARKS.any]
    if is_staging() or is_traced(flags):
        return functools.reduce(operator.or_, flags) if flags else jnp.zeros((), bool)
    return np.bool_(any(map(is_set, flags)))


def status(signals: Signals, names: ResultNames) -> Status:
    outputs, leaves = names()
    passed = {name: ~x for name, x in zip([*outputs, *leaves], [*signals.outputs, *signals.gradients])}
    for flags in (signals.small, signals.large):
        passed |= {name: passed[name] & ~flag for name, flag in zip(leaves, flags)}
    passed |= {name: ~flag for name, flag in (("checks", signals.check), ("verify", signals.wrong)) if flag is not None}
    with jax.transfer_guard("allow"):  # a user's guard is meant for their own arrays
        return Status(jnp.asarray(~failed(signals)), {name: jnp.asarray(x) for name, x in passed.items()})


def _all_lanes(
    replayer: Callable[..., Traced], hooks: Hooks, sent: list[int], count: int, arrays: Sequence[Any]
) -> Traced:
    lane = arrays
    for dims, _, _ in reversed(hooks.vmaps):
        lane = [x if dims[i] is None else jnp.take(x, 0, dims[i]) for i, x in zip(sent, lane)]
    traced = replayer(lane)

    def mapped(one_lane: Traced) -> Traced:
        values = substituted(one_lane.values, [len(one_lane.values) - count + i for i in sent], arrays)
        return dataclasses.replace(one_lane, jaxpr=hooks.mapped(one_lane.jaxpr, values), values=values)

    again = traced.again
    return dataclasses.replace(mapped(traced), again=again and (lambda _, adopt: mapped(again(traced, adopt))))


class Watch:
    """Sets tripwires for one recorded call. It outlives the trace, so it holds no tracer."""

    def __init__(
        self,
        wrapper: Wrapper,
        recording: Recording,
        frozen: Callable[[str], bool] = lambda name: False,
        confirm_wrong: Callable[[Subject], bool] | None = None,
    ) -> None:
        self._confirm_wrong = confirm_wrong
        self.wrapper, self.frozen, self.layout, self.offset = wrapper, frozen, recording.layout, recording.offset
        self.exact, self._sent = recording.out_avals is not None, recording.sent
        self._replayer, self._caller, self.names = recording.replayer(), recording.caller(), recording.namer()
        self._replayer_on_request = recording.log and recording.replayer(on_request=True)

    def trip(
        self,
        through: Sequence[Any],
        flag: Any,
        signals: Signals,
        values: Sequence[Any],
        names: ResultNames,
        subject: Callable[[Traced, list[Any]], Subject],
        state: Collection[int] = (),
        extra: Sequence[Any] = (),
        hooks: Hooks | None = None,
    ) -> tuple[list[Any], Any]:
        """`through` and `flag`. On a fault, `subject` gets the traced call and the `extra` arrays.

        `state` lists the values that earlier steps may have written. Given `hooks`, the values hold all lanes of
        their vmaps.
        """
        sent, caller, total = self._sent, self._caller, len(values)
        count, known = len(sent), self.names

        def subject_by(replayer: Callable[..., Traced]) -> Callable[[list[Any]], Subject]:
            if hooks and hooks.vmaps:
                replayer = functools.partial(_all_lanes, replayer, hooks, sent, total)
            return lambda arrays: subject(replayer(arrays[:count]), arrays[count:])

        if is_traced([flag]):
            every = known()
            fixed = Names(*names(), [every[i] for i in sent])
            all_names = lambda: fixed
        elif is_set(flag):
            all_names = lambda: Names(*names(), known())
        else:
            return list(through), flag
        written = set(state)
        step = Step(
            label=self.wrapper.label,
            screen=self.wrapper.screen,
            names=all_names,
            subject=subject_by(self._replayer),
            subject_on_request=self._replayer_on_request and subject_by(self._replayer_on_request),
            call=lambda arrays: caller(arrays[:count]),
            state=[k for k, i in enumerate(sent) if i in written],
            frozen=self.frozen,
            shared=self.wrapper.shared,
            confirm_wrong=self._confirm_wrong,
        )
        signals = signals._replace(outputs=signals.outputs.for_sending(), gradients=signals.gradients.for_sending())
        payload = [*jax.tree.leaves(signals), *(values[i] for i in sent), *extra]
        return trip(through, flag, payload, StepAlarm(self.wrapper.channel, step, signals))
