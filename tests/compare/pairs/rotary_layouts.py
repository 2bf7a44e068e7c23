"""Ports rotary attention from interleaved pairs to halves; the weights are permuted, but the angles stay interleaved."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "value"
ARGNUMS = 0
HEADS, SIZE, BASE = 3, 8, 100.0


def rotate_pairs(x):
    angles = jnp.arange(x.shape[1])[:, None, None] / BASE ** (jnp.arange(0, SIZE, 2) / SIZE)
    even, odd = x[..., ::2], x[..., 1::2]
    turned = [even * jnp.cos(angles) - odd * jnp.sin(angles), even * jnp.sin(angles) + odd * jnp.cos(angles)]
    return jnp.stack(turned, -1).reshape(x.shape)


def reference(params, x, y):
    for p in params:
        q, k, v = ((x @ p[n]).reshape(*x.shape[:2], HEADS, SIZE) for n in "qkv")
        scores = jnp.einsum("bqhe,bkhe->bhqk", rotate_pairs(q), rotate_pairs(k)) / SIZE**0.5
        x = x + jnp.einsum("bhqk,bkhe->bqhe", jax.nn.softmax(scores), v).reshape(x.shape) @ p["o"]
    return jnp.mean((x - y) ** 2)


def tables(length):
    frequencies = jnp.exp(-np.log(BASE) * jnp.arange(SIZE // 2) * (2 / SIZE))
    angles = jnp.outer(jnp.arange(length), frequencies)
    angles = jnp.repeat(angles, 2, -1)  # culprit
    return jnp.cos(angles), jnp.sin(angles)


def rotate_half(x):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([-second, first], -1)


def candidate(params, x, y):
    cos, sin = tables(x.shape[1])
    for p in params:
        w = jnp.stack([p["q"], p["k"]]).reshape(2, -1, HEADS, SIZE // 2, 2).swapaxes(-1, -2).reshape(2, -1, HEADS, SIZE)
        qk = jnp.einsum("btd,sdhe->sbhte", x, w)
        q, k = qk * cos + rotate_half(qk) * sin
        v = jnp.einsum("btd,dhe->bhte", x, p["v"].reshape(-1, HEADS, SIZE))
        mixed = jax.nn.softmax(SIZE**-0.5 * q @ k.mT) @ v
        x += jnp.einsum("bhte,hed->btd", mixed, p["o"].reshape(HEADS, SIZE, -1))
    return jnp.vdot(y - x, y - x) / y.size


def make_args():
    rng = np.random.default_rng(41)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    return [{n: init(24, 24) for n in "qkvo"} for _ in range(2)], normal(2, 10, 24), normal(2, 10, 24)
