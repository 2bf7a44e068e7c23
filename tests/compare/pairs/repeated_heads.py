"""Expands grouped keys and values for a plain attention; it tiles the heads, where each should be repeated in place."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "value"
ARGNUMS = 0
GROUPS, SHARE, SIZE = 2, 3, 4


def reference(params, tokens):
    x = params["embed"][tokens[:, :-1]]
    b, t, _ = x.shape
    for p in params["layers"]:
        h = x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
        q = (h @ p["q"]).reshape(b, t, GROUPS, SHARE, SIZE)
        k, v = ((h @ p[n]).reshape(b, t, GROUPS, SIZE) for n in "kv")
        scores = jnp.einsum("bqgse,bkge->bgsqk", q, k) / SIZE**0.5
        probs = jax.nn.softmax(jnp.where(jnp.tri(t, dtype=bool), scores, -jnp.inf))
        x = x + jnp.einsum("bgsqk,bkge->bqgse", probs, v).reshape(b, t, -1) @ p["o"]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ params["head"]), tokens[:, 1:, None], -1).mean()


def attend(q, k, v):
    return jax.nn.softmax(q @ k.T * SIZE**-0.5, where=jnp.tri(len(q), dtype=bool)) @ v


def layer(x, p):
    h = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
    heads = (h @ jnp.concatenate([p["q"], p["k"], p["v"]], 1)).reshape(len(x), -1, SIZE).swapaxes(0, 1)
    q, kv = heads[: GROUPS * SHARE], heads[GROUPS * SHARE :].reshape(2, GROUPS, len(x), SIZE)
    k, v = jnp.tile(kv, (1, SHARE, 1, 1))  # culprit
    return x + jnp.einsum("hte,hed->td", jax.vmap(attend)(q, k, v), p["o"].reshape(len(q), SIZE, -1)), None


def candidate(params, tokens):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params["layers"])

    def one(row):
        logits = jax.lax.scan(layer, params["embed"][row[:-1]], stacked)[0] @ params["head"]
        return jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(logits)), row[1:]]

    return jax.vmap(one)(tokens).mean()


def make_args():
    rng = np.random.default_rng(42)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    layers = [{"q": init(20, 24), "k": init(20, 8), "v": init(20, 8), "o": init(24, 20)} for _ in range(3)]
    params = {"embed": normal(40, 20), "layers": layers, "head": init(20, 40)}
    return params, jnp.asarray(rng.integers(0, 40, (3, 10)), jnp.int32)
