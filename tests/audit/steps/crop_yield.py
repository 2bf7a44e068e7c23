"""NNX microbatches in a Python loop; only the last one's gradient is kept."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

FLAW = "gradient"


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 6, rngs=rngs)
        self.last = nnx.Linear(6, 4, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.first(x)))


def loss_fn(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


@nnx.jit
def step(state, batch):
    model, optimizer = state
    loss = 0.0
    for x, y in zip(jnp.split(batch["x"], 4), jnp.split(batch["y"], 4)):
        part, grads = nnx.value_and_grad(loss_fn)(model, x, y)  # culprit
        loss += part / 4
    optimizer.update(model, grads)  # culprit
    return state, loss


def make_state():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
