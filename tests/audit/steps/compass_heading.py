"""A fused RMS norm whose backward pass has a sum for a mean."""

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


@jax.custom_vjp
def rms_norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def rms_norm_fwd(x):
    r = jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
    return x * r, (x * r, r)


def rms_norm_bwd(saved, g):
    y, r = saved
    return (r * (g - y * jnp.sum(g * y, -1, keepdims=True)),)  # culprit


rms_norm.defvjp(rms_norm_fwd, rms_norm_bwd)


def loss_fn(params, batch):
    out = rms_norm(predict(params, batch["x"]))  # culprit
    return jnp.mean((out - batch["y"]) ** 2)


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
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
