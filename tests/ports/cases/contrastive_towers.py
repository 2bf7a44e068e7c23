"""Ports a two-tower contrastive model whose frozen image trunk becomes closed-over constants; nothing went wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0

torch.manual_seed(36)
model = nn.ModuleDict({
    "trunk": nn.Linear(20, 14).requires_grad_(False), "image": nn.Linear(14, 8, bias=False),
    "words": nn.EmbeddingBag(30, 10, mode="mean", padding_idx=0), "text": nn.utils.parametrizations.weight_norm(nn.Linear(10, 8)),
})
model.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))


def reference(pixels, words):
    image, text = F.normalize(model.image(F.relu(model.trunk(pixels)))), F.normalize(model.text(model.words(words.long())))
    logits, labels = model.log_scale.exp() * image @ text.T, torch.arange(len(image))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


arr = lambda t: jnp.array(t.detach().numpy())
trunk_kernel, trunk_bias = arr(model.trunk.weight).T, arr(model.trunk.bias)


def candidate(params, pixels, words):
    image = jax.nn.relu(pixels @ trunk_kernel + trunk_bias) @ params["image"]
    counts = jax.nn.one_hot(words, 30).sum(1).at[:, 0].set(0)
    bag = counts @ params["words"] / counts.sum(1, keepdims=True)
    text = bag @ params["direction"] * (params["gain"] / jnp.linalg.norm(params["direction"], axis=0)) + params["bias"]
    logits = optax.cosine_similarity(image[:, None], text[None]) * jnp.exp(params["log_scale"])
    return jnp.mean(0.5 * (jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)) - jnp.diag(logits))


def make_args():
    rng, weight = np.random.default_rng(36), model.text.parametrizations.weight
    params = {
        "image": arr(model.image.weight).T, "words": arr(model.words.weight), "gain": arr(weight.original0)[:, 0],
        "direction": arr(weight.original1).T, "bias": arr(model.text.bias), "log_scale": arr(model.log_scale),
    }
    words = rng.integers(1, 30, (6, 5)) * (np.arange(5) < rng.integers(2, 6, (6, 1)))
    return params, jnp.asarray(rng.normal(size=(6, 20)), jnp.float32), jnp.asarray(words, jnp.int32)
