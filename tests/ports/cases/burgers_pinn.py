"""Ports a Burgers physics loss from batched autograd calls to per-point forward-mode derivatives; nothing went wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0
VISCOSITY = 0.05

torch.manual_seed(16)
model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
for layer in model[::2]:
    nn.init.xavier_normal_(layer.weight), nn.init.zeros_(layer.bias)


def reference(points, start):
    points = points.detach().requires_grad_()
    u = model(points)[:, 0]
    u_t, u_x = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 1]
    initial = model(torch.stack([torch.zeros_like(start), start], 1))[:, 0]
    return (u_t + u * u_x - VISCOSITY * u_xx).pow(2).mean() + F.mse_loss(initial, -torch.sin(math.pi * start))


def candidate(params, points, start):
    def field(t, x):
        h = jnp.array([t, x])
        for w, b in params[:-1]:
            h = jnp.tanh(w @ h + b)
        return (params[-1][0] @ h + params[-1][1])[0]

    def residual(t, x):
        u, u_t = jax.jvp(lambda t: field(t, x), (t,), (1.0,))
        u_x, u_xx = jax.jvp(lambda x: jax.jacfwd(field, 1)(t, x), (x,), (1.0,))
        return u_t - VISCOSITY * u_xx + u * u_x

    misfit = jax.vmap(field, (None, 0))(0.0, start) + jnp.sin(jnp.pi * start)
    return jnp.mean(misfit**2) + jnp.mean(jax.vmap(residual)(*points.T) ** 2)


def make_args():
    rng = np.random.default_rng(16)
    params = [tuple(jnp.array(p.detach().numpy()) for p in layer.parameters()) for layer in model[::2]]
    return params, *(jnp.asarray(a, jnp.float32) for a in (rng.uniform([0, -1], 1, (20, 2)), rng.uniform(-1, 1, 9)))
