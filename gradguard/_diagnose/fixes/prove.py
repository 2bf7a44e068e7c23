"""The search for a fix: each candidate is tried and compared with the reference, until one is right.

One that is right at the failing input must then break nothing at others, which `regressions.py` tests.

A change can uncover a second fault, which the first was hiding. In `jnp.sqrt(x[1]) + jnp.arccos(x[0])` both slopes
may be infinite. The second then gets a finding and a change of its own, and the two are proven together.

A fault inside an installed package gets two searches: for a cure in the user's code, and for an edit of the package.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.identify.libraries import library_frames
from ..._jaxpr.sites import Site
from ..._ops import Overflow
from ..._replay.float64_run import Float64Run
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._report import Frame
from ..._report.evidence.nonfinite import CameFromInput, MadeByOperation, NonFinite, Standing
from ..._report.evidence.proof import (
    ChangeKind,
    CodeChange,
    FixVerdict,
    Judgement,
    Proof,
    Regression,
    RejectedChange,
    TruthBasis,
    with_upstream,
)
from ..nonfinite.culprit import Culprit
from .candidates import Candidates, SearchProgress
from .evaluate import evaluate_trial, is_undefined, spares_the_value, try_to_locate
from .excerpt.judge import ExcerptTrial
from .hidden_rounding import lost_epsilon
from .python_inputs import depends_on_python
from .reference import Float64Programs, Reference
from .regressions import TriedPatch, change_of_meaning, check_for_regressions
from .rewrites import Candidate
from .source.file import SourceFiles
from .trials import OF_OPERANDS, FixAttempt, Trial, Trials

MAX_FAULTS = 5  # each costs replays, and the user will run again after fixing these
# Two losses count as the same within this. It covers the shift by which safe_eigh and safe_svd separate tied values.
SAME_LOSS = 1e-3
# With an error below this share of the tolerance, no other change could be told to be better.
GOOD_ENOUGH = 0.1

Update = Callable[[NonFinite], None]  # puts newer evidence in the place of a fault's earlier one


class _FixOutcome(NamedTuple):
    """Changes for one fault after another, with the run after each.

    Either the last run is finite and has a `judgement`, or a fault is `left` for which nothing helped.
    """

    attempts: Sequence[FixAttempt]
    trials: Sequence[Trial]
    judgement: Judgement | None = None
    left: Culprit | None = None

    @property
    def is_proven(self) -> bool:
        return self.judgement is not None and self.judgement.result.is_proven

    @property
    def rank(self) -> tuple[int, float]:
        """A key that sorts the outcome to report first. Among proven ones, that has the smallest error."""
        if self.judgement is None:
            return 3, 0
        if self.judgement.result.is_proven:
            return 0, self.judgement.error or 0
        return {FixVerdict.BREAKS_OTHERS: 1, FixVerdict.WRONG: 4}.get(self.judgement.result, 2), 0


def prove(run: Run, culprit: Culprit, wide: Float64Run, update: Update, add: Callable[[NonFinite], Update]) -> None:
    """`update` a culprit's evidence with the best fix, and `add` any faults that were hiding behind it."""
    site = culprit.site or _first_use(run, culprit)
    reference = Reference(Float64Programs(wide), run, [site] if site else [], spares_the_value(run, culprit))
    search = _FixSearch(run, reference, SourceFiles())
    outcome = search.best(wide, culprit, _FixOutcome([], []))
    faults = [each.updated(proof=search.proof(outcome, i)) for i, (each, _) in enumerate(outcome.attempts)]
    first, *others = (each.updated(proof_was_tried=True) for each in [*faults, *filter(None, [outcome.left])])
    update(first.evidence)
    for other in others:
        add(other.evidence)

    in_packages = SourceFiles(in_packages=True)
    if site and in_packages.calls_of(site):
        search = _FixSearch(run, reference, in_packages)
        upstream = search.joint_proof(search.best(wide, culprit, _FixOutcome([], [])))
        update(first.updated(proof=with_upstream(first.evidence.proof, upstream)).evidence)


