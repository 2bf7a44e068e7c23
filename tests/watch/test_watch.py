"""When and how a watch speaks, what it keeps, and what it refuses."""

import gc
import itertools
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from support import assert_same, python, script
from watch import steps
from watch.steps import batch, new_state, origins, train

import gradguard as gg
from gradguard._watch.origin.subsets import all_guilty


def test_it_raises_eight_steps_late_before_the_state_is_donated():
    step, state, taken = gg.watch(steps.step), new_state(), 0
    with pytest.raises(gg.GradientError, match="Step 4: NaN in the loss"):
        for taken in range(30):
            given = state
            state, _ = step(state, batch(taken, bad=[4]))
            assert given["w"].is_deleted()
    assert taken == 12 and not state["w"].is_deleted()
    assert_same(step.settle(train(step, 3)), train(steps.step, 3))  # it can be used again


def test_a_handler_gets_one_report_and_the_numbers_stay_as_they_are():
    reports = []
    state = train(gg.watch(steps.step, on_fault=reports.append), 30, bad=[4])
    gg.wait()
    assert_same(state, train(steps.step, 30, bad=[4]))
    assert origins(reports) == [("batch", 4, [3])] and reports[0].count == 26


def test_wait_reports_for_a_step_that_is_gone():
    train(gg.watch(steps.step), 3, bad=[2])
    gc.collect()
    with pytest.raises(gg.GradientError, match="Step 2"):
        gg.wait()


@pytest.mark.slow
def test_a_fault_in_the_last_steps_fails_the_script(tmp_path):
    code = """
    import jax, jax.numpy as jnp, gradguard as gg
    step, w = gg.watch(jax.jit(lambda w: (w - 1, jnp.log(w)))), jnp.float32(2.5)
    for _ in range(5):
        w, _ = step(w)
    """
    run = python(script(tmp_path, code))
    assert run.returncode == 1 and "Step 3: NaN in the loss" in run.stderr and "jnp.log got -0.5" in run.stderr


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    bad=strategies.sets(strategies.integers(0, 39), max_size=3),
    history=strategies.sampled_from([1, 3, 16, 256]),
    settle_every=strategies.sampled_from([7, 100]),
)
def test_any_bad_batches_are_left_out_whatever_the_history(bad, history, settle_every):
    reports, state = [], new_state()
    step = gg.watch(steps.step, recover=True, history=history, on_fault=reports.append)
    for index in range(40):
        state, _ = step(state, batch(index, bad))
        if index % settle_every == settle_every - 1:
            gg.wait() if index % 2 else (state := step.settle(state))
    assert_same(step.settle(state), train(steps.step, 40, without=bad))
    assert origins(reports) == [("batch", index, [3]) for index in sorted(bad)]


def test_tries_are_limited_within_the_history():
    options = {"recover": 2, "history": 20, "on_fault": lambda report: None}
    step = gg.watch(steps.step, **options)
    assert_same(step.settle(train(step, 45, bad=[3, 13, 33])), train(steps.step, 45, without=[3, 13, 33]))
    with pytest.raises(gg.GradientError, match="(?s)Step 19.*used up"):
        train(gg.watch(steps.step, **options), 45, bad=[3, 13, 19])


def test_a_restored_state_is_watched_afresh():
    reports = []
    step = gg.watch(steps.step, on_fault=reports.append)
    train(step, 20, bad=[4]), train(step, 20), train(step, 20, bad=[15], width=6)
    gg.wait()
    assert origins(reports) == [("batch", 4, [3]), ("batch", 55, [3])]


@pytest.mark.parametrize("policy", ["raise", "handler", "recover"])
@pytest.mark.parametrize("is_accelerator", [False, True])
def test_a_state_too_large_for_snapshots_still_gets_its_line(policy, is_accelerator, settings, request):
    if is_accelerator:
        request.getfixturevalue("as_accelerator")
    settings(max_history_bytes=800_000, max_host_bytes=1)
    wide, reports, size = jax.jit(lambda state, x: with_ballast(state, x), donate_argnums=0), [], 100_000

    def run(step, **options):
        state = new_state(), jnp.ones(size)
        for index in range(30):
            if index not in options.get("without", ()):
                state, _ = step(state, batch(index, bad=[10, 12]))
        return state

    step = gg.watch(wide, on_fault="raise" if policy == "raise" else reports.append, recover=policy == "recover")
    with pytest.warns(gg.GradientWarning, match="keeps no history"):
        try:
            assert_same(step.settle(run(step)), run(wide, without=[10, 12] if policy == "recover" else []))
        except gg.GradientError as error:
            reports.append(error.report)
    assert origins(reports) == [("batch", 10, [3]), ("batch", 12, [3])][: 2 if policy == "recover" else 1]
    assert reports[0].findings[0].frames[0].function == "loss"


