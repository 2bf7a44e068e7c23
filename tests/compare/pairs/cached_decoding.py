"""Decodes token by token with a cache of keys and values; the mask hides from each token the entry it has just written."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "value"
ARGNUMS = None
HEADS, PROMPT = 2, 4


def reference(params, tokens):
    t = tokens.shape[1]
    x = params["embed"][tokens] + params["positions"][:t]
    for p in params["layers"]:
        q, k, v = ((jax.nn.standardize(x) @ p[n]).reshape(len(x), t, HEADS, -1).swapaxes(1, 2) for n in "qkv")
        probs = jax.nn.softmax(jnp.where(jnp.tri(t, dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -1e9))
        x = x + (probs @ v).swapaxes(1, 2).reshape(x.shape) @ p["o"]
        x = x + jax.nn.gelu(x @ p["up"]) @ p["down"]
    return x @ params["embed"].T


def extend(params, caches, tokens, start, visible):
    x = jnp.take(params["embed"], tokens, 0) + jax.lax.dynamic_slice_in_dim(params["positions"], start, tokens.shape[1])
    updated = []
    for p, cache in zip(params["layers"], caches):
        fused = jnp.stack([p["q"], p["k"], p["v"]]).reshape(3, x.shape[-1], HEADS, -1)
        qkv = jnp.einsum("btd,sdhe->sbthe", jax.nn.standardize(x), fused)
        cache = jax.lax.dynamic_update_slice_in_dim(cache, qkv[1:], start, 2)
        scores = jnp.einsum("bqhe,bkhe->bhqk", qkv[0] * qkv.shape[-1] ** -0.5, cache[0])
        x += jnp.einsum("bhqk,bkhe->bqhe", jax.nn.softmax(scores, where=visible), cache[1]).reshape(x.shape) @ p["o"]
        x += jax.nn.gelu(x @ p["up"]) @ p["down"]
        updated.append(cache)
    return updated, jnp.einsum("btd,vd->btv", x, params["embed"])


def candidate(params, tokens):
    (b, t), d = tokens.shape, params["embed"].shape[1]
    empty = [jnp.zeros((2, b, t, HEADS, d // HEADS), jnp.float32)] * len(params["layers"])
    caches, first = extend(params, empty, tokens[:, :PROMPT], 0, jnp.tri(PROMPT, t, dtype=bool))

    def decode(caches, position):
        visible = jnp.arange(t) < position  # culprit
        return extend(params, caches, tokens[:, position, None], position, visible)

    _, rest = jax.lax.scan(decode, caches, jnp.arange(PROMPT, t))
    return jnp.concatenate([first, rest[:, :, 0].swapaxes(0, 1)], 1)


def make_args():
    rng = np.random.default_rng(40)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    layers = [{n: init(16, 16) for n in "qkvo"} | {"up": init(16, 40), "down": init(40, 16)} for _ in range(2)]
    params = {"embed": 5 * init(30, 16), "positions": init(12, 16), "layers": layers}
    return params, jnp.asarray(rng.integers(0, 30, (3, 11)), jnp.int32)
