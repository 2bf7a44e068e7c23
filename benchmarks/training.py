"""The guard beside optax's protections: on poisoned digits, and in memory over a long run."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import peak_megabytes, table
from sklearn.datasets import load_digits

import gradguard as gg

ADAM = optax.adam(1e-2)


def stepper(optimizer, loss):
    def step(params, state, *batch):
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def poisoned_digits():
    x, y = load_digits(return_X_y=True)
    picks = np.random.default_rng(0).integers(1400, size=(600, 32))
    poison = {i: (np.nan, np.inf, 1e25)[i // 20 % 3] for i in range(10, 600, 20)}
    loss = lambda w, x, y: optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()

    def train(optimizer, leave_out=False):
        w, step = jnp.zeros((64, 10)), stepper(optimizer, loss)
        state = optimizer.init(w)
        for i, rows in enumerate(picks):
            if not (leave_out and i in poison):
                images = np.full((32, 64), poison[i]) if i in poison else x[rows] / 16
                w, state = step(w, state, images, y[rows])
        return w

    reference, rows = train(ADAM, leave_out=True), []
    for name, optimizer in {
        "no guard": ADAM,
        "`apply_if_finite`": optax.apply_if_finite(ADAM, 25),
        "`zero_nans`": optax.chain(optax.zero_nans(), ADAM),
        "`clip_by_global_norm`": optax.chain(optax.clip_by_global_norm(1.0), ADAM),
        "`gg.guard`": gg.guard(ADAM),
    }.items():
        w = train(optimizer)
        rows.append(
            [name, f"{np.mean((x[1400:] @ w).argmax(1) == y[1400:]):.1%}", f"{jnp.abs(w - reference).max():.2g}"]
        )
    table(
        "Digits with 5% of batches poisoned",
        ["", "test accuracy", "largest gap to the run without those batches"],
        rows,
    )


def long_run():
    optimizer, params = gg.monitor(gg.guard(optax.adam(1e-6), spike=10), lambda record: None), jnp.ones(1000)
    step, state, peaks = stepper(optimizer, lambda w: jnp.sum(w**2)), optimizer.init(params), []
    for i in range(1, 100_001):
        params, state = step(params, state)
        if i in (10_000, 50_000, 100_000):
            gg.wait()
            peaks.append(f"{peak_megabytes():.0f}")
    table("Peak MB with a guard and a monitor", ["10,000 steps", "50,000", "100,000"], [peaks])


warnings.simplefilter("ignore", gg.GradientWarning)  # the timed steps repeat one update, which looks like drift
long_run()
poisoned_digits()
