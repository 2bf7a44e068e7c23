"""Holding back the faults that a program may deal with itself, for checks that the user didn't ask for.

A loss scaler overflows now and then, and a sampler steps outside its domain. Both throw that step away and carry on.
So a fault inside a compiled call waits for the call's results, which show whether it was thrown away. Where those can't
be seen, as inside another package, it waits to see whether a healthy step follows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..._delivery.faults import Fault, KeepBack, Receive
from ..._delivery.stopping import STOP_AT_IN_LOOP
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._jaxpr.graph import Node
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.rewrite.side_effects import TRIPWIRE
from .choices import Choices
from .failure_tracker import MAX_FAILURES_IN_A_ROW, Deliver, FailureTracker


class HeldFault(NamedTuple):
    """The first fault of one gradient in a call, kept until the call's results are known.

    Attributes:
        deliver: Reports it after all.
        counts_all_steps: False if it is in a loop whose healthy iterations aren't reported to the host.
    """

    fault: Fault
    deliver: Deliver
    counts_all_steps: bool = True


class CompiledCall(Protocol):
    """A call of a compiled function that is under way, and whose results will be looked at.

    Attributes:
        failed: The first fault of each gradient that has failed in it.
        is_only_lowered: It is compiled ahead of time, so the results of its later calls won't be seen.
    """

    failed: dict[FailureTracker, HeldFault]
    is_only_lowered: bool

    def choices(self) -> Choices | None:
        """The choices in its program, or None if that isn't known."""
        ...


class FaultFilter:
    """Decides which faults of one checked function go on to its channel."""

    def for_tripwire(self, deliver: Deliver, placement: Placement) -> KeepBack:
        """Make the filter for one tripwire. This is called when the tripwire is lowered, or fires in eager code.

        The filter gets each fault, and returns a fault to report now, or None. It may report one later with `deliver`.
        """
        raise NotImplementedError


class GradientFilter(FaultFilter):
    """The filter for a loss and its gradient.

    Args:
        tracker: Keeps the faults. It is shared by all wrappers that one line makes of a function.
        current_call: Returns the compiled call that is under way.
        is_allowed: Whether the user allows a NaN in that call or, outside one, in the eager code that is running.
        defers: Is offered each fault first, and returns whether it has taken it, to have it judged later.
        on_passed: Is called for each fault that goes on to the channel.
        holds_eager_faults: True for a gradient that another package takes, since that may well try again.
    """

    def __init__(
        self,
        tracker: FailureTracker,
        current_call: Callable[[], CompiledCall | None],
        is_allowed: Callable[[], bool],
        defers: Callable[[FailureTracker, HeldFault], bool],
        on_passed: Callable[[], None],
        holds_eager_faults: bool,
    ) -> None:
        self.tracker, self._current_call, self._is_allowed = tracker, current_call, is_allowed
        self._defers, self._on_passed, self._holds_eager_faults = defers, on_passed, holds_eager_faults

    def for_tripwire(self, deliver: Deliver, placement: Placement) -> KeepBack:
        counts_all_steps = not (placement.compiled and placement.in_loop) or self.must_report_healthy_steps()
        call_now = self._current_call()
        if not placement.compiled:
            may_be_dealt_with = self._holds_eager_faults
        elif call_now and call_now.is_only_lowered:  # its calls' results won't be seen
            may_be_dealt_with = self.must_report_healthy_steps()
        else:
            may_be_dealt_with = True

        def keep_back(fault: Fault) -> Fault | None:
            held = HeldFault(fault, deliver, counts_all_steps)
            if self._defers(self.tracker, held) or self._is_allowed():
                return None
            if call := self._current_call() if placement.compiled else None:
                call.failed.setdefault(self.tracker, held)
                # Wait for the call's results, unless a loop that can't discard a step keeps failing.
                passed = self.tracker.add(fault, deliver, None if counts_all_steps else STOP_AT_IN_LOOP)
            elif may_be_dealt_with:
                passed = self.tracker.add(fault, deliver, MAX_FAILURES_IN_A_ROW)
            else:
                passed = fault
            if passed:
                self._on_passed()
            return passed

        return keep_back

    def must_report_healthy_steps(self) -> bool:
        """Whether the program that is being lowered needs a `HealthyStepAlarm`.

        It does if it can discard steps whose results we don't see. Otherwise a call that ends without a fault is enough
        to show that its step was healthy.
        """
        call = self._current_call()
        if call is None or (choices := call.choices()) is None:
            return True
        unseen = [node for node in tripwires_of(self.tracker, choices) if call.is_only_lowered or loop_depth(node.site)]
        return bool(unseen and choices.decided_by(slot for node in unseen for slot in node.outs[:-1]))


def tripwires_of(tracker: FailureTracker, choices: Choices) -> list[Node]:
    """The tripwires in a program whose faults go to `tracker`: those of one gradient and of its loss."""
    filters = (
        (node, node.site.eqn.params["alarm"].fault_filter) for node in choices.graph.nodes if node.name == TRIPWIRE
    )
    return [node for node, fault_filter in filters if fault_filter and fault_filter.tracker is tracker]


class HealthyStepAlarm(Alarm):
    """Calls the host at each healthy step, so that a run of failed ones is known to have ended."""

    together = True

    def __init__(self, fault_filter: GradientFilter) -> None:
        self._filter = fault_filter

    def is_needed(self) -> bool:
        return self._filter.must_report_healthy_steps()

    def left_out(self, reason: str) -> None:
        pass

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        return (), lambda data, repeats: self._filter.tracker.note_healthy()
