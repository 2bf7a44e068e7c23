"""Ports a deep-sets model with ReLU written as maximum, whose slope is a half at the zeros that padding and fresh biases produce."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "gradient"
ARGNUMS = 0

torch.manual_seed(27)
model = nn.ModuleDict({"item": nn.Linear(4, 18), "mix": nn.Linear(18, 12), "hidden": nn.Linear(12, 10), "out": nn.Linear(10, 1)})
for layer in model.values():
    nn.init.xavier_uniform_(layer.weight), nn.init.zeros_(layer.bias)


def reference(sets, counts, targets):
    pooled = model.mix(F.relu(model.item(sets))).sum(1) / counts[:, None]
    return F.l1_loss(model.out(torch.tanh(model.hidden(pooled))).squeeze(-1), targets)


def dense(p, x):
    return jnp.dot(x, p["w"]) + p["b"]


@jax.jit
def predict(params, sets, counts):
    h = dense(params["item"], sets)
    h = jnp.maximum(h, 0)  # culprit
    pooled = dense(params["mix"], h).sum(1) / counts[:, None]
    return dense(params["out"], jnp.tanh(dense(params["hidden"], pooled)))[:, 0]


def candidate(params, sets, counts, targets):
    return jnp.abs(predict(params, sets, counts) - targets).mean()


def make_args():
    rng = np.random.default_rng(27)
    params = {k: {"w": jnp.array(m.weight.detach().numpy().T), "b": jnp.array(m.bias.detach().numpy())} for k, m in model.items()}
    counts = np.array([7, 3, 5, 4, 6])
    sets = np.where((np.arange(7) < counts[:, None])[..., None], rng.normal(size=(5, 7, 4)), 0)
    return params, *(jnp.asarray(a, jnp.float32) for a in (sets, counts, rng.normal(size=5)))
