"""Detectors that train a copy of the model for a few steps."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._calls.names import leaf_names
from .._jax.arrays import is_key
from .._jaxpr.flat import substituted, value_and_grads
from .._jaxpr.interpreter import Interpreter
from .._jaxpr.rewrite.side_effects import quiet_rule
from .._replay.bounded import BoundedFunction, Runaway
from .._report.evidence.audit import BatchNotFitted, GradientCarriedOver, StepNotConjugated
from .cached_setup import CachedSetup
from .untrained import log_softmax

# Two gradients may differ by rounding. If the first is carried over in full, the second is twice as large.
SAME_GRADIENT_RTOL = 1e-3
# Projected onto the first gradient, one from another random draw is about as large. One that is carried over is larger.
CARRIED_OVER_RATIO = 1.1
TINY = 1e-300  # keeps a first gradient of zero from being a divisor of zero

# Fitting one batch. Ten times Adam's customary rate lets a small model do it within one round of steps. A slower model
# gets further rounds, up to a limit that keeps the audit short.
LEARNING_RATE = 1e-2
STEPS, ROUNDS = 60, 5
PROGRESS = 0.8  # a round that doesn't bring the loss under this share of what it was is the last
TARGET = 0.05  # a cross-entropy at which the right class gets a probability of about 95%
# Sequences that start alike and go on differently can't all be predicted. So their goal is a share of the first loss.
SEQUENCE_TARGET_SHARE = 0.25
LOSS_DROP = 0.1  # the minimum of an arbitrary loss is unknown, so it only has to fall by this share
TRAINING = "training on one batch"

_Rounds = Iterator[tuple[Any, float]]  # after each round: the model, and the lowest loss in it or, if unknown, NaN


def _users_steps(setup: CachedSetup, optimizer: Any, keys: Any) -> Iterator[tuple[Any, Any]]:
    """Run the user's `train_step` once for each key, and yield the model and the state after each step."""
    model, state = setup.start_of_training(optimizer)
    for key in keys:
        model, state = setup.take_step(optimizer, model, state, setup.batch, key)
        yield model, state


class _LastGradient(NamedTuple):
    """The state of an optimizer that changes no parameter, and keeps the gradient that it was given."""

    grads: Any


def gradient_carried_over(setup: CachedSetup) -> GradientCarriedOver | None:
    """Takes two steps on the same parameters, batch and key, which should give the same gradient."""
    import optax

    zeros = lambda tree: jax.tree.map(jnp.zeros_like, tree)
    update: Any = lambda grads, state, params=None: (zeros(grads), _LastGradient(grads))
    optimizer = optax.GradientTransformation(lambda params: _LastGradient(zeros(params)), update)
    is_ours = lambda node: isinstance(node, _LastGradient)
    gradients, has_own_keys = [], False
    for model, state in _users_steps(setup, optimizer, [setup.key] * 2):
        last = next(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)), None)
        if last is None:
            setup.skip("train_step didn't return the state of the optimizer that it was given")
        gradients.append(jax.tree.map(np.array, last.grads))  # a copy, since the next step may donate the state
        has_own_keys = any(map(is_key, filter(eqx.is_array, jax.tree.leaves((model, state)))))

    flat = lambda tree: np.concatenate([np.ravel(x).astype(np.complex128) for x in jax.tree.leaves(tree)])
    first, second = map(flat, gradients)
    if not np.isfinite(first).all():
        setup.skip("the gradient is not finite")
    if np.linalg.norm(second - first) <= SAME_GRADIENT_RTOL * np.linalg.norm(first):
        return None
    ratio = np.vdot(first, second).real / max(np.vdot(first, first).real, TINY)
    if ratio < CARRIED_OVER_RATIO and has_own_keys:
        setup.skip("the step draws from keys of its own, so two steps can't be given the same one")
    return GradientCarriedOver(ratio, leaf_names(gradients[0], "model"))


