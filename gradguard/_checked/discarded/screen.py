"""Holding back the faults that a program may deal with itself, for checks that the user didn't ask for.

A loss scaler overflows now and then, and a sampler steps outside its domain. Both throw that step away and carry on.
So a fault inside a compiled call waits for the call's results, which show whether it was thrown away. Where those can't
be seen, as inside another package, it waits to see whether a healthy step follows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..._delivery.faults import Fault, Hold, Receive
from ..._delivery.stopping import STOP_AT_IN_LOOP
from ..._device.alarm import Alarm, Levels
from ..._jax.placement import Placement
from ..._jaxpr.graph import Node
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.rewrite.local import TRIPWIRE
from .discarding import Choices
from .streaks import LONG_STREAK, Deliver, Streak


class Held(NamedTuple):
    """The first fault of one gradient in a call.

    Attributes:
        counts_all_steps: False if it is in a loop whose healthy iterations aren't counted.
    """

    fault: Fault
    deliver: Deliver
    counts_all_steps: bool = True


class CompiledCall(Protocol):
    """A call of a compiled function that is under way, and whose results will be looked at.

    Attributes:
        is_only_lowered: It is compiled ahead of time, so the results of its later calls won't be seen.
    """

    failed: dict[Streak, Held]
    is_only_lowered: bool

    def choices(self) -> Choices | None:
        """Those of its program, if that can be had."""
        ...


class Screen:
    """Stands between one checked function and its channel."""

    def holder(self, deliver: Deliver, placement: Placement) -> Hold:
        """Called as an alarm is lowered, or as it fires in eager code."""
        raise NotImplementedError


class GradientScreen(Screen):
    """That of a loss and its gradient.

    Args:
        streak: It is shared by all wrappers that one line makes of a function.
        current_call: Gives the compiled call that is under way.
        is_allowed: Whether the user has allowed that call to fail, or else the eager code that is running.
        on_passed: Is told of each fault that isn't held.
        holds_eager_faults: For a gradient that another package takes, which may well try again.
    """

    def __init__(
        self,
        streak: Streak,
        current_call: Callable[[], CompiledCall | None],
        is_allowed: Callable[[], bool],
        on_passed: Callable[[], None],
        holds_eager_faults: bool,
    ) -> None:
        self.streak, self._current_call, self._is_allowed = streak, current_call, is_allowed
        self._on_passed, self._holds_eager_faults = on_passed, holds_eager_faults

    def holder(self, deliver: Deliver, placement: Placement) -> Hold:
        counts_all_steps = not (placement.compiled and placement.in_loop) or self.needs_heartbeat()
        lowered = self._current_call()
        if placement.compiled:
            may_be_dealt_with = not (lowered and lowered.is_only_lowered) or self.needs_heartbeat()
        else:
            may_be_dealt_with = self._holds_eager_faults

        def hold(fault: Fault) -> Fault | None:
            if self._is_allowed():
                return None
            if call := self._current_call() if placement.compiled else None:
                call.failed.setdefault(self.streak, Held(fault, deliver, counts_all_steps))
                # Only a loop that has no way to discard a step is stopped before its results are known.
                passed = self.streak.add(fault, deliver, None if counts_all_steps else STOP_AT_IN_LOOP)
            elif may_be_dealt_with:
                passed = self.streak.add(fault, deliver, LONG_STREAK)
            else:
                passed = fault
            if passed:
                self._on_passed()
            return passed

        return hold

    def needs_heartbeat(self) -> bool:
        """Asked as a program is lowered. Outside a loop, a call that ends without a fault says as much."""
        call = self._current_call()
        if call is None or (choices := call.choices()) is None:
            return True
        unseen = [node for node in tripwires_of(self.streak, choices) if call.is_only_lowered or loop_depth(node.site)]
        return bool(unseen and choices.decided_by(slot for node in unseen for slot in node.outs[:-1]))


def tripwires_of(streak: Streak, choices: Choices) -> list[Node]:
    """Those of one gradient, and of its loss."""
    screens = ((node, node.site.eqn.params["alarm"].screen) for node in choices.graph.nodes if node.name == TRIPWIRE)
    return [node for node, screen in screens if screen and screen.streak is streak]


class Heartbeat(Alarm):
    """Counts a healthy step, so that a row of failing ones is known to have ended."""

    together = True

    def __init__(self, screen: GradientScreen) -> None:
        self._screen = screen

    def is_needed(self) -> bool:
        return self._screen.needs_heartbeat()

    def left_out(self, reason: str) -> None:
        pass

    def prepare(self, flag: Any, payload: list[Any], levels: Levels, placement: Placement) -> tuple[Any, Receive]:
        return (), lambda data, repeats: self._screen.streak.note_healthy()
