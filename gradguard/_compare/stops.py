"""A `stop_gradient` too many. It changes no value, so twins clear it, and it has to be looked for by itself."""

import functools
from typing import Any

from .._jaxpr.identify.functions import library_calls
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import Site, all_sites
from .._report import Frame
from .agreement import Agreement
from .program import Program

_MAX_TRIED = 4  # each takes a new trace


def own_stops(agreement: Agreement) -> dict[Frame, Site]:
    """The candidate's stops, by their innermost frame that the reference lacks. Those inside `softmax` don't count."""
    shared, stops = set(agreement.reference.trace.frames), {}
    for site in all_sites(agreement.candidate.program.subject.traced.jaxpr):
        if site.name != "stop_gradient":
            continue
        is_jaxs = any(call.is_from(part) for call in library_calls(site) for part in ("nn", "numpy", "scipy", "ops"))
        if not is_jaxs and (frame := next((frame for frame in site.frames if frame not in shared), None)):
            stops.setdefault(frame, site)
    return stops


def needless_stop(agreement: Agreement) -> tuple[Frame, Site] | None:
    """For losses with other gradients: a stop without which they agree, when the candidate is differentiated again."""
    program = agreement.candidate.program
    if not all(map(program.is_gradient, agreement.differing)):
        return None
    for frame, site in list(own_stops(agreement).items())[:_MAX_TRIED]:
        if agreement.would_agree(Program(program.subject, functools.partial(_without_stop, frame)).exact):
            return frame, site
    return None


def _without_stop(frame: Frame, site: Site) -> Rule | None:
    return _left_out if site.name == "stop_gradient" and frame in site.frames else None


def _left_out(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    return operands
