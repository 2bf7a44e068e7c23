"""An edit that cures an inaccurate gradient, proven by running it as the user would.

    jnp.log1p(-chance)                        a stable form of the formula
    positions.astype(jnp.float32)             a cast that keeps the digits
    gg.in_float64(lambda: a**2 - b**2)()      64 bits, for the statement and then for the functions around it

An edit is right if the gradient of the edited program, in the user's own dtypes, is that of the old one in 64 bits.
"""

import ast
import os
from collections.abc import Iterator, Sequence

import numpy as np

from ..._program.sites import Site
from ..._replay.run import Run
from ..._replay.switched import fingerprints
from ..._report.edits import collide, excerpt
from ..._report.evidence.proof import Basis, Change, Judgement, Means, Proof, Result
from ..._source.file import Sources
from ..._source.writing import Writer
from ..fixes import rewrites
from ..fixes.rewrites import Candidate, Expression
from ..fixes.trials import Trials
from .errors import Errors
from .mechanism import Explanation

GOOD_ENOUGH = 0.5  # with less than this share of the error that is allowed, no other edit is tried
_LOSS_SLACK = 0.01  # an edit may leave the loss this much further from its true value


def proven_remedy(run: Run, errors: Errors, lines: Sequence[Sequence[Site]], found: Explanation) -> Proof | None:
    """For the guilty `lines`, of which the first has been explained."""
    sources = Sources()
    trials, cures = Trials(run, sources), []
    for candidate in _candidates(sources, lines, found):
        after = trials.edited(candidate)
        if after is None or after.bad or not _is_loss_no_worse(run, after, errors.exact.loss):
            continue
        left = errors.of(fingerprints(after.stored_gradients))
        if errors.are_healthy(left):
            cures.append((errors.worst(left), candidate, after.loss))
        if errors.are_healthy(left / GOOD_ENOUGH):
            break
        del after  # the next trial needs its memory
    if not cures:
        return None
    error, candidate, loss = min(cures, key=lambda cure: cure[0])
    file = sources.file(candidate.edits[0].file)
    return Proof(
        change=candidate.change,
        judgement=Judgement(Result.RIGHT, error, Basis.SAME_POINT),
        is_finite=True,
        with_gradient=True,
        same_loss=bool(np.isclose(loss, run.loss or 0, rtol=1e-3, atol=0)),
        loss=loss,
        is_differentiated=True,
        is_stand_in=False,
        edits=[edit for edit in candidate.edits if os.path.isfile(edit.file)],
        diff=excerpt(file.lines, candidate.edits) if file else [],
    )


def _is_loss_no_worse(before: Run, after: Run, exact: float) -> bool:
    if before.loss is None or after.loss is None:
        return False
    return abs(after.loss - exact) <= abs(before.loss - exact) + _LOSS_SLACK * abs(exact)


def _candidates(sources: Sources, lines: Sequence[Sequence[Site]], found: Explanation) -> Iterator[Candidate]:
    guilty = [site for site in (found.cancels, found.rounds) if site]
    stacks = [calls for site in guilty if (calls := sources.calls_of(site))]
    yield from rewrites.stable_forms([calls[0] for calls in stacks])
    yield from _wider_casts(sources, [site for line in lines for site in line])
    yield from rewrites.casts(sources, guilty)
    for (file, node), *_ in stacks[:1]:
        whole = getattr(file.statement_of(node), "value", None)
        if isinstance(whole, ast.expr) and file.definitions_around(whole) == file.definitions_around(node):
            yield rewrites.wrapped_expression(file, whole, "gg.in_float64")
    for calls in stacks[:1]:
        yield from rewrites.wrapped_functions(_with_enclosing_functions(calls), "gg.in_float64")


def _wider_casts(sources: Sources, sites: Sequence[Site]) -> Iterator[Candidate]:
    """Every `x.astype(narrow)` on the guilty lines, as `x.astype(jnp.float32)`."""
    casts = [site for site in sites if site.name == "convert_element_type" and rewrites.has_16_bits(site)]
    written = dict.fromkeys(call for site in casts if not site.transposed for call in sources.calls_of(site)[:1])
    edits = []
    for file, node in written:
        match node:
            case ast.Call(func=ast.Attribute(attr="astype"), args=[dtype]):
                writer = Writer(file)
                writer.rewrite(dtype, "jnp.float32", {})
                edits += [edit for edit in writer.edits if edit not in edits]
    if edits and not collide(edits) and len({edit.file for edit in edits}) == 1:
        yield Candidate(Change(Means.CAST, "float32", "it"), edits, is_identity=True)


def _with_enclosing_functions(calls: Sequence[Expression]) -> list[Expression]:
    """A loop's total is rounded as it leaves the body. So the function that defines the body is worth a try too."""
    file, node = calls[0]
    return [calls[0], *((file, inner) for inner in file.definitions_around(node)[:1]), *calls[1:]]
