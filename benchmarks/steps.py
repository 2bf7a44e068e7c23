"""Donated Adam steps in each checked form and under the peers, and how to time them against plain JAX."""

import gc
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import optax
from jax.experimental import checkify

import gradguard as gg

STEPS = 20  # at a time, so that Python can run ahead of the device as it does in a real loop
ADAM = optax.adam(1e-5)  # slow enough that no workload converges while it is timed


def train_step(value_and_grad, optimizer):
    def step(params, state, *batch):
        value, grads = value_and_grad(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def jitted(step):
    return jax.jit(step, donate_argnums=(0, 1))


def with_status(loss):
    def value_and_grad(*args):
        (value, grads), status = gg.checked_value_and_grad(loss, on_fault="status")(*args)
        return (value, status.ok), grads

    return value_and_grad


def with_idle_callback(loss):
    """No check at all: what JAX itself charges a program for being able to call Python."""

    def value_and_grad(*args):
        value, grads = jax.value_and_grad(loss)(*args)
        call = lambda: jax.pure_callback(lambda value: value, value, value)
        return jax.lax.cond(jnp.isnan(value), call, lambda: value), grads

    return value_and_grad


def under_checkify(step):
    """The error is returned beside the loss and never read, which is the cheapest way to use it."""

    def checked_step(*args):
        error, (params, state, value) = checkify.checkify(step, checkify.float_checks)(*args)
        return params, state, (value, error)

    return jitted(checked_step)


def under_debug_nans(step):
    compiled = jitted(step)

    def call(*args):
        with jax.debug_nans(True):
            return compiled(*args)

    return call


class Form:
    """One way to take a train step."""

    def __init__(self, grad=jax.value_and_grad, optimizer=lambda: ADAM, wrap=jitted):
        self.grad, self.optimizer, self.wrap = grad, optimizer, wrap

    def build(self, loss):
        """The step, and its optimizer."""
        optimizer = self.optimizer()
        return self.wrap(train_step(self.grad(loss), optimizer)), optimizer


def discard(record):
    pass


PLAIN, WATCHED = Form(), Form(wrap=lambda step: gg.watch(jitted(step)))
FORMS = {
    "`checked_value_and_grad`": Form(gg.checked_value_and_grad),
    "`@checked` on the loss": Form(lambda loss: jax.value_and_grad(gg.checked(loss))),
    '`on_fault="status"`': Form(with_status),
    "`checked` around the jitted step": Form(wrap=lambda step: gg.checked(jitted(step))),
    "`guard`": Form(optimizer=lambda: gg.guard(ADAM)),
    '`guard(on_fault="status")`': Form(optimizer=lambda: gg.guard(ADAM, on_fault="status")),
    "`monitor`": Form(optimizer=lambda: gg.monitor(ADAM, discard)),
    "a check, a guard and a monitor": Form(gg.checked_value_and_grad, lambda: gg.monitor(gg.guard(ADAM), discard)),
    "any callback, never called": Form(with_idle_callback),
    "optax's `apply_if_finite`": Form(optimizer=lambda: optax.apply_if_finite(ADAM, 25)),
    "`checkify`, float checks": Form(wrap=under_checkify),
    "`jax_debug_nans`": Form(wrap=under_debug_nans),
}


class Loop:
    """A training loop that goes on from where it last stopped. With `feed`, it takes turns over copies of the batch."""

    def __init__(self, form, loss, args, feed=None):
        (params, *batch), (self.step, optimizer) = args, form.build(loss)
        self.batches = itertools.cycle([feed(batch) for _ in range(STEPS)] if feed else [batch])
        self.params = jax.tree.map(jnp.copy, params)
        self.state = optimizer.init(self.params)
        self.seconds(2)

    def seconds(self, steps=STEPS):
        start = time.perf_counter()
        for _ in range(steps):
            self.params, self.state, _ = self.step(self.params, self.state, *next(self.batches))
        jax.block_until_ready(self.params)
        return time.perf_counter() - start


def step_ratio(candidate, baseline, seconds):
    """The median ratio of two loops' times, from turns that alternate in both orders."""
    ratios, deadline = [], time.perf_counter() + seconds
    while not ratios or time.perf_counter() < deadline:
        first, second, third, fourth = (loop.seconds() for loop in (baseline, candidate, candidate, baseline))
        ratios.append((second + third) / (first + fourth))
    return statistics.median(ratios)


def compile_seconds(form, loss, args):
    """The time to trace, lower and compile a step, from empty caches."""
    (params, *batch), (step, optimizer) = args, form.build(loss)
    state = jax.eval_shape(optimizer.init, params)
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    step.lower(params, state, *batch).compile()
    return time.perf_counter() - start
