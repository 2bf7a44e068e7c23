"""Leaves whose gradient is all zero: where the flow is cut (`search`), and why (`cuts`, and the others)."""

from collections.abc import Callable

from ..._replay.run import Run
from ..._report.evidence import ZeroGradient
from ..flow.measure import Flow
from .events import behind_events
from .overflow import behind_overflows
from .search import zero_gradients
from .tolerance import behind_tolerance


def explain_zeros(run: Run, flow: Flow, frozen: set[str], stays_flat: Callable[[int], bool]) -> list[ZeroGradient]:
    """One piece of evidence for each cause. `stays_flat` is as for `zero_gradients`."""
    names, gradients = run.replay.subject.leaves, run.gradients
    zeros = [i for i, name in enumerate(names) if gradients[i].size and not gradients[i].any() and name not in frozen]
    if not zeros:
        return []
    skipped = behind_tolerance(run, zeros)
    explained = frozen.union(skipped.leaves) if skipped else frozen
    found = behind_overflows(run, flow, zero_gradients(flow, names, gradients, explained, run.loss, stays_flat))
    found = behind_events(run.replay.subject, found)
    return [skipped, *found] if skipped else found
