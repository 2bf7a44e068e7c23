"""Ports a two-layer GRU to scans; the port reads the gates in Keras's order (update, reset) where PyTorch stores reset first."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
HIDDEN = 14

torch.manual_seed(19)
model = nn.ModuleDict({"gru": nn.GRU(5, HIDDEN, 2, batch_first=True), "head": nn.Linear(HIDDEN, 3)})


def reference(history, future):
    return F.smooth_l1_loss(model["head"](model["gru"](history)[1][-1]), future)


def gru(p, xs):
    def step(h, from_input):
        from_state = h @ p["weight_hh"] + p["bias_hh"]
        gates = jax.nn.sigmoid(from_input[:, : 2 * HIDDEN] + from_state[:, : 2 * HIDDEN])
        update, reset = jnp.split(gates, 2, -1)  # culprit
        new = jnp.tanh(from_input[:, 2 * HIDDEN :] + reset * from_state[:, 2 * HIDDEN :])
        h = update * h + (1 - update) * new
        return h, h

    return jax.lax.scan(step, jnp.zeros((xs.shape[1], HIDDEN)), xs @ p["weight_ih"] + p["bias_ih"])[1]


def candidate(params, history, future):
    xs = history.swapaxes(0, 1)
    for p in params["layers"]:
        xs = gru(p, xs)
    return optax.huber_loss(xs[-1] @ params["w"] + params["b"], future).mean()


def make_args():
    rng = np.random.default_rng(19)
    s = {name: jnp.array(p.detach().numpy().T) for name, p in model.named_parameters()}
    layers = [{k: s[f"gru.{k}_l{i}"] for k in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")} for i in range(2)]
    batch = (jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((6, 11, 5), (6, 3)))
    return {"layers": layers, "w": s["head.weight"], "b": s["head.bias"]}, *batch
