"""Rewrites a vector-quantised autoencoder as Equinox modules; the commitment term also pulls on the codebook."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

DIFFERS = "gradient"
ARGNUMS = 0
BETA = 0.25
stop = jax.lax.stop_gradient


class Dense(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __call__(self, x):
        return jnp.dot(x, self.weight) + self.bias


class Quantiser(eqx.Module):
    codes: jax.Array

    def __call__(self, z):
        index = jnp.argmax(2 * self.codes @ z - jnp.square(self.codes).sum(1))
        code = jax.nn.one_hot(index, len(self.codes), dtype=z.dtype) @ self.codes
        drift = code - stop(z)
        commitment = z - code  # culprit
        penalty = (drift @ drift + BETA * commitment @ commitment) / len(z)
        return stop(code) + (z - stop(z)), penalty


class Autoencoder(eqx.Module):
    encoder: list[Dense]
    quantiser: Quantiser
    decoder: list[Dense]

    def __call__(self, x):
        code, penalty = self.quantiser(self.encoder[1](jnp.tanh(self.encoder[0](x))))
        return self.decoder[1](jnp.tanh(self.decoder[0](code))), penalty


def reference(model, x):
    mlp = lambda layers, x: jnp.tanh(x @ layers[0].weight + layers[0].bias) @ layers[1].weight + layers[1].bias
    z, codes = mlp(model.encoder, x), model.quantiser.codes
    nearest = codes[jnp.argmin(jnp.sum((z[:, None] - codes) ** 2, -1), 1)]
    rebuilt = mlp(model.decoder, z + stop(nearest - z))
    return jnp.mean((rebuilt - x) ** 2) + jnp.mean((stop(z) - nearest) ** 2) + BETA * jnp.mean((z - stop(nearest)) ** 2)


def candidate(model, x):
    rebuilt, penalties = jax.vmap(model)(x)
    return jnp.mean(jnp.square(x - rebuilt).mean(1) + penalties)


def make_args():
    rng = np.random.default_rng(51)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    mlp = lambda a, b: [Dense(init(a, 24), init(24)), Dense(init(24, b), init(b))]
    return Autoencoder(mlp(14, 6), Quantiser(0.6 * normal(10, 6)), mlp(6, 14)), normal(18, 14)
