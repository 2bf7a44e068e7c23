"""A step that holds its state does its last arithmetic twice. Both must be the step's own."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_same
from watch.steps import batch, loss

import gradguard as gg
from gradguard._watch.history.elementwise_tail import ElementwiseTail

OPTIMIZERS = {
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0.0, 10))),
    "accumulated": optax.MultiSteps(optax.lion(0.1), 1),
    "guarded": gg.monitor(gg.guard(optax.adam(0.1)), lambda record: None),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_both_are_the_steps_results_and_the_gradient_is_taken_once(name):
    optimizer = OPTIMIZERS[name]

    @jax.jit
    def step(w, moments, x):
        value, grad = gg.checked_value_and_grad(loss)(w, x)
        updates, moments = optimizer.update(grad, moments, w)
        return jax.tree.leaves((w + updates, moments, value, x, jax.random.key(0)))

    @jax.jit
    def twice(*args):
        tail = ElementwiseTail(lambda: step(*args))
        return tail.result, tail.again(tail.result)

    args = jnp.ones(4), optimizer.init(jnp.ones(4)), batch(0)
    first, second = twice(*args)
    assert_same(first, step(*args))
    assert_same(second, first)
    products = lambda fun: str(fun.trace(*args).jaxpr).count("dot_general")
    assert products(twice) == products(step)
