"""A rewind is exact or refused, and no fault is lost on the way."""

import copy
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, python, script
from watch.steps import origins

import gradguard as gg
from gradguard._watch.origin import investigation


def plain_update(w, x, rate=0.1):
    return w - rate * (w - x.mean()), jnp.mean((w - x) ** 2)


update = jax.jit(plain_update)


def batch(index, bad=(12,)):
    x = np.random.default_rng(index).normal(5, 0.1, (8, 4)).astype(np.float32)
    x[2, 0] = np.nan if index in bad else x[2, 0]
    return x


def train(step, count=24, without=(), bad=(12,)):
    w = jnp.zeros(4)
    for index in range(count):
        if index not in without:
            w = step(w, batch(index, bad))[0]
    return w


def logs(w, x):
    w, loss = update(w, x)
    return w, {"loss": loss, "note": f"{loss:.2f}"}


def skips(w, x):
    new, loss = update(w, x)
    return w if float(loss) > 99 else new, loss


def reads(w, x):
    return update(w, x, 0.01 if float(w[0]) > 3.75 else 0.1)  # the damaged run never gets there


def counts():
    rates = iter(np.linspace(0.1, 0.01, 99).tolist())
    return lambda w, x: update(w, x, next(rates))


def averages():
    kept = {"mean": jnp.zeros(4)}

    def step(w, x):
        kept["mean"] = 0.5 * kept["mean"] + 0.5 * w
        return update(kept["mean"], x)

    return step


STEPS = {
    "eager": (lambda: lambda w, x: plain_update(w, jnp.asarray(x)), True),
    "partial": (lambda: functools.partial(update, rate=0.2), True),
    "logs": (lambda: logs, True),
    "reshapes": (lambda: lambda w, x: update(w, x.reshape(2, 4, 4)), True),
    "skips": (lambda: skips, False),
    "reads": (lambda: reads, False),
    "counts": (counts, False),
    "averages": (averages, False),
    "prepares": (lambda: lambda w, x: update(w, x / 2), False),
}


@pytest.mark.parametrize(("make", "is_rewound"), STEPS.values(), ids=STEPS)
def test_a_step_that_is_not_jitted_is_rewound_only_if_python_has_no_say(make, is_rewound):
    reports = []
    step = gg.watch(make(), recover=True, on_fault=reports.append)
    if is_rewound:
        assert_same(step.settle(train(step)), train(make(), without=[12]))
    else:
        with pytest.raises(gg.GradientError, match="not rewound"):
            step.settle(train(step))
    assert origins(reports)[0][:2] == ("batch", 12)
    assert reports[0].findings[0].details["origin"]["feature"]["input"] == "x"


def test_a_run_that_never_takes_the_rewound_state_fails():
    step = gg.watch(update, recover=True, on_fault=lambda report: None)
    w = train(step, 14)
    gg.wait()
    assert_same(step.settle(w), train(update, 14, without=[12]))
    train(step, 14)
    gg.wait()
    with pytest.raises(gg.GradientError, match="not rewound"):
        train(step, 1)
    train(step, 14)
    gg.wait()
    del step
    with pytest.raises(gg.GradientError, match="ended with the damaged state"):
        gg.wait()


@pytest.mark.slow
def test_a_script_that_ends_so_fails(tmp_path):
    text = """
        import jax, jax.numpy as jnp, gradguard as gg
        step, w = gg.watch(jax.jit(lambda w, x: (w - x, w.sum())), recover=True), jnp.zeros(2)
        for x in (1, 2, jnp.nan):
            w, _ = step(w, jnp.full(2, x, float))
        gg.wait()
    """
    run = python(script(tmp_path, text))
    assert run.returncode == 1 and "ended with the damaged state" in " ".join(run.stderr.split())


