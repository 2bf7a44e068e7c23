"""Ports a Llama-style decoder to a scan; the port rotates adjacent pairs where the original rotates the two halves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
WIDTH, HEADS, HEAD, VOCAB = 32, 4, 8, 45


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.n2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = nn.Linear(WIDTH, 48, bias=False), nn.Linear(WIDTH, 48, bias=False)
        self.down = nn.Linear(48, WIDTH, bias=False)
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(0, HEAD, 2) / HEAD), persistent=False)

    def forward(self, x):
        h = self.n1(x)
        q, k, v = (f(h).unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        angle = torch.outer(torch.arange(x.shape[1]).float(), self.inv_freq).repeat(1, 2)
        q, k = (t * angle.cos() + torch.cat([-t[..., HEAD // 2 :], t[..., : HEAD // 2]], -1) * angle.sin() for t in (q, k))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        h = self.n2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


torch.manual_seed(17)
model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Block(), Block(), nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, VOCAB, bias=False))


def reference(tokens):
    tokens = tokens.long()
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def rms(x, scale):
    return scale * x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def rotary(x):
    angle = jnp.arange(x.shape[1])[:, None, None] / 10000 ** (jnp.arange(0, HEAD, 2) / HEAD)
    a, b = x[..., ::2], x[..., 1::2]  # culprit
    return jnp.concatenate([a * jnp.cos(angle) - b * jnp.sin(angle), b * jnp.cos(angle) + a * jnp.sin(angle)], -1)


def block(x, p):
    h = rms(x, p["n1"])
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], HEADS, HEAD) for name in "qkv")
    scores = jnp.einsum("bthd,bshd->bhts", rotary(q), rotary(k)) * HEAD**-0.5
    probs = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
    x += jnp.einsum("bhts,bshd->bthd", probs, v).reshape(x.shape) @ p["o"]
    h = rms(x, p["n2"])
    return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None


def candidate(params, tokens):
    x, _ = jax.lax.scan(block, params["embed"][tokens[:, :-1]], params["blocks"])
    logits = rms(x, params["norm"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_args():
    arr = lambda m: jnp.array(m.weight.detach().numpy())
    blocks = {name: jnp.stack([arr(getattr(b, name)).T for b in model[1:3]]) for name, _ in model[1].named_children()}
    params = {"embed": arr(model[0]), "blocks": blocks, "norm": arr(model[3]), "head": arr(model[4]).T}
    return params, jnp.asarray(np.random.default_rng(17).integers(0, VOCAB, (3, 12)), jnp.int32)
