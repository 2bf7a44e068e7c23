"""The failing step, run again with some changes.

An edit is tried as the user would try it: their Python code runs with the edited text, and JAX traces and
differentiates what that calls. Only where the code can't be run again is the jaxpr changed instead.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ..._calls.detached import FunctionGone
from ..._delivery.deadline import OutOfTime, check_deadline_together
from ..._jax.runtime_errors import is_out_of_memory
from ..._jaxpr.compile.footprint import peak_bytes, room_on_host
from ..._replay.replay import Replay
from ..._replay.run import Run, changed_run
from ..._report.edits import Edit, collide
from ..._report.evidence.proof import ChangeKind
from ..nonfinite.culprit import Culprit
from .candidates import STABILIZED_LOSS
from .jaxpr_changes import replay_with
from .rewrites import Candidate
from .source.file import SourceFiles
from .source.running import EditedCode

log = logging.getLogger("gradguard")

# Each costs a trace and a replay. One fault seldom takes more than five.
MAX_TRIALS = 28
# There can be many ways to guard an operand. They must leave this many trials for the broader changes after them.
RESERVED_TRIALS = 10
OF_OPERANDS = (ChangeKind.MASK, ChangeKind.OFFSET)


class FixAttempt(NamedTuple):
    """A candidate change, and the failing operation that it is meant to cure."""

    culprit: Culprit
    candidate: Candidate


class Trial(NamedTuple):
    """The run with some attempts, and whether the last of them was made in the jaxpr instead of the source."""

    run: Run
    only_in_jaxpr: bool


class Trials:
    """Runs one failing step with changes, up to `MAX_TRIALS` times and with no combination twice."""

    def __init__(self, run: Run, sources: SourceFiles) -> None:
        self._run, self._sources = run, sources
        self._tried: set[object] = set()
        self._left = MAX_TRIALS
        self._has_run_an_edit, self._can_edit = False, run.replay.subject.traced.again is not None

    def __call__(self, attempts: Sequence[FixAttempt]) -> Trial | None:
        """None if the changed program raises, doesn't end or is too large, or if the last change can't be made."""
        candidates = [attempt.candidate for attempt in attempts]
        if candidates[-1] is STABILIZED_LOSS and self._has_run_an_edit:
            return None  # the edits that wrap the user's functions have been tried
        if not self._is_new(candidates):
            return None

        edits = [edit for candidate in candidates for edit in candidate.edits]
        without_edits = [attempt for attempt in attempts if not attempt.candidate.edits]
        replay = self._edited(edits, without_edits) if edits and self._can_edit else None
        if not (edits and self._can_edit):  # `_edited` may just have found out that the source can't be run
            if not all(candidate.remedy or candidate is STABILIZED_LOSS for candidate in candidates):
                return None
            replay = replay_with(attempts, self._run.replay.subject, self._run)
        after = self._changed_run(replay)
        return after and Trial(after, only_in_jaxpr=not (candidates[-1].edits and self._can_edit))

    def edited(self, candidate: Candidate) -> Run | None:
        """The run with one candidate's edits. If those can't be run, no change of the jaxpr is tried instead."""
        if self._can_edit and candidate.edits and self._is_new([candidate]):
            return self._changed_run(self._edited(list(candidate.edits), []))
        return None

    def _is_new(self, candidates: Sequence[Candidate]) -> bool:
        """Whether a combination is still to be tried. It then counts as tried."""
        check_deadline_together()
        key = tuple(tuple(candidate.edits) or candidate.change for candidate in candidates)
        reserved = RESERVED_TRIALS if candidates[-1].change.kind in OF_OPERANDS else 0
        if (
            self._left <= reserved
            or key in self._tried
            or collide([edit for each in candidates for edit in each.edits])
        ):
            return False
        self._tried.add(key)
        return True

    def _changed_run(self, changed: Replay | None) -> Run | None:
        self._left -= 1
        # `gg.stabilize` or `gg.in_float64` around a large model needs many times the memory of the step.
        if changed is None or peak_bytes(changed.jaxpr) > self._own_bytes + room_on_host():
            return None
        return changed_run(self._run, changed)

    @cached_property
    def _own_bytes(self) -> int:
        return peak_bytes(self._run.replay.jaxpr)

    def _edited(self, edits: list[Edit], without_edits: Sequence[FixAttempt]) -> Replay | None:
        try:
            # JAX runs a derivative rule only as it differentiates, so that has to happen under the edits too.
            with EditedCode(self._sources, edits) as edited:
                subject = self._run.replay.subject.traced_again(edited.adopt)
                if not edited.switched:
                    raise FunctionGone
                replay = replay_with(without_edits, subject, self._run)
        except FunctionGone:
            self._can_edit = False
            return None
        except Exception as error:  # the user's code may raise anything, such as for an option that a remedy lacks
            _reraise_if_out_of_resources(error)
            log.debug("The program doesn't run with the edits %s", edits, exc_info=error)
            self._can_edit = self._has_run_an_edit or self._runs_unedited
            return None
        self._has_run_an_edit = True
        return replay

    @cached_property
    def _runs_unedited(self) -> bool:
        """Whether the user's code can be traced again at all. If so, an error with an edit is that edit's fault."""
        try:
            with EditedCode(self._sources, []) as edited:
                self._run.replay.subject.traced_again(edited.adopt)
        except Exception as error:
            _reraise_if_out_of_resources(error)
            return False
        return True


def _reraise_if_out_of_resources(error: Exception) -> None:
    if isinstance(error, OutOfTime) or is_out_of_memory(error):
        raise error
