"""A straight-through quantiser with remat, whose key comes with the batch; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch, key):
    def draw(total, k):
        latent = predict(params, batch["x"]) + 0.1 * jax.random.normal(k, batch["x"].shape)
        distance = jnp.sum((latent[:, None] - params["codes"]) ** 2, -1)
        code = params["codes"][distance.argmin(-1)]
        hold = jax.lax.stop_gradient
        pull = jnp.mean((code - hold(latent)) ** 2) + 0.25 * jnp.mean((hold(code) - latent) ** 2)
        decoded = (latent + hold(code - latent)).astype(jnp.bfloat16) @ params["out"].astype(jnp.bfloat16)
        return total + pull + jnp.mean((decoded - batch["x"]) ** 2), None

    return jax.lax.scan(jax.checkpoint(draw), 0.0, jax.random.split(key, 2))[0] / 2


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch, batch["key"])
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = init_params() | {"codes": jax.random.normal(jax.random.key(1), (6, 4)) / 2, "out": jnp.eye(4)}
    return {"params": params, "opt_state": optimizer.init(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1), "key": jax.random.PRNGKey(index)}
