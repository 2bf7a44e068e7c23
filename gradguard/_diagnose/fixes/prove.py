"""The search for a fix: each candidate is tried, and judged against the reference, until one is right.

One that is right at the failing input must then do no harm at others, which `harm.py` tests.

A change can uncover a second fault, which the first was hiding. In `jnp.sqrt(x[1]) + jnp.arccos(x[0])` both slopes
may be infinite. The second then gets a finding and a change of its own, and the two are judged together.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.sites import Site
from ..._ops import Overflow
from ..._replay.float64_run import Float64Run
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._report import Frame
from ..._report.edits import excerpt
from ..._report.evidence import CameIn, NonFinite, Standing
from ..._report.evidence.proof import Harm, Judgement, Means, Proof, Rejected, Result
from ..nonfinite.culprit import Culprit, locate
from ..nonfinite.reproduce import NotReproduced
from .blind_spots import lost_epsilon
from .candidates import Candidates
from .harm import Patch, judged_elsewhere
from .judge import Judge, is_undefined, spares_the_value
from .python_inputs import depends_on_python
from .reference import Reference, WidePrograms
from .rewrites import Candidate
from .source.file import Sources
from .trials import Attempt, Trial, Trials

MAX_FAULTS = 3  # each costs replays, and the user will run again after fixing these
# Two losses count as the same within this. It covers the shift by which safe_eigh and safe_svd separate tied values.
SAME_LOSS = 1e-3
# With an error below this share of the tolerance, no other change could be told to be better.
GOOD_ENOUGH = 0.1

Update = Callable[[NonFinite], None]  # puts newer evidence in the place of a fault's earlier one


class _Outcome(NamedTuple):
    """Changes for one fault after another, with the run after each. Either they are judged, or a fault is `left`."""

    attempts: Sequence[Attempt]
    trials: Sequence[Trial]
    judgement: Judgement | None = None
    left: Culprit | None = None

    @property
    def is_proven(self) -> bool:
        return self.judgement is not None and self.judgement.result.is_proven

    @property
    def rank(self) -> tuple[int, float]:
        """Of several, the least is told."""
        if self.judgement is None:
            return 3, 0
        if self.judgement.result.is_proven:
            return 0, self.judgement.error or 0
        return {Result.HARMFUL: 1, Result.WRONG: 4}.get(self.judgement.result, 2), 0


def prove(run: Run, culprit: Culprit, wide: Float64Run, update: Update, add: Callable[[NonFinite], Update]) -> None:
    """`update` a culprit's evidence with the best fix, and `add` any faults that were hiding behind it."""
    search = _Search(run, culprit, wide)
    outcome = search.best(wide, culprit, _Outcome([], []))
    tell = update
    for position, (each, _) in enumerate(outcome.attempts):
        tell(each.updated(proof=search.proof(outcome, position), proof_was_tried=True).evidence)
        tell = add
    if outcome.left:
        tell(outcome.left.updated(proof_was_tried=True).evidence)


