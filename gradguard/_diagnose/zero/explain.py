"""Running each search for the cause of a zero gradient in turn."""

import dataclasses
from collections.abc import Sequence

from ..._replay.run import Run
from ..._report.evidence.zero import ZeroGradient, ZeroReason
from ..flow.measure import GradientFlow
from ..scale.cancelled import Cancellation
from .details import evidence_for, with_twin
from .events import behind_events
from .overflow import behind_overflows
from .piecewise import ZeroCurvature, zero_curvatures
from .reasons import Blocker
from .search import zero_gradients
from .tolerance import behind_tolerance


def explain_zeros(run: Run, flow: GradientFlow, frozen: set[str], cancellation: Cancellation) -> list[ZeroGradient]:
    """The evidence for all leaves whose gradient is zero, one piece for each cause.

    Args:
        frozen: The names of the leaves that are meant to get no gradient.
    """
    names, gradients = run.replay.subject.leaves, run.gradients
    trained = [i for i, name in enumerate(names) if gradients[i].size and name not in frozen]
    zeros = [i for i in trained if not gradients[i].any()]
    curvatures = zero_curvatures(flow)
    found = _explain_leaves(run, flow, zeros, cancellation, curvatures) if zeros else []
    if any(zero.has_no_curvature for zero in found):
        return found

    # Other terms, such as a boundary condition, may give the leaves a gradient and so hide that this one is constant.
    for curvature in curvatures:
        leaves = [names[i] for i in trained if flow.leaves[i] in curvature.leaves and gradients[i].any()]
        if curvature.is_whole and leaves:
            evidence = evidence_for(flow, Blocker(ZeroReason.PIECEWISE_LINEAR, curvature.site), leaves)
            return [*found, dataclasses.replace(evidence, has_no_curvature=True, is_partial=True)]
    return found


def _explain_leaves(
    run: Run, flow: GradientFlow, zeros: list[int], cancellation: Cancellation, curvatures: Sequence[ZeroCurvature]
) -> list[ZeroGradient]:
    skipped = behind_tolerance(run, zeros)
    if skipped:
        zeros = [i for i in zeros if run.replay.subject.leaves[i] not in skipped.leaves]
    found = zero_gradients(run, flow, zeros, cancellation, curvatures)
    found = behind_overflows(run, flow, found)
    found = behind_events(run.replay.subject, found)
    found = [with_twin(run.replay.subject, flow, zero) for zero in found]
    return [skipped, *found] if skipped else found