class _FixSearch:
    """Tries the candidates for one failing run, and goes on to the faults that they uncover."""

    def __init__(self, run: Run, reference: Reference, sources: SourceFiles) -> None:
        self._run, self._reference, self._sources = run, reference, sources
        self._trials = Trials(run, sources)
        self._flat_slope_error: float | None = None
        self._error_to_beat = math.inf  # a broader change must be clearly better than one that is proven
        self._harmful_remedy: RejectedChange | None = None

    def best(self, wide: Float64Run, culprit: Culprit, so_far: _FixOutcome) -> _FixOutcome:
        """The best outcome after the changes `so_far`. `wide` is the run with those, in which `culprit` fails."""
        run, outcomes = wide.run, []
        epsilon = lost_epsilon(run, culprit.expression)
        if not epsilon and self._reference.is_out_of_range:  # the reference has lost that epsilon too
            return so_far._replace(left=culprit)
        has_python_inputs = depends_on_python(run, culprit, self._sources)
        first_use, spares_value = _first_use(run, culprit), spares_the_value(run, culprit)
        candidates = Candidates(self._sources, culprit, first_use, epsilon, has_python_inputs, spares_value)
        progress = SearchProgress()
        for candidate in candidates.in_order(progress, lambda: wide.is_healthy):
            outcome = self._alone(candidate, so_far) or self._keeping_dtypes(FixAttempt(culprit, candidate), so_far)
            if outcome is None:
                continue
            # What is left of an identity's error is rounding, and can't be a wrong slope.
            is_good_enough = candidate.is_identity or outcome.rank[1] <= GOOD_ENOUGH * self._reference.tolerance
            if outcome.is_proven and is_good_enough:
                return outcome
            progress.is_cured |= outcome.is_proven
            if candidate.remedy:
                progress.of_remedy = outcome.judgement
            if _is_worth_telling(outcome):
                outcomes.append(outcome)
        return min(outcomes, key=lambda outcome: outcome.rank, default=so_far._replace(left=culprit))

    def _alone(self, candidate: Candidate, so_far: _FixOutcome) -> _FixOutcome | None:
        """Try a wrapper or an offset without the changes so far. It may cure the earlier faults too."""
        if not so_far.attempts or candidate.change.kind not in (ChangeKind.WRAPPER, ChangeKind.OFFSET):
            return None
        outcome = self._after(FixAttempt(so_far.attempts[0].culprit, candidate), _FixOutcome([], []))
        return outcome if outcome and outcome.is_proven else None

    def _keeping_dtypes(self, attempt: FixAttempt, so_far: _FixOutcome) -> _FixOutcome | None:
        """Try an attempt. If it is a cast that widens the step's results, also try casting those back."""
        outcome = self._after(attempt, so_far)
        if outcome and outcome.judgement and outcome.judgement.regression is Regression.DTYPE:
            others = (self._after(attempt._replace(candidate=each), so_far) for each in attempt.candidate.cast_back)
            return next((other for other in others if other and other.is_proven), outcome)
        return outcome

    def _after(self, attempt: FixAttempt, so_far: _FixOutcome) -> _FixOutcome | None:
        """Try one more attempt on top of those so far."""
        attempts = [*so_far.attempts, attempt]
        if (trial := self._trials(attempts)) is None:
            return None
        outcome, after = _FixOutcome(attempts, [*so_far.trials, trial]), trial.run
        if not after.bad:
            excerpt = ExcerptTrial.of(self._run, after, attempts)
            judgement = excerpt and excerpt.at_the_failing_input(self._reference.programs.of(self._run), after)
            judgement = judgement or evaluate_trial(self._run, self._reference, attempts, after)
            if _depends_on_an_offset(attempts, judgement):
                return None
            is_safe_primitive = len(attempts) == 1 and attempt.candidate.remedy is not None
            if is_safe_primitive and judgement.result is FixVerdict.WRONG and _same_loss(self._run, after):
                self._flat_slope_error = judgement.error
            if judgement.result.is_proven:
                if (judgement.error or 0) > self._error_to_beat:
                    return None
                judgement = self._at_other_inputs(attempts, after, excerpt, judgement)
            if judgement.result.is_proven:
                self._error_to_beat = (judgement.error or 0) / 2
            if is_safe_primitive and judgement.regression:
                self._harmful_remedy = RejectedChange(_as_remedy(attempt.candidate), judgement)
            return outcome._replace(judgement=judgement)
        second = _fault_behind(after, attempts, self._sources.in_packages) if len(attempts) < MAX_FAULTS else None
        return second and self.best(Float64Run(after), second.updated(standing=Standing.BEHIND_ANOTHER), outcome)

    def _at_other_inputs(
        self, attempts: Sequence[FixAttempt], after: Run, excerpt: ExcerptTrial | None, judgement: Judgement
    ) -> Judgement:
        self._reference.free_memory()
        found = Judgement(FixVerdict.UNCONFIRMED)
        if excerpt and excerpt.stands_for(judgement):
            found = change_of_meaning(self._run, after) or excerpt.at_other_inputs(judgement)
        if found.result.is_proven or not self._reference.with_gradient.has_room_for_proof:
            return found
        before, programs = self._reference.with_gradient.run, self._reference.programs
        return check_for_regressions(before, after, TriedPatch.of(attempts), judgement, programs)

    def proof(self, outcome: _FixOutcome, position: int) -> Proof | None:
        """The evidence for one of an outcome's changes, or None if there is nothing to say about it."""
        candidate, (after, only_in_jaxpr) = outcome.attempts[position].candidate, outcome.trials[position]
        judgement = outcome.judgement
        if judgement is None and not self._reference.has_value and not is_undefined(outcome.attempts[0].culprit):
            judgement = Judgement(FixVerdict.MASKS)
        if judgement and judgement.result.is_refuted:
            # That is said once, of the first change that could be to blame. An identity can't be wrong at the failing
            # input, but it can cause a regression.
            guesses = (i for i, attempt in enumerate(outcome.attempts) if not attempt.candidate.is_identity)
            if next(guesses, 0 if judgement.regression else None) != position:
                judgement = None
        if judgement is None and not after.bad:
            return None
        result = judgement.result if judgement else FixVerdict.UNCONFIRMED
        is_shown = judgement is not None and not result.is_refuted
        edits = candidate.edits if is_shown and not only_in_jaxpr else []
        can_be_applied = result.is_proven and not any(trial.only_in_jaxpr for trial in outcome.trials)
        proof = Proof(
            change=candidate.change if edits else _as_remedy(candidate),
            judgement=judgement,
            is_finite=not after.bad,
            with_gradient=after.replay.gradient,
            same_loss=_same_loss(self._run, after),
            loss=after.loss,
            is_differentiated=bool(after.replay.subject.wrt),
            only_in_jaxpr=only_in_jaxpr,
            flat_slope_error=self._flat_slope_error
            if candidate.change.kind in (ChangeKind.WRAPPER, ChangeKind.OFFSET)
            else None,
            rejected=self._harmful_remedy if result.is_proven and position == 0 else None,
        )
        return self._sources.with_edits(proof, edits, can_be_applied)

    def joint_proof(self, outcome: _FixOutcome) -> Proof | None:
        """One proof for all of an outcome's changes, if they are proven."""
        last = self.proof(outcome, len(outcome.attempts) - 1) if outcome.is_proven else None
        if last is None or any(trial.only_in_jaxpr for trial in outcome.trials):
            return None
        if len(outcome.attempts) > 1:
            last = dataclasses.replace(last, change=CodeChange(ChangeKind.SEVERAL, f"{len(outcome.attempts)} edits"))
        edits = dict.fromkeys(edit for _, candidate in outcome.attempts for edit in candidate.edits)
        return self._sources.with_edits(dataclasses.replace(last, rejected=None), list(edits))


