"""Running each search for the cause of a zero gradient in turn."""

from collections.abc import Callable

from ..._replay.run import Run
from ..._report.evidence.zero import ZeroGradient
from ..flow.measure import GradientFlow
from .events import behind_events
from .overflow import behind_overflows
from .search import zero_gradients
from .tolerance import behind_tolerance


def explain_zeros(
    run: Run, flow: GradientFlow, frozen: set[str], stays_flat: Callable[[int], bool]
) -> list[ZeroGradient]:
    """The evidence for all leaves whose gradient is zero, one piece for each cause.

    Args:
        frozen: The names of the leaves that are meant to get no gradient.
        stays_flat: As for `zero_gradients`.
    """
    names, gradients = run.replay.subject.leaves, run.gradients
    zeros = [i for i, name in enumerate(names) if gradients[i].size and not gradients[i].any() and name not in frozen]
    if not zeros:
        return []
    skipped = behind_tolerance(run, zeros)
    if skipped:
        zeros = [i for i in zeros if names[i] not in skipped.leaves]
    found = zero_gradients(run, flow, zeros, stays_flat)
    found = behind_overflows(run, flow, found)
    found = behind_events(run.replay.subject, found)
    return [skipped, *found] if skipped else found
