"""Messages for gradients that rounding spoils."""

import math

import numpy as np

from ..enums import Kind, Phase
from ..evidence.precision import BackwardSolve, Culprits, Inaccurate, Mechanism, Unlocated, WorstLeaf
from ..evidence.proof import ChangeKind, Regression
from ..finding import Finding, Frame
from ..phrases import at, listed, named, starting_with
from ..scalars import number, show
from .dispatch import to_finding
from .fix import add_proof
from .place import at_place
from .roots import OTHER_ADJOINT

_UNLOCATED = {
    Unlocated.UNFINISHED: ("Not located: the search for the line did not finish.", ""),
    Unlocated.SPREAD: (
        "Not located: the error is spread over many lines, so computing a few of them exactly doesn't remove it.",
        "Use a wider dtype throughout. gg.gradient_flow gives the error of each line.",
    ),
    Unlocated.COMPILER: (
        "Not located: one operation at a time the gradient is accurate, so the error comes from how jit fuses and "
        "rearranges them.",
        "Look for a difference of nearly equal products, and write it so that nothing cancels.",
    ),
}
_ADVICE = {
    Mechanism.CANCELLATION: "Rewrite it so that no nearly equal terms are subtracted: subtract a common offset first, "
    "or use a series where the difference is small.",
    Mechanism.ABSORPTION: "Keep this sum in a wider dtype, or keep the small terms apart from the large one.",
    Mechanism.CAST: "Keep this value in a wider dtype, and cast a later result instead.",
    Mechanism.UNDERFLOW: "Rescale, work with logarithms, or use a dtype with more range. In float16, scale the loss.",
    Mechanism.OVERFLOW: "Rescale, work with logarithms, or use a dtype with more range.",
    Mechanism.CONDITIONING: "Keep this value in a wider dtype, or centre and scale what it is computed from.",
}
_LEAST_SQUARES = (
    "Solve without forming this product, whose condition number is the square of its factors': use jnp.linalg.lstsq or "
    "a QR factorisation. Centring and scaling the columns helps too."
)
_STRAIGHT_THROUGH = (
    "If this rounding is meant, let the gradient go around it: `x + jax.lax.stop_gradient(rounded - x)` has the same "
    "value, and the slope of x."
)

NOTHING_TO_SIMULATE = "it would round no operation of this loss"


def _off(error: float) -> str:
    """A relative error, as in "the gradient is 89% off"."""
    if error < 1e-5:
        return "less than 0.001% off"
    if error >= 100:
        return f"off by {_times(error)} times its size" if math.isfinite(error) else "not finite"
    return f"{100 * error:,.0f}% off" if error >= 0.1 else f"{100 * error:.2g}% off"


def simulation_note(error: float, found: Inaccurate | None, is_large: bool) -> str:
    """The outcome of a simulation in one line. `error` is that of the worst leaf."""
    note = f"the worst leaf's gradient is {_off(error)}"
    if found is None and is_large:
        return f"{note}, but no line is at fault: rounding just the weights and inputs has a like effect"
    if found is None:
        return f"{note}, and no line needs float32"
    return f"{note}; keep {_lines_of(found.culprits)} in float32" if isinstance(found.culprits, Culprits) else note


def _lines_of(found: Culprits) -> str:
    return listed([line.frame.place for line in found.lines], most=len(found.lines))


