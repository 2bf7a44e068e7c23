"""Replaces a dense graph convolution by segment sums over edges; it counts the edges that leave a node, not those that arrive."""

import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "value"
ARGNUMS = 0


def reference(params, x, senders, receivers, labels):
    adjacency = jnp.eye(len(x), dtype=x.dtype).at[receivers, senders].add(1)
    mixing = adjacency / adjacency.sum(1, keepdims=True)
    for p in params["layers"]:
        x = jax.nn.elu(mixing @ x @ p["w"] + p["b"])
    return -jnp.mean(jnp.sum(jax.nn.one_hot(labels, 4) * jax.nn.log_softmax(x @ params["head"]), -1))


def convolve(p, x, senders, receivers, degree):
    h = jnp.dot(x, p["w"])
    gathered = jax.ops.segment_sum(h[senders], receivers, len(x), indices_are_sorted=True)
    h = (gathered + h) / degree[:, None] + p["b"]
    return jnp.where(h > 0, h, jnp.expm1(jnp.minimum(h, 0)))


def candidate(params, x, senders, receivers, labels):
    order = jnp.argsort(receivers)
    senders, receivers = senders[order], receivers[order]
    degree = 1 + jax.ops.segment_sum(jnp.ones(len(order), x.dtype), senders, len(x))  # culprit
    for p in params["layers"]:
        x = jax.checkpoint(convolve)(p, x, senders, receivers, degree)
    logits = x @ params["head"]
    return jnp.mean(jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(x)), labels])


def make_args():
    rng = np.random.default_rng(48)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    layers = [{"w": init(a, b), "b": init(b)} for a, b in [(7, 16), (16, 16), (16, 12)]]
    a, b = rng.integers(0, 22, (2, 36))
    senders, receivers = np.r_[a, b[:-2]], np.r_[b, a[:-2]]  # two edges run one way only
    integers = (jnp.asarray(n, jnp.int32) for n in (senders, receivers, rng.integers(0, 4, 22)))
    return {"layers": layers, "head": init(12, 4)}, normal(22, 7), *integers