def _depends_on_an_offset(attempts: Sequence[FixAttempt], judgement: Judgement) -> bool:
    """Whether a result may be what it is only for the size or the direction of an offset, and so is no convention.

    Beside a pole an offset gives a huge slope, beside a kink that of one side, and in `x / norm(x)` some unit vector.
    """
    if not any(candidate.change.kind is ChangeKind.OFFSET for _, candidate in attempts):
        return False
    is_times_zero = judgement.result is FixVerdict.NO_VALUE and not any(is_undefined(each) for each, _ in attempts)
    return not (judgement.result is FixVerdict.RIGHT or is_times_zero)


def _as_remedy(candidate: Candidate) -> CodeChange:
    """Where no edit is shown, a copy of a safe primitive goes by the name of the original."""
    return CodeChange(ChangeKind.FUNCTION, candidate.remedy.name) if candidate.remedy else candidate.change


def _is_worth_telling(outcome: _FixOutcome) -> bool:
    """That a change is no cure is reported only for one that the user would think of too, such as `gg.safe_log`."""
    if not outcome.is_proven and any(each.change.kind in OF_OPERANDS for _, each in outcome.attempts):
        is_wrong_slope = outcome.judgement is not None and outcome.judgement.basis is TruthBasis.LIMIT
        return is_wrong_slope and [each.change.kind for _, each in outcome.attempts] == [ChangeKind.MASK]
    if outcome.judgement and outcome.judgement.result not in (FixVerdict.WRONG, FixVerdict.MASKS):
        return True
    are_obvious = all(candidate.remedy or candidate.is_identity for _, candidate in outcome.attempts)
    return are_obvious and (outcome.left is not None or outcome.attempts[-1].candidate.remedy is not None)


