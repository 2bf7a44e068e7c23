"""Ports a dueling Q-learning loss to Equinox; the target computed under no_grad lost its stop_gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

DIFFERS = "gradient"
ARGNUMS = 0

torch.manual_seed(21)
model = nn.ModuleDict({"fc1": nn.Linear(6, 20), "fc2": nn.Linear(20, 20), "value": nn.Linear(20, 1), "advantage": nn.Linear(20, 4)})


def q_values(states):
    h = F.relu(model.fc2(F.relu(model.fc1(states))))
    advantage = model.advantage(h)
    return model.value(h) + advantage - advantage.mean(1, keepdim=True)


def reference(states, actions, rewards, following, done):
    with torch.no_grad():
        target = rewards + 0.97 * (1 - done) * q_values(following).max(1).values
    return F.mse_loss(q_values(states).gather(1, actions.long()[:, None]).squeeze(1), target)


class Dueling(eqx.Module):
    fc1: eqx.nn.Linear
    fc2: eqx.nn.Linear
    value: eqx.nn.Linear
    advantage: eqx.nn.Linear

    def __call__(self, state):
        h = jax.nn.relu(self.fc2(jax.nn.relu(self.fc1(state))))
        advantage = self.advantage(h)
        return self.value(h) + (advantage - advantage.mean())


def candidate(net, *transitions):
    def td_error(state, action, reward, following, done):
        target = reward + 0.97 * (1 - done) * net(following).max()  # culprit
        chosen = net(state)[action]
        return chosen - target

    return jnp.mean(jax.vmap(td_error)(*transitions) ** 2)


def convert(layer):
    fresh = eqx.nn.Linear(layer.in_features, layer.out_features, key=jax.random.key(0))
    return eqx.tree_at(lambda m: [m.weight, m.bias], fresh, [jnp.array(p.detach().numpy()) for p in layer.parameters()])


def make_args():
    rng = np.random.default_rng(21)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    actions, done = jnp.asarray(rng.integers(0, 4, 12), jnp.int32), jnp.asarray(rng.random(12) < 0.25, jnp.float32)
    return Dueling(**{k: convert(v) for k, v in model.items()}), normal(12, 6), actions, normal(12), normal(12, 6), done
