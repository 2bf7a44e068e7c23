"""Messages for derivatives that disagree with finite differences."""

import functools

from ..enums import Kind, Phase, Severity
from ..evidence.wrong import (
    Cut,
    CutDerivative,
    Decision,
    DroppedIndex,
    JumpingValue,
    Mistake,
    NotConfirmed,
    Slopes,
    Tie,
    Unconverged,
    UnequalShards,
    WrongAdjoint,
    WrongGradient,
    WrongOperation,
    WrongPrimitive,
    WrongRule,
    WrongSolve,
    WrongValue,
)
from ..finding import Finding, Frame
from ..installed import is_in_jax
from ..phrases import at, listed, named, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .place import as_subject, at_place
from .roots import OTHER_ADJOINT

# For each mistake: its name under the key "pattern", and a sentence on it.
_MISTAKES = {
    Mistake.SWAPPED: ("swapped", "The derivatives for {swapped} are swapped."),
    Mistake.MISSING: ("missing", "The rule gives 0 for it."),
    Mistake.SIGN: ("sign", "The sign is flipped."),
    Mistake.FACTOR: ("factor", "It is {factor:.5g} times the true value{throughout}."),
    Mistake.TRANSPOSED_RESULT: ("transpose", "It is the transpose of the true value."),
    Mistake.JACOBIAN_NOT_TRANSPOSED: (
        "transpose",
        "The rule applies the Jacobian where it should apply the Jacobian's transpose.",
    ),
    Mistake.CONJUGATED_RESULT: (
        "conjugate",
        "It is the complex conjugate of the true value, so a conj is missing or is applied once too often.",
    ),
    Mistake.CONJUGATED_COTANGENT: (
        "conjugate",
        "It would be right for the complex conjugate of its cotangent, so a conj is missing or is applied once too "
        "often.",
    ),
    Mistake.CONJUGATED_JACOBIAN: (
        "conjugate",
        "The rule applies the complex conjugate of the Jacobian. JAX's backward pass uses the plain transpose, and "
        "not the conjugate transpose that PyTorch uses.",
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
_LONE_KINK = (
    "is at its kink here, or very close to it. The function is smooth there, but the slope that JAX takes for this "
    "operation is not the one that it has beside the point."
)
_FLOOR = (
    "holds its operand at the bound here, so no derivative passes through it. That keeps the value finite, but the "
    "function around it is smooth, and its derivative there is lost."
)
_SERIES_FIX = (
    "Near this point, use the formula's series in place of the guard, up to the order that is differentiated. For a "
    "function of a distance r, write it in r**2: jnp.where(r2 < tiny, f0 + f2 * r2, f(jnp.sqrt(safe_r2)))."
)
_KEEP_AWAY = "That line is the library's. Start from values that are a little off this point, and tell its authors."
_LIBRARYS_RULE = (
    "The rule is the library's. Use a release that has it right, or compute this call with JAX's own operations, and "
    "tell the library's authors."
)
_ONLY_REVERSE = " Forward mode is right, so the mistake is in its transpose."
# For each way to lose a derivative: its name under the key "pattern", what happens, and the fix.
_CUTS = {
    Cut.STOP_GRADIENT: (
        "stop_gradient",
        "hides a value that changes with the parameters, so the gradient lacks that part of the slope.",
        "Remove the stop_gradient. If the code before it can't be differentiated, give that code a jax.custom_jvp.",
    ),
    Cut.SPARSE: (
        "sparse",
        "stores only the entries that aren't 0. An entry that is exactly 0 is left out, and gets no gradient, though "
        "the loss changes with it.",
        "Fix the sparsity pattern once, and build the matrix from its values: BCOO((dense[rows, cols], indices), "
        "shape=dense.shape). Or keep the matrix dense.",
    ),
    Cut.DISCRETE: (
        "discrete",
        "gives integers or booleans that change with the smallest step from this point. They have no derivative, so "
        "the gradient takes them as constant.",
        "Compute this in floating point, or give the function around it a jax.custom_jvp with its true slope.",
    ),
}
_NARROW_GUARD = (
    "is inside a narrow threshold here. The gradient is that of the guard's branch, whose slope is not that of the "
    "formula that it replaces, which any real step reaches."
)


@to_finding.register
def wrong_gradient(found: WrongGradient) -> Finding:
    if found.culprit:
        finding = at_place(found.culprit.place, _culprit(found.culprit))
        if count := found.culprit.inner_derivatives:
            order = "second" if count == 1 else "second or higher"
            finding.cause += (
                f" The loss itself differentiates this line, so what comes out wrong is a {order} derivative."
            )
        if isinstance(found.culprit, WrongRule | WrongValue) and found.culprit.definitions:
            forward = found.culprit.forward if isinstance(found.culprit, WrongValue) else None
            inside = [
                *sorted(found.culprit.definitions, key=lambda frame: frame != forward),
                *found.culprit.place.library_frames,
            ]
            finding.details["library_frames"] = [frame.to_dict() for frame in inside]
    elif found.changes_value:
        finding = Finding(Kind.WRONG, "Not located: a custom rule gives the loss another value under jax.grad.")
    else:
        finding = _not_located(found.has_rules)
    finding.title = f"Wrong gradient for {listed(found.leaves)}"
    finding.phase, finding.leaves = Phase.BACKWARD, list(found.leaves)

    if found.worst:
        name, slopes = found.worst
        if not isinstance(found.culprit, WrongRule | WrongValue):
            finding.cause += f" For {name}, JAX gives {_slopes(slopes)}."
        finding.details["analytic"] = number(slopes.analytic)
        finding.details["numeric"] = number(slopes.numeric)
        finding.details["error"] = number(slopes.error)
    return finding


def _slopes(slopes: Slopes) -> str:
    entry = at(slopes.element)
    if slopes.is_complex and slopes.element:
        entry = f" along the {'imaginary' if slopes.element[0] else 'real'} part{at(slopes.element[1:])}"
    return f"{show(slopes.analytic)}{entry} where finite differences give {show(slopes.numeric)}"


def _rule_of(function: str, rule: Frame | None) -> str:
    if rule is None:
        return f"The derivative rule of {function}"
    defined = "defined" if rule.function == function else rule.function
    return f"The derivative rule of {function} ({defined} at {rule.place})"


@functools.singledispatch
def _culprit(culprit: WrongOperation) -> Finding:
    """The cause, the fix and the details for each class of culprit."""
    raise TypeError(f"There is no message for a {type(culprit).__name__}.")


@_culprit.register
def _wrong_rule(wrong: WrongRule) -> Finding:
    cause = (
        f"{_rule_of(wrong.function, wrong.rule)} is wrong for {listed(wrong.arguments)}. Tested alone with a random "
        f"cotangent, it gives {wrong.arguments[0]} the slope {_slopes(wrong.slopes)}."
    )
    if wrong.is_at_zero:
        cause += f" There, {wrong.arguments[0]} is exactly 0."
    pattern = None
    if wrong.pattern:
        pattern, sentence = _MISTAKES[wrong.pattern.mistake]
        factor, swapped = wrong.pattern.factor, wrong.pattern.swapped
        throughout = " throughout" if wrong.slopes.element else ""
        cause += " " + sentence.format(factor=factor, swapped=listed(swapped), throughout=throughout)
    fix = f"Correct the rule at {wrong.rule.place}, and test it with gradguard.testing.assert_grads."
    if wrong.is_installed:
        fix = _LIBRARYS_RULE
    details = {"rule": wrong.rule.to_dict(), "arguments": list(wrong.arguments), "pattern": pattern}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _wrong_value(wrong: WrongValue) -> Finding:
    digits = next((n for n in range(4, 10) if show(wrong.by_rule, n) != show(wrong.plain, n)), 9)
    cause = (
        f"{_rule_of(wrong.function, wrong.forward or wrong.rule)} returns the value "
        f"{show(wrong.by_rule, digits)} where {wrong.function} itself gives {show(wrong.plain, digits)}. Under "
        "differentiation, all that follows is computed from the rule's value."
    )
    fix = f"Make the rule return what {wrong.function} returns, best by calling it."
    if wrong.is_installed:
        fix = _LIBRARYS_RULE
    details = {"rule": wrong.rule.to_dict(), "arguments": [], "pattern": "value"}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _wrong_solve(wrong: WrongSolve) -> Finding:
    subject = starting_with(wrong.place.operation)
    cause = f"{subject} has a wrong derivative: with the true change of its result put in, the loss's slope is right."
    fix = (
        "Check that its tangent or transposed solve inverts the right matrix, and test the function that it solves "
        "with gradguard.verify_jacobian."
    )
    if wrong.only_reverse:
        cause += _ONLY_REVERSE
        fix = "Give the solve a transpose_solve that inverts the transposed matrix. Declare it symmetric only if it is."
    if wrong.place.library_frames:
        fix = "Check that the matrix is what the solver assumes, such as symmetric, or use another solver."
    details = {"arguments": [], "pattern": "transpose" if wrong.only_reverse else None}
    return Finding(Kind.WRONG, cause, fix, details=details)


@_culprit.register
def _wrong_primitive(wrong: WrongPrimitive) -> Finding:
    cause = (
        f"{_rule_of(wrong.name, wrong.rule)} doesn't give its slope at these operands: with the true change of its "
        "result put in, the loss's slope is right."
    )
    fix = "Compute this with other operations, or put it in a jax.custom_jvp that has the true slope."
    finding = Finding(Kind.WRONG, cause, fix, details={"arguments": [], "pattern": None})
    if wrong.place.library_frames:
        finding.fix = "That line is the library's. Put your call in a jax.custom_jvp that has the true slope."
    if wrong.rule:
        finding.fix = _LIBRARYS_RULE if wrong.is_installed else f"Correct the rule at {wrong.rule.place}."
        finding.details["rule"] = wrong.rule.to_dict()
    if wrong.only_reverse:
        finding.cause += _ONLY_REVERSE
        finding.details["pattern"] = "transpose"
    return finding


@_culprit.register
def _backward_solve(solve: WrongAdjoint) -> Finding:
    cause = (
        f"{starting_with(solve.place.operation)} gets its gradient by solving the equation again backwards in time, "
        "and that doesn't give the slope of the forward solve. The backward solve may be too coarse, or unstable: "
        "whatever decays in the forward solve grows in it."
    )
    return Finding(Kind.WRONG, cause, OTHER_ADJOINT, details={"pattern": "adjoint"})


@_culprit.register
def _cut_derivative(found: CutDerivative) -> Finding:
    pattern, what, fix = _CUTS[found.cut]
    subject = as_subject(found.place)
    is_librarys = any(not is_in_jax(frame.file) for frame in found.place.library_frames)
    if found.cut == Cut.SPARSE and not is_librarys:
        subject = starting_with(found.place.operation)
    if found.cut == Cut.STOP_GRADIENT and not subject.endswith("stop_gradient"):
        subject = f"A stop_gradient inside {named(found.place.operation)}"
    cause = f"{subject} {what}"
    if found.is_certain:
        cause += " With that part put in, the slope is right."
    else:
        cause += " Other values that have no derivative join it before they reach the loss, and may be the cause too."
    if is_librarys:
        fix = (
            "That line is the library's. Unless it documents this gradient as approximate, tell its authors, and "
            "meanwhile compute that function with code of your own."
        )
    return Finding(Kind.WRONG, cause, fix, details={"pattern": pattern})


@_culprit.register
def _jumping_value(found: JumpingValue) -> Finding:
    cause = (
        f"{as_subject(found.place)} has a result that jumps at this point, though the loss is smooth. It has no "
        "derivative here, which is the likely cause: it is the first operation that jumps."
    )
    fix = "Start from values that are a little off this point, or use a formula that doesn't need this result."
    return Finding(Kind.WRONG, cause, fix, details={"pattern": "jump"})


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
    if tie.is_floor:
        pattern, what = "floor", _FLOOR
    elif tie.is_narrow:
        what = _NARROW_GUARD
    elif tie.partner:
        line = (tie.partner.library_frames or tie.partner.frames)[:1]
        name = "" if tie.partner.library_frames else f" of {named(tie.partner.operation)}"
        what = what.format(partner=f"the kink{name} at {line[0].place}" if line else "another kink")
    elif tie.decision == Decision.KINK:
        what = _LONE_KINK
    if tie.is_floor or (tie.inner_derivatives and pattern == "guard"):
        fix = _SERIES_FIX
    if tie.place.library_frames:
        fix = _KEEP_AWAY
    if way := tie.workaround:
        fix += (
            f" Replayed with {way.step:.0e} added to {way.leaf}{at(way.element)}: the gradient there is "
            f"{show(way.slope)}, which is right."
        )
    return Finding(Kind.WRONG, f"{as_subject(tie.place)} {what}", fix, details={"pattern": pattern})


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
    cause = "Not located: no single operation was found to explain it"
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
