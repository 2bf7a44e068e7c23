"""Detectors that look at the first loss and gradient, and at a few steps of training."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import leaf_names
from .._jaxpr.flat import substituted, value_and_grads
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.local import quiet_rule
from .._replay.bounded import BoundedFunction, Runaway
from .._report import Finding, show
from .setup import Setup, copied, takes_key

# Random logits of a sensible size put the first loss a little above ln(classes). A sum over the batch multiplies it.
INIT_LOSS_RTOL = 0.25
# Label smoothing or weights change the gradient at the logits a little. A sum in place of a mean multiplies it by the
# number of examples.
LOGIT_GRAD_FACTOR = 4
# The logits inside the loss are known by their extremes, which two programs may round differently.
SAME_LOGITS_RTOL = 1e-4
# Two evaluations may differ by float32 rounding, as when a GPU adds in another order.
SAME_OUTPUT_RTOL, SAME_OUTPUT_ATOL = 1e-5, 1e-7
# So may two gradients. One that is carried over in full makes the second step's twice the first's.
SAME_GRADIENT_RTOL = 1e-3
# Along the first gradient, another random draw should give no more than about the first, and carrying over gives more.
CARRIED_OVER_RATIO = 1.1
TINY = 1e-300  # keeps a first gradient of zero from being a divisor of zero

# Fitting one batch. Ten times Adam's customary rate lets a small model do it within one round of steps. A slower model
# gets further rounds, up to a limit that keeps the audit short.
LEARNING_RATE = 1e-2  # the finding's text quotes it
STEPS, ROUNDS = 60, 5
PROGRESS = 0.8  # a round that doesn't bring the loss under this share of what it was is the last
TARGET = 0.05  # a cross-entropy at which the right class gets a probability of about 95%
SEQUENCE_TARGET_SHARE = 0.25  # of the first cross-entropy: sequences that start alike and go on differently set a floor
LOSS_DROP = 0.1  # the minimum of an arbitrary loss is unknown, so it only has to fall by this share
TRAINING = "training on one batch"


def failure(title: str, cause: str, fix: str, **fields: Any) -> Finding:
    return Finding("audit", cause, fix, title=title, **fields)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def _loss(setup: Setup) -> float:
    return (setup._flow.extent(setup._flow.graph.outputs[0]) or (math.nan,))[0]


def init_loss(setup: Setup) -> Finding | None:
    classes = setup._logits.shape[-1]
    if classes < 2:
        setup.skip("needs logits for at least 2 classes")
    loss, expected = _loss(setup), math.log(classes)
    if abs(loss - expected) <= INIT_LOSS_RTOL * expected:
        return None
    cause = f"It is {show(loss)}, and a model that knows nothing yet gives ln({classes}) = {show(expected)}."
    return failure("The first loss is off", cause, "Average the loss over the batch, and start the last layer small.")


def logit_grad_scale(setup: Setup) -> Finding | None:
    logits, targets, flow = setup._logits, setup._targets, setup._flow
    same = lambda slot: (
        flow.graph.avals[slot].size == logits.size
        and np.allclose(flow.extent(slot) or (), (logits.min(), logits.max()), rtol=SAME_LOGITS_RTOL)
    )
    slot = next(filter(same, sorted(flow.backflow)), None)
    if slot is None:
        setup.skip("the loss doesn't compute the values that logits= gives")
    found = flow.gradient(slot) or 0.0
    expected = float(np.linalg.norm(np.exp(_log_softmax(logits)) - targets)) / math.prod(logits.shape[:-1])
    if expected / LOGIT_GRAD_FACTOR <= found <= expected * LOGIT_GRAD_FACTOR:
        return None
    cause = f"Its norm is {show(found, 3)}, and a mean cross-entropy gives {show(expected, 3)}."
    fix = "Look for a softmax before the cross-entropy, a sum in place of a mean, or a stray factor."
    return failure("The gradient at the logits has the wrong size", cause, fix)


def _evaluation(setup: Setup) -> Callable[..., Any]:
    return setup.evaluate or setup.skip("needs evaluate=, the function that runs the model for evaluation")


def eval_determinism(setup: Setup) -> Finding | None:
    evaluate, model = _evaluation(setup), copied(setup.model)
    # The same model object serves twice, uncompiled: a Flax module draws from its own stream of keys.
    keys = [(key,) if takes_key(evaluate, 2) else () for key in jax.random.split(setup.key)]
    first, second = (jax.tree.leaves(evaluate(model, setup.batch, *key)) for key in keys)
    if all(np.allclose(a, b, SAME_OUTPUT_RTOL, SAME_OUTPUT_ATOL, equal_nan=True) for a, b in zip(first, second)):
        return None
    gap = max(
        float(np.max(np.abs(np.asarray(a, float) - np.asarray(b, float)), initial=0)) for a, b in zip(first, second)
    )
    cause = f"Two evaluations of the same model on the same batch differ by up to {show(gap, 3)}."
    return failure("Evaluation is random", cause, "Switch dropout and other noise off for evaluation.")


class _Seen(NamedTuple):
    """The state of an optimizer with learning rate 0, which keeps the last gradient that it was given."""

    grads: Any


def _trainer(setup: Setup, optimizer: Any) -> tuple[Callable[..., Any], Any, Any]:
    """The user's step as a function of model, state and key; and the model and state to start from."""
    step = setup.train_step
    assert step is not None
    model = copied(setup.model)
    state = (
        setup.init_state(optimizer, model)
        if setup.init_state
        else optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    )
    keyed = takes_key(step, 4)
    return (lambda model, state, key: step(optimizer, model, state, setup.batch, *((key,) * keyed))[:2]), model, state


