"""Ports a distillation loss to Flax NNX and averages the KL over classes too, where batchmean sums over them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
TEMPERATURE = 2.0

torch.manual_seed(46)
model = nn.Sequential(nn.Linear(11, 24), nn.LayerNorm(24), nn.SiLU(), nn.Dropout(0.2), nn.Linear(24, 7)).eval()
nn.init.normal_(model[1].weight, 1, 0.1), nn.init.normal_(model[1].bias, 0, 0.1)


def reference(x, teacher, labels):
    logits = model(x)
    soft = F.kl_div(F.log_softmax(logits / TEMPERATURE, 1), F.softmax(teacher / TEMPERATURE, 1), reduction="batchmean")
    return 0.7 * TEMPERATURE**2 * soft + 0.3 * F.cross_entropy(logits, labels.long())


def load():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(11, 24, rngs=rngs), nnx.LayerNorm(24, epsilon=1e-5, rngs=rngs), nnx.silu, nnx.Dropout(0.2), nnx.Linear(24, 7, rngs=rngs)
    )
    net.eval()
    for i in (0, 1, 4):
        layer = net.layers[i]
        weight = layer.scale if i == 1 else layer.kernel
        weight[...], layer.bias[...] = (jnp.array(p.detach().numpy().T) for p in model[i].parameters())
    return nnx.split(net)


graph, weights = load()


def candidate(params, x, teacher, labels):
    logits = nnx.merge(graph, params)(x)
    hard = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    student, target = jax.nn.log_softmax(logits / TEMPERATURE), jax.nn.log_softmax(teacher / TEMPERATURE)
    soft = jnp.mean(jnp.exp(target) * (target - student))  # culprit
    return 0.3 * hard + 0.7 * TEMPERATURE**2 * soft


def make_args():
    rng = np.random.default_rng(46)
    floats = (jnp.asarray(a, jnp.float32) for a in (rng.normal(size=(10, 11)), rng.normal(0, 2, (10, 7))))
    return weights, *floats, jnp.asarray(rng.integers(0, 7, 10), jnp.int32)
