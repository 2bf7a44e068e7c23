"""An edit that cures an inaccurate gradient, proven by running it as the user would.

    jnp.log1p(-chance)                        a stable form of the formula
    positions.astype(jnp.float32)             a cast that keeps the digits
    gg.in_float64(lambda: a**2 - b**2)()      64 bits, for the statement and then for the functions around it

An edit is right if the gradient of the edited program, in the user's own dtypes, is that of the old one in 64 bits,
and if it does no harm at other inputs.
"""

import ast
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._jaxpr.sites import Site
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._replay.switched import sketches_of
from ..._report.edits import collide
from ..._report.evidence.proof import (
    ChangeKind,
    CodeChange,
    FixVerdict,
    Judgement,
    Proof,
    Regression,
    TruthBasis,
    with_upstream,
)
from ..fixes import rewrites
from ..fixes.casts import casts, has_16_bits
from ..fixes.reference import Float64Programs
from ..fixes.regressions import TriedPatch, check_for_regressions
from ..fixes.rewrites import Candidate, Expression
from ..fixes.source.file import SourceFiles
from ..fixes.source.writing import EditWriter
from ..fixes.trials import Trials
from .errors import GradientErrors
from .mechanism import DigitLoss

GOOD_ENOUGH = 0.5  # with less than this share of the error that is allowed, no other edit is tried
_LOSS_SLACK = 0.01  # an edit may leave the loss this much further from its true value


class _AccurateEdit(NamedTuple):
    """An edit that makes this gradient accurate. Its `judgement` covers other inputs too."""

    candidate: Candidate
    judgement: Judgement
    loss: float | None
    is_good_enough: bool


class _EditSearch:
    def __init__(self, run: Run, errors: GradientErrors, sources: SourceFiles, guilty: Site) -> None:
        self._run, self._errors, self._guilty = run, errors, guilty
        self._trials, self._wide = Trials(run, sources), Float64Programs()

    def best(self, candidates: Iterable[Candidate]) -> _AccurateEdit | None:
        """The most accurate edit that does no harm. If all do some, the first."""
        best = first_harmful = None
        for candidate in candidates:
            outcome = self._tried(candidate, best)
            if outcome and outcome.judgement.regression is Regression.DTYPE:
                others = (self._tried(each, best) for each in candidate.cast_back)
                outcome = next((other for other in others if other and not other.judgement.regression), outcome)
            if outcome and outcome.judgement.regression:
                first_harmful = first_harmful or outcome
            elif outcome:
                best = outcome
                if best.is_good_enough:
                    break
        return best or first_harmful

    def _tried(self, candidate: Candidate, to_beat: _AccurateEdit | None) -> _AccurateEdit | None:
        run, errors = self._run, self._errors
        after = self._trials.edited(candidate)
        if after is None or after.bad or not _is_loss_no_worse(run, after, errors.exact.loss):
            return None
        left = errors.of(sketches_of(after.stored_gradients))
        if not errors.are_healthy(left) or (to_beat and errors.worst(left) >= (to_beat.judgement.error or 0)):
            return None
        here = Judgement(FixVerdict.RIGHT, errors.worst(left), TruthBasis.SAME_POINT)
        patch = TriedPatch([candidate], self._guilty, expression_of(self._guilty))
        judgement = check_for_regressions(run, after, patch, here, self._wide)
        return _AccurateEdit(candidate, judgement, after.loss, errors.are_healthy(left / GOOD_ENOUGH))


def proven_edit(run: Run, errors: GradientErrors, lines: Sequence[Sequence[Site]], found: DigitLoss) -> Proof | None:
    """The best edit of the guilty `lines`, with its proof. `found` says how the first of them loses its digits."""
    own, upstream = (_best_edit(run, errors, lines, found, SourceFiles(in_packages)) for in_packages in (False, True))
    return with_upstream(own, upstream)


def _best_edit(
    run: Run, errors: GradientErrors, lines: Sequence[Sequence[Site]], found: DigitLoss, sources: SourceFiles
) -> Proof | None:
    outcome = _EditSearch(run, errors, sources, found.cancels or found.rounds).best(_candidates(sources, lines, found))
    if outcome is None:
        return None
    candidate, judgement, loss, _ = outcome
    proof = Proof(
        change=candidate.change,
        judgement=judgement,
        is_finite=True,
        with_gradient=True,
        same_loss=bool(np.isclose(loss, run.loss or 0, rtol=1e-3, atol=0)),
        loss=loss,
        is_differentiated=True,
        only_in_jaxpr=False,
    )
    return sources.with_edits(proof, [] if judgement.regression else candidate.edits)


def _is_loss_no_worse(before: Run, after: Run, exact: float) -> bool:
    if before.loss is None or after.loss is None:
        return False
    return abs(after.loss - exact) <= abs(before.loss - exact) + _LOSS_SLACK * abs(exact)


def _candidates(sources: SourceFiles, lines: Sequence[Sequence[Site]], found: DigitLoss) -> Iterator[Candidate]:
    guilty = [site for site in (found.cancels, found.rounds) if site]
    stacks = [calls for site in guilty if (calls := sources.calls_of(site))]
    yield from rewrites.stable_forms([calls[0] for calls in stacks])
    yield from _wider_casts(sources, [site for line in lines for site in line])
    yield from casts(sources, guilty)
    if sources.in_packages:  # its maintainers would not depend on gradguard
        return
    for (file, node), *_ in stacks[:1]:
        whole = getattr(file.statement_of(node), "value", None)
        if isinstance(whole, ast.expr) and file.definitions_around(whole) == file.definitions_around(node):
            yield rewrites.wrapped_expression(file, whole, "gg.in_float64")
    for calls in stacks[:1]:
        yield from rewrites.wrapped_functions(_with_enclosing_functions(calls), "gg.in_float64")


def _wider_casts(sources: SourceFiles, sites: Sequence[Site]) -> Iterator[Candidate]:
    """Every `x.astype(narrow)` on the guilty lines, as `x.astype(jnp.float32)`."""
    casts = [site for site in sites if site.name == "convert_element_type" and has_16_bits(site)]
    written = dict.fromkeys(call for site in casts if not site.transposed for call in sources.calls_of(site)[:1])
    edits = []
    for file, node in written:
        match node:
            case ast.Call(func=ast.Attribute(attr="astype"), args=[dtype]):
                writer = EditWriter(file)
                is_fixed = isinstance(dtype, ast.Attribute) and isinstance(file.value_of(dtype.value), types.ModuleType)
                # A variable may hold a wider dtype in another call.
                writer.rewrite(dtype, "jnp.float32" if is_fixed else "jnp.promote_types(x, jnp.float32)", {"x": dtype})
                edits += [edit for edit in writer.edits if edit not in edits]
    if edits and not collide(edits) and len({edit.file for edit in edits}) == 1:
        yield Candidate(CodeChange(ChangeKind.CAST, "float32", "it"), edits, is_identity=True)


def _with_enclosing_functions(calls: Sequence[Expression]) -> list[Expression]:
    """A loop's total is rounded as it leaves the body. So the function that defines the body is worth a try too."""
    file, node = calls[0]
    return [calls[0], *((file, inner) for inner in file.definitions_around(node)[:1]), *calls[1:]]
