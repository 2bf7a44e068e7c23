"""The words of a finding's `fix`: advice, and what the trial of a change has shown."""

import functools

from ..evidence.nonfinite import CameFromInput, MadeByOperation, NonFinite
from ..evidence.proof import ChangeKind, CodeChange, FixVerdict, Judgement, Proof, Regression, TruthBasis
from ..finding import Finding
from ..scalars import number, show

_VERDICTS = {
    FixVerdict.RIGHT: "right",
    FixVerdict.KINK: "convention",
    FixVerdict.STEEP: "convention",
    FixVerdict.NO_VALUE: "convention",
    FixVerdict.SURROGATE: "convention",
    FixVerdict.MASKS: "masks",
    FixVerdict.WRONG: "wrong",
    FixVerdict.BREAKS_OTHERS: "wrong",
    FixVerdict.NOT_THE_SLOPE: "unconfirmed",
    FixVerdict.OTHER_LOSS: "unconfirmed",
    FixVerdict.UNCONFIRMED: "unconfirmed",
}
_BASES = {
    TruthBasis.SAME_POINT: "a 64-bit run",
    TruthBasis.LIMIT: "its limit in 64 bits",
    TruthBasis.DIFFERENCES: "finite differences in 64 bits",
}
_REGRESSIONS = {
    Regression.DTYPE: "change the dtype of a result",
    Regression.QUANTISER: "remove a rounding that the program makes on purpose",
    Regression.HEALTHY: "make the result for a healthy input {error} off",
    Regression.NEW_FAULT: "give a NaN or an infinity for an input that is healthy now",
    Regression.DOMAIN: "also give a number for an input outside the domain, and so hide a later fault",
    Regression.OTHER_ARGUMENTS: (
        "be finite but {error} off at the same point, with other values for the other arguments"
    ),
    Regression.BESIDE: "be finite but {error} off just beside this input",
    Regression.OTHER_INPUT: "be finite but {error} off at another input that fails now",
    Regression.CURVATURE: "make the second derivative here finite, but {error} off",
}
SMALLEST_ERROR = 1e-9  # the reference itself is no better


def add_fix(finding: Finding, found: NonFinite) -> None:
    add_proof(finding, found.proof, _advice(found))


def add_proof(finding: Finding, proof: Proof | None, advice: str) -> None:
    """Set a finding's `fix` to some advice and the words for a proof, and store the proof in its details."""
    if upstream := proof and (proof if proof.package else proof.upstream):
        finding.details["upstream"] = {
            "package": upstream.package,
            "text": " ".join(
                [f"An edit to send to the maintainers of {upstream.package}.", *sentences_about(upstream)]
            ),
            "diff": list(upstream.diff),
            "proof": _stored(upstream),
        }
        proof = None if upstream is proof else proof
    sentences = [advice]
    if proof:
        sentences += sentences_about(proof)
        finding.details["proof"] = _stored(proof)
    if proof and proof.diff:
        finding.details["diff"] = list(proof.diff)
    if proof and proof.edits:
        finding.details["edits"] = [edit.to_dict() for edit in proof.edits]
    finding.fix = " ".join(filter(None, sentences))


def _stored(proof: Proof) -> dict[str, object]:
    judgement = proof.judgement or Judgement(FixVerdict.UNCONFIRMED)
    stored: dict[str, object] = {
        "change": proof.change.name,
        "same_loss": proof.same_loss,
        "finite": proof.is_finite,
        "verdict": "masks" if judgement.regression is Regression.DOMAIN else _VERDICTS[judgement.result],
        "error": None if judgement.error is None else number(judgement.error),
    }
    if judgement.regression:
        stored["breaks"] = judgement.regression.name.lower()
    if judgement.is_of_excerpt:
        stored["excerpt"] = True
    return stored


def _advice(found: NonFinite) -> str:
    """General advice, which comes before the words about a change that was tried."""
    origin, proof = found.origin, found.proof if found.proof and not found.proof.package else None
    result = proof.judgement.result if proof and proof.judgement else None
    if isinstance(origin, CameFromInput):
        if origin.is_parameter:
            return (
                "This parameter was spoiled before this step, perhaps by an earlier update. Check the whole step with "
                "gg.checked, or use gg.guard."
            )
        if result and result.is_proven:
            return "If it marks missing data, it is best replaced before any arithmetic."
        return (
            "Find where this value comes from. If it marks missing data, replace it before any arithmetic, and mask "
            "after."
        )
    if not isinstance(origin, MadeByOperation):
        return ""
    if origin.infinite_input:
        return f"If it isn't meant as a bound or a mask, remove it from {origin.infinite_input[0]}. {found.advice}"
    if proof and result and result.is_proven:
        # A clamp or a wider dtype is right for this step, and what made the operand bad is still there.
        treats_symptom = found.root is not None and proof.change.kind not in (ChangeKind.FORM, ChangeKind.CAST)
        return found.advice if treats_symptom or result is FixVerdict.NO_VALUE else ""
    if origin.mask and result is FixVerdict.WRONG:
        return ""  # the advice would be to mask the operand, which gives the same wrong slope
    if found.proof_was_tried:
        return found.advice
    return "" if origin.in_slope and found.has_remedy else found.advice


