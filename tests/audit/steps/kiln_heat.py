"""Fully sharded weights; psum_scatter sums gradients that should be averaged."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec as P

FLAW = "gradient"
DEVICES = 4

mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("fsdp",))
optimizer = optax.sgd(0.05, momentum=0.9)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch["x"]) - batch["y"]) ** 2)


def scatter(g):
    return jax.lax.psum_scatter(g, "fsdp", tiled=True)  # culprit


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=(P("fsdp"), P("fsdp")), out_specs=(P("fsdp"), P()))
def step(state, batch):
    full = jax.tree.map(lambda p: jax.lax.all_gather(p, "fsdp", tiled=True), state["params"])
    loss, grads = jax.value_and_grad(loss_fn)(full, batch)
    grads = jax.tree.map(scatter, grads)
    loss = jax.lax.pmean(loss, "fsdp")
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
