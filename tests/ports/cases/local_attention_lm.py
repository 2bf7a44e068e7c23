"""Ports sliding-window attention to a scan with a window one token too wide: local_window_size does not count the query itself."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
WIDTH, HEADS, WINDOW, VOCAB = 24, 3, 4, 33


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        h, age = self.norm(x), torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        q, k, v = self.qkv(h).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(3, -1)
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill((age < 0) | (age >= WINDOW), -torch.inf)
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)) + self.down(F.relu(self.up(h)) ** 2)


torch.manual_seed(47)
model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Block(), Block(), Block(), nn.Linear(WIDTH, VOCAB))


def reference(tokens, targets):
    return F.cross_entropy(model(tokens.long()).mT, targets.long())


def block(x, p):
    dense = lambda name, x: x @ p[f"{name}.weight"] + p[f"{name}.bias"]
    h = jax.nn.standardize(x, epsilon=1e-5) * p["norm.weight"] + p["norm.bias"]
    q, k, v = jnp.split(dense("qkv", h).reshape(*x.shape[:2], HEADS, -1), 3, -1)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(WINDOW, 0))  # culprit
    return x + dense("down", jnp.square(jax.nn.relu(dense("up", h)))) + dense("out", mixed.reshape(x.shape)), None


def candidate(params, tokens, targets):
    x, _ = jax.lax.scan(block, jnp.take(params["embed"], tokens, 0), params["blocks"])
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["w"] + params["b"], targets).mean()


def make_args():
    arr = lambda t: jnp.array(t.detach().numpy())
    blocks = {name: jnp.stack([arr(b.get_parameter(name)).T for b in model[1:4]]) for name, _ in model[1].named_parameters()}
    params = {"embed": arr(model[0].weight), "blocks": blocks, "w": arr(model[4].weight).T, "b": arr(model[4].bias)}
    text = jnp.asarray(np.random.default_rng(47).integers(0, VOCAB, (2, 12)), jnp.int32)
    return params, text[:, :-1], text[:, 1:]
