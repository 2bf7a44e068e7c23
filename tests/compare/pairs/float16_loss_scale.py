"""Takes a convolutional network's step in float16 with a loss scale and patches for convolutions; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "none"
ARGNUMS = None
LEARNING_RATE, SCALE = 0.1, 1024.0
COMPUTE, ACCUMULATE = jnp.float16, jnp.float32


def reference(params, x, labels):
    def loss(params):
        h = x
        for p in params["layers"]:
            h = jax.lax.conv_general_dilated(h, p["w"], (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC"))
            h = jax.nn.relu(h + p["b"])
        logp = jax.nn.log_softmax(h.mean(1) @ params["head"])
        return -jnp.take_along_axis(logp, labels[:, None], 1).mean()

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), value


def scaled_loss(half, h, labels):
    for p in half["layers"]:
        taps, length = len(p["w"]), h.shape[1] - len(p["w"]) + 1
        patches = jnp.concatenate([h[:, i : i + length] for i in range(taps)], -1)
        h = jnp.maximum(patches @ p["w"].reshape(-1, len(p["b"])) + p["b"], 0)
    logits = jnp.einsum("btd,dc->bc", h, half["head"], preferred_element_type=ACCUMULATE) / h.shape[1]
    picked = jnp.sum(logits * jax.nn.one_hot(labels, logits.shape[1]), 1)
    return SCALE * jnp.mean(jax.nn.logsumexp(logits, 1) - picked)


def candidate(params, x, labels):
    half = jax.tree.map(lambda p: p.astype(COMPUTE), params)
    value, grads = jax.value_and_grad(scaled_loss)(half, x.astype(COMPUTE), labels)
    grads = jax.tree.map(lambda g: g.astype(ACCUMULATE) / SCALE, grads)
    finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
    return jax.tree.map(lambda p, g: jnp.where(finite, p - g * LEARNING_RATE, p), params, grads), value / SCALE


def make_args():
    rng = np.random.default_rng(54)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    layers = [{"w": init(3, a, b) * (2 / a) ** 0.5, "b": init(b)} for a, b in [(4, 16), (16, 16), (16, 12)]]
    return {"layers": layers, "head": init(12, 5)}, normal(8, 20, 4), jnp.asarray(rng.integers(0, 5, 8), jnp.int32)
