"""The bridge from a failing step to the diagnosis, which a process whose steps are all healthy never imports."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._delivery.faults import Fault, IsKnown
from .._report import Finding, Report
from .step import Shipment

if TYPE_CHECKING:
    from .failed_step import FailedStep


class StepFault(Fault):
    """Made inside a callback, so it does nothing until one of its methods is called. `receive` gives its data."""

    def __init__(self, shipment: Shipment, receive: Callable[[], dict[str, Any]]) -> None:
        self._shipment, self._receive = shipment, receive
        self.size = shipment.size
        if shipment.step.label is not None:
            self.line = f"gradguard: a fault in {shipment.step.label}. Looking for its cause."

    @cached_property
    def _step(self) -> "FailedStep":
        from .failed_step import FailedStep

        data = self._receive()
        del self._receive  # it holds a second copy
        return FailedStep(self._shipment, data)

    def identity(self, finding: Finding) -> Hashable:
        """The same line is another fault if it is reached by other calls, or runs another operation."""
        frames = tuple(frame for frame in finding.frames if frame not in self._shipment.callers)
        return finding.identity, frames, finding.details.get("primitive")

    def bad_state(self) -> frozenset[int]:
        return self._step.bad_state()

    def signature(self) -> Hashable:
        return self._step.signature()

    def explain(self, is_known: IsKnown) -> Report:
        return self._step.explain(is_known)
