"""Sharpness-aware descent, which returns the loss at the shifted weights; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.sgd(0.05, momentum=0.9)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


def step(state, batch):
    ascent = jax.grad(loss_fn)(state["params"], batch)
    shift = jax.lax.stop_gradient(optax.tree.scale(0.05 / optax.tree.norm(ascent), ascent))
    loss, grads = jax.value_and_grad(loss_fn)(optax.tree.add(state["params"], shift), batch)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
