import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st
from support import assert_same

import gradguard as gg
from gradguard._device import detect
from gradguard._jax.versions import KEEPS_BARRIERS

# Around the size from which an array is folded: with many divisors, with none, and folded twice.
SHAPES = [(), (0, 3), (5,), (63, 65), (64, 64), (4099,), (33, 37, 41), (512, 512)]
DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16, jnp.complex64]


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(DTYPES))
    x = np.full(draw(st.sampled_from(SHAPES)), jnp.finfo(dtype).max, dtype)
    if x.size and (value := draw(st.sampled_from([None, np.nan, np.inf, -np.inf]))):
        x.flat[draw(st.integers(0, x.size - 1) | st.just(x.size - 1))] = value
    return x


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(arrays(), st.booleans()), min_size=1, max_size=5))
def test_marks_agree_with_numpy(cases):
    expected = [bool((np.isnan(x) if may_be_infinite else ~np.isfinite(x)).any()) for x, may_be_infinite in cases]
    marks = detect.nonfinite_flags([jnp.asarray(x) for x, _ in cases], tuple(allowed for _, allowed in cases))
    assert [bool(flag) for flag in marks] == expected and bool(marks.any) == any(expected)


def test_many_small_leaves_take_one_test():
    leaves = [jnp.ones(i % 7 + 1) for i in range(200)]
    text = jax.jit(lambda leaves: detect.nonfinite_flags(leaves).any).lower(leaves).as_text()
    assert text.count("stablehlo.is_finite") == (1 if jax.device_count() == 1 else 200)


ADAM = optax.adam(1e-3)


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] + params["b"]) ** 2)


@pytest.mark.skipif(not KEEPS_BARRIERS, reason="this XLA takes barriers out before it places copies")
@pytest.mark.parametrize(
    ("grad", "optimizer"),
    [
        (gg.checked_grad(loss), ADAM),
        (jax.grad(gg.checked(loss)), ADAM),
        (jax.grad(loss), gg.guard(ADAM)),
        (gg.checked_grad(loss), gg.monitor(gg.guard(ADAM))),
    ],
)
def test_a_donated_step_copies_no_parameter(grad, optimizer):
    def step(params, state, x):
        updates, state = optimizer.update(grad(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones((96, 80)), "b": jnp.ones(80)}
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), jnp.ones((8, 96))).compile()
    assert not re.search(r"= f32\[96,80\]\S* copy\(", compiled.as_text())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU fuses the two programs differently")
@pytest.mark.parametrize(
    ("grad", "optimizer"),
    [(gg.checked_grad(loss), ADAM), (jax.grad(gg.checked(loss)), ADAM), (jax.grad(loss), gg.monitor(ADAM))],
)
def test_adam_rounds_as_it_does_unchecked(grad, optimizer):
    def run(grad, optimizer):
        @jax.jit
        def step(params, state):
            updates, state = optimizer.update(grad(params, x), state, params)
            return optax.apply_updates(params, updates), state

        params = {"w": w, "b": w[0]}
        state = optimizer.init(params)
        for _ in range(4):
            params, state = step(params, state)
        return params

    w, x = jax.random.normal(jax.random.key(0), (2, 96, 96)) / 8
    assert_same(run(grad, optimizer), run(jax.grad(loss), ADAM))


def test_waiting_for_the_check_does_not_change_how_a_step_rounds():
    step = lambda grad: jax.jit(lambda x: 0.1 * grad(lambda x: jnp.sum(1.5 * x * x))(x) + x)
    x = jax.random.normal(jax.random.key(0), (10_000,))
    np.testing.assert_array_equal(step(gg.checked_grad)(x), step(jax.grad)(x))
