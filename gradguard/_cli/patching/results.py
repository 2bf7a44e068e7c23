"""Decides, once a jitted call has returned, whether `gradguard run` reports the faults that happened in it.

A loss scaler or a sampler throws a bad step away and carries on. So a NaN passes if the call's results show that it was
discarded, and if it doesn't last: it must not stay in the training state, nor come again at every step.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ..._checked.discarded.choices import Fate
from ..._checked.discarded.failure_tracker import FailureTracker
from ..._checked.discarded.fault_filter import HeldFault, tripwires_of
from ..._delivery.faults import Fault
from ..._jaxpr.observe import loop_depth
from .allowed import AllowList
from .program import JittedCall


class _ReturnedNan(NamedTuple):
    """Results with a NaN from a discarded step. That is harmless in a logged loss, but not in the training state.

    Attributes:
        report: Is called if the next call shows that they are part of the state.
    """

    names: list[str]
    report: Callable[[], None]


class ResultsJudge:
    """Judges the calls of one jitted function by their results.

    Attributes:
        has_gradient: Whether a checked gradient has been traced into the function.
        was_healthy: Whether its last call had no fault of any kind.
    """

    def __init__(self, own: FailureTracker, allowed: AllowList) -> None:
        self.has_gradient, self._allowed = False, allowed
        self._own = own  # counts the calls that return a NaN which no gradient's check has seen
        self.forget()

    def forget(self) -> None:
        self._failing: set[FailureTracker] = set()
        self.was_healthy = self._was_ever_healthy = False
        self._fates: dict[Hashable, Fate] = {}
        self._returned: _ReturnedNan | None = None

    def bad_arguments(self, call: JittedCall) -> list[str]:
        """Before a call: its arguments that aren't finite. They are read only if the last call returned a NaN."""
        return call.bad_arguments() if self._returned else []

    def after_call(
        self,
        call: JittedCall,
        result: Any,
        failed: dict[FailureTracker, HeldFault],
        own: HeldFault | None,
        bad_arguments: list[str],
    ) -> None:
        """Report the faults in a call, or let them pass.

        Args:
            failed: The first fault of each gradient that failed in the call.
            own: The fault from the check of the call's own results, if it has that check and returned a NaN.
            bad_arguments: What the method of that name gave before the call.
        """
        earlier, self._returned = self._returned, None
        for failures in self._failing.difference(failed):
            failures.note_healthy()
        self._failing = set(failed)
        self.was_healthy = not (own or failed or bad_arguments)
        if self.was_healthy:
            self._was_ever_healthy = True
            return self._own.note_healthy()

        bad = call.bad_results(result, self._allowed)
        if earlier and any(call.carries_on(bad_arguments, name) for name in earlier.names if name in bad):
            return earlier.report()  # the last call's NaN came back in, and goes out again: it is in the state
        for failures, held in failed.items():
            if not failures.is_reported:
                self._settle(failures, held, bad, self._fate_of_gradient(call, failures, bad))
        if own and not failed:
            self._own.add(own.fault, own.deliver, limit=None)
            self._settle(self._own, own, bad, self._fate_of_result(call, own.fault, bad))
        return None

    def _settle(self, failures: FailureTracker, held: HeldFault, bad: list[str], fate: Fate) -> None:
        """Report a fault if its NaN was kept. Otherwise count its step as discarded."""
        if fate is Fate.KEPT or (fate is Fate.ONLY_HIDDEN and held.counts_all_steps and failures.has_failed_again):
            return failures.report(held.fault, held.deliver)
        failures.was_ever_healthy |= self._was_ever_healthy
        if bad:
            self._returned = _ReturnedNan(bad, lambda: failures.report(held.fault, held.deliver))
        return failures.note_discarded(rows_count=held.counts_all_steps and fate is not Fate.DISCARDED_AFTER_A_LOOP)

    def _fate_of_gradient(self, call: JittedCall, failures: FailureTracker, bad: list[str]) -> Fate:
        """What the call did with the NaN that a gradient's tripwires saw."""
        if (key := (call.identity, failures, *bad)) not in self._fates:
            tripwires = tripwires_of(failures, call.choices)
            values, gradients = [], []
            for node in tripwires:
                (values if node.site.eqn.params["alarm"].is_of_value else gradients).extend(node.outs[:-1])
            depth = max((loop_depth(node.site) for node in tripwires), default=0)
            self._fates[key] = call.choices.fate(call.positions_of(bad), values, gradients, depth)
        return self._fates[key]

    def _fate_of_result(self, call: JittedCall, fault: Fault, bad: list[str]) -> Fate:
        """What the call did with a NaN that only its results show.

        It may have discarded that one too: a sampler rejects a NaN proposal, but still returns it for the record.
        """
        if (key := (call.identity, *bad)) in self._fates:
            return self._fates[key]
        choices, fate = call.choices, Fate.KEPT
        if choices.has_any():
            findings = fault.explain(is_known=lambda finding: True).findings  # for a known fault, no fix is looked for
            line = findings[0].frames[:1] if findings else []
            guilty = [node for node in choices.graph.nodes if line and not node.link and node.site.frames[:1] == line]
            fate = choices.fate(call.positions_of(bad), [slot for node in guilty for slot in node.outs])
            # One call of a loop holds many steps, which needn't all have failed.
            if fate is Fate.DISCARDED and any(loop_depth(node.site) for node in guilty):
                fate = Fate.DISCARDED_AFTER_A_LOOP
        self._fates[key] = fate
        return fate
