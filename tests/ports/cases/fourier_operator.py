"""Ports a Fourier neural operator to channels-last JAX with real and imaginary parts stored apart; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0
WIDTH, MODES = 8, 5


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, MODES, dtype=torch.cfloat) / WIDTH)
        self.local = nn.Conv1d(WIDTH, WIDTH, 1)

    def forward(self, x):
        spectrum = torch.fft.rfft(x)
        out = torch.zeros_like(spectrum)
        out[..., :MODES] = torch.einsum("bix,iox->box", spectrum[..., :MODES], self.weight)
        return F.gelu(torch.fft.irfft(out, n=x.shape[-1]) + self.local(x))


torch.manual_seed(12)
model = nn.Sequential(nn.Conv1d(2, WIDTH, 1), Spectral(), Spectral(), nn.Conv1d(WIDTH, 1, 1))


def reference(initial, final):
    grid = torch.linspace(0, 1, initial.shape[1]).expand_as(initial)
    out = model(torch.stack([initial, grid], 1))[:, 0]
    return (torch.norm(out - final, dim=1) / torch.norm(final, dim=1)).mean()


def relative_error(params, initial, final):
    x = jnp.stack([initial, jnp.linspace(0, 1, len(initial))], -1) @ params["lift"]["w"] + params["lift"]["b"]
    for p in params["layers"]:
        low = jnp.fft.rfft(x, axis=0, norm="ortho")[:MODES]
        mixed = jax.vmap(jnp.dot)(low, p["re"] + 1j * p["im"])
        x = jax.nn.gelu(x @ p["w"] + p["b"] + jnp.fft.irfft(mixed, len(x), axis=0, norm="ortho"), approximate=False)
    out = (x @ params["project"]["w"] + params["project"]["b"]).ravel()
    return jnp.sqrt(jnp.square(out - final).sum() / jnp.square(final).sum())


def candidate(params, initial, final):
    return jax.vmap(relative_error, (None, 0, 0))(params, initial, final).mean()


def make_args():
    arr = lambda t: jnp.array(t.detach().numpy())
    pointwise = lambda m: {"w": arr(m.weight)[..., 0].T, "b": arr(m.bias)}
    layers = []
    for layer in model[1:3]:
        weight = arr(layer.weight).transpose(2, 0, 1)
        layers.append({"re": weight.real, "im": weight.imag, **pointwise(layer.local)})
    params = {"lift": pointwise(model[0]), "layers": layers, "project": pointwise(model[3])}
    return params, *jnp.asarray(np.random.default_rng(12).normal(size=(2, 4, 24)), jnp.float32)
