import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradguard._jaxpr.flat import lower
from gradguard._replay import unrolled
from gradguard._replay.bounded import Runaway
from gradguard._replay.unrolled import Unrolled

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 4


def scans(x):
    step = lambda carry, row: (carry * 0.5 + row, carry - row)
    empty = jax.lax.scan(step, x[0], x[:0])
    return [*jax.lax.scan(step, x[0], x), *jax.lax.scan(step, x[0], x, reverse=True), *empty]


def loops(x):
    grow = lambda row: jax.lax.while_loop(lambda y: y.sum() < 20, lambda y: y * 1.5 + 1, row)
    return [grow(x[0]), jax.vmap(grow)(x), jax.lax.cond(x.sum() > 0, jnp.negative, jnp.abs, x)]


def unroll(fun):
    jaxpr, constants = lower(fun, [X])
    return Unrolled(jaxpr, lambda: [*constants, X], lambda slot, value, step: None)


@pytest.mark.parametrize("fun", [scans, loops])
@pytest.mark.parametrize("most_steps", [1000, 0], ids=["written out", "the rest as one step"])
def test_it_gives_the_programs_results(fun, most_steps, monkeypatch):
    monkeypatch.setattr(unrolled, "MAX_STEPS", most_steps)
    run = unroll(fun)
    for ours, theirs in zip(run.evaluate(run.outputs), fun(X), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("most_bytes", [1 << 20, 0], ids=["values kept", "computed again"])
def test_one_iteration_can_be_changed(most_bytes, monkeypatch):
    monkeypatch.setattr(unrolled, "MAX_KEPT_BYTES", most_bytes)
    run = unroll(lambda x: [jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros(3), x)[0]])
    (number,) = [i for i, step in enumerate(run.steps) if step.name == "add" and step.iterations == (2,)]
    skipped = run.steps[number]._replace(compute=lambda operands: operands[:1])
    np.testing.assert_allclose(run.evaluate(run.outputs, {number: skipped})[0], X.sum(0) - X[2])


def test_a_change_that_leaves_the_recorded_path_is_no_result():
    run = unroll(loops)
    number = next(i for i, step in enumerate(run.steps) if step.name == "mul")
    with pytest.raises(Runaway):
        run.evaluate(run.outputs, {number: run.steps[number]._replace(compute=lambda operands: [operands[0] + 100])})
