"""A GAN with two optimizers, which reports the sum of its two losses; nothing is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

FLAW = "none"

optimizer = optax.adam(1e-3, b1=0.5)


def init_params():
    a, b = jax.random.split(jax.random.key(0))
    return {"w1": jax.random.normal(a, (4, 8)) / 2, "b1": jnp.zeros(8), "w2": jax.random.normal(b, (8, 4)) / 3}


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def critic_loss(critic, generator, x, z):
    fake = z @ generator["w"]
    return jnp.mean(jax.nn.softplus(-predict(critic, x)[:, 0]) + jax.nn.softplus(predict(critic, fake)[:, 0]))


def generator_loss(generator, critic, z):
    return jnp.mean(jax.nn.softplus(-predict(critic, z @ generator["w"])[:, 0]))


def step(state, batch):
    key, a, b = jax.random.split(state["key"], 3)
    z = jax.random.normal(a, (16, 2))
    loss, grads = jax.value_and_grad(critic_loss)(state["critic"], state["generator"], batch["y"], z)
    updates, critic_opt = optimizer.update(grads, state["critic_opt"])
    critic = optax.apply_updates(state["critic"], updates)
    other, grads = jax.value_and_grad(generator_loss)(state["generator"], critic, jax.random.normal(b, (16, 2)))
    updates, generator_opt = optimizer.update(grads, state["generator_opt"])
    generator = optax.apply_updates(state["generator"], updates)
    new = {"critic": critic, "critic_opt": critic_opt, "generator_opt": generator_opt, "key": key}
    return new | {"generator": generator}, loss + other


def make_state():
    state = {"critic": init_params(), "generator": {"w": jax.random.normal(jax.random.key(2), (2, 4))}}
    return state | {f"{name}_opt": optimizer.init(p) for name, p in state.items()} | {"key": jax.random.key(3)}


def make_batch(index):
    rng = np.random.default_rng(index)
    x = rng.normal(size=(16, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x) + 0.5 * np.roll(x, 1, -1)}