@to_finding.register
def inaccurate(found: Inaccurate) -> Finding:
    worst, culprits = found.worst, found.culprits
    finding = Finding(Kind.INACCURATE, "", leaves=list(found.leaves), details={"error": number(worst.error)})
    finding.title = f"Inaccurate gradient for {listed(found.leaves)}"
    if found.simulated:
        finding.title += f" in {found.simulated}"
    if worst.own is not None and worst.exact is not None:
        finding.details |= {"analytic": number(worst.own), "numeric": number(worst.exact)}
    symptom = _symptom(worst)
    if found.only_without_jit:
        symptom += " Under jit, which rounds differently, it is accurate."

    if isinstance(culprits, Unlocated):
        reason, finding.fix = _UNLOCATED[culprits]
        finding.cause, finding.details["located"] = f"{symptom} {reason}", False
        return finding
    at_place(culprits.place, finding)
    if isinstance(culprits, BackwardSolve):
        finding.cause = (
            f"{starting_with(culprits.place.operation)} gets its gradient by solving the equation backwards in time, "
            "where what had decayed grows again, and rounding errors with it. The solver's own rounding is enough to "
            f"spoil the gradient, and leaves the loss accurate. {symptom}"
        )
        finding.phase, finding.fix = Phase.BACKWARD, OTHER_ADJOINT
        finding.details["mechanism"] = Mechanism.CONDITIONING.value
        return finding
    finding.phase = Phase.BACKWARD if culprits.in_derivative else Phase.FORWARD
    finding.cause = cause_of(culprits, worst.error, symptom, "the gradient")
    finding.details |= details_of(culprits, worst.error)
    advice = advice_for(culprits)
    if found.proof and found.proof.judgement and (harm := found.proof.judgement.regression):
        add_proof(finding, found.proof, _STRAIGHT_THROUGH if harm is Regression.QUANTISER else advice)
    elif found.proof:
        add_proof(finding, found.proof, "")
        if found.proof.change.kind is ChangeKind.WRAPPER:
            finding.fix += f" To do without 64 bits: {advice[0].lower()}{advice[1:]}"
    elif found.simulated:
        finding.fix = f"Keep {_lines_of(culprits)} in float32. The other lines can use {found.simulated}."
        if culprits.mechanism is Mechanism.UNDERFLOW and culprits.in_derivative:
            finding.fix += " Scaling the loss up may do instead: simulate the scaled loss to see."
    else:
        finding.fix = f"{advice} No edit was found that could be proven."
    return finding


def cause_of(found: Culprits, error: float, symptom: str, spoiled: str) -> str:
    """How the digits are lost, the `symptom`, and each line's share. `spoiled` names what has the `error`."""
    mechanism = _mechanism(found)
    if found.constant:
        written, held = (show(x, 6) for x in found.constant)
        mechanism += f" In {found.format}, the constant {written} becomes {held}."
    return f"{mechanism} {symptom} {_shares(found, error)} Without that, {spoiled} is {_off(found.error_without)}."


def advice_for(found: Culprits) -> str:
    if found.place.library_frames or found.is_in_jax:
        return _advice_for_the_caller(found)
    if found.mechanism is Mechanism.CONDITIONING and found.feeds_a_solve:
        return _LEAST_SQUARES
    return _ADVICE[found.mechanism]


def _advice_for_the_caller(found: Culprits) -> str:
    """For an operation that the reader can't edit: what can be done with the call and its arguments."""
    if found.mechanism in (Mechanism.UNDERFLOW, Mechanism.OVERFLOW):
        return "Rescale the call's arguments, or pass them in a dtype with more range."
    if found.rounding > np.finfo(np.float32).eps:
        return "Pass the call's arguments in float32, or set its dtype option if it has one."
    if found.mechanism is Mechanism.CANCELLATION and found.in_derivative:
        return "If the function is near a point where its formula is 0 / 0, use its series there in place of the call."
    if found.mechanism is Mechanism.CANCELLATION:
        return "If the call's arguments share a large offset that its result doesn't depend on, subtract that first."
    return "Look for a stable variant of this call, or centre and scale its arguments."


def _symptom(worst: WorstLeaf) -> str:
    sentence = f"The gradient of {worst.name} is {_off(worst.error)}"
    if worst.own is None:
        return sentence + "."
    if worst.element:
        sentence += " in one entry" if worst.is_of_entry else " in norm"
    return f"{sentence}: you get {show(worst.own)}{at(worst.element)} where 64 bits give {show(worst.exact)}."


