"""Ports a U-Net to Flax, whose ConvTranspose does not flip the kernel as PyTorch's does."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(20)
model = nn.ModuleDict({
    "down": nn.Conv2d(1, 6, 3, padding=1), "middle": nn.Conv2d(6, 10, 3, padding=1), "up": nn.ConvTranspose2d(10, 6, 2, 2),
    "merge": nn.Conv2d(12, 6, 3, padding=1), "out": nn.Conv2d(6, 1, 1),
})
for layer in model.values():
    nn.init.kaiming_normal_(layer.weight)


def reference(images, masks):
    skip = F.relu(model.down(images))
    x = model.up(F.relu(model.middle(F.max_pool2d(skip, 2))))
    probs = model.out(F.relu(model.merge(torch.cat([skip, x], 1)))).sigmoid()[:, 0]
    return 1 - ((2 * (probs * masks).sum((1, 2)) + 1) / ((probs + masks).sum((1, 2)) + 1)).mean()


class UNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        skip = linen.relu(linen.Conv(6, (3, 3), name="down")(x))
        x = linen.max_pool(skip, (2, 2), (2, 2))
        x = linen.relu(linen.Conv(10, (3, 3), name="middle")(x))
        x = linen.ConvTranspose(6, (2, 2), (2, 2), "VALID", name="up")(x)  # culprit
        x = linen.relu(linen.Conv(6, (3, 3), name="merge")(jnp.concatenate([skip, x], -1)))
        return linen.Conv(1, (1, 1), name="out")(x)[..., 0]


def candidate(params, images, masks):
    probs = jax.nn.sigmoid(UNet().apply({"params": params}, jnp.moveaxis(images, 1, -1)))
    dice = jax.vmap(lambda p, m: (2 * jnp.vdot(p, m) + 1) / (p.sum() + m.sum() + 1))(probs, masks)
    return jnp.mean(1 - dice)


def convert(layer):
    order = (2, 3, 0, 1) if layer.transposed else (2, 3, 1, 0)
    return {"kernel": jnp.array(layer.weight.detach().numpy().transpose(order)), "bias": jnp.array(layer.bias.detach().numpy())}


def make_args():
    rng = np.random.default_rng(20)
    batch = rng.normal(size=(3, 1, 8, 8)), rng.random((3, 8, 8)) < 0.3
    return {name: convert(layer) for name, layer in model.items()}, *(jnp.asarray(a, jnp.float32) for a in batch)
