"""Ports a pretrained ResNet-50 from PyTorch to Flax NNX, and compares the two.

The port has a slip that is easy to make: with a stride of 2, "SAME" pads one side, where PyTorch pads both. Needs
PyTorch, `transformers` and Flax, and downloads 100 MB of weights.
"""

import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from transformers import ResNetForImageClassification

import gradguard as gg
from gradguard.torch import reference


def array(tensor):
    return jnp.asarray(tensor.detach().numpy())


class ConvNorm(nnx.Module):
    """Takes its sizes and weights from one of the original's convolutions with batch normalisation."""

    def __init__(self, original, padding):
        conv, norm = original.convolution, original.normalization
        sizes = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride
        self.conv = nnx.Conv(*sizes, padding=padding, use_bias=False, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(conv.out_channels, momentum=0.9, rngs=nnx.Rngs(0))
        self.conv.kernel[...] = array(conv.weight).transpose(2, 3, 1, 0)
        self.norm.scale[...], self.norm.bias[...] = array(norm.weight), array(norm.bias)
        self.norm.mean[...], self.norm.var[...] = array(norm.running_mean), array(norm.running_var)

    def __call__(self, x):
        return self.norm(self.conv(x))


class Bottleneck(nnx.Module):
    def __init__(self, original):
        self.narrow, self.mix, self.widen = (ConvNorm(each, each.convolution.padding) for each in original.layer)
        self.shortcut = ConvNorm(original.shortcut, 0) if hasattr(original.shortcut, "convolution") else None

    def __call__(self, x):
        h = self.widen(nnx.relu(self.mix(nnx.relu(self.narrow(x)))))
        return nnx.relu(h + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    def __init__(self, original):
        self.stem = ConvNorm(original.resnet.embedder.embedder, 3)
        self.blocks = nnx.List(Bottleneck(block) for stage in original.resnet.encoder.stages for block in stage.layers)
        head = original.classifier[1]
        self.head = nnx.Linear(head.in_features, head.out_features, rngs=nnx.Rngs(0))
        self.head.kernel[...], self.head.bias[...] = array(head.weight).T, array(head.bias)

    def __call__(self, images):
        x = nnx.relu(self.stem(images))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


def compare(training=False):
    original = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train(training)
    model = ResNet(original)
    if not training:
        model.eval()

    def torch_loss(images, labels):
        return torch.nn.functional.cross_entropy(original(images.permute(0, 3, 1, 2)).logits, labels)

    images = jnp.asarray(np.random.default_rng(0).normal(size=(2, 64, 64, 3)), jnp.float32)
    return gg.compare(reference(torch_loss, original), loss)(model, images, jnp.array([281, 207]))


if __name__ == "__main__":
    compare().show()
