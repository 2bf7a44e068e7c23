"""Ports an Inception cell to Flax NNX; the original leaves padding out of its average pool and Flax counts it by default."""

import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(22)
model = nn.ModuleDict({
    "stem": nn.Conv2d(3, 8, 3), "single": nn.Conv2d(8, 4, 1), "wide": nn.Conv2d(8, 5, (1, 5), padding=(0, 2)),
    "tall": nn.Conv2d(5, 4, (5, 1), padding=(2, 0)), "pooled": nn.Conv2d(8, 4, 1), "head": nn.Linear(12, 6),
})


def reference(images, labels):
    x = F.relu(model.stem(images))
    pooled = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    x = F.relu(torch.cat([model.single(x), model.tall(F.relu(model.wide(x))), model.pooled(pooled)], 1))
    return F.cross_entropy(model.head(x.mean((2, 3))), labels.long())


class Cell(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 8, (3, 3), padding="VALID", rngs=rngs)
        self.single, self.pooled = nnx.Conv(8, 4, (1, 1), rngs=rngs), nnx.Conv(8, 4, (1, 1), rngs=rngs)
        self.wide, self.tall = nnx.Conv(8, 5, (1, 5), rngs=rngs), nnx.Conv(5, 4, (5, 1), rngs=rngs)
        self.head = nnx.Linear(12, 6, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        first = nnx.relu(self.single(x))
        second = nnx.relu(self.tall(nnx.relu(self.wide(x))))
        third = nnx.avg_pool(x, (3, 3), padding="SAME")  # culprit
        third = nnx.relu(self.pooled(third))
        return self.head(jnp.concatenate([first, second, third], -1).mean((1, 2)))


def candidate(net, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(net(images.transpose(0, 2, 3, 1)), labels).mean()


def make_args():
    rng, net = np.random.default_rng(22), Cell(nnx.Rngs(0))
    for name, layer in model.items():
        weight, bias = (jnp.array(p.detach().numpy()) for p in layer.parameters())
        target = getattr(net, name)
        target.kernel[...], target.bias[...] = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias
    return net, jnp.asarray(rng.normal(size=(5, 3, 9, 9)), jnp.float32), jnp.asarray(rng.integers(0, 6, 5), jnp.int32)
