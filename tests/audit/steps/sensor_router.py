"""A balance loss that is added to the total only after the gradient is taken."""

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
    gates = jax.nn.softmax(predict(params, batch["x"]))
    error = jnp.mean((jnp.sum(gates * batch["x"], -1) - batch["y"][:, 0]) ** 2)
    balance = 4 * jnp.sum(gates.mean(0) ** 2)
    return error, balance  # culprit


def step(state, batch):
    (error, balance), grads = jax.value_and_grad(loss_fn, has_aux=True)(state["params"], batch)  # culprit
    loss = error + 0.1 * balance  # culprit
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