def _mechanism(found: Culprits) -> str:
    rounds, narrow = named(found.rounds.operation), found.format
    is_derived = found.in_derivative and not found.is_in_a_rule
    if is_derived:
        rounds = f"the derivative of {rounds}"
    match found.mechanism:
        case Mechanism.CANCELLATION:
            operation = named(found.place.operation)
            if is_derived:
                terms = f"the terms of the derivative of {operation}"
            elif not found.is_at_the_sum:
                terms = "the terms of a sum in the backward pass"
            else:
                terms = f"two terms inside {operation}" if found.is_in_jax else f"the terms of {operation}"
            return (
                f"Cancellation: {terms} are nearly equal, which magnifies their rounding to {narrow} "
                f"about {_times(found.factor)} times."
            )
        case Mechanism.ABSORPTION if found.factor:
            return (
                f"Absorption: the result of {rounds} is about {_times(found.factor)} times as large as one of its "
                f"terms, so {narrow} keeps too few of that term's digits."
            )
        case Mechanism.ABSORPTION:
            return f"Absorption: {rounds} adds up many terms in {narrow}, until one term no longer changes the total."
        case Mechanism.CAST:
            return f"A narrow cast: {rounds} rounds a value to {narrow}, and what follows needs more of its digits."
        case Mechanism.UNDERFLOW:
            return f"Underflow: the result of {rounds} is too small for {narrow}."
        case Mechanism.OVERFLOW:
            return f"Overflow: the result of {rounds} is too large for {narrow}."
        case Mechanism.CONDITIONING if found.factor:
            return f"Conditioning: {rounds} magnifies rounding to {narrow} about {_times(found.factor)} times."
        case Mechanism.CONDITIONING:
            return f"Conditioning: {rounds} rounds to {narrow}, and what follows is very sensitive to that."


def _times(factor: float | None) -> str:
    rounded = float(f"{factor or 1:.1g}")
    return f"{rounded:,.0f}" if rounded < 1e9 else f"{rounded:.0e}"


def _digits_lost(found: Culprits, error: float) -> float:
    return max(math.log10(min(error, 1) / found.rounding), 0)


def is_same_line(first: Frame, second: Frame) -> bool:
    return (first.file, first.line) == (second.file, second.line)


def _shares(found: Culprits, error: float) -> str:
    def where(frame: Frame) -> str:
        return "on this line" if is_same_line(frame, found.place.frames[0]) else f"at {frame.place}"

    def percent(share: float) -> str:
        if others and not 0.01 <= share <= 0.99:  # each of these lines is needed for the cure
            return "under 1%" if share < 0.01 else "over 99%"
        return f"{share:.0%}"

    first, *others = found.lines
    digits = f"That is {_digits_lost(found, error):.1f} of {found.format}'s {-math.log10(found.rounding):.1f} digits."
    shares = [f"Rounding {where(first.frame)} makes {percent(first.share)} of the error"]
    shares += [f"that {where(line.frame)} makes {percent(line.share)}" for line in others]
    return f"{digits} {listed(shares, len(shares))}."


def details_of(found: Culprits, error: float) -> dict[str, object]:
    details: dict[str, object] = {
        "mechanism": found.mechanism.value,
        "share": number(found.lines[0].share),
        "digits_lost": round(_digits_lost(found, error), 1),
        "lines": [{**line.frame.to_dict(), "share": number(line.share)} for line in found.lines],
    }
    if not is_same_line(found.rounds.frames[0], found.place.frames[0]):
        text = f"{starting_with(found.rounds.operation)} makes the rounding that is left when the terms cancel."
        root = {"frames": [frame.to_dict() for frame in found.rounds.frames], "reason": "rounding", "text": text}
        if found.rounds.library_frames:
            root["library_frames"] = [frame.to_dict() for frame in found.rounds.library_frames]
        details["root"] = root
    return details
