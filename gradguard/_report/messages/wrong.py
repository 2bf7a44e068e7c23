"""Messages for derivatives that disagree with finite differences."""

import functools

from ..enums import Kind, Phase, Severity
from ..evidence.wrong import (
    Decision,
    DroppedIndex,
    Mistake,
    NotConfirmed,
    Slopes,
    Tie,
    Unconverged,
    UnequalShards,
    WrongGradient,
    WrongOperation,
    WrongRule,
    WrongSolve,
    WrongValue,
)
from ..finding import Finding
from ..phrases import at, listed, named, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import at_place

# For each mistake: its name under the key "pattern", and a sentence on it.
_MISTAKES = {
    Mistake.SWAPPED: ("swapped", "The derivatives for {swapped} are swapped."),
    Mistake.MISSING: ("missing", "The rule gives 0 for it."),
    Mistake.SIGN: ("sign", "The sign is flipped."),
    Mistake.FACTOR: ("factor", "It is {factor:.5g} times the true value throughout."),
    Mistake.TRANSPOSED_RESULT: ("transpose", "It is the transpose of the true value."),
    Mistake.JACOBIAN_NOT_TRANSPOSED: (
        "transpose",
        "The rule applies the Jacobian where it should apply the Jacobian's transpose.",
    ),
}

_GUARD_FIX = (
    "Give the branch that is taken here the right slope as well as the right value: use the first terms of the "
    "formula's series, such as x * (1 - x**2 / 6) for sin(x), in place of a constant."
)
# For each kind of tie: its name under the key "pattern", what happens, and the fix.
_TIES = {
    Decision.BRANCH: (
        "guard",
        "is exactly at the point where it changes branch. The gradient is that of the branch taken here, whose slope "
        "is not that of the function around it.",
        _GUARD_FIX,
    ),
    Decision.MASK: (
        "guard",
        "applies a mask exactly at the point where it turns. The gradient takes the mask as constant, though it has "
        "another value nearby.",
        "Use jnp.where in place of the mask, with a branch for this point that has the right slope.",
    ),
    Decision.INDEX: (
        "tie",
        "uses an index that is decided by a tie. The gradient takes the index as constant, though it is another one "
        "nearby.",
        "Decide the tie once and use that index throughout, or start from values that aren't tied.",
    ),
    Decision.STEP: (
        "tie",
        "is exactly at its step. The function is smooth there, but the gradient takes this value as constant, though "
        "it is another one nearby.",
        "Choose one side for the tie, and use it throughout: with s = jnp.where(x >= 0, 1, -1), write s for "
        "jnp.sign(x) and s * x for jnp.abs(x).",
    ),
    Decision.KINK: (
        "kink",
        "is exactly at its kink. The function is smooth there, since {partner} cancels this one. But JAX picks a "
        "slope for each kink by itself, and those don't cancel.",
        "Use a form without kinks, such as jax.nn.softplus(x) for max(x, 0) + log1p(exp(-|x|)). Or write each of the "
        "kinks as a jnp.where on one shared condition, such as x >= 0, so that all take the same side.",
    ),
}
_KEEP_AWAY = "That line is the library's, so keep its arguments a little away from this point."
_NARROW_GUARD = (
    "is inside a narrow threshold here. The gradient is that of the guard's branch, whose slope is not that of the "
    "formula that it replaces, which any real step reaches."
)


@to_finding.register
def wrong_gradient(found: WrongGradient) -> Finding:
    if found.culprit:
        finding = at_place(found.culprit.place, _culprit(found.culprit))
    elif found.changes_value:
        finding = Finding(Kind.WRONG, "Not located: a custom rule gives the loss another value under jax.grad.")
    else:
        finding = _not_located(found.has_rules)
    finding.title = f"Wrong gradient for {listed(found.leaves)}"
    finding.phase, finding.leaves = Phase.BACKWARD, list(found.leaves)

    if found.worst:
        name, slopes = found.worst
        if not isinstance(found.culprit, WrongRule | WrongValue | WrongSolve):
            finding.cause += f" For {name}, JAX gives {_slopes(slopes)}."
        finding.details["analytic"] = number(slopes.analytic)
        finding.details["numeric"] = number(slopes.numeric)
        finding.details["error"] = number(slopes.error)
    return finding


def _slopes(slopes: Slopes) -> str:
    return f"{show(slopes.analytic)}{at(slopes.element)} where finite differences give {show(slopes.numeric)}"


@functools.singledispatch
def _culprit(culprit: WrongOperation) -> Finding:
    """The cause, the fix and the details for each class of culprit."""
    raise TypeError(f"There is no message for a {type(culprit).__name__}.")


