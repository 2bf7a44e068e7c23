"""Under `gradguard run` a loop's calls are checked late and without copies, and the verdicts are those of before."""

import builtins
import contextlib
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from support import blames, python, script

import gradguard as gg
from gradguard._checked import fast_path
from gradguard._cli.patching import patch
from gradguard._cli.patching.lagging import call_history, plans
from gradguard._cli.patching.lagging.witnesses import witnesses
from gradguard._jax.call_context import cache_context
from gradguard._jaxpr.graph import Graph
from gradguard._watch.history.recorder import LAG

pytestmark = pytest.mark.skipif(cache_context() is None, reason="no call is lagged on this JAX")

BAD_STEP = plans.WARM_UP + 10
ORIGINAL_OPEN = builtins.open


def stop(report):
    raise gg.GradientError(report)


@contextlib.contextmanager
def run(*rules, handler=stop):
    with patch.patched(handler, rules) as session:
        yield session
        session.finish()


@pytest.fixture
def late(monkeypatch):
    """Calls are left unchecked for as long as on an accelerator, though they are compiled for the CPU."""
    monkeypatch.setattr(plans, "expects_accelerator", lambda: True)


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
    assert session.calls == 100 and len(copied) < plans.WARM_UP + 5 and builtins.open is ORIGINAL_OPEN


@pytest.mark.parametrize("jit", [lambda f: jax.jit(f, donate_argnums=0), lambda f: eqx.filter_jit(f, donate="all")])
def test_a_fault_is_raised_a_few_calls_later_with_the_values_of_its_own_step(late, jit):
    calls = []
    with pytest.raises(gg.GradientError) as raised, run():
        step = jit(advance)
        loop(lambda *args: calls.append(1) or step(*args), 100)
    assert BAD_STEP + 1 < len(calls) <= BAD_STEP + 1 + LAG
    assert_is_of_the_bad_step(raised.value.report)


@pytest.mark.parametrize("end", [lambda: None, gg.wait])
def test_a_fault_in_the_last_call_is_not_lost(late, end):
    with pytest.raises(gg.GradientError) as raised, run():
        loop(jax.jit(advance), BAD_STEP + 1)
        end()
        assert end is not gg.wait
    assert raised.value.report.findings[0].frames[1].function == "loop"
    assert_is_of_the_bad_step(raised.value.report)


def test_a_gradient_stops_a_cpu_at_the_very_call():
    calls = []
    with pytest.raises(gg.GradientError) as raised, run():
        step = jax.jit(lambda w, x: w + jax.grad(lambda w: advance(w, x).sum() + jnp.sum(w * advance(w, x)) * 0)(w))
        loop(lambda *args: calls.append(1) or step(*args), 100)
    assert len(calls) == BAD_STEP + 1 and blames(raised.value.report.findings[0])


def test_no_result_gets_out_after_a_fault(late, tmp_path):
    (checkpoint := tmp_path / "checkpoint").write_text("good")
    with patch.patched(stop):
        step = jax.jit(advance)
        w = loop(step, BAD_STEP + 1)
        with pytest.raises(gg.GradientError):
            checkpoint.write_bytes(b"")
        for read in (np.asarray, str, repr, "{}".format, pickle.dumps, jax.device_get, lambda w: int(w.argmax())):
            with pytest.raises(gg.GradientError):
                read(w)
        with contextlib.suppress(Exception):  # which is what `logging` does outside a test
            logging.warning("%s", w)
        with pytest.raises(gg.GradientError):
            step(w, np.ones(2, np.float32))
        assert jnp.ones(1).tolist() == [1]  # as in a `finally` block
        with pytest.raises(gg.GradientError):
            np.asarray(w)
    assert checkpoint.read_text() == "good" and np.isnan(w).all()


def test_another_thread_is_stopped_only_at_a_nan(late):
    with pytest.raises(gg.GradientError), run(), ThreadPoolExecutor(1) as other:
        w = loop(jax.jit(advance), BAD_STEP + 1)
        assert isinstance(other.submit(w.tolist).exception(), gg.GradientError)
        assert other.submit(jnp.ones(1).tolist).result() == [1]
        assert other.submit(lambda: jax.jit(jnp.sin)(0.0)).result() is not None


def test_two_functions_that_donate_each_others_arguments(late):
    with pytest.raises(gg.GradientError) as raised, run():
        first, second = jax.jit(advance, donate_argnums=0), jax.jit(lambda v, w: v * 0 + w, donate_argnums=0)
        w, v = jnp.zeros(2), jnp.zeros(2)
        for index in range(100):
            w = first(w, v + (1 if index != BAD_STEP else -BAD_STEP))
            v = second(v, w)
    assert_is_of_the_bad_step(raised.value.report)


