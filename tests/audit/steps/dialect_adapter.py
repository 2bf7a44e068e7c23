"""LoRA on a fixed base, with two learning rates and B at zero; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

LABELS = {"lora_a": "slow", "lora_b": "fast", "gain": "slow"}
RULES = {"slow": optax.adam(1e-3), "fast": optax.adam(1.6e-2), "base": optax.set_to_zero()}
optimizer = optax.multi_transform(RULES, LABELS)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(adapter, base, batch):
    merged = base | {"w1": (base["w1"] + 2.0 * adapter["lora_a"] @ adapter["lora_b"]) * adapter["gain"]}
    return jnp.mean((predict(merged, batch["x"]) - batch["y"]) ** 2)


def step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], state["base"], batch)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return state | {"params": params, "opt_state": opt_state}, loss


def make_state():
    params = {"lora_a": jax.random.normal(jax.random.key(1), (4, 2)), "lora_b": jnp.zeros((2, 8)), "gain": jnp.ones(8)}
    return {"base": init_params(), "params": params, "opt_state": optimizer.init(params)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