def grad_accumulation(setup: Setup) -> Finding | None:
    import optax

    if setup.train_step is None:
        setup.skip("needs train_step=, the user's own step")
    zeros = lambda tree: jax.tree.map(jnp.zeros_like, tree)
    update: Any = lambda grads, state, params=None: (zeros(grads), _Seen(grads))
    spy = optax.GradientTransformation(lambda params: _Seen(zeros(params)), update)
    step, model, state = _trainer(setup, spy)
    seen = []
    for _ in range(2):
        model, state = step(model, state, setup.key)
        kept = [
            node for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, _Seen)) if isinstance(node, _Seen)
        ]
        if not kept:
            setup.skip("train_step didn't return the state of the optimizer that it was given")
        seen.append(jax.tree.map(np.array, kept[0].grads))
    first, second = (
        np.concatenate([np.ravel(x).astype(np.complex128) for x in jax.tree.leaves(tree)]) for tree in seen
    )
    if not np.isfinite(first).all():
        setup.skip("the gradient is not finite")
    if np.linalg.norm(second - first) <= SAME_GRADIENT_RTOL * np.linalg.norm(first):
        return None
    ratio = np.vdot(first, second).real / max(np.vdot(first, first).real, TINY)
    if ratio < CARRIED_OVER_RATIO and any(
        jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)
        for x in jax.tree.leaves((model, state))
        if eqx.is_array(x)
    ):
        setup.skip("the step draws from keys of its own, so two steps can't be given the same one")
    cause = f"With the same parameters, batch and key, the second step's gradient is {ratio:.2f} times the first's."
    fix = "Start each step from a fresh gradient. To accumulate on purpose, use optax.MultiSteps."
    return failure("Gradients carry over between steps", cause, fix, leaves=leaf_names(seen[0], "model"))


def _own_training(setup: Setup, optimizer: Any) -> Callable[[], tuple[Any, float]]:
    """A function that trains for a round, on the traced loss, and gives the model and the lowest loss met."""
    import optax

    subject = setup._subject
    traced, moving = subject.traced, subject.wrt
    both = value_and_grads(Interpreter(traced.jaxpr, quiet_rule, sealed=True), moving)
    # Training can lead to parameters at which a solver never ends.
    bounded = setup._budget.run(TRAINING, lambda: BoundedFunction(both, traced.values, runs=STEPS))

    @jax.jit
    def train(params: Any, state: Any, values: Any) -> Any:
        def step(carry: Any, _: Any) -> Any:
            (outs, grads), finished = bounded(*substituted(values, moving, carry[0]))
            updates, state = optimizer.update(jax.tree.map(jnp.conj, grads), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), (outs[0], finished)

        carry, (losses, finished) = jax.lax.scan(step, (params, state), length=STEPS)
        return carry, jnp.nanmin(losses), finished.all()

    params = [jnp.asarray(traced.values[i], jnp.result_type(traced.values[i])) for i in moving]
    carry = [(params, optimizer.init(params))]

    def run() -> tuple[Any, float]:
        carry[0], lowest, finished = setup._budget.run(TRAINING, lambda: train(*carry[0], traced.values))
        if not finished:
            raise Runaway
        trained = dict(zip(subject.leaves, carry[0][0]))
        leaves, tree = jax.tree.flatten(setup.model)
        root = subject.leaves[0].split("[")[0].split(".")[0]
        return tree.unflatten(
            [trained.get(name, leaf) for name, leaf in zip(leaf_names(setup.model, root), leaves)]
        ), float(lowest)

    return run


