"""Messages of `gg.audit`."""

import math

from ..enums import Kind
from ..evidence import audit
from ..evidence.place import Place
from ..finding import Finding
from ..phrases import starting_with
from ..scalars import show
from .dispatch import to_finding
from .origin import CONJUGATE_ONCE
from .place import at_place


def _finding(title: str, cause: str, fix: str = "", place: Place | None = None) -> Finding:
    return at_place(place, Finding(Kind.AUDIT, cause, fix, title=title))


@to_finding.register
def accidental_broadcast(found: audit.AccidentalBroadcast) -> Finding:
    cause = (
        f"{starting_with(found.place.operation)} combines shapes ({found.size},) and ({found.size}, 1). They broadcast "
        "to a square, which pairs each example with every other, and that is then summed."
    )
    fix = "Give both the same shape, with [:, 0] or .squeeze(-1)."
    return _finding("An accidental broadcast", cause, fix, found.place)


@to_finding.register
def double_softmax(found: audit.DoubleSoftmax) -> Finding:
    line = f" at {found.consumer.frames[0].place}" if found.consumer.frames else ""
    cause = (
        f"These probabilities go into {found.consumer.operation}{line}, which expects logits and applies a "
        "softmax again. The gradient is small, and the loss can't come near 0."
    )
    return _finding("A softmax before a cross-entropy", cause, "Pass the logits on, without this softmax.", found.place)


@to_finding.register
def key_reused_in_loop(found: audit.KeyReusedInLoop) -> Finding:
    cause = f"{starting_with(found.place.operation)} draws the same numbers in every iteration of the {found.loop}."
    return _finding("A PRNG key is reused", cause, "Scan over split keys, or fold the step into the key.", found.place)


@to_finding.register
def key_used_twice(found: audit.KeyUsedTwice) -> Finding:
    first = found.first_use
    lines = " from ".join(frame.place for frame in first.frames[:2])
    cause = f"This key was already used by {first.operation} at {lines}, so the two draws are not independent."
    fix = "Split the key with jax.random.split, and use each part once."
    return _finding("A PRNG key is reused", cause, fix, found.place)


@to_finding.register
def hidden_nan(found: audit.HiddenNan) -> Finding:
    cause = "On this batch it replaces a NaN or inf that the model computed."
    fix = "Remove it, and let gg.explain name the line that makes the value."
    return _finding("nan_to_num hides a fault", cause, fix, found.place)


def _leak(title: str, cause: str, fix: str, place: Place | None) -> Finding:
    return _finding(title, f"{cause} They are first affected here." if place else cause, fix, place)


@to_finding.register
def leak_between_examples(found: audit.LeakBetweenExamples) -> Finding:
    cause = f"Changing one example changed the output for others by up to {show(found.change, 3)}."
    fix = "Check the axes of the reductions, reshapes and transposes."
    if found.normalises_over_batch:
        fix = "Evaluate with running statistics."
    return _leak("Examples in a batch influence each other", cause, fix, found.place)


@to_finding.register
def leak_from_future(found: audit.LeakFromFuture) -> Finding:
    change = show(found.change, 3)
    cause = f"Changing the inputs from position {found.time} on changed earlier outputs by up to {change}."
    fix = "Check the attention mask, the padding of convolutions, and any normalisation over time."
    return _leak("The model sees the future", cause, fix, found.place)


@to_finding.register
def unexpected_first_loss(found: audit.UnexpectedFirstLoss) -> Finding:
    expected = f"ln({found.classes}) = {show(math.log(found.classes))}"
    cause = f"It is {show(found.loss)}, and a model that knows nothing yet gives {expected}."
    return _finding("The first loss is off", cause, "Average the loss over the batch, and start the last layer small.")


@to_finding.register
def unexpected_logit_gradient(found: audit.UnexpectedLogitGradient) -> Finding:
    cause = f"Its norm is {show(found.norm, 3)}, and a mean cross-entropy gives {show(found.expected, 3)}."
    fix = "Look for a softmax before the cross-entropy, a sum in place of a mean, or a stray factor."
    return _finding("The gradient at the logits has the wrong size", cause, fix)


@to_finding.register
def random_evaluation(found: audit.RandomEvaluation) -> Finding:
    cause = f"Two evaluations of the same model on the same batch differ by up to {show(found.largest_difference, 3)}."
    return _finding("Evaluation is random", cause, "Switch dropout and other noise off for evaluation.")


@to_finding.register
def gradient_carried_over(found: audit.GradientCarriedOver) -> Finding:
    cause = (
        f"With the same parameters, batch and key, the second step's gradient is {found.ratio:.2f} times the first's."
    )
    fix = "Start each step from a fresh gradient. To accumulate on purpose, use optax.MultiSteps."
    return Finding(Kind.AUDIT, cause, fix, title="Gradients carry over between steps", leaves=list(found.leaves))


@to_finding.register
def batch_not_fitted(found: audit.BatchNotFitted) -> Finding:
    loss = "cross-entropy" if found.is_classifier else "loss"
    cause = (
        f"After {found.steps} Adam steps on one batch, at a learning rate of {found.learning_rate:g}, "
        f"its {loss} is {show(found.reached, 3)}, not under {show(found.goal, 3)}."
    )
    fix = "Fix the other failed checks first; then look at the labels, the loss and the update."
    return _finding("The model can't fit one batch", cause, fix)


@to_finding.register
def step_not_conjugated(found: audit.StepNotConjugated) -> Finding:
    cause = (
        f"In {found.steps} Adam steps on one batch, the loss goes from {show(found.first, 3)} to "
        f"{show(found.reached, 3)}. With the imaginary parts of the updates flipped, it falls to "
        f"{show(found.conjugated, 3)}."
    )
    return _finding("A conjugate is missing, or taken twice", cause, CONJUGATE_ONCE)


@to_finding.register
def detector_crashed(found: audit.DetectorCrashed) -> Finding:
    return _finding(f"The check {found.name} could not run", f"It raised {found.error_type}: {found.message}")


@to_finding.register
def detector_failed(found: audit.DetectorFailed) -> Finding:
    return _finding(f"The check {found.name} failed", found.cause)
