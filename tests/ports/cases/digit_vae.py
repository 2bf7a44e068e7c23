"""Ports a VAE written with torch.distributions to Flax with one fused posterior head and a closed-form KL; nothing went wrong."""

import flax.linen as linen
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0

torch.manual_seed(15)
model = nn.ModuleDict({
    "encode": nn.Linear(36, 20), "mean": nn.Linear(20, 5), "logvar": nn.Linear(20, 5),
    "decode": nn.Sequential(nn.Linear(5, 20), nn.Softplus(), nn.Linear(20, 36), nn.Sigmoid()),
})


def reference(images, noise):
    x = images.flatten(1)
    h = torch.relu(model["encode"](x))
    posterior = torch.distributions.Normal(model["mean"](h), (0.5 * model["logvar"](h)).exp())
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).sum()
    rebuilt = model["decode"](posterior.loc + posterior.scale * noise)
    return (F.binary_cross_entropy(rebuilt, x, reduction="sum") + 2.0 * kl) / len(x)


class VAE(linen.Module):
    @linen.compact
    def __call__(self, x, noise):
        mean, logvar = jnp.split(linen.Dense(10)(linen.relu(linen.Dense(20, name="encode")(x))), 2, -1)
        h = linen.softplus(linen.Dense(20)(mean + noise * jnp.exp(logvar / 2)))
        return linen.Dense(36)(h), mean, logvar


def candidate(variables, images, noise):
    x = images.reshape(len(images), -1)
    logits, mean, logvar = VAE().apply(variables, x, noise)
    likelihood = jnp.sum(x * logits - jnp.logaddexp(0.0, logits), -1)
    return jnp.mean(jnp.sum(mean**2 + jnp.expm1(logvar) - logvar, -1) - likelihood)


def fuse(*layers):
    join = lambda name: jnp.array(torch.cat([getattr(m, name) for m in layers]).detach().numpy())
    return {"kernel": join("weight").T, "bias": join("bias")}


def make_args():
    rng = np.random.default_rng(15)
    params = {
        "encode": fuse(model["encode"]), "Dense_0": fuse(model["mean"], model["logvar"]),
        "Dense_1": fuse(model["decode"][0]), "Dense_2": fuse(model["decode"][2]),
    }
    batch = rng.random((7, 6, 6)) < 0.4, rng.normal(size=(7, 5))
    return {"params": params}, *(jnp.asarray(a, jnp.float32) for a in batch)
