"""The running statistics that a call updates in place: NNX's variables against PyTorch's buffers.

Both add a share of the distance from the old value to the batch's statistic. So if they differ only by convention, the
port's update is a multiple of PyTorch's, plus one of the old value where the statistics differ by a factor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._report.evidence.port import OtherStatistics
from ._side import PortAgreement

_SAME = 1e-6


class _UpdateFit(NamedTuple):
    """The port's update is `of_update` times that of this tensor plus `of_old` times the old value, but for `rest`."""

    rest: float
    tensor: int
    of_update: float
    of_old: float


def other_statistics(agreement: PortAgreement) -> Iterator[OtherStatistics]:
    """For a port whose outputs agree."""
    port, program = agreement.port, agreement.candidate.program
    traced = program.subject.traced
    changes = [(k, change) for k, change in enumerate(traced.layout.changes) if change.input is not None]
    if not changes or agreement.adjustments.choices:
        return
    results = program.wide_results(program.wide_inputs())
    before = port.inputs(agreement.adjustments).weights
    after = agreement.side.run(port.inputs(agreement.adjustments), with_gradients=False).weights
    updates = {i: new - old for i, (new, old) in enumerate(zip(after, before)) if not np.array_equal(new, old)}

    fits: dict[str, _UpdateFit] = {}
    for k, change in changes:
        old = np.asarray(traced.values[traced.closed + (change.input or 0)], float).reshape(-1)
        update = np.asarray(results[traced.layout.count + k]).reshape(-1) - old
        options = [_fit(update, old, i, theirs) for i, theirs in updates.items() if np.array_equal(before[i], old)]
        if options and not any(np.allclose(update, updates[each.tensor], _SAME, 0) for each in options):
            fits[change.name] = min(options)
    if not fits:
        return

    first = next(iter(fits.values()))
    is_explained = all(fit.rest < _SAME and updates[fit.tensor].size > 2 for fit in fits.values())
    owner = port.model.module.get_submodule(port.model.first_uses[first.tensor].module or "")
    # The mean's update has no share of the old value, and tells the momentum alone.
    factors = [fit.of_update for fit in fits.values() if abs(fit.of_old) < _SAME]
    share = getattr(owner, "momentum", None)
    yield OtherStatistics(
        leaves=list(fits),
        counterpart=port.model.first_uses[first.tensor],
        momentum=(1 - share * factors[0], 1 - share) if is_explained and factors and share else None,
        is_biased=is_explained and any(fit.of_old <= -_SAME for fit in fits.values()),
    )


def _fit(update: np.ndarray, old: np.ndarray, tensor: int, theirs: np.ndarray) -> _UpdateFit:
    terms = np.stack([theirs, old], axis=1)
    factors = np.linalg.lstsq(terms, update)[0]
    rest = np.linalg.norm(terms @ factors - update) / max(np.linalg.norm(update), 1e-300)
    return _UpdateFit(float(rest), tensor, *map(float, factors))
