"""Under `gradguard run` a loop's calls are checked without copies, and the verdicts are those of the full check."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from support import blames

import gradguard as gg
from gradguard._checked import fast_path
from gradguard._cli.patching import patch
from gradguard._cli.patching.quick import call_history, plans
from gradguard._cli.patching.quick.witnesses import witnesses
from gradguard._jax.call_context import cache_context
from gradguard._jaxpr.graph import Graph

pytestmark = pytest.mark.skipif(cache_context() is None, reason="no call is quick on this JAX")

BAD_STEP = plans.WARM_UP + 10


def stop(report):
    raise gg.GradientError(report)


@contextlib.contextmanager
def run(*rules, handler=stop):
    with patch.patched(handler, rules) as session:
        yield session
        session.finish()


def advance(w, x):
    return w + 1 + 0 * jnp.log(x - w)  # culprit


def loop(step, steps, w=None, first=0):
    """`w` counts the steps. The logarithm's operand is 1 in each, but for `-BAD_STEP` in that one."""
    w, x = jnp.zeros(2) if w is None else w, np.zeros(2, np.float32)
    for index in range(first, steps):
        x[:] = 0 if index == BAD_STEP else index + 1
        w = step(w, x).block_until_ready()  # the buffer is refilled, as a loader may do
    return w


def assert_is_of_the_bad_step(report):
    (finding,) = report.findings
    assert blames(finding) and finding.arrays[0].tolist() == [-BAD_STEP] * 2


def test_a_healthy_loop_has_its_numbers_and_copies_nothing_at_each_step(monkeypatch):
    def train():
        traces, adam = [], optax.adam(0.1)

        def step(w, state, index, scale):
            traces.append(scale)
            updates, state = adam.update(jax.grad(lambda w: jnp.sum(jnp.sin(w + index)) * scale)(w), state)
            return w + updates, state

        step, w = jax.jit(step, donate_argnums=(0, 1), static_argnums=3), jnp.ones(3)
        state = adam.init(w)
        for index in range(100):
            old, (w, state) = w, step(w, state, index, 1 + index % 2)
            assert old.is_deleted()
        return w.tolist(), traces

    expected, copied, copies = train(), [], fast_path.copies
    monkeypatch.setattr(fast_path, "copies", lambda arrays: copied.append(1) or copies(arrays))
    with run() as session:
        assert train() == expected
    assert session.calls == 100 and len(copied) < plans.WARM_UP + 5


@pytest.mark.parametrize("jit", [lambda f: jax.jit(f, donate_argnums=0), lambda f: eqx.filter_jit(f, donate="all")])
def test_a_fault_is_raised_at_its_call_with_the_values_of_its_own_step(jit):
    calls = []
    with pytest.raises(gg.GradientError) as raised, run():
        step = jit(advance)
        loop(lambda *args: calls.append(1) or step(*args), 100)
    assert len(calls) == BAD_STEP + 1
    assert_is_of_the_bad_step(raised.value.report)


def test_a_script_that_catches_the_error_goes_on_from_a_good_state():
    with run():
        step, w, skipped = jax.jit(advance), jnp.zeros(2), []
        for index in range(BAD_STEP + 5):
            try:
                w = step(w, w + (-1 if index == BAD_STEP else 1))
            except gg.GradientError:
                skipped.append(index)
    assert skipped == [BAD_STEP] and w.tolist() == [BAD_STEP + 4] * 2


def test_a_gradient_stops_the_script_at_the_very_call():
    calls = []
    with pytest.raises(gg.GradientError) as raised, run():
        step = jax.jit(lambda w, x: w + jax.grad(lambda w: advance(w, x).sum() + jnp.sum(w * advance(w, x)) * 0)(w))
        loop(lambda *args: calls.append(1) or step(*args), 100)
    assert len(calls) == BAD_STEP + 1 and blames(raised.value.report.findings[0])


def test_two_functions_that_donate_each_others_arguments():
    with pytest.raises(gg.GradientError) as raised, run():
        first, second = jax.jit(advance, donate_argnums=0), jax.jit(lambda v, w: v * 0 + w, donate_argnums=0)
        w, v = jnp.zeros(2), jnp.zeros(2)
        for index in range(100):
            w = first(w, v + (1 if index != BAD_STEP else -BAD_STEP))
            v = second(v, w)
    assert_is_of_the_bad_step(raised.value.report)


