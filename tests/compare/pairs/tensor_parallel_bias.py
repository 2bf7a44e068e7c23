"""Splits each feed-forward layer over four devices by columns and rows; every device adds the output's bias."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DIFFERS = "value"
ARGNUMS = 0
DEVICES = 4


def reference(params, x, y):
    for p in params["layers"]:
        h = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        x = x + jax.nn.gelu(h @ p["up"] + p["up_bias"]) @ p["down"] + p["down_bias"]
    return jnp.mean((x @ params["head"] - y) ** 2)


def device_layer(x, p):
    centred = x - jnp.mean(x, 0)
    h = centred * jax.lax.rsqrt(jnp.mean(centred * centred, 0) + 1e-5)
    h = jax.nn.gelu(jnp.einsum("df,db->fb", p["up"], h) + p["up_bias"][:, None])
    partial = jnp.einsum("fd,fb->db", p["down"], h)
    partial = partial + p["down_bias"][:, None]  # culprit
    return x + jax.lax.psum(partial, "model"), None  # culprit


def candidate(params, x, y):
    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("model",))
    specs = {"up": P(None, None, "model"), "up_bias": P(None, "model"), "down": P(None, "model"), "down_bias": P()}
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params["layers"])
    trunk = lambda layers, x: jax.lax.scan(device_layer, x, layers)[0]
    features = jax.shard_map(trunk, mesh=mesh, in_specs=(specs, P()), out_specs=P())(stacked, x.T)
    return jnp.square(params["head"].T @ features - y.T).sum() / y.size


def make_args():
    rng = np.random.default_rng(43)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    layer = lambda: {"up": init(12, 32), "up_bias": init(32), "down": init(32, 12), "down_bias": 0.01 * init(12)}
    return {"layers": [layer() for _ in range(3)], "head": init(12, 5)}, normal(10, 12), normal(10, 5)
