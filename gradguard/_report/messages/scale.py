"""Messages for gradients that vanish or explode."""

from collections.abc import Sequence
from typing import Any

from ..enums import Kind, Phase, Severity
from ..evidence.place import Place
from ..evidence.scale import (
    Cancelled,
    Float16Overflow,
    Float16Underflow,
    Flushed,
    GradientTrend,
    LargeGradient,
    Saturated,
)
from ..finding import Finding
from ..phrases import at, listed, named
from ..scalars import number, show
from .dispatch import to_finding
from .place import as_subject, at_place
from .roots import OTHER_ADJOINT
from .zero import flushes

_TREND_FIXES = {
    Kind.EXPLODING: "Scale the weights or the step for a gain near 1, or bound it with gg.clip_gradient.",
    Kind.VANISHING: "Use gains near 1: ReLU with He weights, residual connections, normalisation, or a gated cell.",
}
# A scan may be a simulation as well as a recurrent network.
_VANISHING_IN_SCAN = (
    "Shorten the loop, or add a loss on its earlier steps. In a recurrent network, use a gated cell or a gain near 1."
)
_NEAR_ONE = 0.05  # a gain this close to 1 would be shown as 1 with two digits


def _warning(kind: Kind, place: Place | None, leaves: Sequence[str], cause: str, fix: str, **details: Any) -> Finding:
    title = f"{kind.capitalize()} gradient for {listed(leaves)}"
    finding = Finding(kind, cause, fix, Severity.WARNING, title, Phase.BACKWARD, leaves=list(leaves), details=details)
    return at_place(place, finding)


@to_finding.register
def trend(found: GradientTrend) -> Finding:
    verb = "grows" if found.kind == Kind.EXPLODING else "shrinks to"
    digits = 2 if abs(found.rate - 1) > _NEAR_ONE else 5
    each, total = f"The gradient {verb} {found.rate:.{digits}g}×", f"{show(found.total, 3)}×"
    if found.in_scan:
        scan = found.scan.place if found.scan else "an unknown line"
        cause = f"{each} a step in the scan at {scan}: {total} over its {found.length} steps."
    else:
        cause = f"{each} a layer, most of all in {named(found.place.operation)}: {total} over {found.length} layers."
    fix = _VANISHING_IN_SCAN if found.in_scan and found.kind == Kind.VANISHING else _TREND_FIXES[found.kind]
    return _warning(found.kind, found.place, found.leaves, cause, fix, rate=found.rate, total=number(found.total))


@to_finding.register
def saturated(found: Saturated) -> Finding:
    least, largest = found.operand
    got = show(largest) if least == largest else f"{show(least)} to {show(largest)}"
    cause = f"{as_subject(found.place)} is saturated: it got {got}, and its slope is {show(found.slope, 3)}."
    fix = "Rescale or standardise what this call gets, or start the weights smaller."
    return _warning(Kind.VANISHING, found.place, found.leaves, cause, fix, slope=found.slope)


@to_finding.register
def large_gradient(found: LargeGradient) -> Finding:
    cause = (
        f"The gradient of {found.largest} has norm {show(found.norm, 3)}, for entries of about "
        f"{show(found.typical, 3)}. {as_subject(found.place)} multiplies it by {show(found.gain, 3)}."
    )
    fix = "Rescale this operation's input or the loss, work with logarithms, or bound it with gg.clip_gradient."
    if found.solves_backward:
        cause += (
            " Its adjoint solves from the end time back to the start. Possibly the system is dissipative: errors that "
            "it damps on the way forward then grow on the way back, and the gradient is wrong."
        )
        fix = OTHER_ADJOINT
    elif found.place.library_frames:
        fix = "Rescale what this call gets or the loss, or bound the gradient of its arguments with gg.clip_gradient."
    figures = {"norm": number(found.norm), "gain": number(found.gain)}
    return _warning(Kind.EXPLODING, found.place, found.leaves, cause, fix, **figures)


@to_finding.register
def float16_underflow(found: Float16Underflow) -> Finding:
    cause = f"The gradient here has entries of about {show(found.typical, 2)}, and float16 rounds all below 3e-08 to 0."
    fix = "Scale the loss up, and the gradient down again afterwards, or use bfloat16."
    return _warning(Kind.VANISHING, found.place, found.leaves, cause, fix, reason="float16")


@to_finding.register
def float16_overflow(found: Float16Overflow) -> Finding:
    cause = f"The {'gradient' if found.in_gradient else 'value'} here passes 65504, the largest float16."
    fix = "Rescale, keep this operation in float32, or use bfloat16."
    if found.place.library_frames:
        fix = "Rescale what this call gets, or give it float32 or bfloat16."
    return _warning(Kind.EXPLODING, found.place, found.leaves, cause, fix, reason="float16")


@to_finding.register
def flushed(found: Flushed) -> Finding:
    cause = f"{as_subject(found.place)} {flushes(found.cast, f'{found.share:.0%} of its entries')}."
    fix = "Multiply the loss by a large factor, and divide the gradient by the same."
    if not found.place.library_frames:
        fix += " Or keep the cast out of the backward pass: x + jax.lax.stop_gradient(cast_there_and_back(x) - x)."
    return _warning(Kind.VANISHING, found.place, found.leaves, cause, fix, reason="cast", share=found.share)


@to_finding.register
def cancelled(found: Cancelled) -> Finding:
    labels = []
    for name in found.leaves:
        first_entry = found.elements[name][0] if name in found.elements else ()
        labels.append(name + at(first_entry))
    cause = (
        f"The gradient of {labels[0]} is {show(found.gradient, 3)}, from terms of about {show(found.terms, 1)} that "
        "cancel. They cancel at nearby values too, so it has no effect on the loss."
    )
    if found.place:
        role = "a change of it cancels" if found.is_located else "it is first used"
        cause += f" {as_subject(found.place)} is where {role}."
    fix = "Remove it, or check the formula if it should matter. A bias before a normalisation or a softmax does this."
    details = {"reason": "cancellation", "elements": dict(found.elements), "terms": number(found.terms)}
    finding = _warning(Kind.VANISHING, found.place, found.leaves, cause, fix, **details)
    finding.title = f"No effect on the loss: {listed(labels)}"
    return finding