def test_ctrl_c_during_a_search_keeps_the_fault(monkeypatch):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    step = gg.watch(update, recover=True, on_fault=lambda report: None)
    w = train(step, 13)
    monkeypatch.setattr(investigation, "origin_of_failure", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step.settle(w)
    assert_same(step.settle(w), train(update, 12))


@pytest.mark.parametrize("begins_damaged", [False, True])
def test_a_damaged_state_does_not_blind_the_watch(begins_damaged):
    step, raised = gg.watch(jax.jit(lambda w, x: plain_update(w, x)[0]), spikes=False), []
    w = jnp.full(1, jnp.nan if begins_damaged else 0)
    for index in range(50):
        try:
            w = step(jnp.ones(1) if index == 14 else w, batch(index, bad=[2, 40]))
        except gg.GradientError as error:
            raised.append(error.report.findings[0].details["step"])
    assert max(raised) > 30
    with pytest.raises(gg.GradientError):
        step.settle(w)


@pytest.mark.parametrize("are_both_watched", [True, False])
def test_another_networks_parameters_are_never_left_out_as_a_batch(are_both_watched):
    both, reports = jax.jit(lambda own, other, x: plain_update(own + 0.1 * other, x)), []
    watched = lambda: gg.watch(both, recover=True, on_fault=reports.append)
    first, second, a, b = watched(), watched() if are_both_watched else both, jnp.zeros(4), jnp.ones(4)
    with pytest.raises(gg.GradientError, match="not rewound"):
        for index in range(30):
            a, _ = first(a, b, batch(index))
            b, _ = second(b, a, batch(index, bad=()))
    if are_both_watched:
        with pytest.raises(gg.GradientError, match="not rewound"):
            gg.wait()
    assert origins(reports)[0] == ("batch", 12, [2]) and not any("left_out" in r.findings[0].details for r in reports)


@pytest.mark.parametrize("is_batch_first", [False, True])
def test_a_batch_is_told_from_a_prediction_that_is_built_like_it(is_batch_first):
    def predicts(w, data):
        return *plain_update(w, data["x"]), {"x": data["x"] + w}

    step = jax.jit((lambda data, w: predicts(w, data)) if is_batch_first else predicts)
    watched = gg.watch(step, recover=True, on_fault=lambda report: None)
    call = lambda w, x: watched({"x": x}, w) if is_batch_first else watched(w, {"x": x})
    assert_same(watched.settle(train(call)), train(update, without=[12]))


def test_a_buffer_that_is_too_large_to_copy_counts_as_lost(settings):
    settings(max_history_bytes=100_000)
    step, w, buffer = gg.watch(update), jnp.zeros(4), np.zeros((4096, 4), np.float32)
    with pytest.raises(gg.GradientError, match="too large to keep") as caught:
        for index in range(20):
            buffer[:] = np.nan if index == 3 else index
            w = step(w, buffer)[0].block_until_ready()
    assert "hardware" not in str(caught.value)


def test_a_loss_that_is_not_found_is_said_once_and_can_be_named():
    metrics = jax.jit(lambda w, x: (w, {"mse": jnp.mean(x), "top": jnp.max(x)}), donate_argnums=0)
    with pytest.warns(gg.GradientWarning, match="loss=") as caught:
        train(gg.watch(metrics))
    assert len(caught) == 1
    with pytest.raises(gg.GradientError, match="Step 12: NaN in the loss"):
        train(gg.watch(metrics, loss=lambda result: result[1]["mse"] + 1))
    for loss, cause in [(lambda result: result[1]["loss"], "KeyError"), (lambda result: result[1], "gave dict")]:
        with pytest.raises(TypeError, match=cause):
            gg.watch(metrics, loss=loss)(w := jnp.zeros(4), batch(0))
        assert not w.is_deleted()


def test_a_spike_is_seen_though_the_loop_clips_the_whole_state():
    reports, w = [], jnp.full(4, 5.0)
    step = gg.watch(update, on_fault=reports.append)
    for index in range(50):
        w, _ = step(jnp.clip(w, -99, 99), batch(index, ()) * (1 + 0.9 * (index == 30)))
    gg.wait()
    assert [report.findings[0].kind for report in reports] == ["spike"]


class Trainer:
    def __init__(self, rate):
        self.rate = rate

    @gg.watch(recover=True, on_fault=lambda report: None)
    def step(self, w, x):
        return update(w, x, self.rate)


def test_each_object_has_a_run_of_its_own_for_a_method():
    trainers, states = [Trainer(0.1), copy.deepcopy(Trainer(0.2))], [jnp.zeros(4)] * 2
    for index in range(24):
        states = [trainer.step(w, batch(index))[0] for trainer, w in zip(trainers, states)]
    for trainer, w in zip(trainers, states):
        assert_same(trainer.step.settle(w), train(functools.partial(update, rate=trainer.rate), without=[12]))
    left = weakref.ref(trainers[0])
    del trainers
    gc.collect()
    assert left() is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda step: pickle.loads(pickle.dumps(step))])
def test_a_copy_has_the_options_and_no_history(duplicate):
    step = gg.watch(plain_update, history=7)
    train(step, 3)
    with pytest.raises(gg.GradientError, match="Step 12"):
        train(duplicate(step))


@pytest.mark.parametrize("reacts", [False, True])
def test_a_schedule_is_replayed_but_not_a_rate_that_reacts_to_the_damage(reacts):
    def train(step, without=()):
        w, rate = jnp.zeros(4), 0.1
        for index in range(24):
            rate *= 1 if reacts else 0.99
            if index not in without:
                w, loss = step(w, batch(index), rate)
                rate *= 1 if float(loss) < 99 or not reacts else 0.5
        return w

    step = gg.watch(update, recover=True, on_fault=lambda report: None)
    if reacts:
        with pytest.raises(gg.GradientError, match="your loop has read"):
            train(step)
    else:
        assert_same(step.settle(train(step)), train(update, without=[12]))


def test_a_target_that_follows_the_parameters_is_no_batch_though_it_has_the_shape_of_one():
    reports, w = [], jnp.arange(4.0)
    kicked = jax.jit(lambda w, target, x: plain_update(w, x + jnp.arange(4.0) + 0.1 * target))
    step, target = gg.watch(kicked, recover=True, on_fault=reports.append), w
    for index in range(70):
        w, _ = step(w, target, batch(index, ()) * (1 + 9 * (index == 50)))
        target = w if index == 0 else 0.9 * target + 0.1 * w
    step.settle(w)
    assert origins(reports)[0][:2] == ("batch", 50) and "not rewound" in reports[0].findings[0].fix


def test_a_key_is_not_taken_for_the_loss_and_a_step_may_add_to_its_batch(recwarn):
    def step(w, key, data):
        data["noise"] = jax.random.normal(key)
        return update(w, data["x"] + data["noise"])

    watched = gg.watch(step)
    train(lambda w, x: watched(w, jax.random.key(0), {"x": x}), 6)
    assert not recwarn


def test_a_state_that_is_all_nan_from_the_start_is_a_fault():
    step = gg.watch(jax.jit(lambda w: w + 1), spikes=False)
    with pytest.raises(gg.GradientError, match="Step 0"):
        step.settle(step(jnp.full(2, jnp.nan)))
