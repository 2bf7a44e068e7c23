"""Ports a GRU with a CTC loss to Flax's GRUCell, which keeps one summed bias for each of the two gates; nothing went wrong."""

import flax.linen as linen
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0
HIDDEN = 12

torch.manual_seed(33)
model = nn.ModuleDict({"gru": nn.GRU(7, HIDDEN), "head": nn.Linear(HIDDEN, 6)})


def reference(features, frames, labels, counts):
    logp = model.head(model.gru(features.transpose(0, 1))[0]).log_softmax(-1)
    return F.ctc_loss(logp, labels.long(), frames.long(), counts.long())


class Spotter(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(6, name="head")(linen.RNN(linen.GRUCell(HIDDEN, name="cell"))(x))


def candidate(params, features, frames, labels, counts):
    logits = Spotter().apply({"params": params}, features)
    padding = lambda x, lengths: (jnp.arange(x.shape[1]) >= lengths[:, None]).astype(jnp.float32)
    return jnp.mean(optax.ctc_loss(logits, padding(logits, frames), labels, padding(labels, counts)) / counts)


def make_args():
    rng = np.random.default_rng(33)
    w_i, w_h, b_i, b_h = (jnp.split(jnp.array(p.detach().numpy()), 3) for p in model.gru.parameters())
    cell = {}
    for i, gate in enumerate("rzn"):
        cell["i" + gate] = {"kernel": w_i[i].T, "bias": b_i[i] if gate == "n" else b_i[i] + b_h[i]}
        cell["h" + gate] = {"kernel": w_h[i].T}
    cell["hn"]["bias"] = b_h[2]
    head = {"kernel": jnp.array(model.head.weight.detach().numpy().T), "bias": jnp.array(model.head.bias.detach().numpy())}
    batch = (jnp.asarray(a, jnp.int32) for a in ([10, 8, 9, 7], rng.integers(1, 6, (4, 3)), [3, 2, 3, 1]))
    return {"cell": cell, "head": head}, jnp.asarray(rng.normal(size=(4, 10, 7)), jnp.float32), *batch
