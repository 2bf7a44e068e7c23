"""Weight noise shared by all devices, and hand-written Nesterov with weight decay; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec as P

FLAW = "none"
DEVICES = 4

mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("data",))


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


@jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P(), check_vma=False)
def loss_and_grads(params, batch, key):
    # Quantised weights must be the same on all devices, so they share this draw.
    noise = jax.random.uniform(key, params["w1"].shape, minval=-0.01, maxval=0.01)
    return jax.lax.pmean(jax.value_and_grad(loss_fn)(params | {"w1": params["w1"] + noise}, batch), "data")


def step(state, batch):
    key, subkey = jax.random.split(state["key"])
    loss, grads = loss_and_grads(state["params"], batch, subkey)
    grads = jax.tree.map(lambda g, p: g + 1e-2 * p, grads, state["params"])
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, state["velocity"], grads)
    params = jax.tree.map(lambda p, v, g: p - 0.05 * (g + 0.9 * v), state["params"], velocity, grads)
    return {"params": params, "velocity": velocity, "key": key}, loss


def make_state():
    params = init_params()
    return {"params": params, "velocity": jax.tree.map(jnp.zeros_like, params), "key": jax.random.key(1)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