def test_an_array_that_was_passed_all_along_is_kept_when_it_goes(late):
    with pytest.raises(gg.GradientError) as raised, run():
        step, w, x = jax.jit(advance), jnp.zeros(2), jnp.full(2, BAD_STEP - 0.5)
        for _ in range(BAD_STEP + 1):
            w = step(w, x)
        x.delete()
    assert blames(raised.value.report.findings[0])


def test_a_donated_key_is_kept(late):
    # Under a mesh, as with several devices, a snapshot is taken with `device_put`.
    with pytest.raises(gg.GradientError) as raised, run(), jax.set_mesh(jax.make_mesh((1,), ("x",))):
        step = jax.jit(lambda w, key: (advance(w, BAD_STEP - 0.5), jax.random.split(key)[0]), donate_argnums=(0, 1))
        state = jnp.zeros(2), jax.random.key(0)
        for _ in range(BAD_STEP + 1):
            state = step(*state)
    assert blames(raised.value.report.findings[0])


def test_the_line_that_made_the_call_decides_what_is_allowed(late):
    with run():
        step = jax.jit(advance)
        w = loop(step, BAD_STEP + 1)  # gradguard: allow
        assert np.isnan(w.tolist()).all()
    with pytest.raises(gg.GradientError), run():
        w = loop(jax.jit(advance), BAD_STEP + 1)
        w.tolist()  # gradguard: allow


def test_a_discarded_step_passes_and_is_counted_once(late):
    def step(w, x):
        grads = jax.grad(lambda w: jnp.sqrt(x - w).sum())(w)
        return jnp.where(jnp.isfinite(grads).all(), w + 1 + 0 * grads, w)

    with run() as session:
        assert loop(jax.jit(step, donate_argnums=0), 40).tolist() == [39, 39]
    assert "40 calls" in session.summary() and "at 1 of its steps" in session.summary()


@pytest.mark.parametrize("effect", [jax.debug.callback, lambda note: io_callback(note, None)])
def test_a_side_effect_never_runs_twice(late, effect):
    notes = []
    with pytest.raises(gg.GradientError), run():
        loop(jax.jit(lambda w, x: effect(lambda: notes.append(1)) or advance(w, x)), 100)
    assert len(notes) == BAD_STEP + 1


def test_calls_are_made_again_under_their_own_settings(late):
    traces = []
    with pytest.raises(gg.GradientError) as raised, run(), jax.default_matmul_precision("highest"):
        step = jax.jit(lambda w, x: traces.append(jax.default_matmul_precision.value) or advance(w, x))
        loop(step, BAD_STEP + 1)
    assert set(traces) == {"highest"}
    assert_is_of_the_bad_step(raised.value.report)


def test_settings_that_cannot_be_brought_back_rule_lagging_out(late):
    with patch.patched(stop), jax.numpy_rank_promotion("raise"), pytest.raises(gg.GradientError):
        loop(jax.jit(advance), BAD_STEP + 1)


def test_a_watched_step_is_not_lagged(late):
    with patch.patched(stop), pytest.raises(gg.GradientError):
        loop(gg.watch(jax.jit(advance), spikes=False), BAD_STEP + 1)


def test_a_nan_that_does_not_come_again_is_still_reported(late, monkeypatch):
    monkeypatch.setattr(call_history.CallHistory, "repeat", lambda self, make_call: None)
    with pytest.raises(gg.GradientError, match=r"test_lagging.py:\d+"), run():
        loop(jax.jit(advance), BAD_STEP + 1)
    with pytest.raises(gg.GradientError) as raised, run():
        loop(jax.jit(lambda w, x: w + 1 + 0 * jax.grad(lambda w: advance(w, x).sum())(w)), BAD_STEP + 1)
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


SCRIPT = f"""
    import os, jax, jax.numpy as jnp
    step, w = jax.jit(lambda w: w - 1 + 0 * jnp.log(w), donate_argnums=0), jnp.full(2, {BAD_STEP} - 0.5)
    for _ in range({BAD_STEP} + 1):
        w = step(w)
    print("went on", flush=True)
    os._exit(0)
"""


@pytest.mark.slow
def test_a_script_that_leaves_at_once_still_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("_GRADGUARD_AS_ACCELERATOR", "1")
    done = python("-m", "gradguard", "run", "--json", tmp_path / "report.json", script(tmp_path, SCRIPT))
    assert (done.returncode, done.stdout) == (1, "went on\n"), done.stderr
    assert done.stderr.count("jnp.log got -0.5") == 1 and "Traceback" not in done.stderr
    assert "jnp.log" in (tmp_path / "report.json").read_text()
