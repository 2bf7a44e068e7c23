"""Truncated backpropagation over 4 windows of time; the gradient is 4 times too large."""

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


def loss_fn(params, memory, part):
    def cell(h, x):
        h = 0.7 * h + predict(params, x)
        return h, h

    memory, out = jax.lax.scan(cell, memory, part["x"])
    return jnp.mean((out - part["y"]) ** 2), memory


def step(state, batch):
    def window(memory, part):
        (loss, memory), grads = jax.value_and_grad(loss_fn, has_aux=True)(state["params"], memory, part)
        return jax.lax.stop_gradient(memory), (loss, grads)

    windows = jax.tree.map(lambda x: x.reshape(4, 4, 3, 4), batch)
    _, both = jax.lax.scan(window, jnp.zeros((3, 4)), windows)
    loss, grads = jax.tree.map(lambda x: x.mean(0), both)
    grads = jax.tree.map(lambda g: 4 * g, grads)  # culprit
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 3, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
