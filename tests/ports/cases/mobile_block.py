"""Ports an inverted residual block with squeeze-excite and stored batch statistics to Flax NNX; nothing went wrong."""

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


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn1 = nn.Conv2d(3, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6, eps=1e-3)
        self.depthwise, self.bn2 = nn.Conv2d(6, 12, 3, 1, 1, groups=6, bias=False), nn.BatchNorm2d(12, eps=1e-3)
        self.squeeze, self.excite = nn.Conv2d(12, 4, 1), nn.Conv2d(4, 12, 1)
        self.project, self.head = nn.Conv2d(12, 6, 1), nn.Linear(6, 5)

    def forward(self, x):
        x = F.hardswish(self.bn1(self.stem(x)))
        h = F.relu6(self.bn2(self.depthwise(x)))
        h = h * torch.sigmoid(self.excite(F.silu(self.squeeze(F.adaptive_avg_pool2d(h, 1)))))
        return self.head((x + self.project(h)).mean((2, 3)))


torch.manual_seed(14)
model = TorchNet().eval()
for bn in (model.bn1, model.bn2):
    nn.init.normal_(bn.running_mean, 0, 0.3), nn.init.uniform_(bn.running_var, 0.5, 1.5)
    nn.init.normal_(bn.bias, 0, 0.2), nn.init.uniform_(bn.weight, 0.7, 1.3)


def reference(images, tags):
    return F.binary_cross_entropy_with_logits(model(images.permute(0, 3, 1, 2)), tags)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 6, (3, 3), 2, padding=1, use_bias=False, rngs=rngs)
        self.depthwise = nnx.Conv(6, 12, (3, 3), feature_group_count=6, use_bias=False, rngs=rngs)
        self.bn1, self.bn2 = (nnx.BatchNorm(n, epsilon=1e-3, use_running_average=True, rngs=rngs) for n in (6, 12))
        self.squeeze, self.excite = nnx.Linear(12, 4, rngs=rngs), nnx.Linear(4, 12, rngs=rngs)
        self.project, self.head = nnx.Linear(12, 6, rngs=rngs), nnx.Linear(6, 5, rngs=rngs)

    def __call__(self, x):
        x = jax.nn.hard_swish(self.bn1(self.stem(x)))
        h = jax.nn.relu6(self.bn2(self.depthwise(x))).mean((1, 2))
        gate = nnx.sigmoid(self.excite(nnx.silu(self.squeeze(h))))
        return self.head(self.project(h * gate) + x.mean((1, 2)))


def load():
    net = Net(nnx.Rngs(0))
    for name, source in model.named_children():
        target, s = getattr(net, name), {k: jnp.array(v.numpy()) for k, v in source.state_dict().items()}
        if isinstance(target, nnx.BatchNorm):
            target.scale[...], target.bias[...] = s["weight"], s["bias"]
            target.mean[...], target.var[...] = s["running_mean"], s["running_var"]
        elif isinstance(target, nnx.Conv):
            target.kernel[...] = s["weight"].transpose(2, 3, 1, 0)
        else:
            target.kernel[...], target.bias[...] = s["weight"].squeeze().T, s["bias"]
    return nnx.split(net, nnx.Param, nnx.BatchStat)


graph, weights, statistics = load()


def candidate(params, images, tags):
    return optax.sigmoid_binary_cross_entropy(nnx.merge(graph, params, statistics)(images), tags).mean()


def make_args():
    rng = np.random.default_rng(14)
    return weights, *(jnp.asarray(a, jnp.float32) for a in (rng.normal(size=(4, 10, 10, 3)), rng.random((4, 5)) < 0.4))
