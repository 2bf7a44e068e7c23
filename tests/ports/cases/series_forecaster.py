"""Ports a forecaster with reversible instance normalisation; torch.std divides by n - 1 and jnp.std by n."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "value"
ARGNUMS = 0
PAST, FUTURE = 32, 6

torch.manual_seed(37)
model = nn.ModuleDict({"trend": nn.Linear(PAST, FUTURE), "season": nn.Sequential(nn.Linear(PAST, 20), nn.Tanh(), nn.Linear(20, FUTURE))})


def reference(past, future):
    x = past.mT
    mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True) + 1e-5
    x = (x - mean) / std
    trend = F.avg_pool1d(F.pad(x, (2, 2), mode="replicate"), 5, 1)
    return F.mse_loss(((model.trend(trend) + model.season(x - trend)) * std + mean).mT, future)


def forecast(params, series):
    mean = series.mean()
    std = series.std() + 1e-5  # culprit
    x = (series - mean) / std
    trend = jnp.convolve(jnp.pad(x, 2, "edge"), jnp.full(5, 0.2), "valid")
    apply = lambda name, x: params[f"{name}.weight"] @ x + params[f"{name}.bias"]
    return mean + std * (apply("trend", trend) + apply("season.2", jnp.tanh(apply("season.0", x - trend))))


def candidate(params, past, future):
    predicted = jax.vmap(jax.vmap(lambda series: forecast(params, series), 1, 1))(past)
    return jnp.square(predicted - future).mean()


def make_args():
    series = jnp.asarray(np.random.default_rng(37).normal(size=(5, PAST + FUTURE, 3)).cumsum(1), jnp.float32)
    return {name: jnp.array(p.detach().numpy()) for name, p in model.named_parameters()}, series[:, :PAST], series[:, PAST:]
