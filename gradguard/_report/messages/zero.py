"""Messages for gradients that are all zero."""

from typing import NamedTuple

from ..enums import Kind, Phase, Severity
from ..evidence.place import Range
from ..evidence.zero import NarrowCast, SkippedSolve, ZeroGradient, ZeroReason
from ..finding import Finding
from ..phrases import listed, named, starting_with
from ..scalars import show
from .dispatch import to_finding
from .place import at_place
from .roots import stored_root

_STRAIGHT_THROUGH = "a straight-through estimator: x + jax.lax.stop_gradient(f(x) - x)"
_OR_FREEZE = "or name these leaves in frozen= if they are meant to stay fixed."
_OTHER_VARIANT = f"That line is the library's. Look for a differentiable option or variant of this call, {_OR_FREEZE}"
_SMOOTH = "jnp.tanh, jax.nn.softplus or jax.nn.silu"
_IDENTITY_AROUND = "y = f(jax.lax.stop_gradient(x)) + (x - jax.lax.stop_gradient(x))"
_STRAIGHT_AROUND = (
    "That line is the library's. If the call's result stands in for its argument, as a quantiser's does, pass the "
    f"gradient around the call: {_IDENTITY_AROUND}."
)


class _ZeroWording(NamedTuple):
    """The text for one reason.

    Attributes:
        predicate: Follows the operation's name. `{range}` stands for the range of its operand.
        from_outside: The fix for an operation inside a library, if `fix` needs an edit of that operation.
        every_input: Whether the gradient is zero for every input, and not just for these.
    """

    predicate: str
    fix: str
    from_outside: str = ""
    every_input: bool = False