def _rounds_on_traced_loss(setup: CachedSetup, optimizer: Any) -> _Rounds:
    """Train without a `train_step`, by differentiating the jaxpr of the loss."""
    import optax

    subject = setup.subject
    traced, wrt = subject.traced, subject.wrt
    loss_and_grads = value_and_grads(Interpreter(traced.jaxpr, quiet_rule, sealed=True), wrt)
    # Training can lead to parameters at which a solver never ends.
    bounded = setup.budget.run(TRAINING, lambda: BoundedFunction(loss_and_grads, traced.values, runs=STEPS))

    @jax.jit
    def train(carry: Any, values: Any) -> Any:
        def step(carry: Any, _: Any) -> Any:
            params, state = carry
            (outs, grads), finished = bounded(*substituted(values, wrt, params))
            updates, state = optimizer.update(jax.tree.map(jnp.conj, grads), state, params)
            return (optax.apply_updates(params, updates), state), (outs[0], finished)

        carry, (losses, finished) = jax.lax.scan(step, carry, length=STEPS)
        return carry, jnp.nanmin(losses), finished.all()

    leaves, tree = jax.tree.flatten(setup.model)
    argument_name = subject.leaves[0].split("[")[0].split(".")[0]
    names = leaf_names(setup.model, argument_name)
    params = [jnp.asarray(traced.values[i], jnp.result_type(traced.values[i])) for i in wrt]
    carry = params, optimizer.init(params)
    for _ in range(ROUNDS):
        carry, lowest, finished = setup.budget.run(TRAINING, functools.partial(train, carry, traced.values))
        if not finished:
            raise Runaway
        trained = dict(zip(subject.leaves, carry[0]))
        yield tree.unflatten(map(trained.get, names, leaves)), float(lowest)


def _rounds_of_users_step(setup: CachedSetup, optimizer: Any) -> _Rounds:
    steps = _users_steps(setup, optimizer, jax.random.split(setup.key, STEPS * ROUNDS))
    for done in range(1, STEPS * ROUNDS + 1):
        setup.budget.deadline.begin(TRAINING)
        model, _ = next(steps)
        if done % STEPS == 0:
            yield model, math.nan


def _has_running_statistics(setup: CachedSetup, logits: Callable[..., Any]) -> bool:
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


def overfit_one_batch(setup: CachedSetup) -> BatchNotFitted | StepNotConjugated | None:
    """Trains on the batch in rounds, until the loss reaches its goal or stops falling."""
    import optax

    first, logits = setup.first_loss, setup.logits
    if not math.isfinite(first):
        setup.skip("the loss is not finite")

    def training_loss(model: Any, lowest: float) -> float:
        loss = lowest if math.isfinite(lowest) else setup.call_jitted(setup.loss, model)
        return float(loss[0] if isinstance(loss, tuple) else loss)

    def cross_entropy(logits: Any) -> float:
        return float(-np.mean(np.sum(setup.targets * log_softmax(np.asarray(logits, np.float64)), axis=-1)))

    # Running statistics lag behind the parameters by hundreds of steps, so logits that use them can't show a fit yet.
    logits_lag = functools.cache(lambda: logits is not None and _has_running_statistics(setup, logits))

    def measure(model: Any, lowest: float) -> float:
        if logits is None:
            return training_loss(model, lowest)
        # Dropout can hide a fit from the logits, and running statistics can hide it from the evaluation.
        found = [cross_entropy(setup.call_jitted(logits, model))]
        outputs = setup.evaluate and setup.call_jitted(setup.evaluate, model)
        if np.shape(outputs) == setup.first_logits.shape:
            found.append(cross_entropy(outputs))
        if model is not setup.model and min(found) > TARGET and logits_lag():
            found.append(training_loss(model, lowest))
        return min(found)

    if setup.train_step and any(jnp.iscomplexobj(setup.subject.traced.values[i]) for i in setup.subject.wrt):
        adam = optax.adam(LEARNING_RATE)
        flipped = optax.chain(adam, optax.stateless(lambda updates, _: jax.tree.map(jnp.conj, updates)))
        own, conjugated = (training_loss(*next(_rounds_of_users_step(setup, each))) for each in (adam, flipped))
        if conjugated < first and not own <= conjugated + LOSS_DROP * (first - conjugated):
            return StepNotConjugated(STEPS, first, own, conjugated)

    if logits is None:
        reached, goal = first, first - LOSS_DROP * abs(first)
    else:
        reached = measure(setup.model, first)
        goal = TARGET if setup.targets.ndim == 2 else SEQUENCE_TARGET_SHARE * reached
    rounds = _rounds_of_users_step if setup.train_step else _rounds_on_traced_loss
    steps = 0
    for model, lowest in rounds(setup, optax.adam(LEARNING_RATE)):
        before, reached, steps = reached, measure(model, lowest), steps + STEPS
        if reached <= goal:
            return None
        if not reached < PROGRESS * before:
            break
    return BatchNotFitted(steps, LEARNING_RATE, reached, goal, is_classifier=logits is not None)
