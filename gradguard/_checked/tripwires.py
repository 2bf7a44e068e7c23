"""Setting the tripwires of one recorded call. `checked` and `checked_grad` both do it this way."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._calls.call import TracedCall
from .._calls.subject import Subject
from .._device.tripwire import trip
from .._jaxpr.flat import substituted
from .._jaxpr.rewrite.intercept import Hooks
from .alarm import StepAlarm
from .fault_info import StepInfo, StepNames
from .flags import StepFlags, is_known_clear
from .recording import Recording
from .reporter import Reporter


class CallTripwires:
    """Sets tripwires for one recorded call. It outlives the trace, so it keeps neither the recording nor any tracer.

    Args:
        reporter: Gets the faults.
        recording: The call.
        frozen: As in `StepInfo`.
        confirm_wrong: As in `StepInfo`.

    Attributes:
        value_names: Returns the names of the recording's values.
    """

    def __init__(
        self,
        reporter: Reporter,
        recording: Recording,
        frozen: Callable[[str], bool] = lambda name: False,
        confirm_wrong: Callable[[Subject], bool] | None = None,
    ) -> None:
        self._reporter, self._frozen, self._confirm_wrong = reporter, frozen, confirm_wrong
        self._sent, self.value_names = recording.sent, recording.namer()
        self._make_call, self._make_traced = recording.call_maker(), recording.trace_maker()
        self._make_traced_on_request = recording.log and recording.trace_maker(on_request=True)

    def trip(
        self,
        through: Sequence[Any],
        flag: Any,
        flags: StepFlags,
        values: Sequence[Any],
        names: Callable[[], tuple[list[str], list[str]]],
        subject: Callable[[TracedCall, list[Any]], Subject],
        *,
        state: Collection[int] = (),
        extra: Sequence[Any] = (),
        hooks: Hooks | None = None,
    ) -> tuple[list[Any], Any]:
        """Set a tripwire, and return `through` and `flag` as they come out of it.

        Args:
            through: The arrays that the step goes on with.
            flag: Whether the step is to be reported.
            flags: The details of that, for the report.
            values: The recording's values.
            names: Returns the names of the outputs and of the gradients in `flags`.
            subject: After a fault, makes the subject from the traced call and the `extra` arrays.
            state: The positions of the values that earlier steps may have written.
            extra: Further arrays to send, such as cotangents.
            hooks: Given if `values` still have the batch axes of the vmaps in `hooks.vmaps`.
        """
        if is_known_clear(flag):
            return list(through), flag
        sent, make_call = self._sent, self._make_call
        count, total = len(sent), len(values)

        def subject_maker(make_traced: Callable[..., TracedCall]) -> Callable[[list[Any]], Subject]:
            if hooks and hooks.vmaps:
                make_traced = functools.partial(_trace_all_lanes, make_traced, hooks, sent, total)
            return lambda arrays: subject(make_traced(arrays[:count]), arrays[count:])

        value_names, written = self.value_names(), set(state)
        step = StepInfo(
            reporter=self._reporter,
            names=StepNames(*names(), [value_names[i] for i in sent]),
            subject=subject_maker(self._make_traced),
            subject_on_request=self._make_traced_on_request and subject_maker(self._make_traced_on_request),
            call=lambda arrays: make_call(arrays[:count]),
            state=[k for k, i in enumerate(sent) if i in written],
            frozen=self._frozen,
            confirm_wrong=self._confirm_wrong,
        )
        flags = flags._replace(outputs=flags.outputs.for_sending(), gradients=flags.gradients.for_sending())
        payload = [*jax.tree.leaves(flags), *(values[i] for i in sent), *extra]
        return trip(through, flag, payload, StepAlarm(step, flags))


def _trace_all_lanes(
    make_traced: Callable[..., TracedCall], hooks: Hooks, sent: list[int], total: int, arrays: Sequence[Any]
) -> TracedCall:
    """Trace the call on the first lane of `arrays`, and vmap that as the user did. The call has `total` values."""
    lane = arrays
    for dims, _, _ in reversed(hooks.vmaps):
        lane = [x if dims[i] is None else jnp.take(x, 0, dims[i]) for i, x in zip(sent, lane)]
    traced = make_traced(lane)

    def mapped(one_lane: TracedCall) -> TracedCall:
        values = substituted(one_lane.values, [len(one_lane.values) - total + i for i in sent], arrays)
        return dataclasses.replace(one_lane, jaxpr=hooks.mapped(one_lane.jaxpr, values), values=values)

    again = traced.again
    return dataclasses.replace(mapped(traced), again=again and (lambda _, adopt: mapped(again(traced, adopt))))
