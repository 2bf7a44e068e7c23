"""A Flax NNX model and optimizer, which a step changes in place."""

import jax
import jax.numpy as jnp
from flax import nnx

from .observe import deleted
from .training import optimizer


class NnxModel(nnx.Module):
    def __init__(self, features, width):
        rngs = nnx.Rngs(0)
        self.features = tuple(features)
        self.first, self.second = nnx.Linear(width, width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        if "shared variable" in features:
            self.second.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        if "shared module" in features:
            self.second_norm, self.second_dropout = self.norm, self.dropout
        else:
            self.second_norm, self.second_dropout = nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        y = self.second(jnp.tanh(self.first(x)))
        if "batch norm" in self.features:
            y = self.second_norm(self.norm(y) + x)
        if "dropout" in self.features:
            y = self.dropout(y) + self.second_dropout(y) / 2
        if "sow" in self.features:
            self.sow(nnx.Intermediate, "activations", y)
        return y


def start(program, form, count_trace):
    model = NnxModel(program.features, program.width)
    trainer = nnx.Optimizer(model, optimizer(), wrt=nnx.Param)
    kernel = model.first.kernel

    def loss(model, x):
        count_trace()
        return program.loss_of(model(x))

    def loss_of_parameters(params, rest, graph, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return loss(model, x), nnx.state(model, nnx.Not(nnx.Any(nnx.Param, nnx.Intermediate)))

    def step(model, trainer, x):
        if program.form == "checked_grad":  # like `jax.grad`, it doesn't know which variables are parameters
            graph, params, rest = nnx.split(model, nnx.Param, ...)
            out = form.gradient(jax.value_and_grad, loss_of_parameters, True, has_aux=True)(params, rest, graph, x)
            nnx.update(model, out["result"][0][1])
        else:
            out = form.gradient(nnx.value_and_grad, loss, True)(model, x)
        trainer.update(model, out["result"][1])
        return {**out, "model": model if "returns the model" in program.features else None}

    step = program.compile(form, step, lambda step: nnx.jit(step, donate_argnums=(0, 1) if program.donate else ()))

    def call():
        before = jax.tree.leaves(nnx.state((model, trainer)))
        out = step(model, trainer, program.batch())
        identities = {
            "the returned model": out.pop("model") is model,
            "a variable": model.first.kernel is kernel,
            "a shared variable": model.first.kernel is model.second.kernel,
            "a shared module": model.norm is model.second_norm,
        }
        sown = nnx.pop(model, nnx.Intermediate)
        state = nnx.to_pure_dict(nnx.state((model, trainer)))
        return {**out, "state": state, "sown": sown, "aliases": identities, "deleted": deleted(before)}

    return call
