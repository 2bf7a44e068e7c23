"""A contrastive loss with negatives gathered from all devices; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec as P

FLAW = "none"
DEVICES = 4

mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("data",))
optimizer = optax.adam(1e-2)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss_fn(params, batch):
    left, right = predict(params, batch["x"]), predict(params, batch["y"])
    left, right = (v / jnp.linalg.norm(v, axis=-1, keepdims=True) for v in (left, right))
    logits = 5.0 * left @ jax.lax.all_gather(right, "data", tiled=True).T
    labels = jnp.arange(len(left)) + len(left) * jax.lax.axis_index("data")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False)
def step(state, batch):
    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(state["params"], batch), "data")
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
