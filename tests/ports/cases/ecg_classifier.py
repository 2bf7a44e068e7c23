"""Ports a class-weighted loss to Equinox and divides by the batch size where PyTorch divides by the sum of the weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
CLASS_WEIGHTS = [0.4, 1.0, 2.5, 1.6]

torch.manual_seed(26)
model = nn.Sequential(
    nn.Conv1d(2, 6, 5, padding=2), nn.PReLU(), nn.MaxPool1d(2), nn.Conv1d(6, 8, 3, dilation=2), nn.Mish(),
    nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 4),
)
criterion = nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS))


def reference(signals, labels):
    return criterion(model(signals), labels.long())


def load():
    key, wrap = jax.random.key(0), eqx.nn.Lambda
    net = eqx.nn.Sequential([
        eqx.nn.Conv1d(2, 6, 5, padding=2, key=key), wrap(eqx.nn.PReLU()), eqx.nn.MaxPool1d(2, 2),
        eqx.nn.Conv1d(6, 8, 3, dilation=2, key=key), wrap(jax.nn.mish), wrap(lambda x: x.mean(-1)), eqx.nn.Linear(8, 4, key=key),
    ])
    arrays, static = eqx.partition(net, eqx.is_array)
    leaves, tree = jax.tree.flatten(arrays)
    leaves = [jnp.array(p.detach().numpy()).reshape(old.shape) for old, p in zip(leaves, model.parameters(), strict=True)]
    return tree.unflatten(leaves), static


weights, static = load()


def candidate(params, signals, labels):
    logits = jax.vmap(eqx.combine(params, static))(signals)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    importance = jnp.array(CLASS_WEIGHTS)[labels]
    return jnp.mean(importance * losses)  # culprit


def make_args():
    rng = np.random.default_rng(26)
    return weights, jnp.asarray(rng.normal(size=(9, 2, 24)), jnp.float32), jnp.asarray(rng.integers(0, 4, 9), jnp.int32)