@functools.singledispatch
def sentences_about(proof: Proof) -> list[str]:
    """What the change is, and what its trial has shown. A subclass of `Proof` can register words of its own."""
    judgement = proof.judgement
    if judgement and judgement.result is FixVerdict.MASKS:
        why = "has no limit at this point" if judgement.basis else "has no value in 64 bits either, nor close by"
        return [f"A safe primitive here would only mask the fault: the step {why}."]
    if judgement and judgement.result is FixVerdict.WRONG:
        what = "gradient" if proof.same_loss else "result"
        change = "Masking the operand" if proof.change.kind is ChangeKind.MASK else "A safe primitive here"
        return [f"{change} is no cure: the {what} would be finite, but {_percent(judgement.error)} off."]
    offer = _offer(proof.change)
    if judgement and judgement.regression:
        return [
            f"Not offered: {offer[0].lower()}{offer[1:]}. That cures this step, but would {_regression(judgement)}."
        ]
    if not proof.is_finite and not (judgement and judgement.result.is_proven):
        return [f"To see the next fault, {offer[0].lower()}{offer[1:]}. That is not proven to be right."]
    assert judgement is not None
    if judgement.result is FixVerdict.OTHER_LOSS:
        return [
            f"{offer}.",
            f"The gradient is then right. The loss is finite now but {_percent(judgement.error)} off, and becomes "
            f"{show(proof.loss)}, as in 64 bits. An edit that moves a finite loss is left for you to make.",
        ]
    if not judgement.result.is_proven:
        return [f"Not proven: {offer[0].lower()}{offer[1:]}.", _doubt(judgement)]

    replayed = "Replayed with a stand-in for it" if proof.only_in_jaxpr else "Replayed with this edit"
    if not proof.is_finite:
        return [f"{offer}.", f"{replayed}, this fault is gone and the next one shows. They are proven together."]
    sentences = [f"{offer}.", f"{replayed}: {_outcome(proof, judgement)}."]
    if judgement.is_of_excerpt:
        sentences.append("The step is large, so 64 bits were used only for the operations around the edit.")
    if proof.change.name == "gg.in_float64":
        sentences.append("64 bits overflow and round too, only later, and many GPUs are slow at 64 bits.")
    if proof.flat_slope_error is not None:
        sentences.append(
            f"A slope of 0 here, as a safe primitive has, would be {_percent(proof.flat_slope_error)} off."
        )
    if proof.rejected:
        sentences.append(f"{proof.rejected.change.name} would {_regression(proof.rejected.judgement)}.")
    return sentences


def _regression(judgement: Judgement) -> str:
    assert judgement.regression is not None
    return _REGRESSIONS[judgement.regression].format(error=_percent(judgement.error))


def _offer(change: CodeChange) -> str:
    match change.kind:
        case ChangeKind.FUNCTION:
            return f"Use {change.name} here"
        case ChangeKind.COPY:
            return f"Add a small {change.name} in plain JAX, and use it here"
        case ChangeKind.FORM:
            return f"Write it with {change.name}"
        case ChangeKind.GUARD:
            return "Guard the operand at this one point"
        case ChangeKind.MASK:
            return f"Apply the mask `{change.target}` to the operand too"
        case ChangeKind.OFFSET:
            return "Add a negligible offset where the operand is exactly 0"
        case ChangeKind.OPTION:
            return f"Pass {change.name}"
        case ChangeKind.CAST:
            return f"Cast {change.target} to {change.name}"
        case ChangeKind.WRAPPER:
            return f"Wrap {change.target} in {change.name}"
        case ChangeKind.SEVERAL:
            return f"Make these {change.name} together"


def _doubt(judgement: Judgement) -> str:
    if judgement.result is FixVerdict.NOT_THE_SLOPE:
        return (
            "That gives what your derivative rule gives in 64 bits. But the rule is not the function's slope, as with "
            "a surrogate gradient, so only you can tell whether it is right."
        )
    return "The step is finite with that, but there is no 64-bit reference to compare it with."


def _outcome(proof: Proof, judgement: Judgement) -> str:
    loss = ""
    if proof.same_loss:
        loss = "same loss, and "
    elif proof.loss is not None:
        loss = f"the {'loss' if proof.is_differentiated else 'result'} becomes {show(proof.loss)}, and "
    what = "the gradient is" if proof.with_gradient else "the outputs are"
    match judgement.result:
        case FixVerdict.KINK:
            return f"{loss}{what} finite. The function has a kink here, and this slope lies between those around it"
        case FixVerdict.STEEP:
            return f"{loss}{what} finite. The true slope here is infinite, and taking it as 0 is the usual convention"
        case FixVerdict.NO_VALUE:
            return f"{loss}{what} finite. The operation has no value here, and this one is the usual convention"
    assert judgement.basis is not None and judgement.error is not None
    return f"{loss}{what} right, within {max(judgement.error, SMALLEST_ERROR):.0e} of {_BASES[judgement.basis]}"


def _percent(error: float | None) -> str:
    return "far" if error is None or not error < 10 else f"{error:.0%}"
