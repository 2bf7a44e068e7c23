"""A small least-squares step, with data in which chosen batches hold a NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

ADAM = optax.adam(1e-2)


def loss(w, x):
    return jnp.mean(jnp.log1p((x @ w - 1) ** 2))


def plain_step(state, x):
    value, grad = jax.value_and_grad(loss)(state["w"], x)
    updates, moments = ADAM.update(grad, state["moments"])
    return {"w": state["w"] + updates, "moments": moments}, value


step = jax.jit(plain_step, donate_argnums=0)


def new_state(width=4):
    return {"w": jnp.zeros(width), "moments": ADAM.init(jnp.zeros(width))}


def batch(index, bad=(), width=4):
    x = np.random.default_rng(index).random((8, width), np.float32)
    if index in bad:
        x[3, 1] = np.nan
    return x


def train(step, count, bad=(), without=(), width=4):
    state = new_state(width)
    for index in range(count):
        if index not in without:
            state, _ = step(state, batch(index, bad, width))
    return state


def origins(reports):
    found = [report.findings[0].details["origin"] for report in reports]
    return [(origin["kind"], origin["step"], origin["examples"]) for origin in found]
