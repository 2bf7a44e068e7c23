"""Ports a convolutional policy to channels-last JAX and flattens the features in that order, not the one the dense layer expects."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(24)
model = nn.Sequential(
    nn.Conv2d(4, 6, 4, 2), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 20), nn.ReLU(), nn.Linear(20, 5)
)
for layer in model:
    if hasattr(layer, "weight"):
        nn.init.orthogonal_(layer.weight, 2**0.5), nn.init.zeros_(layer.bias)


def reference(frames, actions, returns):
    policy = torch.distributions.Categorical(logits=model(frames.permute(0, 3, 1, 2).float() / 255))
    return -(policy.log_prob(actions.long()) * returns).mean() - 0.01 * policy.entropy().mean()


def conv(p, x, stride):
    return jax.lax.conv_general_dilated(x, p["w"], (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")) + p["b"]


def candidate(params, frames, actions, returns):
    x = jax.nn.relu(conv(params[0], frames / 255.0, 2))
    x = jax.nn.relu(conv(params[1], x, 1))
    x = x.reshape(len(x), -1) @ params[2]["w"] + params[2]["b"]  # culprit
    logp = jax.nn.log_softmax(jax.nn.relu(x) @ params[3]["w"] + params[3]["b"])
    return jnp.mean(0.01 * jnp.sum(jnp.exp(logp) * logp, -1) - returns * logp[jnp.arange(len(x)), actions])


def make_args():
    rng, params = np.random.default_rng(24), []
    for i in (0, 2, 5, 7):
        w, b = (jnp.array(p.detach().numpy()) for p in model[i].parameters())
        params.append({"w": w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T, "b": b})
    frames = jnp.asarray(rng.integers(0, 256, (7, 14, 14, 4)), jnp.uint8)
    return params, frames, jnp.asarray(rng.integers(0, 5, 7), jnp.int32), jnp.asarray(rng.normal(1, 1, 7), jnp.float32)