class _Search:
    def __init__(self, run: Run, culprit: Culprit, wide: Float64Run) -> None:
        self._run, self._sources = run, Sources()
        self._trials = Trials(run, self._sources)
        site = culprit.site or _first_use(run, culprit)
        self._reference = Reference(WidePrograms(wide), run, [site] if site else [], spares_the_value(run, culprit))
        self._judge = Judge(run, self._reference)
        self._flat_slope_error: float | None = None
        self._error_to_beat = math.inf  # a broader change must be clearly better than one that is proven
        self._harmful_remedy: Rejected | None = None

    def best(self, wide: Float64Run, culprit: Culprit, so_far: _Outcome) -> _Outcome:
        """The best way on from some changes, after which `culprit` spoils the run that `wide` is of."""
        run, outcomes = wide.run, []
        epsilon = lost_epsilon(run, culprit.expression)
        if not epsilon and self._reference.is_out_of_range:  # the reference has lost that epsilon too
            return so_far._replace(left=culprit)
        has_python_inputs = depends_on_python(run, culprit, self._sources)
        candidates = Candidates(self._sources, culprit, _first_use(run, culprit), epsilon, has_python_inputs)

        def is_worth_widening() -> bool:
            """It is the last resort: slow on many GPUs, and it only moves the limit."""
            return not any(outcome.is_proven for outcome in outcomes) and wide.is_healthy

        def remedy_did_harm() -> bool:
            return any(outcome.judgement and outcome.judgement.harm is Harm.DOMAIN for outcome in outcomes)

        for candidate in candidates.in_order(spares_the_value(run, culprit), remedy_did_harm, is_worth_widening):
            outcome = self._alone(candidate, so_far) or self._keeping_dtypes(Attempt(culprit, candidate), so_far)
            if outcome is None:
                continue
            # What is left of an identity's error is rounding, and can't be a wrong slope.
            if outcome.is_proven and (
                candidate.is_identity or outcome.rank[1] <= GOOD_ENOUGH * self._reference.tolerance
            ):
                return outcome
            if _is_worth_telling(outcome):
                outcomes.append(outcome)
        return min(outcomes, key=lambda outcome: outcome.rank, default=so_far._replace(left=culprit))

    def _alone(self, candidate: Candidate, so_far: _Outcome) -> _Outcome | None:
        """A wrapper for a later fault may cure the earlier ones too, whose changes are then needless."""
        if not so_far.attempts or candidate.change.means is not Means.WRAPPER:
            return None
        outcome = self._after(Attempt(so_far.attempts[0].culprit, candidate), _Outcome([], []))
        return outcome if outcome and outcome.is_proven else None

    def _keeping_dtypes(self, attempt: Attempt, so_far: _Outcome) -> _Outcome | None:
        """If a cast widens the step's results too, they are cast back."""
        outcome = self._after(attempt, so_far)
        if outcome and outcome.judgement and outcome.judgement.harm is Harm.DTYPE:
            others = (self._after(attempt._replace(candidate=each), so_far) for each in attempt.candidate.cast_back)
            return next((other for other in others if other and other.is_proven), outcome)
        return outcome

    def _after(self, attempt: Attempt, so_far: _Outcome) -> _Outcome | None:
        attempts = [*so_far.attempts, attempt]
        if (trial := self._trials(attempts)) is None:
            return None
        outcome, after = _Outcome(attempts, [*so_far.trials, trial]), trial.run
        if not after.bad:
            judgement = self._judge(attempts, after)
            is_safe_primitive = len(attempts) == 1 and attempt.candidate.change.means is Means.FUNCTION
            if is_safe_primitive and judgement.result is Result.WRONG and _same_loss(self._run, after):
                self._flat_slope_error = judgement.error
            if judgement.result.is_proven:
                if (judgement.error or 0) > self._error_to_beat:
                    return None
                judgement = self._elsewhere(attempts, after, judgement)
            if is_safe_primitive and judgement.harm:
                self._harmful_remedy = Rejected(attempt.candidate.change, judgement)
            return outcome._replace(judgement=judgement)
        second = _fault_behind(after, attempts) if len(attempts) < MAX_FAULTS else None
        return second and self.best(Float64Run(after), second.updated(standing=Standing.BEHIND_ANOTHER), outcome)

    def _elsewhere(self, attempts: Sequence[Attempt], after: Run, judgement: Judgement) -> Judgement:
        self._reference.free_memory()
        before = self._reference.with_gradient.run
        first = attempts[0].culprit
        patch = Patch([candidate for _, candidate in attempts], first.site, first.expression)
        judgement = judged_elsewhere(before, after, patch, judgement, self._reference.programs)
        if judgement.result.is_proven:
            self._error_to_beat = (judgement.error or 0) / 2
        return judgement

    def proof(self, outcome: _Outcome, position: int) -> Proof | None:
        candidate, (after, is_stand_in) = outcome.attempts[position].candidate, outcome.trials[position]
        judgement = outcome.judgement
        if judgement is None and not self._reference.has_value and not is_undefined(outcome.attempts[0].culprit):
            judgement = Judgement(Result.MASKS)
        if judgement and judgement.result.is_refuted:
            # That is said once, of the first change that could be to blame. An identity can only do harm elsewhere.
            guesses = [i for i, attempt in enumerate(outcome.attempts) if not attempt.candidate.is_identity]
            if (guesses or [0] * bool(judgement.harm))[:1] != [position]:
                judgement = None
        if judgement is None and not after.bad:
            return None
        result = judgement.result if judgement else Result.UNCONFIRMED
        is_shown = judgement is not None and not result.is_refuted
        edits = candidate.edits if is_shown and not is_stand_in else []
        file = self._sources.file(edits[0].file) if edits else None
        can_be_applied = result.is_proven and not any(trial.is_stand_in for trial in outcome.trials)
        return Proof(
            change=candidate.change,
            judgement=judgement,
            is_finite=not after.bad,
            with_gradient=after.replay.gradient,
            same_loss=_same_loss(self._run, after),
            loss=after.loss,
            is_differentiated=bool(after.replay.subject.wrt),
            is_stand_in=is_stand_in,
            edits=[edit for edit in edits if can_be_applied and os.path.isfile(edit.file)],
            diff=excerpt(file.lines, edits) if file else [],
            flat_slope_error=self._flat_slope_error if candidate.change.means is Means.WRAPPER else None,
            rejected=self._harmful_remedy if result.is_proven and position == 0 else None,
        )


