"""Ports a graph attention network to Equinox and leaves leaky_relu at its default slope of 0.01 where the original uses 0.2."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
HEADS = 2


class TorchLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.project = nn.Linear(inputs, HEADS * outputs, bias=False)
        self.source, self.target = (nn.Parameter(nn.init.xavier_uniform_(torch.empty(HEADS, outputs))) for _ in range(2))
        self.act = nn.LeakyReLU(0.2)

    def forward(self, x, adjacency):
        h = self.project(x).view(len(x), HEADS, -1)
        scores = self.act((h * self.target).sum(-1)[:, None] + (h * self.source).sum(-1)[None])
        probs = scores.masked_fill(~adjacency[..., None], -torch.inf).softmax(1)
        return torch.einsum("ijh,jhf->ihf", probs, h)


torch.manual_seed(42)
model = nn.ModuleList([TorchLayer(7, 6), TorchLayer(12, 4)])


def reference(x, adjacency, labels):
    return F.cross_entropy(model[1](F.elu(model[0](x, adjacency).flatten(1)), adjacency).mean(1), labels.long())


class Head(eqx.Module):
    kernel: jax.Array
    source: jax.Array
    target: jax.Array

    def __call__(self, x, adjacency):
        h = x @ self.kernel
        scores = (h @ self.target)[:, None] + h @ self.source
        scores = jax.nn.leaky_relu(scores)  # culprit
        return jax.nn.softmax(scores, where=adjacency) @ h


def candidate(layers, x, adjacency, labels):
    attend = jax.vmap(lambda head, x: head(x, adjacency), (0, None), 1)
    x = jax.nn.elu(attend(layers[0], x)).reshape(len(x), -1)
    return optax.softmax_cross_entropy_with_integer_labels(attend(layers[1], x).mean(1), labels).mean()


def make_args():
    rng, arr = np.random.default_rng(42), lambda t: jnp.array(t.detach().numpy())
    layers = [Head(arr(m.project.weight.unflatten(0, (HEADS, -1)).mT), arr(m.source), arr(m.target)) for m in model]
    links = rng.random((13, 13)) < 0.15
    adjacency = jnp.asarray(links | links.T | np.eye(13, dtype=bool))
    return layers, jnp.asarray(rng.normal(size=(13, 7)), jnp.float32), adjacency, jnp.asarray(rng.integers(0, 4, 13), jnp.int32)
