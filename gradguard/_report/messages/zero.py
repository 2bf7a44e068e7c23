"""Messages for gradients that are all zero."""

from typing import NamedTuple

from ..enums import Kind, Phase
from ..evidence.place import Range
from ..evidence.zero import SkippedSolve, ZeroGradient, ZeroReason
from ..finding import Finding
from ..phrases import listed, starting_with
from ..scalars import show
from .dispatch import to_finding
from .place import at_place
from .roots import stored_root

_STRAIGHT_THROUGH = "a straight-through estimator: x + jax.lax.stop_gradient(hard - x)"


class _ZeroWording(NamedTuple):
    """The text for one reason.

    Attributes:
        predicate: Follows the operation's name. `{range}` stands for the range of its operand.
        every_input: Whether the gradient is zero for every input, and not just for these.
    """

    predicate: str
    fix: str
    every_input: bool = False


_WORDINGS = {
    ZeroReason.DEAD_RELU: _ZeroWording(
        "passes no gradient back: its input is not positive wherever one arrives{range}",
        "Lower the learning rate, reset the biases or normalise the input, or use jax.nn.leaky_relu or gelu.",
    ),
    ZeroReason.SINGLE: _ZeroWording(
        "runs over an axis of size 1, so its result is constant",
        "Check the axis. For a single score, use jax.nn.sigmoid.",
        every_input=True,
    ),
    ZeroReason.SATURATION: _ZeroWording(
        "is saturated: its input{range} is so far out that its slope rounds to 0",
        "Rescale or standardise its input, or start the weights smaller.",
    ),
    ZeroReason.CLIP: _ZeroWording(
        "holds every entry at its bound{range}, where its slope is 0",
        f"Widen the bounds, squash with jnp.tanh or jax.nn.softplus, or use {_STRAIGHT_THROUGH}.",
    ),
    ZeroReason.UNDERFLOW: _ZeroWording(
        "makes the gradient so small that it rounds to 0{range}",
        "Rescale its operands or the loss, work with logarithms, or use a wider dtype.",
    ),
    ZeroReason.ZERO_INIT: _ZeroWording(
        "multiplies by parameters that are all zero and get no gradient either",
        "Start one of the two factors at random values.",
    ),
    ZeroReason.MASK: _ZeroWording(
        "drops every entry that depends on them: its mask or other factor is zero there",
        "Check how that mask or factor is built, and skip batches in which it is empty.",
    ),
    ZeroReason.DROPPED: _ZeroWording(
        "leaves out or overwrites every entry that depends on them",
        "Check what it selects, or name these leaves in frozen=.",
    ),
    ZeroReason.BRANCH: _ZeroWording(
        "never takes the branch that uses them",
        "Check the condition, or blend the branches smoothly.",
    ),
    ZeroReason.RULE: _ZeroWording(
        "has a custom derivative that returns 0",
        "Check the rule, with gg.explain(fun, verify=True).",
    ),
    ZeroReason.STOP_GRADIENT: _ZeroWording(
        "cuts the only path to the loss",
        "Remove it, or name these leaves in frozen= if they are meant to stay fixed.",
        every_input=True,
    ),
    ZeroReason.ROUNDING: _ZeroWording(
        "is a step function, with slope 0 everywhere",
        f"Use {_STRAIGHT_THROUGH}.",
        every_input=True,
    ),
    ZeroReason.ARGMAX: _ZeroWording(
        "gives an index, which has no slope",
        "Weight the result by the softmax probabilities, or use a softmax with a temperature.",
        every_input=True,
    ),
    ZeroReason.INTEGER_CAST: _ZeroWording(
        "gives integers, which have no slope",
        f"Stay in floating point, or use {_STRAIGHT_THROUGH}.",
        every_input=True,
    ),
    ZeroReason.COMPARISON: _ZeroWording(
        "gives true or false, which has no slope",
        "Use a soft threshold such as jax.nn.sigmoid((a - b) / width), or a surrogate gradient.",
        every_input=True,
    ),
    ZeroReason.UNUSED: _ZeroWording("", "Use them or remove them, or name them in frozen=.", every_input=True),
    ZeroReason.FLAT: _ZeroWording(
        "has slope 0 here and nearby{range}",
        "Start from other values, or use a smooth replacement.",
    ),
    ZeroReason.OVERFLOW: _ZeroWording(
        "passes no gradient back because a value overflowed in the forward pass. In 64 bits there is a gradient",
        "Compute the value that overflows in a wider dtype, or scale its operands down first. For a norm or a "
        "variance, divide them by their largest entry.",
    ),
    ZeroReason.EVENT: _ZeroWording(
        "is stopped by an event, at the end of the step in which that happens. No root finder locates the moment "
        "inside the step, so the time has no slope",
        "Give the event a root finder, and a condition that is a real number which crosses 0, as in "
        "Event(lambda t, y, args, **kwargs: y[0], optimistix.Newton(1e-5, 1e-5)).",
    ),
    ZeroReason.TOLERANCE: _ZeroWording("", ""),  # these words depend on what was measured
}
# The usual fix for these changes the operation itself, which the user can't do inside a library.
_NEED_AN_EDIT = (
    ZeroReason.RULE,
    ZeroReason.STOP_GRADIENT,
    ZeroReason.ARGMAX,
    ZeroReason.INTEGER_CAST,
    ZeroReason.COMPARISON,
)


