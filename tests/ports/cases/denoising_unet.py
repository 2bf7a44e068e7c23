"""Ports a time-conditioned diffusion U-Net to Equinox, one image at a time under vmap; nothing went wrong."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0

torch.manual_seed(32)
model = nn.ModuleDict({
    "time": nn.Linear(8, 24), "stem": nn.Conv2d(2, 6, 3, padding=1), "down": nn.Conv2d(6, 12, 3, 2, 1),
    "norm": nn.GroupNorm(3, 12), "out": nn.Conv2d(18, 2, 3, padding=1),
})
alphas = torch.cumprod(1 - torch.linspace(1e-3, 0.1, 30), 0)


def reference(images, noise, steps):
    a = alphas[steps.long()][:, None, None, None]
    angle = steps[:, None] * torch.exp(-math.log(100) * torch.arange(4) / 4)
    scale, shift = model.time(torch.cat([angle.sin(), angle.cos()], 1))[..., None, None].chunk(2, 1)
    skip = F.silu(model.stem(a.sqrt() * images + (1 - a).sqrt() * noise))
    x = F.silu(model.norm(model.down(skip)) * (1 + scale) + shift)
    return F.mse_loss(model.out(torch.cat([F.interpolate(x, scale_factor=2), skip], 1)), noise)


class UNet(eqx.Module):
    time: eqx.nn.Linear
    stem: eqx.nn.Conv2d
    down: eqx.nn.Conv2d
    norm: eqx.nn.GroupNorm
    out: eqx.nn.Conv2d

    def __init__(self, key):
        self.time, self.norm = eqx.nn.Linear(8, 24, key=key), eqx.nn.GroupNorm(3, 12)
        self.stem, self.down = eqx.nn.Conv2d(2, 6, 3, 1, 1, key=key), eqx.nn.Conv2d(6, 12, 3, 2, 1, key=key)
        self.out = eqx.nn.Conv2d(18, 2, 3, padding="SAME", key=key)

    def __call__(self, x, step):
        angle = step / 100 ** (jnp.arange(4) / 4)
        film = self.time(jnp.append(jnp.sin(angle), jnp.cos(angle))).reshape(2, 12, 1, 1)
        skip = jax.nn.silu(self.stem(x))
        h = self.norm(self.down(skip))
        h = jax.nn.silu(h + h * film[0] + film[1]).repeat(2, 1).repeat(2, 2)
        return self.out(jnp.concatenate([h, skip]))


def candidate(net, images, noise, steps):
    schedule = jnp.cumprod(1 - jnp.linspace(1e-3, 0.1, 30))

    def error(image, eps, step):
        return jnp.mean((net(jnp.sqrt(schedule[step]) * image + jnp.sqrt(1 - schedule[step]) * eps, step) - eps) ** 2)

    return jax.vmap(error)(images, noise, steps).mean()


def make_args():
    rng, state = np.random.default_rng(32), model.state_dict()
    load = lambda path, old: jnp.array(state[jax.tree_util.keystr(path)[1:]].numpy()).reshape(old.shape)
    net = jax.tree_util.tree_map_with_path(load, UNet(jax.random.key(0)))
    return net, *jnp.asarray(rng.normal(size=(2, 4, 2, 8, 8)), jnp.float32), jnp.asarray(rng.integers(0, 30, 4), jnp.int32)