@_culprit.register
def _wrong_rule(wrong: WrongRule) -> Finding:
    cause = (
        f"The derivative rule of {wrong.function} ({wrong.rule.function} at {wrong.rule.place}) "
        f"is wrong for {listed(wrong.arguments)}: it gives {_slopes(wrong.slopes)}."
    )
    pattern = None
    if wrong.pattern:
        pattern, sentence = _MISTAKES[wrong.pattern.mistake]
        cause += " " + sentence.format(factor=wrong.pattern.factor, swapped=listed(wrong.pattern.swapped))
    fix = f"Correct the rule at {wrong.rule.place}, and test it with gradguard.testing.assert_grads."
    if wrong.is_installed:
        fix = "The rule is the library's. Put the call in a jax.custom_jvp of your own, and tell the library's authors."
    details = {"rule": wrong.rule.to_dict(), "arguments": list(wrong.arguments), "pattern": pattern}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _wrong_value(wrong: WrongValue) -> Finding:
    digits = next((n for n in range(4, 10) if show(wrong.by_rule, n) != show(wrong.plain, n)), 9)
    cause = (
        f"The derivative rule of {wrong.function} ({wrong.rule.function} at {wrong.rule.place}) returns the value "
        f"{show(wrong.by_rule, digits)} where {wrong.function} itself gives {show(wrong.plain, digits)}. Under "
        "differentiation, all that follows is computed from the rule's value."
    )
    fix = (
        f"Make the rule return what {wrong.function} returns, best by calling it. In a custom_vjp that is the fwd rule."
    )
    details = {"rule": wrong.rule.to_dict(), "arguments": [], "pattern": "value"}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _wrong_solve(wrong: WrongSolve) -> Finding:
    subject = starting_with(wrong.place.operation)
    cause = f"{subject} has a wrong derivative: that of its operands is right, and that of its result is not."
    fix = "Check that the solve converges, and that its tangent or transposed solve inverts the right matrix."
    finding = Finding(Kind.WRONG, cause, fix, details={"arguments": [], "pattern": None})
    if wrong.rule:
        finding.fix = f"Correct the rule at {wrong.rule.place}."
        finding.details["rule"] = wrong.rule.to_dict()
    return finding


@_culprit.register
def _unconverged(solve: Unconverged) -> Finding:
    cause = (
        f"{starting_with(solve.place.operation)} has not converged: it stopped with a residual of "
        f"{show(solve.residual, digits=2)}. Its derivative is implicit, and holds only where the residual is 0."
    )
    fix = "Give the solver more steps, a tighter tolerance or a better first guess, and check its status."
    details = {"pattern": "unconverged", "residual": number(solve.residual)}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _unequal_shards(shards: UnequalShards) -> Finding:
    cause = (
        f"The out_specs of this shard_map say that a result is the same on all shards, but it is {show(shards.first)} "
        f"on the first and {show(shards.other)} on another. The value is the first shard's, and the gradient is the "
        "mean of all of theirs."
    )
    fix = "Reduce the result with lax.pmean or lax.psum, or name the axis in out_specs. check_vma=True tests this."
    return Finding(Kind.WRONG, cause, fix, details={"pattern": "shards"})


@_culprit.register
def _tie(tie: Tie) -> Finding:
    pattern, what, fix = _TIES[tie.decision]
    partner = "another kink"
    if tie.partner and tie.partner.frames:
        partner = f"the kink of {named(tie.partner.operation)} at {tie.partner.frames[0].place}"
    what = _NARROW_GUARD if tie.is_narrow else what.format(partner=partner)
    subject = starting_with(tie.place.operation)
    if tie.place.library_frames:
        subject, fix = f"A step inside {named(tie.place.operation)}", _KEEP_AWAY
    if way := tie.workaround:
        fix += (
            f" Replayed with {way.step:.0e} added to {way.leaf}{at(way.element)}: the gradient there is "
            f"{show(way.slope)}, which is right."
        )
    cause = f"{subject} {what}"
    return Finding(Kind.WRONG, cause, fix, details={"pattern": pattern})


@_culprit.register
def _dropped_index(read: DroppedIndex) -> Finding:
    index = "An index before the start" if read.index is None else f"The index {read.index}"
    cause = (
        f"{index} is out of bounds for an axis of size {read.size}. The forward pass reads the nearest entry instead, "
        "and the backward pass drops that entry's share of the gradient."
    )
    fix = 'Correct the index. If the nearest entry is meant, say so: x.at[i].get(mode="clip"), or jnp.clip the index.'
    if read.place.library_frames:
        fix = "Check the indices that this call gets, and the sizes of the arrays that they go with."
    return Finding(Kind.WRONG, cause, fix, details={"pattern": "index"})


def _not_located(has_rules: bool) -> Finding:
    cause = "Not located: no guard, kink or index was found to explain it"
    if has_rules:
        cause += ", and each custom rule is right at the inputs that were tried"
    return Finding(Kind.WRONG, cause + ".")


@to_finding.register
def not_confirmed(found: NotConfirmed) -> Finding:
    finding = Finding(
        Kind.UNVERIFIED,
        f"{found.reason[0].upper()}{found.reason[1:]}.",
        severity=Severity.ERROR if found.did_not_run else Severity.WARNING,
        title=f"The gradient of {listed(found.leaves)} is not confirmed: {found.verdict}",
        leaves=list(found.leaves),
        details={"verdict": found.verdict},
    )
    return at_place(found.place, finding)