# `_predicate` has the words that depend on what was measured.
_WORDINGS = {
    ZeroReason.DEAD_RELU: _ZeroWording(
        "passes no gradient back: its input{range} is not positive wherever one arrives",
        "Lower the learning rate, reset the biases or normalise the input, or use jax.nn.leaky_relu or gelu.",
        "Lower the learning rate, reset the biases or normalise the input. If the library takes an activation "
        "function, give it jax.nn.leaky_relu or gelu.",
    ),
    ZeroReason.SINGLE: _ZeroWording(
        "runs over an axis of size 1, so its result is constant",
        "Check the axis. For a single score, use jax.nn.sigmoid.",
        "Check the shapes that this call gets, and its axis if it takes one.",
        every_input=True,
    ),
    ZeroReason.SATURATION: _ZeroWording(
        "is saturated: wherever a gradient arrives, its input{range} is so far out that its slope rounds to 0",
        "Rescale or standardise its input, or start the weights smaller.",
        "Rescale or standardise what this call gets, or start the weights smaller.",
    ),
    ZeroReason.CLIP: _ZeroWording(
        "passes no gradient back: its input{range} is held at its bound wherever one arrives",
        f"Start inside the bounds or widen them, squash with jnp.tanh or jax.nn.softplus, or use {_STRAIGHT_THROUGH}.",
        "That line is the library's. Start from values, or choose units, that keep this input inside its bounds, or "
        "widen them if the call has an option for that. If the bound only guards a formula, tell the library's "
        "authors that it also stops the gradient.",
    ),
    ZeroReason.CAST: _ZeroWording(
        "",
        f"Keep the cast out of the backward pass with {_STRAIGHT_THROUGH}, where f casts there and back. "
        "Or multiply the loss by a large factor, and divide the gradient by the same.",
        "That line is the library's. Multiply the loss by a large factor and divide the gradient by the same, or ask "
        "the call for a wider dtype.",
    ),
    ZeroReason.UNDERFLOW: _ZeroWording(
        "makes the gradient so small that it rounds to 0{got}",
        "Rescale its operands or the loss, work with logarithms, or use a wider dtype.",
        "Rescale what this call gets or the loss, or use a wider dtype.",
    ),
    ZeroReason.ZERO_INIT: _ZeroWording(
        "multiplies by zeros, which come from parameters that are all zero and get no gradient either",
        "Start one of the two factors at random values.",
    ),
    ZeroReason.MASK: _ZeroWording(
        "multiplies every entry that depends on them by 0",
        "Check how its other factor is built. If that is a mask, skip the batches in which it is empty.",
        "Check the masks, weights and options that this call gets.",
    ),
    ZeroReason.DROPPED: _ZeroWording(
        "leaves out or overwrites every entry that depends on them",
        "Check what it selects, or name these leaves in frozen=.",
        f"Check the indices and shapes that this call gets, {_OR_FREEZE}",
    ),
    ZeroReason.BRANCH: _ZeroWording(
        "never runs the code that uses them{compared}",
        "Check the condition, or blend the branches smoothly.",
        "That condition is the library's. Start from values for which it goes the other way, or check the options "
        "that this call gets.",
    ),
    ZeroReason.RULE: _ZeroWording(
        "has a custom derivative that returns 0, here and nearby{got}",
        "Check the rule, with gg.explain(fun, verify=True).",
        _OTHER_VARIANT,
    ),
    ZeroReason.STOP_GRADIENT: _ZeroWording(
        "cuts the gradient, and no other path to the loss has a slope",
        f"Remove it, {_OR_FREEZE}",
        _OTHER_VARIANT,
        every_input=True,
    ),
    ZeroReason.ROUNDING: _ZeroWording(
        "is a step function, with slope 0 everywhere",
        f"Use {_STRAIGHT_THROUGH}.",
        _STRAIGHT_AROUND,
        every_input=True,
    ),
    ZeroReason.PIECEWISE_LINEAR: _ZeroWording(
        "",
        f"Use a function with curvature here and at each other kink, such as {_SMOOTH} for a relu, or a cubic spline "
        "for a table.",
        f"If the library takes an activation function or a method, give it a smooth one, such as {_SMOOTH}, or a cubic "
        "spline for a table.",
        every_input=True,
    ),
    ZeroReason.ARGMAX: _ZeroWording(
        "gives an index, which has no slope",
        "Weight the result by the softmax probabilities, or use a softmax with a temperature.",
        _OTHER_VARIANT,
        every_input=True,
    ),
    ZeroReason.INTEGER_CAST: _ZeroWording(
        "gives integers, which have no slope",
        f"Stay in floating point, or use {_STRAIGHT_THROUGH}.",
        _OTHER_VARIANT,
        every_input=True,
    ),
    ZeroReason.COMPARISON: _ZeroWording(
        "gives true or false, which has no slope",
        "Use a soft threshold such as jax.nn.sigmoid((a - b) / width), or a surrogate gradient.",
        _OTHER_VARIANT,
        every_input=True,
    ),
    ZeroReason.UNUSED: _ZeroWording("", "Use them or remove them, or name them in frozen=.", every_input=True),
    ZeroReason.FLAT: _ZeroWording(
        "passes back a gradient of 0, here and nearby{got}",
        "Start from other values, or use a smooth replacement.",
        "Start from other values, or check what else this call gets.",
    ),
    ZeroReason.OVERFLOW: _ZeroWording(
        "passes no gradient back because a value overflowed in the forward pass. In 64 bits there is a gradient",
        "Compute the value that overflows in a wider dtype, or scale its operands down first. For a norm or a "
        "variance, divide them by their largest entry.",
        "Give this call a wider dtype, or scale down what it gets.",
    ),
    ZeroReason.EVENT: _ZeroWording(
        "is stopped by an event, at the end of the step in which that happens. No root finder locates the moment "
        "inside the step, so the time has no slope",
        "Give the event a root finder, and a condition that is a real number which crosses 0, as in "
        "Event(lambda t, y, args, **kwargs: y[0], optimistix.Newton(1e-5, 1e-5)).",
    ),
    ZeroReason.TOLERANCE: _ZeroWording("", ""),
    ZeroReason.CANCELLATION: _ZeroWording(
        "cancels their effect: they are used, but any change of them gives terms that add up to 0 here. Those cancel "
        "at nearby values too",
        "Check the formula: a value minus itself is constant, and so is the sum or the norm of what was normalised. "
        "If they are not meant to matter, remove them.",
        "Check what this call gets: it may take the difference of equal values, or normalise them away. If they are "
        "not meant to matter, remove them.",
    ),
    ZeroReason.STATIONARY: _ZeroWording(
        "passes back a gradient of 0 at these values, but not at nearby ones. This is no minimum, and the gradient "
        "stays 0 while gradient descent moves any other leaves. Possibly the start is symmetric",
        "Add a little random noise to the starting values, so that none are equal or 0.",
    ),
}
_OF_A_PRODUCT = (ZeroReason.MASK, ZeroReason.ZERO_INIT)
_CHECK_CONDITION = "Check the condition. If it is a mask, skip the batches in which it is empty."
_CHECK_BRANCH = (
    "If it guards a singular point, the branch that it picks needs the right derivatives too: use a few terms of the "
    "series there, and not a constant."
)
_CHECK_DERIVATIVE = (
    "If they only add a constant, remove them or name them in frozen=. Otherwise check that the derivative is taken "
    "with respect to the right argument, that it is not 0, and that the loss uses it."
)


