"""Tensor parallelism with check_vma off; the psum's transpose doubles the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec as P

FLAW = "gradient"
DEVICES = 4

mesh = Mesh(np.array(jax.devices()[:DEVICES]).reshape(2, 2), ("data", "model"))
SPECS = {"w1": P(None, "model"), "b1": P("model"), "w2": P("model", None)}
optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    out = jax.lax.psum(predict(params, batch["x"]), "model")  # culprit
    return jnp.mean((out - batch["y"]) ** 2)


@jax.shard_map(mesh=mesh, in_specs=(SPECS, P("data")), out_specs=(P(), SPECS), check_vma=False)  # culprit
def loss_and_grads(params, batch):
    return jax.lax.pmean(jax.value_and_grad(loss_fn)(params, batch), "data")


def step(state, batch):
    loss, grads = loss_and_grads(state["params"], batch)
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
