"""Five bugs are planted in an MLP classifier, one at a time, and `gg.audit` looks for them."""

import argparse
import functools
import json

import jax
import jax.numpy as jnp
import optax

import gradguard as gg

BUGS = ["stale_gradients", "double_softmax", "dropout_in_eval", "broadcast_weights", "detached_layer"]
DETECTORS = ["init_loss", "logit_grad_scale", "shape_contract", "eval_determinism", "unused_params"]
DETECTORS += ["grad_accumulation", "overfit_one_batch"]
OTHERS = ["double_softmax", "key_reuse", "batch_independence", "causality", "hidden_nan", "finite_gradients"]
OTHERS += ["gradient_scale", "correct_gradients"]
SIZES, BATCH = (16, 32, 16, 8), 32


def make(seed):
    *keys, x, y, w = jax.random.split(jax.random.key(seed), 6)
    model = [
        {"w": gain * jax.random.normal(key, (n, m)) / n**0.5, "b": jnp.zeros(m)}
        for key, n, m, gain in zip(keys, SIZES, SIZES[1:], (1.4, 1.4, 0.3))
    ]
    weights = jax.random.uniform(w, (BATCH,), minval=0.5, maxval=1.5)
    labels = jax.random.randint(y, (BATCH,), 0, SIZES[-1])
    return model, {"x": jax.random.normal(x, (BATCH, SIZES[0])), "y": labels, "weights": weights / weights.mean()}


def audit(bug, seed=0, skip=()):
    def logits(model, batch, key, dropout=True):
        hidden = jax.nn.relu(batch["x"] @ model[0]["w"] + model[0]["b"])
        if bug == "detached_layer":
            hidden = jax.lax.stop_gradient(hidden)
        if dropout:
            hidden = hidden * jax.random.bernoulli(key, 0.95, hidden.shape) / 0.95
        return jax.nn.relu(hidden @ model[1]["w"] + model[1]["b"]) @ model[2]["w"] + model[2]["b"]

    def loss(model, batch, key):
        scores = logits(model, batch, key)
        if bug == "double_softmax":
            scores = jax.nn.softmax(scores)
        losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"])
        weights = batch["weights"].reshape(-1, 1) if bug == "broadcast_weights" else batch["weights"]
        return jnp.mean(losses * weights)

    @jax.jit
    def evaluate(model, batch, key):
        return logits(model, batch, key, dropout=bug == "dropout_in_eval")

    def init_state(optimizer, model):
        return optimizer.init(model), jax.tree.map(jnp.zeros_like, model)

    @functools.partial(jax.jit, static_argnums=0)
    def train_step(optimizer, model, state, batch, key):
        grads = jax.grad(loss)(model, batch, key)
        if bug == "stale_gradients":
            grads = jax.tree.map(jnp.add, grads, state[1])
        updates, optimizer_state = optimizer.update(grads, state[0], model)
        return optax.apply_updates(model, updates), (optimizer_state, grads)

    model, batch = make(seed)
    functions = {"logits": logits, "evaluate": evaluate, "train_step": train_step, "init_state": init_state}
    return gg.audit(model, loss, batch, key=jax.random.key(seed), skip=skip, **functions)


def matrix(seed):
    reports = {bug: audit(bug, seed, OTHERS) for bug in ["clean", *BUGS]}
    failed = {
        bug: {check.name for check in report.checks if check.status == "failed"} for bug, report in reports.items()
    }
    return {bug: [name for name in DETECTORS if name in names] for bug, names in failed.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    found = matrix(options.seed)
    if options.json:
        print(json.dumps(found))
    else:
        print(" " * 18, *DETECTORS)
        for bug, fired in found.items():
            print(f"{bug:18}", *(("caught" if name in fired else ".").center(len(name)) for name in DETECTORS))
