"""The words for a proven edit of a gradient that is zero or wrong."""

from ..evidence.slopes import Repaired, SlopeChange, SlopeProof
from ..finding import Finding
from ..phrases import listed
from ..scalars import show
from .dispatch import to_finding
from .fix import SMALLEST_ERROR, add_proof, sentences_about

# `{}` stands for the change's target.
_OFFERS = {
    SlopeChange.VALUE: "Get the rule's value by calling {}.",
    SlopeChange.SWAP: "Swap these two in the rule.",
    SlopeChange.SIGN: "Flip this sign in the rule.",
    SlopeChange.FACTOR: "Correct this factor in the rule.",
    SlopeChange.TRANSPOSE: "Transpose this matrix in the rule.",
    SlopeChange.CONJUGATE: "Correct the conjugate. JAX's backward rules apply the plain transpose, not the adjoint.",
    SlopeChange.NO_RULE: (
        "No small correction of the rule was found. Remove it, and let JAX differentiate {}, which may take more time "
        "and memory."
    ),
    SlopeChange.STRAIGHT_THROUGH: "Use a straight-through estimator: it still rounds, and its slope is taken as 1.",
    SlopeChange.NO_STOP_GRADIENT: "Remove the stop_gradient.",
    SlopeChange.NO_CLIP: "Write it with {}, which needs no clip. That changes the value wherever the clip acts.",
    SlopeChange.CAST: "Cast {} to float32.",
    SlopeChange.ONE_SIDE: "Choose the side that this takes at the tie, so that it agrees with the rest of the formula.",
    SlopeChange.SERIES: "Add the next term of the formula's series at this point.",
    SlopeChange.WEIGHTED_SUM: "Write the weighted sum out, so that a weight of 0 keeps its slope.",
    SlopeChange.BYPASS: "Until the package is mended, wrap this call in gg.bypass.",
    SlopeChange.OFF_THE_TIE: "As a workaround, move the argument by {} where it is exactly at the tie.",
}


@to_finding.register
def repaired(evidence: Repaired) -> Finding:
    finding = to_finding(evidence.found)
    # An edit of a package is of no use to its user yet, who still needs the advice.
    add_proof(finding, evidence.proof, finding.fix if evidence.proof.package else "")
    upstream = evidence.proof if evidence.proof.package else evidence.proof.upstream
    for proof, details in ((evidence.proof, finding.details), (upstream, finding.details.get("upstream", {}))):
        if isinstance(proof, SlopeProof) and not proof.is_whole and "proof" in details:
            details["proof"]["verdict"] = "closer"
    return finding


@sentences_about.register
def _sentences(proof: SlopeProof) -> list[str]:
    change = SlopeChange(proof.change.name)
    offer = _OFFERS[change].format(proof.change.target)
    loss = "same loss" if proof.same_loss else f"the loss becomes {show(proof.loss)}"
    if change is SlopeChange.STRAIGHT_THROUGH:
        others = f" That of {listed(proof.other_leaves)} changes too." if proof.other_leaves else ""
        return [offer, f"Replayed with this edit: {loss}, and a gradient that is a surrogate, but not 0.{others}"]
    assert proof.judgement is not None and proof.judgement.error is not None
    error = max(proof.judgement.error, SMALLEST_ERROR)
    truth = "finite differences in 64 bits" + ", taken without the clip" * (change is SlopeChange.NO_CLIP)
    outcome = f"right, within {error:.0e} of {truth}"
    if not proof.is_whole:
        outcome = f"within {error:.0%} of {truth}. The cause of that difference was not found"
    return [offer, f"Replayed with this edit: {loss}, and the gradient is {outcome}."]
