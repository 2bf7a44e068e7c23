"""Trying a culprit's remedy, and then `stabilize`.

A remedy can uncover a second fault, which the first was hiding. In `jnp.sqrt(x[1]) + jnp.arccos(x[0])` both slopes
may be infinite. The first remedy is then offered as curing its own fault, and the second fault gets a finding and a
proof of its own, with both remedies in place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._ops import Overflow, Remedy, is_built_in
from ..._program.graph import is_inexact
from ..._replay.replay import expression_of
from ..._replay.run import Run
from ..._report import Frame
from ..._report.evidence import Made, NonFinite, Standing
from ..._report.evidence.proof import Proof
from ..._report.kinds import Phase
from ..nonfinite.culprit import Culprit, locate
from ..nonfinite.reproduce import NotReproduced
from .patches import Patches, changed_run, stabilized_run

MAX_FAULTS = 3  # each costs a replay, and the user will run again after fixing these
# Two losses count as the same within this. It covers the shift by which safe_eigh and safe_svd separate tied values.
SAME_LOSS = 1e-3

Update = Callable[[NonFinite], None]  # puts newer evidence in the place of a fault's earlier one


def prove(run: Run, culprit: Culprit, update: Update, add: Callable[[NonFinite], Update]) -> None:
    """`update` a culprit's evidence with a proven fix, and `add` any faults that were hiding behind it."""
    patches, fixed = Patches(run.replay.subject), []
    while True:
        proof, second, after = None, None, None
        explanation, expression = culprit.explanation, culprit.expression
        if explanation and explanation.remedy and expression:
            in_slope = isinstance(culprit.evidence.origin, Made) and culprit.evidence.origin.in_slope
            may_flatten = is_built_in(explanation.remedy) or _has_finite_slope(explanation.remedy, culprit)
            patches = patches.with_remedy(expression, explanation.remedy, in_slope, may_flatten)
            fixed.append(expression)
            after = changed_run(run, patches.replay_like(run))
            if after and after.bad and len(fixed) < MAX_FAULTS:
                second = _fault_behind(after, fixed)
            if after and (second or not after.bad):
                proof = _proof(run, after, explanation.remedy.name, inside=explanation.inside)

        if proof is None and culprit.evidence.standing is Standing.FIRST and _spares_the_value(run, culprit):
            stabilized = stabilized_run(run)
            if stabilized and not stabilized.bad:
                proof = _proof(run, stabilized, "gg.stabilize", wraps_loss=True)

        update(culprit.updated(proof=proof, proof_was_tried=True).evidence)
        if second is None or after is None:
            return
        run, culprit = after, second.updated(standing=Standing.BEHIND_ANOTHER)
        update = add(culprit.evidence)


def _has_finite_slope(remedy: Remedy, culprit: Culprit) -> bool:
    """Whether a remedy's slope is seen to be finite at the failing entry. Only an elementwise operation has one."""
    origin, site = culprit.evidence.origin, culprit.site
    if site is None or not isinstance(origin, Made) or origin.operands is None:
        return False
    eqn = site.eqn
    avals: list[Any] = [var.aval for var in eqn.invars]
    operands = [jnp.asarray(value, aval.dtype) for value, aval in zip(origin.operands.values, avals)]

    def replaced(*operands: jax.Array) -> jax.Array:
        result = remedy.replacements[eqn.primitive](*operands, **eqn.params)
        return eqn.primitive.bind(*operands, **eqn.params) if result is NotImplemented else result

    result, pull_back = jax.vjp(replaced, *operands)
    slopes = pull_back(jnp.ones_like(result))
    return all(jnp.isfinite(slope).all() for slope, operand in zip(slopes, operands) if is_inexact(operand))


def _spares_the_value(run: Run, culprit: Culprit) -> bool:
    """Whether only the derivative is spoiled, which is all that `stabilize` can mend."""
    origin = culprit.evidence.origin
    if isinstance(origin, Made) and (origin.phase == Phase.BACKWARD or origin.masked_by):
        return True
    return not run.bad_values


def _fault_behind(after: Run, fixed: list[Frame]) -> Culprit | None:
    """The fault that is left after some fixes, if it is another one and not the same trouble moved along."""
    try:
        second = locate(after)
    except NotReproduced:
        return None
    if second.expression in fixed:
        return None
    if second.site and second.explanation and isinstance(second.explanation.cause, Overflow):
        # A safe primitive may give the largest finite number, which overflows in the next operation that uses it.
        graph = after.replay.graph
        results = [slot for node in graph.nodes if expression_of(node.site) == fixed[-1] for slot in node.outs]
        if any(node.site.path == second.site.path for node in graph.search(results, True)):
            return None
    return second


def _proof(before: Run, after: Run, change: str, inside: str | None = None, wraps_loss: bool = False) -> Proof:
    same_loss = None
    if before.loss is not None and after.loss is not None:
        same_loss = bool(np.isclose(after.loss, before.loss, rtol=SAME_LOSS, atol=1e-12))
    return Proof(
        change=change,
        wraps_loss=wraps_loss,
        inside=inside,
        is_finite=not after.bad,
        with_gradient=after.replay.gradient,
        same_loss=same_loss,
        loss=after.loss,
        is_differentiated=bool(before.replay.subject.wrt),
    )
