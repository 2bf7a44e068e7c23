"""An Equinox model with state."""

import equinox as eqx
import jax
import jax.numpy as jnp

from .observe import deleted
from .training import optimizer


class EquinoxModel(eqx.Module):
    linear: eqx.Module
    norm: eqx.nn.BatchNorm | None
    dropout: eqx.nn.Dropout
    activation: object

    def __init__(self, features, width):
        linear = eqx.nn.Linear(width, width, key=jax.random.key(0))
        self.linear = eqx.filter_jit(linear) if "jitted layer" in features else linear
        self.norm = eqx.nn.BatchNorm(width, "batch", mode="batch") if "batch norm" in features else None
        self.dropout = eqx.nn.Dropout(0.25, inference="dropout" not in features)
        self.activation = jnp.tanh

    def __call__(self, x, state, key):
        y = self.activation(self.linear(x))
        if self.norm is not None:
            y, state = self.norm(y, state)
        return self.dropout(y, key=key), state


def start(program, form, count_trace):
    model, state = eqx.nn.make_with_state(EquinoxModel)(program.features, program.width)
    sgd = optimizer()
    carried = model, state, sgd.init(eqx.filter(model, eqx.is_inexact_array))

    def loss(model, state, x, key):
        count_trace()
        y, state = jax.vmap(model, in_axes=(0, None, None), out_axes=(0, None), axis_name="batch")(x, state, key)
        return program.loss_of(y), state

    def step(model, state, momentum, x, key):
        out = form.gradient(eqx.filter_value_and_grad, loss, True, has_aux=True)(model, state, x, key)
        (value, state), grads = out["result"]
        updates, momentum = sgd.update(grads, momentum)
        return {**out, "result": value, "state": (eqx.apply_updates(model, updates), state, momentum)}

    step = program.compile(form, step, lambda step: eqx.filter_jit(step, donate="all" if program.donate else "none"))

    def call():
        nonlocal carried
        before, out = carried, step(*carried, program.batch(), jax.random.key(1))
        carried = out["state"]
        return {**out, "state": jax.tree.leaves(carried), "deleted": deleted(before)}

    return call
