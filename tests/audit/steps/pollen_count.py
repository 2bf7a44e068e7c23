"""jit with NamedSharding; microbatches under vmap share a dropout mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

FLAW = "keys"
DEVICES = 4

mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("data",))
optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch, key):
    keep = jax.random.bernoulli(key, 0.8, batch["x"].shape)  # culprit
    return jnp.mean((predict(params, batch["x"] * keep / 0.8) - batch["y"]) ** 2)


@functools.partial(jax.jit, in_shardings=(NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))), donate_argnums=0)
def step(state, batch):
    key, subkey = jax.random.split(state["key"])
    micro = jax.tree.map(lambda x: x.reshape(2, -1, 4), batch)
    both = jax.vmap(jax.value_and_grad(loss_fn), (None, 0, None))(state["params"], micro, subkey)  # culprit
    loss, grads = jax.tree.map(lambda x: x.mean(0), both)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt_state": opt_state, "key": key}, loss


def make_state():
    params = init_params()
    state = {"params": params, "opt_state": optimizer.init(params), "key": jax.random.key(1)}
    return jax.device_put(state, NamedSharding(mesh, P()))


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
