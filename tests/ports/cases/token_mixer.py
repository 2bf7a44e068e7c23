"""Ports an MLP-Mixer to Flax, whose LayerNorm defaults to an epsilon of 1e-6 where PyTorch's is 1e-5."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
TOKENS, WIDTH = 9, 16

torch.manual_seed(18)
model = nn.ModuleDict({
    "embed": nn.Embedding(40, WIDTH), "norm1": nn.LayerNorm(WIDTH), "token_in": nn.Linear(TOKENS, 14),
    "token_out": nn.Linear(14, TOKENS), "norm2": nn.LayerNorm(WIDTH), "channel_in": nn.Linear(WIDTH, 24),
    "channel_out": nn.Linear(24, WIDTH), "head": nn.Linear(WIDTH, 3),
})
nn.init.normal_(model["embed"].weight, std=0.02)


def reference(tokens, labels):
    x = model.embed(tokens.long())
    x = x + model.token_out(F.gelu(model.token_in(model.norm1(x).mT))).mT
    x = x + model.channel_out(F.gelu(model.channel_in(model.norm2(x))))
    return F.cross_entropy(model.head(x.amax(1)), labels.long())


class Mixer(linen.Module):
    def mlp(self, x, hidden, name):
        h = linen.gelu(linen.Dense(hidden, name=f"{name}_in")(x), approximate=False)
        return linen.Dense(x.shape[-1], name=f"{name}_out")(h)

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(40, WIDTH, name="embed")(tokens)
        y = linen.LayerNorm(name="norm1")(x)  # culprit
        x += self.mlp(y.swapaxes(1, 2), 14, "token").swapaxes(1, 2)
        x += self.mlp(linen.LayerNorm(epsilon=1e-5, name="norm2")(x), 24, "channel")
        return linen.Dense(3, name="head")(x.max(1))


def candidate(params, tokens, labels):
    return optax.softmax_cross_entropy(Mixer().apply({"params": params}, tokens), jax.nn.one_hot(labels, 3)).mean()


def convert(layer):
    weight, *bias = (jnp.array(p.detach().numpy()) for p in layer.parameters())
    if not bias:
        return {"embedding": weight}
    return {"scale" if weight.ndim == 1 else "kernel": weight.T, "bias": bias[0]}


def make_args():
    rng = np.random.default_rng(118)
    batch = rng.integers(0, 40, (6, TOKENS)), rng.integers(0, 3, 6)
    return {name: convert(layer) for name, layer in model.items()}, *(jnp.asarray(a, jnp.int32) for a in batch)
