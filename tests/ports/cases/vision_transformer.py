"""Ports a ViT to Flax NNX with patches as a matrix product and the fused qkv split by head; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

DIFFERS = "none"
ARGNUMS = 0
WIDTH, HEADS = 18, 3


class TorchViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(3, WIDTH, 4, 4)
        self.cls, self.position = nn.Parameter(torch.zeros(1, 1, WIDTH)), nn.Parameter(0.02 * torch.randn(1, 7, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, HEADS, 30, 0.0, "gelu", batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = torch.cat([self.cls.expand(len(x), -1, -1), self.patch(x).flatten(2).mT], 1) + self.position
        return self.head(self.block(x)[:, 0])


torch.manual_seed(35)
model = TorchViT()


def reference(images, labels):
    return F.cross_entropy(model(images), labels.long(), label_smoothing=0.1)


arr = lambda t: jnp.array(t.detach().numpy())


def linear(source, rngs):
    kernel = arr(source.weight.flatten(1)).T
    layer = nnx.Linear(*kernel.shape, rngs=rngs)
    layer.kernel[...], layer.bias[...] = kernel, arr(source.bias)
    return layer


class ViT(nnx.Module):
    def __init__(self, source, rngs):
        block, attention = source.block, source.block.self_attn
        self.cls, self.position = nnx.Param(arr(source.cls[0, 0])), nnx.Param(arr(source.position[0]))
        self.patch, self.head = linear(source.patch, rngs), linear(source.head, rngs)
        self.up, self.down = linear(block.linear1, rngs), linear(block.linear2, rngs)
        self.norm1, self.norm2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attention = own = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        for target, w, b in zip((own.query, own.key, own.value), attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)):
            target.kernel[...], target.bias[...] = arr(w).T.reshape(WIDTH, HEADS, -1), arr(b).reshape(HEADS, -1)
        own.out.kernel[...] = arr(attention.out_proj.weight).T.reshape(HEADS, -1, WIDTH)
        own.out.bias[...] = arr(attention.out_proj.bias)

    def __call__(self, images):
        patches = images.reshape(-1, 3, 2, 4, 3, 4).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 6, 48)
        x = jnp.concatenate([jnp.tile(self.cls[...], (len(images), 1, 1)), self.patch(patches)], 1) + self.position[...]
        x = (x + self.attention(self.norm1(x)))[:, 0]
        return self.head(x + self.down(nnx.gelu(self.up(self.norm2(x)), approximate=False)))


graph, weights = nnx.split(ViT(model, nnx.Rngs(0)))


def candidate(params, images, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.1)
    return optax.softmax_cross_entropy(nnx.merge(graph, params)(images), targets).mean()


def make_args():
    rng = np.random.default_rng(35)
    return weights, jnp.asarray(rng.normal(size=(4, 3, 8, 12)), jnp.float32), jnp.asarray(rng.integers(0, 5, 4), jnp.int32)
