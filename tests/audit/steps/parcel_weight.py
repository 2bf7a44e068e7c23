"""Chunks of 6, 6 and 4 examples, averaged as if they were equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "weighting"

optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)  # culprit


def step(state, batch):
    parts = [jax.tree.map(lambda x, i=i: x[i : i + 6], batch) for i in range(0, len(batch["x"]), 6)]  # culprit
    results = [jax.value_and_grad(loss_fn)(state["params"], part) for part in parts]
    loss, grads = jax.tree.map(lambda *xs: sum(xs) / len(xs), *results)  # culprit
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
