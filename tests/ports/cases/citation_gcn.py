"""Ports a GCN that scatters over edges to Equinox with a dense normalised adjacency; nothing went wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0

torch.manual_seed(13)
model = nn.ModuleList([nn.Linear(9, 16), nn.Linear(16, 12), nn.Linear(12, 4)])


def reference(x, edges, labels, train):
    loops = torch.arange(len(x))
    source, target = torch.cat([edges[0].long(), loops]), torch.cat([edges[1].long(), loops])
    degree = torch.bincount(target).float()
    weight = (degree[source] * degree[target]).pow(-0.5)
    for i, layer in enumerate(model):
        h = F.linear(x, layer.weight)
        x = torch.zeros_like(h).index_add(0, target, h[source] * weight[:, None]) + layer.bias
        x = F.elu(x) if i < 2 else F.log_softmax(x, 1)
    return F.nll_loss(x[train], labels.long()[train])


class GCN(eqx.Module):
    layers: list

    def __call__(self, x, adjacency):
        for layer in self.layers[:-1]:
            x = jax.nn.elu(jax.vmap(layer)(adjacency @ x))
        return jax.vmap(self.layers[-1])(adjacency @ x)


def candidate(net, x, edges, labels, train):
    adjacency = jnp.eye(len(x)).at[edges[1], edges[0]].add(1.0)
    scale = jax.lax.rsqrt(adjacency.sum(1))
    logits = net(x, scale[:, None] * adjacency * scale)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), where=train)


def convert(layer):
    fresh = eqx.nn.Linear(layer.in_features, layer.out_features, key=jax.random.key(0))
    return eqx.tree_at(lambda m: [m.weight, m.bias], fresh, [jnp.array(p.detach().numpy()) for p in layer.parameters()])


def make_args():
    rng = np.random.default_rng(13)
    edges = rng.integers(0, 18, (2, 25))
    edges = jnp.asarray(np.concatenate([edges, edges[::-1]], 1), jnp.int32)
    x, labels = jnp.asarray(rng.normal(size=(18, 9)), jnp.float32), jnp.asarray(rng.integers(0, 4, 18), jnp.int32)
    return GCN([convert(layer) for layer in model]), x, edges, labels, jnp.asarray(rng.random(18) < 0.6)
