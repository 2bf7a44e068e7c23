"""Blame for an implicit solve that has stopped before its solution."""

from typing import Any

import jax

from ... import _ops
from ..._calls.call import TracedCall
from ..._delivery.deadline import check_deadline
from ..._jax.custom_rules import is_implicit_solve
from ..._jaxpr.sites import Site
from ..._replay.unsharded import IMPLICIT_SOLVE
from ..._report.evidence.wrong import Unconverged
from ..places import place_of
from .samples import sampled_calls

MOST_CALLS = 64  # the residual of a solve in a loop is measured at this many of its calls


def is_solver(site: Site) -> bool:
    return is_implicit_solve(site.eqn) or IMPLICIT_SOLVE in site.transforms


def blame_convergence(traced: TracedCall, site: Site) -> Unconverged | None:
    """If a site is a solve that stopped before its solution, which an implicit derivative assumes: its worst call."""
    measure = _ops.residual_of(site)
    if measure is None:
        return None
    compiled = jax.jit(lambda operands: measure(site, operands))
    unconverged: list[tuple[_ops.Residual, list[int]]] = []
    for operands, iterations in sampled_calls(traced, site, MOST_CALLS):
        check_deadline()
        residual: Any = jax.device_get(compiled(operands))
        if residual is None:
            return None
        if residual.size > residual.negligible:
            unconverged.append((residual, iterations))
    if not unconverged:
        return None
    residual, iterations = max(unconverged, key=lambda each: each[0].size)
    return Unconverged(place_of(site, iterations=iterations, library_frames=()), float(residual.size))
