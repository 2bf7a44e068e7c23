"""Ports a small radiance field and trains its random Fourier projection, which the original keeps as a buffer."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "gradient"
ARGNUMS = 0


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(3, 6))
        self.hidden, self.out = nn.Linear(12, 20), nn.Linear(20, 4)

    def forward(self, points):
        angle = 2 * math.pi * points @ self.projection
        return self.out(F.relu(self.hidden(torch.cat([angle.sin(), angle.cos()], -1))))


torch.manual_seed(44)
model = Field()


def reference(origins, directions, colours):
    raw = model(origins[:, None] + torch.linspace(0, 1, 5)[:, None] * directions[:, None])
    alpha = 1 - torch.exp(-0.25 * F.softplus(raw[..., 3]))
    through = torch.cumprod(F.pad(1 - alpha, (1, 0), value=1.0), 1)[:, :-1]
    return F.mse_loss(((alpha * through)[..., None] * raw[..., :3].sigmoid()).sum(1), colours)


class JaxField(eqx.Module):
    projection: jax.Array
    mlp: list

    def __call__(self, point):
        angle = 2 * jnp.pi * point @ self.projection  # culprit
        raw = self.mlp[1](jax.nn.relu(self.mlp[0](jnp.concatenate([jnp.sin(angle), jnp.cos(angle)]))))
        return jax.nn.sigmoid(raw[:3]), jax.nn.softplus(raw[3])


def candidate(field, origins, directions, colours):
    def render(origin, direction):
        rgb, density = jax.vmap(field)(origin + jnp.outer(jnp.linspace(0, 1, 5), direction))
        depth = 0.25 * density
        return (-jnp.expm1(-depth) * jnp.exp(depth - jnp.cumsum(depth))) @ rgb

    return jnp.mean((jax.vmap(render)(origins, directions) - colours) ** 2)


def convert(layer):
    fresh = eqx.nn.Linear(layer.in_features, layer.out_features, key=jax.random.key(0))
    return eqx.tree_at(lambda m: [m.weight, m.bias], fresh, [jnp.array(p.detach().numpy()) for p in layer.parameters()])


def make_args():
    field = JaxField(jnp.array(model.projection.numpy()), [convert(model.hidden), convert(model.out)])
    return field, *jnp.asarray(np.random.default_rng(44).random((3, 8, 3)), jnp.float32)
