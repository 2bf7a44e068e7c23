"""An implicit derivative that is wrong because its solver stopped before it got to the solution."""

from collections.abc import Sequence
from typing import Any

import jax

from ... import _ops
from ..._calls.call import Traced
from ..._delivery.deadline import check_deadline
from ..._jaxpr.observe import loop_depth
from ..._jaxpr.sites import Site
from ..._ops import Residual
from ..._report.evidence.wrong import Unconverged
from ..places import place_of
from .samples import samples
from .solvers import has_wrong_slope

MOST_CALLS = 64  # of a solve in a loop, that are looked at


def blame_convergence(traced: Traced, wrt: Sequence[int], site: Site) -> Unconverged | None:
    """For an operation on the way to a wrong gradient: its worst call, if it is a solve that has left a residual."""
    measure = _ops.residual_of(site)
    if measure is None:
        return None
    compiled = jax.jit(lambda operands: measure(site, operands))
    unconverged: list[tuple[Residual, list[int]]] = []
    for operands, iterations in samples(traced, site, MOST_CALLS):
        check_deadline()
        residual: Any = jax.device_get(compiled(operands))
        if residual is None:
            return None
        if residual.size > residual.negligible:
            unconverged.append((residual, iterations))
    if not unconverged:
        return None
    residual, iterations = max(unconverged, key=lambda each: each[0].size)
    # In a loop, an earlier call has spoiled the slope of what this one gets, so its own can't be tested.
    if not loop_depth(site) and not has_wrong_slope(traced, wrt, site, lambda visit: visit.results[: residual.count]):
        return None
    return Unconverged(place_of(site, iterations=iterations, library_frames=()), float(residual.size))