@to_finding.register
def zero_gradient(found: ZeroGradient) -> Finding:
    wording = _WORDINGS[found.reason]
    scope = "This holds for every input." if wording.every_input else "This holds for these inputs; others may differ."
    if found.reason == ZeroReason.UNUSED:
        scope = "This holds for every input that takes the same path through the Python code."
    finding = Finding(
        Kind.ZERO,
        f"{_cause(found)} {scope}",
        _fix(found),
        title=f"Zero gradient for {listed(found.leaves)}",
        phase=Phase.BACKWARD,
        leaves=list(found.leaves),
        details={"reason": found.reason, "every_input": wording.every_input},
    )
    if found.is_partial:
        finding.severity, finding.title = Severity.WARNING, "A second derivative in the loss is always 0"
    if found.root:
        finding.details["root"] = stored_root(found.root)
    return at_place(found.place, finding)


def _fix(found: ZeroGradient) -> str:
    if found.solve:
        return _scale_the_solve(found.solve)
    if found.reason == ZeroReason.UNUSED and found.differentiated:
        return _CHECK_DERIVATIVE
    if found.twin:
        return f"If they should train, compute the loss from its argument. Otherwise remove them, {_OR_FREEZE}"
    wording = _WORDINGS[ZeroReason.BRANCH if found.selects else found.reason]
    if found.place and found.place.library_frames:
        return wording.from_outside or wording.fix
    if found.selects and found.differentiated:
        return f"{_CHECK_CONDITION} {_CHECK_BRANCH}"
    return _CHECK_CONDITION if found.selects else wording.fix


def _cause(found: ZeroGradient) -> str:
    if found.reason == ZeroReason.UNUSED:
        return _unused(found)
    if found.place is None:
        if found.reason == ZeroReason.STATIONARY:
            return f"The loss {_predicate(found)}."
        return "Not located: the gradient is 0 here and nearby, and no operation was found that blocks it."
    subject = starting_with(found.place.operation)
    if found.step:
        subject = f"Inside {named(found.place.operation)}, {named(found.step)}"
    if found.differentiated and found.reason in _OF_A_PRODUCT and not found.selects:
        subject += ", or its derivative that the loss takes,"  # the two have the same line
    if not found.is_confirmed:
        return f"{subject} passes no gradient back. Possibly it {_predicate(found)}."
    return f"{subject} {_predicate(found)}."


def _unused(found: ZeroGradient) -> str:
    if found.twin:
        return (
            f"The loss never uses them. It does use {found.twin}, which has the same values as one of them, so "
            "possibly it reads a copy in place of its argument."
        )
    if found.place is None:
        return "The loss never uses them: no operation reads them."
    if found.differentiated:
        return (
            "They are used here, in a function that is differentiated inside the loss, but the loss takes nothing from "
            "it that depends on them. Possibly they only add a constant, which a derivative drops, or that "
            "derivative is 0 everywhere."
        )
    return "The loss never uses them: what is computed from them ends here."


def _predicate(found: ZeroGradient) -> str:
    extent = _range(found.operand)
    ranges = {
        "range": extent and f" ({extent})",
        "got": extent and f". It got {extent}",
        "compared": extent and f". The value that its condition compares is {extent}",
    }
    if found.solve:
        return _skipped(found.solve)
    if found.cast:
        return flushes(found.cast, "every entry")
    if found.reason == ZeroReason.PIECEWISE_LINEAR:
        return _piecewise_linear(found)
    if found.bound is not None:
        return f"got {extent}, and holds every entry at its bound of {show(found.bound)}, where its slope is 0"
    if found.selects:
        return f"picks other values in place of every entry that their gradient depends on{ranges['compared']}"
    return _WORDINGS[found.reason].predicate.format(**ranges)


def flushes(cast: NarrowCast, which: str) -> str:
    """What a cast does to some entries of a gradient. It follows the cast's name."""
    size = "" if cast.typical is None else f"Its entries are about {show(cast.typical, 2)}, and the"
    return (
        f"puts the gradient into {cast.dtype} too, in the backward pass, which rounds {which} to 0. "
        f"{size or 'The'} smallest {cast.dtype} is {show(cast.smallest, 2)}"
    )


def _piecewise_linear(found: ZeroGradient) -> str:
    if not found.has_no_curvature:
        return (
            "has a kink, and the loss uses a derivative that is taken through it. These leaves only decide which "
            "slope that derivative gets, so their gradient is its second derivative, which is 0"
        )
    cause = (
        "is piecewise linear, and so is the rest of the function that the loss differentiates twice. Its second "
        "derivative is therefore 0 everywhere, whatever the parameters"
    )
    if found.is_partial:
        return f"{cause}. Only the other terms of the loss train {listed(found.leaves)}"
    return cause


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
    return show(least) if least == largest else f"{show(least)} to {show(largest)}"
