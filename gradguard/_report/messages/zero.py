"""Messages for gradients that are all zero."""

from typing import NamedTuple

from ..evidence import Range, ZeroGradient, ZeroReason
from ..kinds import Kind, Phase
from ..model import Finding, show
from ..phrases import listed, starting_with
from .place import at_place

_STRAIGHT_THROUGH = "a straight-through estimator: x + jax.lax.stop_gradient(hard - x)"


class _Wording(NamedTuple):
    """What is said of the operation, with `{range}` for that of its operand; the fix; whether it always holds."""

    predicate: str
    fix: str
    every_input: bool = False


_WORDINGS = {
    ZeroReason.DEAD_RELU: _Wording(
        "passes no gradient back: its input is not positive wherever one arrives{range}",
        "Lower the learning rate, reset the biases or normalise the input, or use jax.nn.leaky_relu or gelu.",
    ),
    ZeroReason.SINGLE: _Wording(
        "runs over an axis of size 1, so its result is constant",
        "Check the axis. For a single score, use jax.nn.sigmoid.",
        every_input=True,
    ),
    ZeroReason.SATURATION: _Wording(
        "is saturated: its input{range} is so far out that its slope rounds to 0",
        "Rescale or standardise its input, or start the weights smaller.",
    ),
    ZeroReason.CLIP: _Wording(
        "holds every entry at its bound{range}, where its slope is 0",
        f"Widen the bounds, squash with jnp.tanh or jax.nn.softplus, or use {_STRAIGHT_THROUGH}.",
    ),
    ZeroReason.UNDERFLOW: _Wording(
        "makes the gradient so small that it rounds to 0{range}",
        "Rescale its operands or the loss, work with logarithms, or use a wider dtype.",
    ),
    ZeroReason.ZERO_INIT: _Wording(
        "multiplies by parameters that are all zero and get no gradient either",
        "Start one of the two factors at random values.",
    ),
    ZeroReason.MASK: _Wording(
        "drops every entry that depends on them: its mask or other factor is zero there",
        "Check how that mask or factor is built, and skip batches in which it is empty.",
    ),
    ZeroReason.DROPPED: _Wording(
        "leaves out or overwrites every entry that depends on them",
        "Check what it selects, or name these leaves in frozen=.",
    ),
    ZeroReason.BRANCH: _Wording(
        "never takes the branch that uses them",
        "Check the condition, or blend the branches smoothly.",
    ),
    ZeroReason.RULE: _Wording(
        "has a custom derivative that returns 0",
        "Check the rule, with gg.explain(fun, verify=True).",
    ),
    ZeroReason.STOP_GRADIENT: _Wording(
        "cuts the only path to the loss",
        "Remove it, or name these leaves in frozen= if they are meant to stay fixed.",
        every_input=True,
    ),
    ZeroReason.ROUNDING: _Wording(
        "is a step function, with slope 0 everywhere",
        f"Use {_STRAIGHT_THROUGH}.",
        every_input=True,
    ),
    ZeroReason.ARGMAX: _Wording(
        "gives an index, which has no slope",
        "Weight the result by the softmax probabilities, or use a softmax with a temperature.",
        every_input=True,
    ),
    ZeroReason.INTEGER_CAST: _Wording(
        "gives integers, which have no slope",
        f"Stay in floating point, or use {_STRAIGHT_THROUGH}.",
        every_input=True,
    ),
    ZeroReason.COMPARISON: _Wording(
        "gives true or false, which has no slope",
        "Use a soft threshold such as jax.nn.sigmoid((a - b) / width), or a surrogate gradient.",
        every_input=True,
    ),
    ZeroReason.UNUSED: _Wording("", "Use them or remove them, or name them in frozen=.", every_input=True),
    ZeroReason.FLAT: _Wording(
        "has slope 0 here and nearby{range}",
        "Start from other values, or use a smooth replacement.",
    ),
}


def zero_gradient(found: ZeroGradient) -> Finding:
    wording = _WORDINGS[found.reason]
    scope = "This holds for every input." if wording.every_input else "This holds for these inputs; others may differ."
    finding = Finding(
        Kind.ZERO,
        f"{_cause(found)} {scope}",
        wording.fix,
        title=f"Zero gradient for {listed(found.leaves)}",
        phase=Phase.BACKWARD,
        leaves=list(found.leaves),
        details={"reason": found.reason, "every_input": wording.every_input},
    )
    return at_place(found.place, finding)


def _cause(found: ZeroGradient) -> str:
    if found.reason == ZeroReason.UNUSED:
        if found.place is None:
            return "The loss never uses them."
        return "The loss never uses them: what is computed from them ends here."
    if found.place is None:
        return "Not located: no single operation cuts the flow."
    predicate = _WORDINGS[found.reason].predicate.format(range=_range(found.operand))
    return f"{starting_with(found.place.operation)} {predicate}."


def _range(extent: Range | None) -> str:
    if extent is None:
        return ""
    least, largest = extent
    if least == largest:
        return f" ({show(least)})"
    return f" (from {show(least)} to {show(largest)})"
