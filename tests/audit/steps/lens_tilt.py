"""Dynamic loss scaling in float16, unscaled before the clip; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def scaled_loss(params, batch, scale):
    params, x = jax.tree.map(lambda a: a.astype(jnp.float16), (params, batch["x"]))
    loss = jnp.mean((predict(params, x).astype(jnp.float32) - batch["y"]) ** 2)
    return loss * scale, loss


def step(state, batch):
    grads, loss = jax.grad(scaled_loss, has_aux=True)(state["params"], batch, state["scale"])
    grads = jax.tree.map(lambda g: g / state["scale"], grads)
    finite = jnp.all(jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]))
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    new, old = (params, opt_state), (state["params"], state["opt_state"])
    params, opt_state = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)
    scale = jnp.where(finite, state["scale"], state["scale"] / 2)
    return {"params": params, "opt_state": opt_state, "scale": scale}, loss


def make_state():
    params = init_params()
    return {"params": params, "opt_state": optimizer.init(params), "scale": jnp.float32(1024)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
