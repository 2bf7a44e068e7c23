"""Clipping under pmap by a norm that was taken before the pmean."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "replicas"
DEVICES = 4

optimizer = optax.sgd(0.1)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


@functools.partial(jax.pmap, axis_name="batch")
def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    factor = jnp.minimum(1.0, 0.5 / optax.tree.norm(grads))  # culprit
    loss, grads = jax.lax.pmean((loss, grads), "batch")
    grads = jax.tree.map(lambda g: g * factor, grads)  # culprit
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = init_params()
    state = {"params": params, "opt_state": optimizer.init(params)}
    return jax.tree.map(lambda x: jnp.stack([x] * DEVICES), state)


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(DEVICES, 4, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
