"""Pools a long sequence by a scan over chunks; the running sum is kept in bfloat16, and stops growing."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "rounding"
ARGNUMS = 0
CHUNK = 2
COMPUTE, ACCUMULATE = jnp.bfloat16, jnp.float32


def reference(params, frames, y):
    features = jax.nn.softplus(frames @ params["frame"] + params["bias"])
    pooled = features.mean(1)
    return jnp.mean((jnp.tanh(pooled @ params["hidden"]) @ params["head"] - y) ** 2)


def candidate(params, frames, y):
    chunks = frames.astype(COMPUTE).reshape(len(frames), -1, CHUNK, frames.shape[-1]).swapaxes(0, 1)

    @jax.checkpoint
    def add(total, chunk):
        weight = params["frame"].astype(COMPUTE)
        h = jnp.einsum("bcd,df->bcf", chunk, weight, preferred_element_type=ACCUMULATE) + params["bias"]
        part = jnp.logaddexp(h, 0).sum(1)
        return total + part.astype(total.dtype), None  # culprit

    start = jnp.zeros((len(frames), len(params["bias"])), COMPUTE)  # culprit
    total, _ = jax.lax.scan(add, start, chunks)
    hidden = jnp.tanh(total.astype(ACCUMULATE) @ (params["hidden"] / frames.shape[1]))
    error = y - jnp.dot(hidden, params["head"])
    return jnp.vdot(error, error) / error.size


def make_args():
    rng = np.random.default_rng(52)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = {"frame": init(6, 12), "bias": init(12), "hidden": init(12, 10), "head": init(10, 2)}
    return params, normal(3, 2000, 6), normal(3, 2)
