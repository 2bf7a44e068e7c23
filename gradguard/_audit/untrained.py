"""Detectors that compare the untrained model's outputs, loss and gradient with what they should be."""

import math

import jax
import numpy as np

from .._report.evidence.audit import RandomEvaluation, UnexpectedFirstLoss, UnexpectedLogitGradient
from .cached_setup import CachedSetup
from .setup import takes_key

# Random logits of a sensible size put the first loss a little above ln(classes). A sum over the batch multiplies it.
INIT_LOSS_RTOL = 0.25
# Label smoothing or weights change the gradient at the logits a little. A sum in place of a mean multiplies it by the
# number of examples.
LOGIT_GRAD_FACTOR = 4
# The logits inside the loss are recognised by their least and largest entry, which two programs may round differently.
SAME_LOGITS_RTOL = 1e-4
# Two evaluations may differ by float32 rounding, as when a GPU adds in another order.
SAME_OUTPUT_RTOL, SAME_OUTPUT_ATOL = 1e-5, 1e-7


def log_softmax(x: np.ndarray) -> np.ndarray:
    """In NumPy, which has 64 bits and compiles nothing."""
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def init_loss(setup: CachedSetup) -> UnexpectedFirstLoss | None:
    classes = setup.first_logits.shape[-1]
    if classes < 2:
        setup.skip("needs logits for at least 2 classes")
    if abs(setup.first_loss - math.log(classes)) <= INIT_LOSS_RTOL * math.log(classes):
        return None
    return UnexpectedFirstLoss(setup.first_loss, classes)


def logit_grad_scale(setup: CachedSetup) -> UnexpectedLogitGradient | None:
    logits, targets, flow = setup.first_logits, setup.targets, setup.flow

    def holds_the_logits(slot: int) -> bool:
        if flow.graph.avals[slot].size != logits.size:
            return False
        return np.allclose(flow.extent(slot) or (), (logits.min(), logits.max()), rtol=SAME_LOGITS_RTOL)

    slot = next(filter(holds_the_logits, sorted(flow.gradient_stats)), None)
    if slot is None:
        setup.skip("the loss doesn't compute the values that logits= gives")
    norm = flow.gradient(slot) or 0.0
    # The gradient of a mean cross-entropy is (softmax - targets) / examples.
    expected = float(np.linalg.norm(np.exp(log_softmax(logits)) - targets)) / math.prod(logits.shape[:-1])
    if expected / LOGIT_GRAD_FACTOR <= norm <= expected * LOGIT_GRAD_FACTOR:
        return None
    return UnexpectedLogitGradient(norm, expected)


def eval_determinism(setup: CachedSetup) -> RandomEvaluation | None:
    evaluate = setup.evaluate or setup.skip("needs evaluate=, the function that runs the model for evaluation")
    # One model object is called twice, and not under `jit`, so that a Flax module advances its own stream of keys.
    model = setup.copy_of_model()
    keys = [(key,) if takes_key(evaluate, 2) else () for key in jax.random.split(setup.key)]
    pairs = list(zip(*(jax.tree.leaves(evaluate(model, setup.batch, *key)) for key in keys)))
    if all(np.allclose(a, b, SAME_OUTPUT_RTOL, SAME_OUTPUT_ATOL, equal_nan=True) for a, b in pairs):
        return None
    differences = [np.abs(np.asarray(a, float) - np.asarray(b, float)) for a, b in pairs]
    return RandomEvaluation(max(float(np.max(difference, initial=0)) for difference in differences))
