"""Looking behind a library that has given up, whether it raised an error or returned a NaN or an infinity to say so."""

import contextlib
import dataclasses

from ..._calls.subject import Subject
from ..._jaxpr.compile.executables import shared_jit
from ..._jaxpr.identify.kernels import only_raises
from ..._jaxpr.identify.library_errors import PastErrors
from ..._jaxpr.sites import Site, all_sites
from ..._replay.replay import Replay
from ..._replay.run import Run
from ..._report.evidence import CameIn, GaveUp, Place
from ..places import place_of
from .culprit import Culprit, locate
from .reproduce import NotReproduced


def first_error(subject: Subject) -> GaveUp:
    """The error that a step raises."""
    for gradient in (False, True) if subject.wrt else (False,):
        replay = Replay(subject, gradient)
        program = PastErrors(replay.jaxpr)
        if not program.tests:
            continue
        first = shared_jit(lambda *values, program=program: program.run(values)[1])(*replay.values)
        if first.test >= 0:
            site, message = program.raised(first)
            return GaveUp(_place_of_call(site), message, in_derivative=gradient)
    raise NotReproduced


def _place_of_call(site: Site) -> Place:
    """The library's own line would be the one that raises, which says nothing."""
    place = place_of(site)
    entered = place.library_frames[-1].function if place.library_frames else "A library"
    return dataclasses.replace(place, operation=site.written_as or entered, library_frames=())


def nan_behind(subject: Subject, gave_up: GaveUp) -> tuple[Run, Culprit] | None:
    """The NaN or the infinity that a call was still being handed when it gave up, and a run that shows it."""
    run = Run(Replay(dataclasses.replace(subject, failed_call=gave_up.place.frames), gave_up.in_derivative))
    with contextlib.suppress(NotReproduced):
        culprit = locate(run)
        is_elsewhere = culprit.site is not None and culprit.site.frames not in ([], list(gave_up.place.frames))
        if is_elsewhere or isinstance(culprit.evidence.origin, CameIn):
            return run, culprit.updated(gave_up=gave_up)
    return None


def signal_of_failure(run: Run, culprit: Culprit) -> GaveUp | None:
    """If the culprit is a constant by which a solver says that it has no answer, that solver."""
    site = culprit.site
    if site is None or not culprit.is_constant or not site.frames:
        return None
    loops = (other for other in all_sites(run.replay.jaxpr) if other.name == "while")
    if only_raises(site) or any(loop.frames == site.frames for loop in loops):
        return GaveUp(_place_of_call(site), "", in_derivative=run.replay.gradient)
    return None
