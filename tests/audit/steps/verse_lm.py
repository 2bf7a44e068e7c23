"""Padded tokens in a fori_loop, with a warm-up from zero and one token count; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

MICROBATCHES = 4
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.0, 1e-2, 2000)))


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"embed": jax.random.normal(a, (7, 4)), "head": jax.random.normal(b, (4, 7)) / 2}


def loss_fn(params, tokens):
    targets = tokens[:, 1:]
    logits = jnp.tanh(params["embed"][tokens[:, :-1]]) @ params["head"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return jnp.sum(losses, where=targets != 0)


def step(state, batch):
    size = len(batch) // MICROBATCHES

    def body(i, total):
        part = jax.lax.dynamic_slice_in_dim(batch, i * size, size)
        return jax.tree.map(jnp.add, total, jax.value_and_grad(loss_fn)(state["params"], part))

    total = jax.lax.fori_loop(0, MICROBATCHES, body, (0.0, optax.tree.zeros_like(state["params"])))
    loss, grads = jax.tree.map(lambda t: t / jnp.sum(batch[:, 1:] != 0), total)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    return (rng.integers(1, 7, (8, 9)) * (np.arange(9) < rng.integers(2, 10, (8, 1)))).astype(np.int32)