def _same_loss(before: Run, after: Run) -> bool | None:
    if before.loss is None or after.loss is None:
        return None
    return bool(np.isclose(after.loss, before.loss, rtol=SAME_LOSS, atol=1e-12))


def _first_use(run: Run, culprit: Culprit) -> Site | None:
    """The operation that an input's NaN first goes into."""
    if not isinstance(culprit.evidence.origin, CameFromInput) or culprit.expression is None:
        return None
    return next((node.site for node in run.replay.graph.nodes if expression_of(node.site) == culprit.expression), None)


def _fault_behind(after: Run, attempts: Sequence[FixAttempt], in_packages: bool) -> Culprit | None:
    """The fault that is left after some changes, if it is another one and not the same trouble moved along."""

    def edited_at(culprit: Culprit) -> Frame | None:
        if in_packages:
            return next(iter(library_frames(culprit.site)), None) if culprit.site else None
        return culprit.expression

    last, candidate = attempts[-1]
    if candidate.change.kind is ChangeKind.WRAPPER:
        return None  # a wrapper further out is the next thing to try
    second = try_to_locate(after)
    if second is None or edited_at(second) in [None, *(edited_at(culprit) for culprit, _ in attempts)]:
        return None
    if candidate.change.kind is ChangeKind.FORM and _overlap(edited_at(second), edited_at(last)):
        return None  # it is in the new form
    if second.site and second.explanation and isinstance(second.explanation.cause, Overflow):
        # A safe primitive may give the largest finite number, which overflows in the next operation that uses it.
        graph = after.replay.graph
        results = [slot for node in graph.nodes if expression_of(node.site) == last.expression for slot in node.outs]
        if any(node.site.path == second.site.path for node in graph.search(results, True)):
            return None
    origin = second.evidence.origin
    if isinstance(origin, MadeByOperation) and any(_overlap(origin.masked_by, edited_at(each)) for each, _ in attempts):
        return second.updated(origin=dataclasses.replace(origin, mask=None))  # that `where` is only in the edit
    return second


def _overlap(first: Frame | None, second: Frame | None) -> bool:
    if not (first and second and first.span and second.span) or (first.file, first.line) != (second.file, second.line):
        return False
    return first.span[0] < second.span[1] and second.span[0] < first.span[1]