def _users_training(setup: Setup, optimizer: Any) -> Callable[[], tuple[Any, float]]:
    step, *carry = _trainer(setup, optimizer)
    keys = iter(jax.random.split(setup.key, STEPS * ROUNDS))

    def run() -> tuple[Any, float]:
        for _ in range(STEPS):
            setup._budget.deadline.begin(TRAINING)
            carry[:] = step(*carry, next(keys))
        return carry[0], math.nan

    return run


def _has_running_statistics(setup: Setup, logits: Callable[..., Any]) -> bool:
    """Whether the logits depend on an array that the loss doesn't, as in a batch norm that is set for evaluation."""

    def leaves_used_by(fun: Callable[..., Any]) -> list[bool]:
        def size(model: Any) -> jax.Array:
            return jnp.sum(jnp.square(jax.tree.leaves(setup.call(fun, model))[0]))

        return [bool(np.any(grad)) for grad in jax.tree.leaves(eqx.filter_jit(eqx.filter_grad(size))(setup.model))]

    try:
        pairs = zip(leaves_used_by(logits), leaves_used_by(setup.loss))
    except (TypeError, ValueError, NotImplementedError):  # logits= need not be differentiable, or even traceable
        return False
    return any(by_logits and not by_loss for by_logits, by_loss in pairs)


def overfit_one_batch(setup: Setup) -> Finding | None:
    """Training goes on past the first 60 steps only while it is getting somewhere."""
    import optax

    first = _loss(setup)
    if not math.isfinite(first):
        setup.skip("the loss is not finite")
    train = (_users_training if setup.train_step else _own_training)(setup, optax.adam(LEARNING_RATE))

    def training_loss(model: Any, lowest: float) -> float:
        loss = lowest if math.isfinite(lowest) else setup._compiled(setup.loss, model)
        return float(loss[0] if isinstance(loss, tuple) else loss)

    def cross_entropy(logits: Any) -> float:
        return float(-np.mean(np.sum(setup._targets * _log_softmax(np.asarray(logits, np.float64)), axis=-1)))

    # Running statistics trail the parameters by hundreds of steps, so what reads them can't show a fit this early.
    logits_lag = functools.cache(lambda: setup.logits is not None and _has_running_statistics(setup, setup.logits))

    def measure(model: Any, lowest: float) -> float:
        if setup.logits is None:
            return training_loss(model, lowest)
        # Dropout can hide a fit from the logits, and running statistics can hide it from the evaluation.
        found = [cross_entropy(setup._compiled(setup.logits, model))]
        outputs = setup.evaluate and setup._compiled(setup.evaluate, model)
        if np.shape(outputs) == setup._logits.shape:
            found.append(cross_entropy(outputs))
        if model is not setup.model and min(found) > TARGET and logits_lag():
            found.append(training_loss(model, lowest))
        return min(found)

    if setup.logits is None:
        what, before, goal = "loss", first, first - LOSS_DROP * abs(first)
    else:
        what, before = "cross-entropy", measure(setup.model, first)
        goal = TARGET if setup._targets.ndim == 2 else SEQUENCE_TARGET_SHARE * before
    steps, reached = 0, before
    while steps < STEPS * ROUNDS and (not steps or reached < PROGRESS * before):
        before, reached, steps = reached, measure(*train()), steps + STEPS
        if reached <= goal:
            return None
    cause = (
        f"After {steps} Adam steps at 1e-2 on one batch, its {what} is {show(reached, 3)}, not under {show(goal, 3)}."
    )
    return failure(
        "The model can't fit one batch",
        cause,
        "Fix the other failed checks first; then look at the labels, the loss and the update.",
    )
