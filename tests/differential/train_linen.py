"""A Flax Linen model in a `TrainState`."""

import flax.linen as nn
import jax
from flax.training import train_state

from .observe import deleted
from .training import optimizer


class LinenModel(nn.Module):
    features: tuple[str, ...]

    @nn.compact
    def __call__(self, x):
        y = nn.Dense(x.shape[-1])(x)
        if "batch norm" in self.features:
            y = nn.BatchNorm(use_running_average=False)(y)
        if "dropout" in self.features:
            y = nn.Dropout(0.25, deterministic=False)(y)
        return y


class TrainState(train_state.TrainState):
    batch_stats: dict


def start(program, form, count_trace):
    model = LinenModel(tuple(program.features))
    variables = model.init(jax.random.key(0), program.batch())
    statistics = variables.get("batch_stats", {})
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optimizer(), batch_stats=statistics)

    def loss(params, state, x):
        count_trace()
        key = jax.random.fold_in(jax.random.key(1), state.step)
        variables = {"params": params, "batch_stats": state.batch_stats}
        y, updates = state.apply_fn(variables, x, rngs={"dropout": key}, mutable=["batch_stats"])
        return program.loss_of(y), updates["batch_stats"]

    def step(state, x):
        out = form.gradient(jax.value_and_grad, loss, True, has_aux=True)(state.params, state, x)
        (_, statistics), grads = out["result"]
        return {**out, "state": state.apply_gradients(grads=grads, batch_stats=statistics)}

    step = program.compile(form, step, lambda step: jax.jit(step, donate_argnums=(0,) if program.donate else ()))

    def call():
        nonlocal state
        before, out = state, step(state, program.batch())
        state = out["state"]
        return {**out, "state": jax.tree.leaves(state), "deleted": deleted(before)}

    return call
