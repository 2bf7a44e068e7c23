"""A `stop_gradient` too many or too few. It changes no value, so twins clear it, and it has to be tried by itself."""

import functools
from typing import Any

from jax import lax

from .._jaxpr.flat import substituted
from .._jaxpr.identify.functions import library_calls
from .._jaxpr.interpreter import Interpreter, Rule
from .._jaxpr.sites import MOVES, Site, all_sites
from .._report import Frame
from .._report.evidence.compare import EditKind, TriedEdit
from .agreement import Agreement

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
        if agreement.would_agree(program.with_rules(functools.partial(_without_stop, frame)).exact):
            return frame, site
    return None


def with_stopped_operand(agreement: Agreement, edit: TriedEdit, site: Site) -> TriedEdit:
    """For an edit that stops the gradient at a site's expression: the one that says at which operand, if that shows.

    The candidate is differentiated again for this, since the backward pass doesn't tell whose gradient a step makes.
    """
    program = agreement.candidate.program
    if edit != TriedEdit(EditKind.FACTOR, 0.0) or not program.subject.wrt:
        return edit
    own = [each for each in all_sites(program.subject.traced.jaxpr) if each.frames[:1] == site.frames[:1]]
    binary = {each.name for each in own} & {"add", "sub", "mul", "div", "dot_general"}
    if len(binary) != 1 or not {each.name for each in own} <= binary | MOVES:
        return edit
    for position, which in enumerate(("first", "second")):
        stop: Rule = lambda interpreter, site, xs, i=position: interpreter.default(
            site, substituted(xs, [i], [lax.stop_gradient(xs[i])])
        )
        choose = lambda each, stop=stop: stop if each.name in binary and each.frames[:1] == site.frames[:1] else None
        if agreement.would_agree(program.with_rules(choose).exact):
            return TriedEdit(EditKind.STOP, which)
    return edit


def _without_stop(frame: Frame, site: Site) -> Rule | None:
    return _left_out if site.name == "stop_gradient" and frame in site.frames else None


def _left_out(interpreter: Interpreter, site: Site, operands: list[Any]) -> list[Any]:
    return operands
