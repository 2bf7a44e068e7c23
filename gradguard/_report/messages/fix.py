"""What to do about a NaN or an infinity."""

from ..evidence import CameIn, Made, NonFinite
from ..evidence.proof import Proof
from ..model import Finding, show


def add_fix(finding: Finding, found: NonFinite) -> None:
    finding.fix = _fix(found)
    if proof := found.proof:
        finding.details["proof"] = {"change": proof.change, "same_loss": proof.same_loss, "finite": proof.is_finite}


def _fix(found: NonFinite) -> str:
    advice = _advice(found)
    if found.proof:
        offer = _offer(found.proof, follows_advice=bool(advice))
        return f"{advice} {offer} Replayed with it: {_outcome(found.proof)}.".strip()
    if found.proof_was_tried:
        return advice or found.advice or "Keep the operands away from this point."
    return advice


def _advice(found: NonFinite) -> str:
    origin = found.origin
    if isinstance(origin, CameIn):
        if origin.is_parameter:
            return "An earlier update spoiled this parameter. Check the whole step with gg.checked, or use gg.guard."
        return (
            "Find where this value comes from. If it marks missing data, replace it before any arithmetic, and mask "
            "after."
        )
    if not isinstance(origin, Made):
        return ""
    if origin.infinite_input:
        return f"If it isn't meant as a bound or a mask, remove it from {origin.infinite_input[0]}. {found.advice}"
    if origin.in_slope and found.has_remedy:
        return ""  # the operand is inside the domain, so the remedy is the whole cure
    return found.advice


def _offer(proof: Proof, follows_advice: bool) -> str:
    if proof.wraps_loss:
        return f"{'Or wrap' if follows_advice else 'Wrap'} the loss in {proof.change}."
    where = f"for the {proof.inside} inside this call" if proof.inside else "here"
    if follows_advice:
        return f"If such operands are to be expected, use {proof.change} {where}."
    return f"Use {proof.change} {where}."


def _outcome(proof: Proof) -> str:
    if not proof.is_finite:
        return "this fault is gone, and the next one shows"
    if proof.same_loss is None:
        return "finite gradient" if proof.with_gradient else "finite output"
    if proof.same_loss:
        outcome = "same loss"
    else:
        outcome = f"the {'loss' if proof.is_differentiated else 'result'} becomes {show(proof.loss)}"
    if proof.with_gradient:
        outcome += ", finite gradient"
    return outcome
