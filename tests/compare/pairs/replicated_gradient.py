"""Moves a Nesterov step into shard_map; JAX has already summed the replicated weights' gradient, so it is 4 times too large."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DIFFERS = "value"
ARGNUMS = None
DEVICES = 4
LEARNING_RATE, MOMENTUM = 0.02, 0.9


def reference(params, trace, x, y):
    def loss(params):
        h = x
        for p in params[:-1]:
            h = jax.nn.softplus(h @ p["w"] + p["b"])
        return optax.huber_loss(h @ params[-1]["w"] + params[-1]["b"], y).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, state = optax.trace(MOMENTUM, nesterov=True).update(grads, optax.TraceState(trace))
    return jax.tree.map(lambda p, u: p - LEARNING_RATE * u, params, updates), state.trace, value


def example_loss(params, h, y):
    for i, p in enumerate(params):
        h = p["b"] + jnp.dot(jnp.logaddexp(h, 0) if i else h, p["w"])
    size = jnp.abs(h - y)
    return jnp.where(size < 1, size * size / 2, size - 0.5).mean()


def device_step(params, trace, x, y):
    local_loss = lambda params: jax.vmap(example_loss, (None, 0, 0))(params, x, y).mean()  # culprit
    value, grads = jax.value_and_grad(local_loss)(params)  # culprit
    grads = jax.lax.pmean(grads, "data")  # culprit
    trace = jax.tree.map(lambda t, g: MOMENTUM * t + g, trace, grads)
    params = jax.tree.map(lambda p, t, g: p - LEARNING_RATE * MOMENTUM * t - LEARNING_RATE * g, params, trace, grads)
    return params, trace, jax.lax.pmean(value, "data")


def candidate(params, trace, x, y):
    mesh = Mesh(np.array(jax.devices()[:DEVICES]), ("data",))
    step = jax.shard_map(device_step, mesh=mesh, in_specs=(P(), P(), P("data"), P("data")), out_specs=P())
    return jax.jit(step)(params, trace, x, y)


def make_args():
    rng = np.random.default_rng(45)
    init = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32)
    normal = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)
    params = [{"w": init(a, b), "b": init(b)} for a, b in [(9, 24), (24, 16), (16, 3)]]
    return params, jax.tree.map(lambda p: 0.05 * init(*p.shape), params), normal(20, 9), normal(20, 3)
