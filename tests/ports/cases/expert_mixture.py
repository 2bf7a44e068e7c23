"""Ports a top-2 mixture of experts to stacked einsums and renormalises the chosen gates, which the original leaves as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
EXPERTS = 5

torch.manual_seed(48)
experts = nn.ModuleList(nn.Sequential(nn.Linear(12, 16), nn.SiLU(), nn.Linear(16, 12)) for _ in range(EXPERTS))
model = nn.ModuleDict({"stem": nn.Linear(7, 12), "router": nn.Linear(12, EXPERTS, bias=False), "experts": experts, "head": nn.Linear(12, 2)})


def reference(x, y):
    x = model.stem(x)
    gates, chosen = model.router(x).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for i, expert in enumerate(model.experts):
        rows, slots = torch.where(chosen == i)
        out = out.index_add(0, rows, expert(x[rows]) * gates[rows, slots, None])
    return F.huber_loss(model.head(x + out), y)


def candidate(params, x, y):
    x = x @ params["stem"][0] + params["stem"][1]
    logits = x @ params["router"]
    top, chosen = jax.lax.top_k(logits, 2)
    gates = jax.nn.softmax(top)  # culprit
    hidden = jax.nn.silu(jnp.einsum("td,edh->teh", x, params["up"][0]) + params["up"][1])
    outputs = jnp.einsum("teh,ehd->ted", hidden, params["down"][0]) + params["down"][1]
    x += jnp.einsum("tk,tke,ted->td", gates, jax.nn.one_hot(chosen, EXPERTS), outputs)
    return optax.huber_loss(x @ params["head"][0] + params["head"][1], y).mean()


def make_args():
    rng = np.random.default_rng(48)
    convert = lambda m: tuple(jnp.array(p.detach().numpy().T) for p in m.parameters())
    stack = lambda i: jax.tree.map(lambda *t: jnp.stack(t), *(convert(expert[i]) for expert in experts))
    params = {"stem": convert(model.stem), "router": convert(model.router)[0], "up": stack(0), "down": stack(2), "head": convert(model.head)}
    return params, *(jnp.asarray(rng.normal(size=(20, n)), jnp.float32) for n in (7, 2))
