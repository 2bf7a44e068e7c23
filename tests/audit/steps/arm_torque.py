"""An Equinox regressor in 4 microbatches; gradients are summed while losses are averaged."""

import equinox as eqx
import jax
import numpy as np
import optax

FLAW = "gradient"

MICROBATCHES = 4
optimizer = optax.sgd(0.02, momentum=0.9)


class Regressor(eqx.Module):
    layers: list

    def __init__(self, key):
        sizes = [(8, 16), (16, 16), (16, 2)]
        self.layers = [eqx.nn.Linear(m, n, key=k) for (m, n), k in zip(sizes, jax.random.split(key, 3))]

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = jax.nn.silu(layer(x))
        return self.layers[-1](x)


def loss_fn(model, batch):
    return optax.huber_loss(jax.vmap(model)(batch["x"]), batch["y"]).mean()


def step(state, batch):
    model = state["model"]
    micro = jax.tree.map(lambda x: x.reshape(MICROBATCHES, -1, *x.shape[1:]), batch)
    losses, stacked = jax.lax.map(lambda part: eqx.filter_value_and_grad(loss_fn)(model, part), micro)
    grads = jax.tree.map(lambda g: g.sum(0), stacked)  # culprit
    updates, opt_state = optimizer.update(grads, state["opt_state"], model)
    return {"model": eqx.apply_updates(model, updates), "opt_state": opt_state}, losses.mean()


def make_state():
    model = Regressor(jax.random.key(0))
    return {"model": model, "opt_state": optimizer.init(model)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(32, 8)).astype(np.float32)
    return {"x": x, "y": np.sin(x[:, :2]) + x[:, 2:4] * x[:, 4:6]}
