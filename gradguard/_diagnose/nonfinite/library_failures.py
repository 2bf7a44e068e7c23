"""Finding the user's NaN behind a library's failure.

A solver that is handed a NaN gives up. It raises an error through Equinox's `error_if`, or returns a NaN or an infinity
of its own. Either hides the NaN that it was handed, which is the fault to report.
"""

import contextlib
import dataclasses

from ..._calls.subject import Subject
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.identify.kernels import only_raises
from ..._jaxpr.identify.library_errors import PastErrors
from ..._jaxpr.sites import Site, all_sites
from ..._ops import Trait, is_inside
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._report.evidence.checks import GaveUp
from ..._report.evidence.nonfinite import CameFromInput
from ..._report.evidence.place import Place
from ..places import place_of
from .culprit import Culprit, locate
from .reproduce import NotReproduced


def first_error(subject: Subject) -> GaveUp:
    """The first error that a library raises in a step: in the value or, if that has none, in the gradient."""
    for gradient in (False, True) if subject.wrt else (False,):
        replay = Replay(subject, gradient)
        program = PastErrors(replay.jaxpr)
        if not program.tests:
            continue
        first = shared_jit(lambda *values, program=program: program.run(values)[1])(*replay.values)
        if first.test >= 0:
            site, message = program.raised(first)
            return GaveUp(_place_of_call(site), message, gradient, is_inside(site, Trait.SOLVES_BACKWARD))
    raise NotReproduced


def _place_of_call(site: Site) -> Place:
    """The place of the user's call. The library's own line would be the one that raises, which says nothing."""
    place = place_of(site)
    entered = place.library_frames[-1].function if place.library_frames else "A library"
    return dataclasses.replace(place, operation=site.written_as or entered, library_frames=())


def nan_behind(subject: Subject, gave_up: GaveUp) -> tuple[Run, Culprit] | None:
    """The NaN or infinity that a call was being handed when it gave up, with a run that shows it, if there was one."""
    run = Run(Replay(dataclasses.replace(subject, failed_call=gave_up.place.frames), gave_up.in_derivative))
    with contextlib.suppress(NotReproduced):
        culprit = locate(run)
        is_elsewhere = culprit.site is not None and culprit.site.frames not in ([], list(gave_up.place.frames))
        if is_elsewhere or isinstance(culprit.evidence.origin, CameFromInput):
            return run, culprit.updated(gave_up=gave_up)
    return None


def signal_of_failure(run: Run, culprit: Culprit) -> GaveUp | None:
    """The solver that gave up, if the culprit is the constant NaN or infinity that it returns to say so."""
    site = culprit.site
    if site is None or not culprit.is_constant or not site.frames:
        return None
    loops = (other for other in all_sites(run.replay.jaxpr) if other.name == "while")
    if only_raises(site) or any(loop.frames == site.frames for loop in loops):
        return GaveUp(_place_of_call(site), "", in_derivative=run.replay.gradient)
    return None
