"""A denoiser with optax.MultiSteps over 8 calls, with new noise in each; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.MultiSteps(optax.adam(1e-2), every_k_schedule=8)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch, key):
    noisy = batch["x"] + 0.3 * jax.random.normal(key, batch["x"].shape)
    return jnp.mean((predict(params, noisy) - batch["x"]) ** 2)


def step(state, batch):
    count = state["opt_state"].gradient_step
    count = 8 * count + state["opt_state"].mini_step
    key = jax.random.fold_in(jax.random.key(7), count)
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch, key)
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