def _is_worth_telling(outcome: _Outcome) -> bool:
    """That a change is no cure is news only for the one that the user would think of by themselves."""
    if outcome.judgement and outcome.judgement.result not in (Result.WRONG, Result.MASKS):
        return True
    return all(candidate.remedy or candidate.is_identity for _, candidate in outcome.attempts) and (
        outcome.left is not None or outcome.attempts[-1].candidate.remedy is not None
    )


def _same_loss(before: Run, after: Run) -> bool | None:
    if before.loss is None or after.loss is None:
        return None
    return bool(np.isclose(after.loss, before.loss, rtol=SAME_LOSS, atol=1e-12))


def _first_use(run: Run, culprit: Culprit) -> Site | None:
    """The operation that an input's NaN first goes into."""
    if not isinstance(culprit.evidence.origin, CameIn) or culprit.expression is None:
        return None
    return next((node.site for node in run.replay.graph.nodes if expression_of(node.site) == culprit.expression), None)


def _fault_behind(after: Run, attempts: Sequence[Attempt]) -> Culprit | None:
    """The fault that is left after some changes, if it is another one and not the same trouble moved along."""
    last, candidate = attempts[-1]
    if candidate.change.means is Means.WRAPPER:
        return None  # a wrapper further out is the next thing to try
    try:
        second = locate(after)
    except NotReproduced:
        return None
    if second.expression is None or second.expression in [culprit.expression for culprit, _ in attempts]:
        return None
    if candidate.change.means is Means.FORM and last.expression and _overlap(second.expression, last.expression):
        return None  # it is in the new form
    if second.site and second.explanation and isinstance(second.explanation.cause, Overflow):
        # A safe primitive may give the largest finite number, which overflows in the next operation that uses it.
        graph = after.replay.graph
        results = [slot for node in graph.nodes if expression_of(node.site) == last.expression for slot in node.outs]
        if any(node.site.path == second.site.path for node in graph.search(results, True)):
            return None
    return second


def _overlap(first: Frame, second: Frame) -> bool:
    if (first.file, first.line) != (second.file, second.line) or not (first.span and second.span):
        return False
    return first.span[0] < second.span[1] and second.span[0] < first.span[1]
