"""The failing step, run again with some changes.

An edit is tried as the user would try it: their Python code runs with the edited text, and JAX traces and
differentiates what that calls. Only where the code can't be run again does a stand-in take its place.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..._calls.detached import Gone
from ..._calls.subject import Subject
from ..._delivery.deadline import OutOfTime, check_deadline
from ..._jaxpr.compile.footprint import MAX_BYTES, peak_bytes
from ..._jaxpr.devices import is_out_of_memory
from ..._replay.replay import Replay
from ..._replay.run import Run, changed_run
from ..._report.edits import Edit, collide
from ..nonfinite.culprit import Culprit
from .candidates import STABILIZED_LOSS
from .rewrites import Candidate
from .source.file import Sources
from .source.running import Edited
from .stand_ins import StandIns

log = logging.getLogger("gradguard")

# Each costs a trace and a replay. One fault seldom takes more than five.
MAX_TRIALS = 16


class Attempt(NamedTuple):
    """A candidate for a culprit."""

    culprit: Culprit
    candidate: Candidate


class Trial(NamedTuple):
    """The run with some attempts, and whether the last of them was only a stand-in."""

    run: Run
    is_stand_in: bool


class Trials:
    """All those of one failing `run`."""

    def __init__(self, run: Run, sources: Sources) -> None:
        self._run, self._sources = run, sources
        self._tried: set[object] = set()
        self._left = MAX_TRIALS
        self._has_run_an_edit, self._can_edit = False, run.replay.subject.traced.again is not None

    def __call__(self, attempts: Sequence[Attempt]) -> Trial | None:
        """None if the changed program raises, runs away or is too large, or if the last change can't be made."""
        check_deadline()
        last = attempts[-1].candidate
        key = tuple(tuple(candidate.edits) or candidate.change for _, candidate in attempts)
        edits = [edit for _, candidate in attempts for edit in candidate.edits]
        if not self._left or key in self._tried or collide(edits):
            return None
        if last is STABILIZED_LOSS and self._has_run_an_edit:
            return None  # the edits that wrap the user's functions have been tried
        self._tried.add(key)

        stood_in = [attempt for attempt in attempts if not attempt.candidate.edits]
        replay = self._edited(edits, stood_in) if edits and self._can_edit else None
        if not (edits and self._can_edit):
            if not all(candidate.remedy or candidate is STABILIZED_LOSS for _, candidate in attempts):
                return None
            replay = self._replay(self._run.replay.subject, attempts)
        self._left -= 1
        after = changed_run(self._run, replay) if replay and self._fits(replay) else None
        return after and Trial(after, is_stand_in=not (last.edits and self._can_edit))

    def edited(self, candidate: Candidate) -> Run | None:
        """The run with one candidate's edits. Nothing stands in for those if they can't be run."""
        check_deadline()
        edits = list(candidate.edits)
        if not (self._left and self._can_edit and edits) or (tuple(edits),) in self._tried or collide(edits):
            return None
        self._tried.add((tuple(edits),))
        self._left -= 1
        replay = self._edited(edits, [])
        return changed_run(self._run, replay) if replay and self._fits(replay) else None

    def _fits(self, changed: Replay) -> bool:
        """A wrapper around a large model needs many times the memory of the step."""
        return peak_bytes(changed.jaxpr) <= self._own_bytes + MAX_BYTES

    @cached_property
    def _own_bytes(self) -> int:
        return peak_bytes(self._run.replay.jaxpr)

    def _edited(self, edits: list[Edit], stood_in: Sequence[Attempt]) -> Replay | None:
        try:
            # JAX runs a derivative rule only as it differentiates, so that has to happen under the edits too.
            with Edited(self._sources, edits) as edited:
                subject = self._run.replay.subject.traced_again(edited.adopt)
                if not edited.switched:
                    raise Gone
                replay = self._replay(subject, stood_in)
        except Gone:
            self._can_edit = False
            return None
        except Exception as error:  # the user's code may raise anything, such as for an option that a remedy lacks
            _pass_on_if_ours(error)
            log.debug("The program doesn't run with the edits %s", edits, exc_info=error)
            self._can_edit = self._has_run_an_edit or self._runs_unedited
            return None
        self._has_run_an_edit = True
        return replay

    @cached_property
    def _runs_unedited(self) -> bool:
        try:
            with Edited(self._sources, []) as edited:
                self._run.replay.subject.traced_again(edited.adopt)
        except Exception as error:
            _pass_on_if_ours(error)
            return False
        return True

    def _replay(self, subject: Subject, stood_in: Sequence[Attempt]) -> Replay:
        stand_ins = StandIns(subject)
        for culprit, candidate in stood_in:
            stand_ins = stand_ins.with_remedy(culprit, candidate.remedy) if candidate.remedy else stand_ins.stabilized()
        return stand_ins.replay_like(self._run)


def _pass_on_if_ours(error: Exception) -> None:
    if isinstance(error, OutOfTime) or is_out_of_memory(error):
        raise error