@to_finding.register
def zero_gradient(found: ZeroGradient) -> Finding:
    wording = _WORDINGS[found.reason]
    scope = "This holds for every input." if wording.every_input else "This holds for these inputs; others may differ."
    finding = Finding(
        Kind.ZERO,
        f"{_cause(found)} {scope}",
        _fix(found),
        title=f"Zero gradient for {listed(found.leaves)}",
        phase=Phase.BACKWARD,
        leaves=list(found.leaves),
        details={"reason": found.reason, "every_input": wording.every_input},
    )
    if found.root:
        finding.details["root"] = stored_root(found.root)
    return at_place(found.place, finding)


def _fix(found: ZeroGradient) -> str:
    if found.solve:
        return _scale_the_solve(found.solve)
    if found.place and found.place.library_frames and found.reason in _NEED_AN_EDIT:
        return (
            "That line is the library's. Look for a differentiable option or variant of this call, or name these "
            "leaves in frozen= if they are meant to stay fixed."
        )
    return _WORDINGS[found.reason].fix


def _cause(found: ZeroGradient) -> str:
    if found.reason == ZeroReason.UNUSED:
        if found.place is None:
            return "The loss never uses them."
        return "The loss never uses them: what is computed from them ends here."
    if found.place is None:
        return "Not located: no single operation blocks the gradient."
    if found.solve:
        return f"{starting_with(found.place.operation)} {_skipped(found.solve)}."
    predicate = _WORDINGS[found.reason].predicate.format(range=_range(found.operand))
    return f"{starting_with(found.place.operation)} {predicate}."


def _skipped(solve: SkippedSolve) -> str:
    which = "the right-hand side that it got"
    if solve.is_adjoint:
        which = "the right-hand side of its backward solve, the gradient of the solution,"
    return f"takes {which} for 0: no entry is above {show(solve.size, digits=2)}, which is within its tolerance"


def _scale_the_solve(solve: SkippedSolve) -> str:
    scale = f"{solve.scale:.0e}"
    if solve.is_adjoint:
        advice = f"Multiply the loss by {scale} before differentiating it, and divide the gradient by the same."
    else:
        advice = f"Multiply the right-hand side by {scale}, and divide the solution by the same."
    if solve.is_settled:
        return (
            f"{advice} A replay with the solve scaled like this gives a gradient, which a larger scale doesn't change."
        )
    return f"{advice} A replay with the solve scaled like this gives a gradient, but it still depends on the scale."


def _range(extent: Range | None) -> str:
    if extent is None:
        return ""
    least, largest = extent
    if least == largest:
        return f" ({show(least)})"
    return f" (from {show(least)} to {show(largest)})"
