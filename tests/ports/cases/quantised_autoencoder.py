"""Ports a VQ-VAE to Flax with the stop_gradient of the straight-through estimator round the codes alone, not the difference."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "gradient"
ARGNUMS = 0

torch.manual_seed(41)
model = nn.ModuleDict({
    "enc1": nn.Linear(15, 20), "enc2": nn.Linear(20, 4), "codes": nn.Embedding(9, 4), "dec1": nn.Linear(4, 20), "dec2": nn.Linear(20, 15),
})
nn.init.uniform_(model.codes.weight, -0.4, 0.4)


def reference(x):
    z = model.enc2(F.relu(model.enc1(x)))
    chosen = model.codes(torch.cdist(z, model.codes.weight).argmin(1))
    penalty = F.mse_loss(chosen, z.detach()) + 0.25 * F.mse_loss(chosen.detach(), z)
    return F.mse_loss(model.dec2(F.relu(model.dec1(z + (chosen - z).detach()))), x) + penalty


class Autoencoder(linen.Module):
    @linen.compact
    def __call__(self, x):
        z = linen.Dense(4, name="enc2")(linen.relu(linen.Dense(20, name="enc1")(x)))
        codes = self.param("codes", linen.initializers.uniform(), (9, 4))
        chosen = codes[jnp.argmin((codes**2).sum(1) - 2 * z @ codes.T, 1)]
        codebook = jnp.mean((chosen - jax.lax.stop_gradient(z)) ** 2)
        commitment = jnp.mean((jax.lax.stop_gradient(chosen) - z) ** 2)
        z = z + (jax.lax.stop_gradient(chosen) - z)  # culprit
        h = linen.relu(linen.Dense(20, name="dec1")(z))
        return linen.Dense(15, name="dec2")(h), codebook + 0.25 * commitment


def candidate(params, x):
    rebuilt, penalty = Autoencoder().apply({"params": params}, x)
    return jnp.mean((rebuilt - x) ** 2) + penalty


def make_args():
    arr = lambda t: jnp.array(t.detach().numpy())
    params = {k: arr(m.weight) if k == "codes" else {"kernel": arr(m.weight).T, "bias": arr(m.bias)} for k, m in model.items()}
    return params, jnp.asarray(np.random.default_rng(41).normal(size=(12, 15)), jnp.float32)
