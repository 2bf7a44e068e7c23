"""An actor-critic on one trajectory, with advantages by a scan over time; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.adam(3e-3)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def advantages(reward, value):
    def back(carry, pair):
        total, following = carry
        total = pair[0] + 0.99 * following - pair[1] + 0.94 * total
        return (total, pair[1]), total

    return jax.lax.scan(back, (0.0, 0.0), (reward, value), reverse=True)[1]


def loss_fn(params, batch):
    out = predict(params, batch["x"])
    value, log_p = out[:, 3], jax.nn.log_softmax(out[:, :3])
    held = jax.lax.stop_gradient(value)
    gain = advantages(batch["y"][:, 0], held)
    returns, gain = gain + held, (gain - gain.mean()) / (gain.std() + 1e-8)
    chosen = jnp.take_along_axis(log_p, batch["action"][:, None], 1)[:, 0]
    entropy = -jnp.sum(jnp.exp(log_p) * log_p, -1).mean()
    return -jnp.mean(chosen * gain) + 0.5 * jnp.mean((value - returns) ** 2) - 0.01 * entropy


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
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1), "action": rng.integers(0, 3, 16)}
