"""Messages for the root cause of a fault, and for the growth before an overflow."""

from typing import Any

from ..evidence.nonfinite import NonFinite
from ..evidence.place import Place
from ..evidence.roots import Growth, GrowthPace, Root, RootReason
from ..finding import Finding
from ..phrases import at, named, starting_with
from ..scalars import show

_NEAR_ONE = 1e-3  # closer than this, a number is shown by its distance from 1

_ROOT_ADVICE = {
    RootReason.UNDERFLOW: "Keep the value that underflows as a logarithm, rescale it, or compute it in a wider dtype.",
    RootReason.OVERFLOW: "Scale down the operands of the value that overflows, or compute it in a wider dtype.",
    RootReason.CANCELLATION: (
        "Rewrite the difference so that no large terms cancel, such as by subtracting before squaring, or compute it "
        "and its terms in a wider dtype."
    ),
    RootReason.ROUNDING: (
        "Compute what you need from the value before the rounding, as jax.nn.log_sigmoid and jnp.expm1 do, or use a "
        "wider dtype."
    ),
    RootReason.FUSION: "Subtract before multiplying, as in (a - b) * (a + b), or clamp the difference at 0.",
}
_WIDEN_THE_CALL = "That line is a library's, so give the call its arguments in a wider dtype, or rescale them."
OTHER_ADJOINT = (
    "Use an adjoint that keeps checkpoints of the forward solve, such as diffrax.RecursiveCheckpointAdjoint."
)
BACKWARD_SOLVE = (
    "This is in the adjoint's solve from the end time back to the start, and the forward solve is finite. The system "
    "may be dissipative: errors that it damps on the way forward then grow on the way back."
)
_WIDEN = "Compute this, and what it starts from, in a wider dtype."


def add_root(finding: Finding, found: NonFinite) -> None:
    """Add the root cause or the growth to a finding, and whether the step is finite without `jit` or in 64 bits."""
    sentences = [finding.cause]
    if found.root:
        finding.details["root"] = stored_root(found.root)
    if found.growth:
        sentences.append(_growth(found.growth))
        finding.details["growth"] = _stored_growth(found.growth)
    if found.in_backward_solve:
        sentences.append(BACKWARD_SOLVE)
    if found.is_healthy_unfused:
        sentences.append("It fails only under jit: run one operation at a time, the step is finite.")
    elif found.is_healthy_in_64_bits and not found.root and not found.growth:
        sentences.append("In 64 bits the step is finite.")
    finding.cause = " ".join(sentences)


def advice_for(found: NonFinite) -> str:
    """What to do, given what was measured. Without a root cause or a growth, that is the registry's advice."""
    if found.in_backward_solve:
        return OTHER_ADJOINT
    if root := found.root:
        if root.place.library_frames:
            return _WIDEN_THE_CALL if found.is_healthy_in_64_bits else found.advice
        if root.constant:
            return f"Use a constant that {root.dtype} can hold, or compute this in a wider dtype."
        # If 64 bits fail too, the root's operand is far out, and neither a wider dtype nor a stable formula helps.
        if found.is_healthy_in_64_bits or root.reason is RootReason.FUSION:
            return _ROOT_ADVICE[root.reason]
    if found.growth is None:
        return found.advice
    return _growth_advice(found.growth) or found.advice


def stored_root(root: Root) -> dict[str, Any]:
    """A root cause as a finding's `details["root"]`."""
    stored = {"frames": [frame.to_dict() for frame in root.place.frames], "reason": root.reason, "text": _root(root)}
    if root.place.library_frames:
        stored["library_frames"] = [frame.to_dict() for frame in root.place.library_frames]
    return stored


def _root(root: Root) -> str:
    if root.constant:
        return f"The constant {show(root.constant)} is too small for {root.dtype}, and became 0."
    subject, element = starting_with(root.place.operation), at(root.element)
    if root.is_inner:
        subject, element = f"A step inside {named(root.place.operation)}", ""
    got = f" got {' and '.join(map(show, root.operands))} and" if root.operands else ""
    happened = f"{subject}{got} gave {show(root.value)}{element}{_when(root.place)}"
    if root.exact is not None:
        happened += f", where 64 bits give {_exact(root.exact)}"
    return f"{happened}. {_why(root)}"


