"""An NNX model with dropout, and a bias that batch normalisation cancels; nothing is wrong."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

FLAW = "none"


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 6, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.last = nnx.Linear(6, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x)))))


def loss_fn(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


@nnx.jit
def step(state, batch):
    model, optimizer = state
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch["x"], batch["y"])
    optimizer.update(model, grads)
    return state, loss


def make_state():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
