"""Ports a continuous-filter potential; the norm of an atom's zero offset to itself has slope zero in PyTorch and NaN in JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "gradient"
ARGNUMS = 0

torch.manual_seed(45)
model = nn.ModuleDict({"embed": nn.Embedding(5, 10), "shift": nn.Linear(10, 3), "filter": nn.Linear(8, 10), "readout": nn.Linear(10, 1)})


def reference(species, positions, energies):
    h = model.embed(species.long())
    positions = positions + 0.1 * model.shift(h)
    distance = (positions[:, :, None] - positions[:, None]).norm(dim=-1)
    filters = model.filter(torch.exp(-2 * (distance[..., None] - torch.linspace(0, 4, 8)) ** 2))
    others = 1 - torch.eye(species.shape[1])
    h = h + (filters * others[..., None] * h[:, None]).sum(2)
    return F.mse_loss(model.readout(F.softplus(h) - math.log(2)).sum((1, 2)), energies)


def energy(params, species, positions):
    dense = lambda name, x: x @ params[f"{name}.weight"].T + params[f"{name}.bias"]
    h = params["embed.weight"][species]
    positions += 0.1 * dense("shift", h)
    offsets = positions[:, None] - positions
    distance = jnp.linalg.norm(offsets, axis=-1)  # culprit
    filters = dense("filter", jnp.exp(-2 * jnp.square(distance[..., None] - jnp.linspace(0, 4, 8))))
    h += jnp.einsum("ijf,ij,jf->if", filters, 1 - jnp.eye(len(h)), h)
    return dense("readout", jax.nn.softplus(h) - jnp.log(2)).sum()


def candidate(params, species, positions, energies):
    return jnp.mean((jax.vmap(energy, (None, 0, 0))(params, species, positions) - energies) ** 2)


def make_args():
    rng = np.random.default_rng(45)
    params = {name: jnp.array(p.detach().numpy()) for name, p in model.named_parameters()}
    floats = (jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((4, 6, 3), 4))
    return params, jnp.asarray(rng.integers(0, 5, (4, 6)), jnp.int32), *floats