def _why(root: Root) -> str:
    if root.reason is RootReason.UNDERFLOW:
        return f"The exact result is not 0, but too small for {root.dtype}."
    if root.reason is RootReason.OVERFLOW:
        return f"The exact result is finite, but too large for {root.dtype}."
    if root.reason is RootReason.CANCELLATION:
        return "Its terms cancel, and the difference is lost in their rounding."
    if root.reason is RootReason.ROUNDING:
        return f"That is rounding: {root.dtype} has too few digits to keep the difference."
    return (
        "These terms should cancel exactly. But the compiler fuses a product into the subtraction, without rounding it "
        "as the other term was, and that rounding error is left."
    )


def _exact(value: float) -> str:
    """Show a value from 64 bits. One near 1 is shown as "1 - 9.4e-14", since its digits would all be nines."""
    distance = abs(value) - 1
    if distance == 0 or abs(distance) > _NEAR_ONE:
        return show(value, digits=6 if abs(value) > 1 else 4)
    sign = "+" if (distance > 0) == (value > 0) else "-"
    return f"{round(value)} {sign} {show(abs(distance), digits=2)}"


def _when(place: Place) -> str:
    return f" in iteration {', '.join(map(str, place.iterations))}" if place.iterations else ""


def _growth(growth: Growth) -> str:
    first, last = show(growth.first.size, digits=2), show(growth.last.size, digits=2)
    where = f" at {growth.place.frames[0].place}" if growth.place.frames else ""
    operation = f"{named(growth.place.operation)}{where}"
    subject = "On its way back, the gradient" if growth.is_gradient else "The value"
    if growth.pace is GrowthPace.OPERATION_JUMPS:
        return f"{subject} did not grow gradually: it jumped to {last} in {operation}{_when(growth.place)}."
    if growth.pace is GrowthPace.INPUT_JUMPS:
        return (
            f"The input of the loop{where} jumps to {last} at iteration {growth.last.step}, from at most {first} "
            "before."
        )

    if growth.is_unrolled:
        if growth.pace is GrowthPace.JUMPS:
            return f"{subject} jumped from {first} to {last} between two passes through {operation}."
        span = f"from {first} to {last} over {growth.steps} passes through {operation}"
        return f"{subject} grew {span}, {_rate(growth, 'a pass')}."
    if not growth.is_gradient:
        subject = f"The state of the loop{where}"
    if growth.pace is GrowthPace.JUMPS:
        return f"{subject} did not grow gradually: it jumped from {first} to {last} at iteration {growth.last.step}."
    span = f"from {first} at iteration {growth.first.step} to {last} at iteration {growth.last.step}"
    return f"{subject} grew {span}, {_rate(growth, 'an iteration')}."


def _rate(growth: Growth, each: str) -> str:
    if growth.pace is GrowthPace.SLOWS:
        return f"by {show((growth.last.size - growth.first.size) / growth.steps, digits=2)} {each} on average"
    if growth.pace is GrowthPace.QUICKENS:
        return "ever faster"
    # Two digits of what is added at each step, so that 1.0043 isn't shown as 1.
    factor = 1 + float(f"{growth.factor - 1:.2g}") if growth.factor < 2 else float(f"{growth.factor:.2g}")
    return f"about {factor:g} times {each}"


def _growth_advice(growth: Growth) -> str | None:
    if growth.pace is GrowthPace.INPUT_JUMPS:
        return f"Check the loop's input at iteration {growth.last.step}."
    if growth.pace in (GrowthPace.JUMPS, GrowthPace.OPERATION_JUMPS):
        return "Look at what is computed where it jumps: a divisor may be near 0, or an input out of scale."
    if growth.pace is GrowthPace.SLOWS:
        return _WIDEN
    if growth.is_gradient and not growth.is_unrolled:
        return "Differentiate through fewer iterations, or bound each one's gradient with gg.clip_gradient."
    if growth.is_unrolled:
        return "Each pass amplifies it: use smaller weights or a smaller step, or normalise in between."
    return "The loop is unstable: use a smaller step or smaller weights, or normalise its state."


def _stored_growth(growth: Growth) -> dict[str, Any]:
    return {
        "frames": [frame.to_dict() for frame in growth.place.frames],
        "pace": growth.pace,
        "sizes": [growth.first.size, growth.last.size],
        "steps": [growth.first.step, growth.last.step],
    }
