"""Scans a flat, debiased average of the weights instead of looping over optax.ema; its correction counts one step too few."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

DIFFERS = "value"
ARGNUMS = None
LEARNING_RATE, DECAY = 0.1, 0.95


def predict(params, x):
    return jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def reference(params, average, count, xs, ys, held_out):
    ema, state = optax.ema(DECAY), optax.EmaState(count, average)
    for x, y in zip(xs, ys):
        grads = jax.grad(lambda params: jnp.mean((predict(params, x) - y) ** 2))(params)
        params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads)
        smooth, state = ema.update(params, state)
    return params, state.ema, predict(smooth, held_out)


def candidate(params, average, count, xs, ys, held_out):
    theta, unravel = ravel_pytree(params)

    def step(carry, batch):
        theta, average = carry
        prediction, pull = jax.vjp(lambda theta: predict(unravel(theta), batch[0]), theta)
        theta -= pull((prediction - batch[1]) * (2 * LEARNING_RATE / prediction.size))[0]
        return (theta, average + (1 - DECAY) * (theta - average)), None

    (theta, average), _ = jax.lax.scan(step, (theta, ravel_pytree(average)[0]), (xs, ys))
    steps = count + len(xs) - 1  # culprit
    correction = -jnp.expm1(steps * jnp.log(DECAY))  # culprit
    return unravel(theta), unravel(average), predict(unravel(average / correction), held_out)


def make_args():
    rng = np.random.default_rng(46)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = {"w1": init(6, 18), "b1": init(18), "w2": init(18, 2)}
    average = jax.tree.map(lambda p: 0.87 * p + 0.02 * init(*p.shape), params)
    return params, average, jnp.asarray(40, jnp.int32), normal(4, 10, 6), normal(4, 10, 2), normal(7, 6)
