"""The search for a patch: each repair is run as the user would run it, until one is proven."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import cast

from ...._jaxpr.graph import Graph
from ...._jaxpr.sites import SEALED
from ...._replay.replay import Replay
from ...._replay.run import Run
from ...._report.edits import Edit, collide
from ...._report.evidence.proof import ChangeKind, CodeChange, with_upstream
from ...._report.evidence.slopes import Repaired, SlopeChange, SlopeProof
from ...._report.evidence.wrong import WrongGradient, WrongRule
from ...._report.evidence.zero import ZeroGradient
from ...wrong.rules import RuleTests
from ..output_errors import tolerance_of
from ..regressions import is_costly
from ..rewrites import Candidate
from ..source.file import SourceFiles
from ..source.running import EditedCode
from ..trials import Trials
from . import cuts, outside, overflow, quantisers, rules, ties
from .judge import SAME, Judge, changed_leaves
from .repair import Repair, Repairs, SlopeFault, UnknownFactor

MAX_FAULTS = 3  # each costs replays, and the user will run again after fixing these
FEW_REPAIRS = 4  # of each kind, for a step that is costly to run
# A factor that was solved for is written only if it is this close to a fraction with a denominator up to this.
CLOSE, MAX_DENOMINATOR = 5e-4, 24
PROBE = Fraction(101, 100)  # added to a factor to see its effect. No edit is run twice, so it must not be the answer

# From the repair that a maintainer would like best to the broadest. Each kind has a budget of trials of its own.
KINDS: Sequence[Callable[[SlopeFault], Repairs]] = (
    rules.corrections,
    rules.removal,
    quantisers.straight_through_estimators,
    cuts.without_stop_gradient,
    cuts.without_clip,
    overflow.wider_casts,
    ties.repairs,
    outside.bypasses,
    outside.off_the_tie,
)


def prove_slopes(run: Run, faults: Sequence[WrongGradient | ZeroGradient]) -> list[Repaired]:
    """Those of a step's faults for which an edit is proven, each with its proof."""
    subject = run.replay.subject
    if not subject.is_loss or subject.cotangents is not None or subject.manual_axes:
        return []
    run = run if run.replay.gradient else Run(Replay(subject, gradient=True))
    graph, own, installed = Graph(subject.traced.jaxpr, SEALED), SourceFiles(), SourceFiles(in_packages=True)
    repaired: list[Repaired] = []
    for found in [] if run.bad else faults[:MAX_FAULTS]:
        fault = SlopeFault(found, subject, graph, own)
        judge = Judge(run, fault)
        proof = _first_proven(run, fault, judge)
        if proof and any(_interfere(Repaired(found, proof), earlier) for earlier in repaired):
            continue
        upstream = _first_proven(run, dataclasses.replace(fault, sources=installed), judge)
        if joined := with_upstream(proof, upstream):
            repaired.append(Repaired(found, cast(SlopeProof, joined)))

    # A patch that leaves a wrong gradient behind could be taken for the cure. Its edits are then only shown.
    mended = {leaf for each in repaired if each.proof.edits for leaf in each.changed_leaves}
    if any(isinstance(found, WrongGradient) and not mended.issuperset(found.leaves) for found in faults):
        return [Repaired(each.found, dataclasses.replace(each.proof, edits=())) for each in repaired]
    return repaired


def stop_changes_the_loss(run: Run, found: WrongGradient) -> bool:
    """Whether the `stop_gradient` that is blamed also changes the inner derivative. It is then no mere shortcut."""
    subject = run.replay.subject
    for sources in (SourceFiles(), SourceFiles(in_packages=True)):
        fault = SlopeFault(found, subject, Graph(subject.traced.jaxpr, SEALED), sources)
        for repair in cuts.without_stop_gradient(fault):
            after = isinstance(repair, Repair) and _run_with(Trials(run, sources), repair.edits, repair.change)
            if after and not math.isclose(after.loss or 0, run.loss or 0, rel_tol=tolerance_of(run) / 10):
                return not after.bad
    return False


def _interfere(first: Repaired, second: Repaired) -> bool:
    """Whether two patches, each proven by itself, may be wrong together, as two that flip the same sign would be."""
    proofs = first.proof, second.proof
    if collide([edit for proof in proofs for edit in proof.edits]):
        return True
    if proofs[0].edits == proofs[1].edits or all(each.change.name is SlopeChange.STRAIGHT_THROUGH for each in proofs):
        return False
    return not first.changed_leaves.isdisjoint(second.changed_leaves)


def _first_proven(run: Run, fault: SlopeFault, judge: Judge) -> SlopeProof | None:
    for kind in KINDS:
        trials = Trials(run, fault.sources)
        for proposed in itertools.islice(kind(fault), FEW_REPAIRS if is_costly(run.replay) else None):
            repair = _solved(proposed, trials, judge) if isinstance(proposed, UnknownFactor) else proposed
            after = repair and _run_with(trials, repair.tried_as or repair.edits, repair.change)
            if repair and after and (proof := _proof(run, fault, judge, repair, after)):
                return proof
    return None


def _proof(run: Run, fault: SlopeFault, judge: Judge, repair: Repair, after: Run) -> SlopeProof | None:
    judgement = judge(repair, after)
    if not (judgement and judgement.result.is_proven and _is_right_by_itself(fault, repair)):
        return None
    changed = [fault.subject.leaves[i] for i in changed_leaves(run, after)]
    proof = SlopeProof(
        change=CodeChange(ChangeKind.FORM, repair.change, repair.target),
        judgement=judgement,
        is_finite=True,
        with_gradient=True,
        same_loss=math.isclose(after.loss or 0, run.loss or 0, rel_tol=SAME),
        loss=after.loss,
        is_differentiated=True,
        only_in_jaxpr=False,
        other_leaves=[name for name in changed if name not in fault.found.leaves],
        is_whole=(judgement.error or 0) <= tolerance_of(run),
    )
    return cast(SlopeProof, fault.sources.with_edits(proof, repair.edits))


def _is_right_by_itself(fault: SlopeFault, repair: Repair) -> bool:
    """Test a corrected rule apart from its caller, in which two mistakes may cancel: `f(x, x)` hides a swap."""
    if not isinstance(fault.culprit, WrongRule) or repair.change in (SlopeChange.NO_RULE, SlopeChange.BYPASS):
        return True
    with EditedCode(fault.sources, repair.edits) as edited:
        subject = fault.subject.traced_again(edited.adopt)
        graph = Graph(subject.traced.jaxpr, SEALED)
        tests = RuleTests(subject.traced, graph, graph.downstream((graph.inputs[i] for i in subject.wrt), graph.smooth))
        return not any(tests.blame(node.site, 1) for node in dataclasses.replace(fault, graph=graph).nodes[:1])


def _run_with(trials: Trials, edits: Sequence[Edit], change: SlopeChange) -> Run | None:
    return trials.edited(Candidate(CodeChange(ChangeKind.FORM, change), edits))


def _solved(unknown: UnknownFactor, trials: Trials, judge: Judge) -> Repair | None:
    """The repair with the number that gives the true slopes, if that is one which somebody would write."""
    probe = _run_with(trials, unknown.repair(unknown.present + PROBE).edits, SlopeChange.FACTOR)
    share = judge.share_needed(probe) if probe and not probe.bad else None
    if share is None:
        return None
    number = unknown.present + share * PROBE
    simple = Fraction(number).limit_denominator(MAX_DENOMINATOR)
    is_simple = simple != 0 and math.isclose(simple, number, rel_tol=CLOSE)
    return unknown.repair(simple) if is_simple and unknown.is_allowed(simple) else None
