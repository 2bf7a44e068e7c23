"""Fuses each product and its bias into a blocked Pallas kernel; the bias is added at every block of the contraction."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

DIFFERS = "value"
ARGNUMS = None
BLOCK = 16


def reference(params, x):
    for p in params[:-1]:
        x = jax.nn.silu(x @ p["w"] + p["b"])
    return jax.nn.softmax(x @ params[-1]["w"] + params[-1]["b"])


def dense_kernel(x_ref, w_ref, b_ref, out_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
        out_ref[...] = jnp.zeros_like(out_ref)

    product = jnp.dot(x_ref[...], w_ref[...])
    out_ref[...] += product + b_ref[...]  # culprit


def dense(x, p):
    (m, k), n = x.shape, len(p["b"])
    tile = lambda index: pl.BlockSpec((BLOCK, BLOCK), index)
    inputs = [tile(lambda i, j, k: (i, k)), tile(lambda i, j, k: (k, j)), pl.BlockSpec((1, BLOCK), lambda i, j, k: (0, j))]
    specs = dict(grid=(m // BLOCK, n // BLOCK, k // BLOCK), in_specs=inputs, out_specs=tile(lambda i, j, k: (i, j)))
    call = pl.pallas_call(dense_kernel, jax.ShapeDtypeStruct((m, n), x.dtype), interpret=True, **specs)
    return call(x, p["w"], p["b"][None])


def candidate(params, x):
    rows = dense(x.reshape(-1, x.shape[-1]), params[0])
    for p in params[1:]:
        rows = dense(rows / (1 + jnp.exp(-rows)), p)
    return jnp.exp(rows - jax.nn.logsumexp(rows, 1, keepdims=True)).reshape(*x.shape[:-1], -1)


def make_args():
    rng = np.random.default_rng(50)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    return [{"w": init(a, b), "b": 0.2 * init(b)} for a, b in [(16, 48), (48, 32), (32, 16)]], normal(4, 8, 16)
