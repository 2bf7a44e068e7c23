"""Messages for a watched run whose loss has risen slowly, because some leaves kept growing."""

from typing import Any

from ..enums import Kind, Severity
from ..evidence.origin import ActivationKind, Divergence, LossClimb
from ..finding import Finding
from ..phrases import listed
from ..scalars import number

_NAMES = {
    ActivationKind.ATTENTION: "The attention logits",
    ActivationKind.TEMPERATURE: "The scaled logits",
    ActivationKind.SOFTMAX: "The logits",
    ActivationKind.SATURATING: "The inputs of a saturating function",
}
_CURES = {
    ActivationKind.ATTENTION: (
        "Normalise the queries and the keys before their product, with a layer norm or an RMS norm over each head."
    ),
    ActivationKind.TEMPERATURE: (
        "Bound the temperature: clip it after each update, or use `limit * jax.nn.sigmoid(raw)` for the scale."
    ),
    ActivationKind.SOFTMAX: "Add a z-loss on these logits: `1e-4 * jnp.mean(jax.nn.logsumexp(logits, axis=-1) ** 2)`.",
    ActivationKind.SATURATING: "Normalise these inputs, as a layer norm does.",
    None: "Hold it back with weight decay, or bound it by its form, as `limit * jnp.tanh(raw / limit)` does.",
}


def climb(symptom: LossClimb, origin: Divergence) -> Finding:
    cause = f"The loss has risen from about {symptom.lowest:.4g} at step {symptom.since} to {symptom.level:.4g}."
    frames = (origin.activation and origin.activation.frames) or origin.frames
    return Finding(Kind.SPIKE, cause, "", Severity.WARNING, "the loss diverges slowly", frames=list(frames))


def stored(origin: Divergence) -> dict[str, Any]:
    """The keys that it has in `details["origin"]`."""
    first = origin.leaves[0]
    keys = {"kind": "drift", "step": first.steps[0], "leaves": [leaf.name for leaf in origin.leaves]}
    keys["sizes"] = [number(first.sizes[0]), number(first.sizes[-1])]
    if grown := origin.activation:
        keys["activation"] = {"kind": grown.kind.value, "sizes": [number(grown.held), number(grown.size)]}
    return keys


def text(origin: Divergence) -> str:
    first, *others = origin.leaves
    verb = "grown" if first.sizes[-1] > first.sizes[0] else "shrunk"
    sentences = [
        f"{first.name} has {verb} since step {first.steps[0]}: its largest magnitude went from "
        f"{first.sizes[0]:.3g} to {first.sizes[-1]:.3g}."
    ]
    if others:
        sentences.append(f"{listed([leaf.name for leaf in others])} drifted too.")
    held = "them held at their sizes from the time of the lowest loss" if others else f"it held at {first.held:.3g}"
    start, end = origin.replayed
    sentences.append(f"With {held}, a replay of steps {start} to {end} ends at a loss of {origin.held_level:.4g}.")
    if grown := origin.activation:
        sentences.append(
            f"{_NAMES[grown.kind]} on this line reach {grown.size:.3g}, and {grown.held:.3g} with "
            f"{'the leaves' if others else 'the leaf'} scaled back."
        )
    return " ".join(sentences)


def advice(origin: Divergence) -> str:
    cure = _CURES[origin.activation.kind if origin.activation else None]
    whose = "these leaves'" if origin.leaves[1:] else "this leaf's"
    return f"{cure} That is the usual cure, and was not tried. Also check {whose} learning rate and weight decay."