def with_ballast(state, x):
    inner, value = steps.plain_step(state[0], x)
    return (inner, state[1] + 1), value


def test_batches_that_do_not_fit_shorten_the_history(settings):
    settings(max_history_bytes=1 << 20)
    step = gg.watch(steps.step)
    train(steps.step, 1, width=1024)
    with pytest.warns(gg.GradientWarning, match=r"keeps about 2\d steps and not history=256") as caught:
        state = train(step, 2, width=1024)
        tracemalloc.start()
        for index in range(300):
            state, _ = step(state, batch(index, width=1024))
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(caught) == 1 and 0.6 * 2**20 < held < 1.1 * 2**20


def test_an_array_that_is_passed_at_every_step_takes_no_room(settings):
    settings(max_history_bytes=1 << 20)
    frozen, reports = jnp.ones(1 << 20), []
    step = gg.watch(jax.jit(lambda state, frozen, x: steps.plain_step(state, x * frozen[0])), on_fault=reports.append)
    train(lambda state, x: step(state, frozen, x), 100, bad=[95])
    gg.wait()
    assert origins(reports) == [("batch", 95, [3])] and reports[0].charts[0].x[0] == 0


def test_it_keeps_neither_the_state_nor_its_history_alive():
    step = gg.watch(steps.step)
    state = step.settle(train(step, 3))
    left = weakref.ref(state["w"]), weakref.ref(step._watcher)
    del state
    assert left[0]() is None
    del step
    gc.collect()
    assert left[1]() is None


def test_a_fault_that_a_rerun_does_not_have_points_to_nondeterminism():
    calls = itertools.count()
    flaky = lambda x: x * np.float32(np.nan if next(calls) == 6 else 1)
    step = gg.watch(jax.jit(lambda state, x: steps.plain_step(state, jax.pure_callback(flaky, x, x))))
    with pytest.raises(gg.GradientError, match="nondeterminism") as caught:
        train(step, 20)
    details = caught.value.report.findings[0].details
    assert (details["step"], details["rerun_differs"], details["origin"]["kind"]) == (6, True, "unknown")


def test_a_step_that_reads_python_state_is_not_rewound_with_other_numbers():
    rng = np.random.default_rng(0)
    step = gg.watch(lambda state, x: steps.step(state, x * rng.uniform(0, 500)), recover=True, history=16)
    with pytest.raises(gg.GradientError, match="besides its arguments"):
        train(step, 40, bad=[22])


def test_a_step_that_raises_leaves_the_watch_whole():
    reports, state = [], new_state()
    step = gg.watch(steps.step, recover=True, history=4, on_fault=reports.append)
    for index in range(16):
        with pytest.raises(TypeError):
            step(state, batch(index, width=5))
        state, _ = step(state, batch(index, bad=[6]))
    assert_same(step.settle(state), train(steps.step, 16, without=[6]))


def test_switched_off_it_is_the_step(settings):
    settings(enabled=False)
    step = gg.watch(steps.step)
    assert jnp.isnan(step.settle(train(step, 12, bad=[0]))["w"]).all()


def test_a_step_without_state_says_so():
    step = gg.watch(jax.jit(jnp.sum))
    with pytest.warns(gg.GradientWarning, match="found no state"):
        for index in range(6):
            step(batch(index))


def test_bad_uses_are_refused_by_name():
    for name, value in (("history", 0), ("history", 2.5), ("on_fault", "status"), ("recover", -1), ("spikes", 3)):
        with pytest.raises((TypeError, ValueError), match=name):
            gg.watch(steps.step, **{name: value})
    step = gg.watch(history=8)(steps.step)
    with pytest.raises(TypeError, match="around jit"):
        jax.jit(step)(new_state(), batch(0))
    with pytest.raises(TypeError, match="which is state, with 4 leaves"):
        step.settle(train(step, 2)["w"])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(strategies.lists(strategies.sets(strategies.integers(0, 49), min_size=1, max_size=3), max_size=3))
def test_guilty_items_are_found_alone_and_in_groups(groups):
    passes = lambda items: any(group <= set(items) for group in groups)
    found, is_all = all_guilty(range(50), passes, most=9)
    assert is_all and not passes([i for i in range(50) if i not in found]) and set(found) <= set().union(*groups)
