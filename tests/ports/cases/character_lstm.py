"""Ports a character LSTM with a cell borrowed from Haiku, which adds one to the forget gate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
HIDDEN, VOCAB = 18, 26

torch.manual_seed(39)
model = nn.ModuleDict({"embed": nn.Embedding(VOCAB, 10), "cell": nn.LSTMCell(10, HIDDEN), "head": nn.Linear(HIDDEN, VOCAB)})


def reference(text):
    text, state, losses = text.long(), None, []
    for t in range(text.shape[1] - 1):
        state = model.cell(model.embed(text[:, t]), state)
        losses.append(F.cross_entropy(model.head(state[0]), text[:, t + 1]))
    return torch.stack(losses).mean()


def lstm_cell(p, x, h, c):
    gates = jnp.concatenate([x, h], -1) @ p["kernel"] + p["input_bias"] + p["state_bias"]
    i, f, g, o = jnp.split(gates, 4, -1)
    keep = jax.nn.sigmoid(f + 1)  # culprit
    c = keep * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def candidate(params, text):
    def step(state, token):
        state = lstm_cell(params["cell"], params["embed"][token], *state)
        return state, state[0]

    _, hs = jax.lax.scan(step, (jnp.zeros((len(text), HIDDEN)),) * 2, text.T[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(hs @ params["w"] + params["b"], text.T[1:]).mean()


def make_args():
    s = {name: jnp.array(p.detach().numpy()) for name, p in model.named_parameters()}
    kernel = jnp.hstack([s["cell.weight_ih"], s["cell.weight_hh"]]).T
    cell = {"kernel": kernel, "input_bias": s["cell.bias_ih"], "state_bias": s["cell.bias_hh"]}
    params = {"embed": s["embed.weight"], "cell": cell, "w": s["head.weight"].T, "b": s["head.bias"]}
    return params, jnp.asarray(np.random.default_rng(39).integers(0, VOCAB, (4, 9)), jnp.int32)
