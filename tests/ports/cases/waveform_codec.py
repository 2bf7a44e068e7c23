"""Ports a convolutional audio autoencoder to Flax NNX with symmetric padding, which repeats the edge sample that reflect leaves out."""

import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(38)
model = nn.ModuleDict({
    "first": nn.Conv1d(1, 6, 7, padding=3), "down": nn.Conv1d(6, 8, 4, 2, 1),
    "dilated": nn.Conv1d(8, 8, 3, padding=3, dilation=3, padding_mode="reflect"), "up": nn.ConvTranspose1d(8, 1, 4, 2, 1),
})


def reference(audio):
    x = F.elu(model.down(F.elu(model.first(audio[:, None]))))
    x = x + F.elu(model.dilated(x))
    return F.l1_loss(torch.tanh(model.up(x))[:, 0], audio)


class Codec(nnx.Module):
    def __init__(self, rngs):
        self.first, self.down = nnx.Conv(1, 6, 7, rngs=rngs), nnx.Conv(6, 8, 4, 2, padding=1, rngs=rngs)
        self.dilated = nnx.Conv(8, 8, 3, padding="VALID", kernel_dilation=3, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 1, 4, 2, padding="SAME", transpose_kernel=True, rngs=rngs)

    def __call__(self, audio):
        x = nnx.elu(self.down(nnx.elu(self.first(audio[..., None]))))
        h = self.dilated(jnp.pad(x, ((0, 0), (3, 3), (0, 0)), "symmetric"))  # culprit
        return jnp.tanh(self.up(x + nnx.elu(h)))[..., 0]


def candidate(net, audio):
    return jnp.abs(net(audio) - audio).mean()


def make_args():
    net = Codec(nnx.Rngs(0))
    for name, layer in model.items():
        target = getattr(net, name)
        target.kernel[...], target.bias[...] = (jnp.array(p.detach().numpy().T) for p in layer.parameters())
    return net, jnp.asarray(np.random.default_rng(38).uniform(-1, 1, (3, 28)), jnp.float32)
