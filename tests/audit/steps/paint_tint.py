"""A hand-written Lion on bfloat16 weights; the update of a scale at 1 rounds away."""

import jax
import jax.numpy as jnp
import numpy as np

FLAW = "frozen"
LEAF = "['scale']"


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    out = predict(params, batch["x"].astype(jnp.bfloat16)) * params["scale"]
    return jnp.mean((out.astype(jnp.float32) - batch["y"]) ** 2)


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    direction = jax.tree.map(lambda m, g: jnp.sign(0.9 * m + 0.1 * g), state["momentum"], grads)
    params = jax.tree.map(lambda p, d: p - 1e-3 * d, state["params"], direction)  # culprit
    momentum = jax.tree.map(lambda m, g: 0.99 * m + 0.01 * g, state["momentum"], grads)
    return {"params": params, "momentum": momentum}, loss


def make_state():
    params = jax.tree.map(lambda p: 0.2 * p, init_params()) | {"scale": jnp.ones(4)}
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)
    return {"params": params, "momentum": jax.tree.map(jnp.zeros_like, params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