def test_an_array_that_was_passed_all_along_may_be_deleted():
    with pytest.raises(gg.GradientError) as raised, run():
        step, w, x = jax.jit(advance, donate_argnums=0), jnp.zeros(2), jnp.full(2, 100.0)
        for _ in range(BAD_STEP):
            w = step(w, x)
        x.delete()
        step(w, jnp.zeros(2))
    assert_is_of_the_bad_step(raised.value.report)


def test_a_donated_key_is_kept():
    # Under a mesh, as with several devices, a snapshot is taken with `device_put`.
    with pytest.raises(gg.GradientError) as raised, run(), jax.set_mesh(jax.make_mesh((1,), ("x",))):
        step = jax.jit(lambda w, key: (advance(w, BAD_STEP - 0.5), jax.random.split(key)[0]), donate_argnums=(0, 1))
        state = jnp.zeros(2), jax.random.key(0)
        for _ in range(BAD_STEP + 1):
            state = step(*state)
    assert blames(raised.value.report.findings[0])


def test_a_call_can_be_allowed():
    with run():
        w = loop(jax.jit(advance, donate_argnums=0), BAD_STEP + 1)  # gradguard: allow
    assert np.isnan(w).all()


def test_a_discarded_step_passes_and_is_counted_once():
    def step(w, x):
        grads = jax.grad(lambda w: jnp.sqrt(x - w).sum())(w)
        return jnp.where(jnp.isfinite(grads).all(), w + 1 + 0 * grads, w)

    with run() as session:
        assert loop(jax.jit(step, donate_argnums=0), 40).tolist() == [39, 39]
    assert "40 calls" in session.summary() and "at 1 of its steps" in session.summary()


@pytest.mark.parametrize("effect", [jax.debug.callback, lambda note: io_callback(note, None)])
def test_a_side_effect_never_runs_twice(effect):
    notes = []
    with pytest.raises(gg.GradientError), run():
        loop(jax.jit(lambda w, x: effect(lambda: notes.append(1)) or advance(w, x)), 100)
    assert len(notes) == BAD_STEP + 1


def test_calls_are_made_again_under_their_own_settings():
    traces = []
    with pytest.raises(gg.GradientError) as raised, run():
        body = lambda w, x: traces.append(jax.default_matmul_precision.value) or advance(w, x)
        first, second = jax.jit(body, donate_argnums=0), jax.jit(advance, donate_argnums=0)
        loop(second, BAD_STEP - 1)
        with jax.default_matmul_precision("highest"):
            w = loop(first, BAD_STEP)
        second(w, np.zeros(2, np.float32))
    assert set(traces) == {"highest"}
    assert_is_of_the_bad_step(raised.value.report)


def test_a_nan_that_does_not_come_again_is_still_reported(monkeypatch):
    healthy = lambda *_: ((jnp.zeros(2), np.ones(2, np.float32)), {})
    monkeypatch.setattr(call_history.CallHistory, "last_arguments", healthy)
    with pytest.raises(gg.GradientError, match=r"test_quick_calls.py:\d+"), run():
        loop(jax.jit(advance, donate_argnums=0), BAD_STEP + 1)
    with pytest.raises(gg.GradientError) as raised, run():
        step = lambda w, x: w + 1 + 0 * jax.grad(lambda w: advance(w, x).sum())(w)
        loop(jax.jit(step, donate_argnums=0), BAD_STEP + 1)
    assert_is_of_the_bad_step(raised.value.report)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda m: 1 - m / jnp.sqrt(m + 1), [1]),
        (lambda m: m.astype(jnp.bfloat16), [1]),
        (lambda m: jnp.where(m > 0, m, 0), [0, 1]),
        (lambda m: m[:1], [0, 1]),
        (lambda m: m**0, [0, 1]),
        (lambda m: m.astype(int) * 1.0, [0, 1]),
        (lambda m: m * jnp.zeros((0, 2)), [0, 1]),
    ],
)
def test_a_result_goes_untested_only_if_its_nan_shows_in_another(second, expected):
    graph = Graph(jax.make_jaxpr(lambda x: (m := x * 2, second(m)))(np.ones(2, np.float32)).jaxpr)
    assert witnesses(graph, [0, 1]) == expected and witnesses(graph, [0]) == [0]
