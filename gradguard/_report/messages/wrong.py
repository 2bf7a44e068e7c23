"""Messages for derivatives that disagree with finite differences."""

from ..evidence import Mistake, NotConfirmed, Slopes, WrongGradient, WrongRule, WrongSolve
from ..kinds import Kind, Phase, Severity
from ..model import Finding, number, show
from ..phrases import at, listed, starting_with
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


def wrong_gradient(found: WrongGradient) -> Finding:
    if isinstance(found.culprit, WrongRule):
        finding = _wrong_rule(found.culprit)
    elif isinstance(found.culprit, WrongSolve):
        finding = _wrong_solve(found.culprit)
    else:
        finding = Finding(Kind.WRONG, "Not located: each custom rule is right at the inputs that were tried.")
    finding.title = f"Wrong gradient for {listed(found.leaves)}"
    finding.phase, finding.leaves = Phase.BACKWARD, list(found.leaves)

    if found.worst:
        name, slopes = found.worst
        if found.culprit is None:
            finding.cause += f" For {name}, JAX gives {_slopes(slopes)}."
        finding.details["analytic"] = number(slopes.analytic)
        finding.details["numeric"] = number(slopes.numeric)
        finding.details["error"] = number(slopes.error)
    return finding


def _slopes(slopes: Slopes) -> str:
    return f"{show(slopes.analytic)}{at(slopes.element)} where finite differences give {show(slopes.numeric)}"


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
    details = {"rule": wrong.rule.to_dict(), "arguments": list(wrong.arguments), "pattern": pattern}
    return at_place(wrong.place, Finding(Kind.WRONG, cause, fix, details=details))


def _wrong_solve(wrong: WrongSolve) -> Finding:
    subject = starting_with(wrong.place.operation)
    cause = f"{subject} has a wrong derivative: that of its operands is right, and that of its result is not."
    fix = "Check that the solve converges, and that its tangent or transposed solve inverts the right matrix."
    finding = Finding(Kind.WRONG, cause, fix, details={"arguments": [], "pattern": None})
    if wrong.rule:
        finding.fix = f"Correct the rule at {wrong.rule.place}."
        finding.details["rule"] = wrong.rule.to_dict()
    return at_place(wrong.place, finding)


def not_confirmed(found: NotConfirmed) -> Finding:
    return Finding(
        Kind.UNVERIFIED,
        f"{found.reason[0].upper()}{found.reason[1:]}.",
        severity=Severity.WARNING,
        title=f"The gradient of {listed(found.leaves)} is not confirmed: {found.verdict}",
        leaves=list(found.leaves),
        details={"verdict": found.verdict},
    )
