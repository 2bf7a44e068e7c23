"""A class-weighted loss under pmap, normalised by the mean weight of all devices; nothing is wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"
DEVICES = 4

CLASS_WEIGHTS = jnp.array([0.2, 1.0, 3.0, 8.0])
optimizer = optax.sgd(0.1)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    labels = batch["y"].argmax(-1)
    losses = optax.softmax_cross_entropy_with_integer_labels(predict(params, batch["x"]), labels)
    weights = CLASS_WEIGHTS[labels]
    return jnp.sum(losses * weights) / jax.lax.pmean(weights.sum(), "batch")


@functools.partial(jax.pmap, axis_name="batch")
def step(state, batch):
    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(state["params"], batch), "batch")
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
