"""Accumulation into a kept buffer that is never cleared."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "gradient"

optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


def step(state, batch):
    def accumulate(total, part):
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], part)
        return jax.tree.map(lambda t, g: t + g / 4, total, grads), loss  # culprit

    micro = jax.tree.map(lambda x: x.reshape(4, -1, 4), batch)
    grads, losses = jax.lax.scan(accumulate, state["buffer"], micro)  # culprit
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state, "buffer": grads}, losses.mean()  # culprit


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params), "buffer": optax.tree.zeros_like(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
