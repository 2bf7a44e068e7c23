"""Ports a sub-pixel upsampler to Flax with TensorFlow's depth-to-space channel order, which is not PixelShuffle's."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(40)
model = nn.ModuleDict({
    "features": nn.Conv2d(3, 8, 5, padding=2), "body": nn.Conv2d(8, 8, 3, padding=1),
    "expand": nn.Conv2d(8, 20, 3, padding=1), "colour": nn.Conv2d(5, 3, 3, padding=1),
})


def reference(small, large):
    x = F.leaky_relu(model.features(small), 0.1)
    x = F.pixel_shuffle(model.expand(x + 0.2 * torch.tanh(model.body(x))), 2)
    out = model.colour(x) + F.interpolate(small, scale_factor=2, mode="bilinear")
    return ((out - large) ** 2 + 1e-6).sqrt().mean()


class Upsampler(linen.Module):
    def setup(self):
        self.features, self.body = linen.Conv(8, (5, 5)), linen.Conv(8, (3, 3))
        self.expand, self.colour = linen.Conv(20, (3, 3)), linen.Conv(3, (3, 3))

    def __call__(self, small):
        n, h, w, _ = small.shape
        x = linen.leaky_relu(self.features(small), 0.1)
        x = self.expand(x + 0.2 * jnp.tanh(self.body(x)))
        x = self.colour(x.reshape(n, h, w, 2, 2, 5).transpose(0, 1, 3, 2, 4, 5).reshape(n, 2 * h, 2 * w, 5))  # culprit
        return x + jax.image.resize(small, x.shape, "bilinear")


def candidate(params, small, large):
    out = Upsampler().apply({"params": params}, small.transpose(0, 2, 3, 1))
    return jnp.sqrt(jnp.square(out.transpose(0, 3, 1, 2) - large) + 1e-6).mean()


def make_args():
    arr = lambda t: jnp.array(t.detach().numpy())
    params = {name: {"kernel": arr(m.weight).transpose(2, 3, 1, 0), "bias": arr(m.bias)} for name, m in model.items()}
    large = jnp.asarray(np.random.default_rng(40).random((2, 3, 12, 14)), jnp.float32)
    return params, large.reshape(2, 3, 6, 2, 7, 2).mean((3, 5)), large
