"""An Equinox VAE whose key never advances."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "keys"

optimizer = optax.adam(1e-2)


class Autoencoder(eqx.Module):
    encoder: eqx.nn.Linear
    decoder: eqx.nn.MLP

    def __call__(self, x, key):
        mean, log_var = jnp.split(self.encoder(x), 2)
        z = mean + jnp.exp(log_var / 2) * jax.random.normal(key, mean.shape)  # culprit
        return jnp.sum((self.decoder(z) - x) ** 2) + 0.5 * jnp.sum(mean**2 + jnp.exp(log_var) - log_var - 1)


@eqx.filter_value_and_grad
def loss_fn(model, x, key):
    return jax.vmap(model)(x, jax.random.split(key, len(x))).mean()


@eqx.filter_jit
def step(state, batch):
    model, opt_state, key = state
    _, subkey = jax.random.split(key)  # culprit
    loss, grads = loss_fn(model, batch["x"], subkey)
    updates, opt_state = optimizer.update(grads, opt_state)
    return (eqx.apply_updates(model, updates), opt_state, key), loss  # culprit


def make_state():
    a, b, key = jax.random.split(jax.random.key(0), 3)
    model = Autoencoder(eqx.nn.Linear(4, 4, key=a), eqx.nn.MLP(2, 4, 6, 1, key=b))
    return model, optimizer.init(eqx.filter(model, eqx.is_array)), key


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
