"""Ports a PPO loss to plain JAX with the actor and critic trunks stacked under vmap; nothing went wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "none"
ARGNUMS = 0


def tower(outputs, gain):
    net = nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, outputs))
    for layer, g in zip(net[::2], (2**0.5, 2**0.5, gain)):
        nn.init.orthogonal_(layer.weight, g), nn.init.zeros_(layer.bias)
    return net


torch.manual_seed(34)
model = nn.ModuleDict({"actor": tower(3, 0.01), "critic": tower(1, 1.0)})
model.log_std = nn.Parameter(torch.zeros(1, 3))


def reference(states, actions, old_logp, returns):
    policy, values = torch.distributions.Normal(model.actor(states), model.log_std.exp()), model.critic(states).view(-1)
    advantage = returns - values.detach()
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = (policy.log_prob(actions).sum(1) - old_logp).exp()
    surrogate = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
    return surrogate + 0.5 * F.mse_loss(values, returns) - 0.01 * policy.entropy().sum(1).mean()


def candidate(params, states, actions, old_logp, returns):
    def trunk(layers):
        x = states
        for w, b in layers:
            x = jnp.tanh(x @ w + b)
        return x

    actor, critic = jax.vmap(trunk)(params["trunks"])
    mean = actor @ params["mean"][0] + params["mean"][1]
    error = returns - (critic @ params["value"][0] + params["value"][1])[:, 0]
    advantage = jax.lax.stop_gradient((error - error.mean()) / (error.std(ddof=1) + 1e-8))
    ratio = jnp.exp(jax.scipy.stats.norm.logpdf(actions, mean, jnp.exp(params["log_std"])).sum(-1) - old_logp)
    gain = advantage * jnp.where(advantage > 0, jnp.minimum(ratio, 1.2), jnp.maximum(ratio, 0.8))
    entropy = jnp.sum(params["log_std"] + 0.5 * jnp.log(2 * jnp.pi * jnp.e))
    return jnp.mean(optax.l2_loss(error) - gain) - 0.01 * entropy


def make_args():
    rng = np.random.default_rng(34)
    pair = lambda m: (jnp.array(m.weight.detach().numpy().T), jnp.array(m.bias.detach().numpy()))
    trunks = [jax.tree.map(lambda *t: jnp.stack(t), pair(model.actor[i]), pair(model.critic[i])) for i in (0, 2)]
    params = {"trunks": trunks, "mean": pair(model.actor[4]), "value": pair(model.critic[4]), "log_std": jnp.zeros(3)}
    actions = rng.normal(size=(14, 3))
    old_logp = -0.5 * (actions**2 + np.log(2 * np.pi)).sum(1) + rng.normal(0, 0.25, 14)
    return params, *(jnp.asarray(a, jnp.float32) for a in (rng.normal(size=(14, 7)), actions, old_logp, rng.normal(size=14)))
