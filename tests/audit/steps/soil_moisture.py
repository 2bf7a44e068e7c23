"""A linen TrainState under pmap; all devices draw one dropout mask."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

FLAW = "keys"
DEVICES = 4


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(8)(x))
        x = nn.Dropout(0.2, deterministic=False)(x)  # culprit
        return nn.Dense(4)(x)


class State(train_state.TrainState):
    key: jax.Array


@functools.partial(jax.pmap, axis_name="batch")
def step(state, batch):
    key = jax.random.fold_in(state.key, state.step)  # culprit

    def loss_fn(params):
        out = state.apply_fn({"params": params}, batch["x"], rngs={"dropout": key})  # culprit
        return optax.l2_loss(out, batch["y"]).mean()

    loss, grads = jax.lax.pmean(jax.value_and_grad(loss_fn)(state.params), "batch")
    return state.apply_gradients(grads=grads), loss


def make_state():
    params = Net().init(jax.random.key(0), jnp.ones((1, 4)))["params"]
    state = State.create(apply_fn=Net().apply, params=params, tx=optax.adamw(1e-3), key=jax.random.PRNGKey(1))
    return jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * DEVICES), state)


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(DEVICES, 4, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
