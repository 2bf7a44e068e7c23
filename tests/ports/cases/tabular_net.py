"""Ports a tabular network in training mode to Flax, where its batch norm reads the running statistics instead of the batch's."""

import flax.linen as linen
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0

torch.manual_seed(28)
model = nn.ModuleDict({
    "city": nn.Embedding(11, 3), "fc1": nn.Linear(8, 16), "bn": nn.BatchNorm1d(16), "fc2": nn.Linear(16, 12), "out": nn.Linear(6, 1),
}).train()


def reference(numbers, cities, clicked):
    x = model.fc1(torch.cat([numbers, model.city(cities.long())], 1))
    x = F.glu(model.fc2(F.selu(model.bn(x))))
    return F.binary_cross_entropy_with_logits(model.out(x)[:, 0], clicked)


class Tabular(linen.Module):
    @linen.compact
    def __call__(self, numbers, cities, train):
        x = linen.Dense(16, name="fc1")(jnp.hstack([numbers, linen.Embed(11, 3, name="city")(cities)]))
        x = linen.BatchNorm(use_running_average=train, momentum=0.9, name="bn")(x)  # culprit
        x = linen.glu(linen.Dense(12, name="fc2")(linen.selu(x)))
        return linen.Dense(1, name="out")(x)[:, 0]


state = {name: jnp.array(t.numpy().copy()) for name, t in model.state_dict().items()}
batch_stats = {"bn": {"mean": state["bn.running_mean"], "var": state["bn.running_var"]}}


def candidate(params, numbers, cities, clicked):
    variables = {"params": params, "batch_stats": batch_stats}
    logits, _ = Tabular().apply(variables, numbers, cities, train=True, mutable=["batch_stats"])
    return optax.sigmoid_binary_cross_entropy(logits, clicked).mean()


def make_args():
    rng = np.random.default_rng(28)
    params = {k: {"kernel": state[f"{k}.weight"].T, "bias": state[f"{k}.bias"]} for k in ("fc1", "fc2", "out")}
    params |= {"city": {"embedding": state["city.weight"]}, "bn": {"scale": state["bn.weight"], "bias": state["bn.bias"]}}
    numbers, clicked = jnp.asarray(rng.normal(size=(14, 5)), jnp.float32), jnp.asarray(rng.random(14) < 0.4, jnp.float32)
    return params, numbers, jnp.asarray(rng.integers(0, 11, 14), jnp.int32), clicked
