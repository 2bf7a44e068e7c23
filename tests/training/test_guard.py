import collections
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from sklearn.datasets import load_digits
from support import TESTS, assert_same, blames, import_nnx

import gradguard as gg


def run(optimizer, gradients, state=None):
    def step(carry, g):
        updates, state = optimizer.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = jnp.ones(2)
    return jax.lax.scan(
        step, (params, state or optimizer.init(params)), jnp.asarray(gradients, jnp.float32)[:, None] * jnp.ones(2)
    )[0]


def test_poisoned_digits_train_as_if_those_batches_were_left_out():
    x, y = (jnp.asarray(a[:1600].reshape(100, 16, *a.shape[1:])) for a in load_digits(return_X_y=True))
    poisoned = {7: np.nan, 20: np.inf, 21: 1e25, 60: 1e25, 99: np.nan}
    loss = lambda w, x, y: optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean()

    def train(optimizer, batches):
        @jax.jit
        def step(w, state, x, y):
            updates, state = optimizer.update(jax.grad(loss)(w, x, y), state)
            return w + updates, state

        w = jnp.zeros((64, 10))
        state = optimizer.init(w)
        for batch in batches:
            w, state = step(w, state, *batch)
        return w, state

    clean = [(x[i], y[i]) for i in range(100) if i not in poisoned]
    guarded, state = train(
        gg.guard(optax.adam(1e-2)), [(x[i] * poisoned.get(i, 1), y[i - (i in poisoned)]) for i in range(100)]
    )
    unpoisoned, clean_state = train(gg.guard(optax.adam(1e-2)), clean)
    assert_same(guarded, unpoisoned)
    np.testing.assert_allclose(guarded, train(optax.adam(1e-2), clean)[0], atol=1e-6)
    assert (state.skipped, state.nonfinite, state.overflowed, clean_state.skipped) == (5, 3, 2, 0)
    assert state.reason == "the gradient was not finite"


def test_a_spike_is_skipped_and_a_lasting_change_is_learned():
    optimizer = gg.guard(optax.sgd(1e-3), spike=10)
    assert run(optimizer, [1] * 30 + [100] + [1] * 5)[1].spiked == 1
    _, state = run(optimizer, [1] * 30 + [1000] * 40)
    assert 5 <= state.spiked <= 11 and state.in_a_row == 0


def test_clipping_does_not_overflow():
    for size in (1e20, 3e38):
        np.testing.assert_allclose(run(gg.guard(optax.sgd(1.0), max_norm=2**0.5), [size])[0], 0, atol=1e-6)


def test_too_many_skips_are_a_fault_and_nothing_gets_through():
    params, _ = run(gg.guard(optax.adam(0.1), max_skips=3), [np.nan] * 8)
    with pytest.raises(gg.GradientError, match="3 steps in a row"):
        gg.wait()
    assert params.tolist() == [1, 1]
    assert run(gg.guard(optax.adam(0.1), max_skips=3, on_fault="status"), [np.nan] * 8)[1].in_a_row == 8


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_update_that_would_overflow_a_parameter_is_skipped(wrap):
    optimizer, params = gg.guard(optax.sgd(1.0)), jnp.array([1, -jnp.inf], jnp.float16)  # one is infinite on purpose
    state, update = optimizer.init(params), wrap(optimizer.update)
    for _ in range(2):
        updates, state = update(jnp.full(2, 4e4, jnp.float32), state, params)
        params = optax.apply_updates(params, updates)
    assert params.tolist() == [-4e4, -np.inf] and state.skipped == state.overflowed == 1


def schedule(count):
    return jnp.sqrt(count - 1.0)  # culprit


def finding_of(inner, size, wrap=jax.jit, dtype=jnp.float32):
    reports, params = [], {"w": jnp.full(2, -4e4, dtype)}
    optimizer = gg.monitor(optax.chain(gg.guard(inner, max_skips=1, on_fault=reports.append)))
    wrap(lambda *args: optimizer.update(*args))({"w": jnp.full(2, size, dtype)}, optimizer.init(params), params)
    gg.wait()
    ((finding,),) = [report.findings for report in reports]
    assert finding.kind == "skipped" and "checked_grad" not in finding.fix and finding.frames[0].file == __file__
    return finding


@pytest.mark.parametrize("wrap", [pytest.param(lambda f: f, marks=pytest.mark.slow), jax.jit], ids=["eager", "jit"])
def test_a_nan_from_a_schedule_gets_its_line(wrap):
    finding = finding_of(optax.sgd(schedule), 1.0, wrap)
    assert blames(finding) and finding.leaves == ["updates['w']"]
    assert finding.title == "A step was skipped" and finding.phase is None


@pytest.mark.proofs
def test_an_infinite_parameter_under_weight_decay_gets_its_own_fix():
    optimizer, params = gg.guard(optax.adamw(0.1), max_skips=1), {"w": jnp.array([1, -jnp.inf])}
    with pytest.raises(gg.GradientError) as caught:
        jax.jit(optimizer.update)({"w": jnp.ones(2)}, optimizer.init(params), params)
        gg.wait()
    assert "params['w'] is meant to be infinite" in caught.value.report.findings[0].fix


def test_a_counter_is_no_layer():
    def step(state):
        return sum(state["moments"]) * schedule(state["count"].astype(float))

    state = {"count": jnp.int32(0), "moments": [jnp.ones(2)] * 8}
    (finding,) = gg.explain(step, argnums=None)(state).findings
    assert blames(finding) and not finding.details.get("layer")


def test_a_guard_inside_an_accumulator_is_told_to_go_around_it():
    run(optax.MultiSteps(gg.guard(optax.sgd(0.1), max_skips=2), 2), [np.nan] + [1] * 5)
    with pytest.raises(gg.GradientError) as caught:
        gg.wait()
    assert "MultiSteps" in caught.value.report.findings[0].fix


@pytest.mark.parametrize("wrap", [gg.guard, gg.monitor])
def test_the_inner_optimizers_state_is_refused(wrap):
    adam, params = optax.adam(0.1), jnp.ones(2)
    with pytest.raises(TypeError, match=r"_replace\(inner="):
        wrap(adam).update(params, adam.init(params))


def test_each_lane_has_its_own_reason():
    state = jax.vmap(gg.guard(optax.sgd(0.1)).init)(jnp.ones((3, 2)))
    with pytest.raises(ValueError, match="vmap"):
        _ = state.reason
    assert not jax.tree.map(lambda x: x[1], state).reason


@pytest.mark.parametrize("max_host_bytes", [pytest.param(2**20, marks=pytest.mark.slow), 1])
def test_the_report_names_what_would_not_be_finite(max_host_bytes, settings):
    settings(max_host_bytes=max_host_bytes)
    assert finding_of(optax.adam(0.1), 1e25).leaves == ["state.inner[0].nu['w']"]
    assert finding_of(optax.sgd(1.0), 4e4, dtype=jnp.float16).leaves == ["params['w']"]


def test_multisteps_chain_and_extra_arguments():
    steps = optax.MultiSteps(optax.adam(0.1), 2)
    np.testing.assert_allclose(
        run(gg.guard(steps), [1e25, 1, np.nan, 2, 3, 4])[0], run(steps, [1, 2, 3, 4])[0], rtol=1e-6
    )
    optimizer = optax.chain(gg.guard(optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau())), optax.scale(2))
    updates, state = optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)), value=1.0)
    assert updates.tolist() == [-2, -2] and state[0].inner[1].best_value == 1


@pytest.mark.slow
def test_flax():
    nnx = import_nnx()
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer, before = (
        nnx.Optimizer(model, gg.monitor(gg.guard(optax.adam(0.1))), wrt=nnx.Param),
        np.array(model.kernel[...]),
    )
    step = nnx.jit(lambda model, optimizer, x: optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model)))
    step(model, optimizer, jnp.full(2, jnp.nan))
    assert_same(model.kernel[...], before)
    step(model, optimizer, jnp.ones(2))
    np.testing.assert_allclose(model.kernel[...], before - 0.1, rtol=1e-4)


def test_state_survives_a_checkpoint():
    optimizer = gg.guard(optax.adam(0.1), spike=5)
    _, state = run(optimizer, [1, np.nan, 2])
    assert_same(serialization.from_bytes(optimizer.init(jnp.ones(2)), serialization.to_bytes(state)), state)
    with pytest.raises(ValueError, match="Upgrade"):
        optimizer.update(jnp.ones(2), state._replace(version=jnp.int32(2)))


def test_the_stored_state_resumes():
    stored, params = json.loads((TESTS / "samples" / "state-v1.json").read_text()), {"w": jnp.ones(2)}
    optimizer = gg.monitor(gg.guard(optax.adam(0.1), spike=10))
    restore = lambda path, _: jnp.array(*stored.pop(jax.tree_util.keystr(path))[::-1])
    _, state = optimizer.update(params, jax.tree.map_with_path(restore, optimizer.init(params)), params)
    assert not stored and (state.step, state.inner.steps, state.inner.skipped) == (4, 4, 1)


def by_orbax(folder, stored, like):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", stored)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", like)


def by_flax(folder, stored, like):
    return serialization.from_bytes(like, serialization.to_bytes(stored))


def by_equinox(folder, stored, like):
    eqx.tree_serialise_leaves(folder / "state.eqx", stored)
    return eqx.tree_deserialise_leaves(folder / "state.eqx", like)


@pytest.mark.parametrize("restore", [pytest.param(by_orbax, marks=pytest.mark.slow), by_flax, by_equinox])
def test_a_checkpoint_of_the_first_release_restores_into_a_new_state(restore, tmp_path):
    """Its classes are spelled out, so that a change to today's can't change them too."""
    guard = collections.namedtuple(
        "G", "version steps skipped in_a_row last_reason nonfinite overflowed spiked norms inner"
    )
    monitor = collections.namedtuple("M", "version step inner")
    sample = json.loads((TESTS / "samples" / "state-v1.json").read_text())
    leaves, params = [jnp.array(value, dtype) for dtype, value in sample.values()], {"w": jnp.ones(2)}
    adam = jax.tree.structure(optax.adam(0.1).init(params)).unflatten(leaves[11:])
    stored, like = monitor(*leaves[:2], guard(*leaves[2:11], adam)), gg.monitor(gg.guard(optax.adam(0.1))).init(params)
    assert_same(restore(tmp_path, stored, like), jax.tree.structure(like).unflatten(leaves))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1),
        optax.sgd(0.1, 0.9),
        optax.lamb(0.1),
        # Halving is exact, so it makes no difference which product LLVM fuses with the sum. Its choice can vary.
        optax.adam(0.1, b1=0.5, mu_dtype=jnp.bfloat16),
        optax.contrib.muon(0.1),
    ],
    ids=["adamw", "momentum", "lamb", "16-bit moment", "muon"],
)
def test_a_jitted_run_is_that_of_the_plain_optimizer_without_the_bad_batches(optimizer):
    def run(optimizer, batches):
        @jax.jit
        def step(w, state, x):
            updates, state = optimizer.update(jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w), state, w)
            return optax.apply_updates(w, updates), state

        w = jax.random.normal(jax.random.key(0), (80, 64)) / 9
        state = optimizer.init(w)
        for x in batches:
            w, state = step(w, state, x)
        return w, state

    first, second = jax.random.normal(jax.random.key(1), (2, 8, 80))
    w, state = run(gg.guard(optimizer), [first, first * jnp.nan, second])
    plain = run(optimizer, [first, second])
    gg.testing.assert_close((w, state.inner), plain, rtol=1e-5, atol=1e-6)
    if jax.default_backend() == "cpu":  # a GPU fuses the two programs differently
        assert_same((w, state.inner), plain)
    assert (state.skipped, state.nonfinite) == (1, 1)


def test_the_inner_optimizer_is_traced_once_and_its_side_effects_run_once():
    traces, calls = [], []

    def update(updates, state, params=None):
        traces.append(1)
        jax.debug.callback(lambda: calls.append(1))
        return updates, state

    optimizer = gg.monitor(gg.guard(optax.GradientTransformation(lambda params: (), update)))
    jax.block_until_ready(jax.jit(optimizer.update)(jnp.ones(3), optimizer.init(jnp.ones(3))))
    jax.effects_barrier()
    assert traces == calls == [1]


@pytest.mark.parametrize("lanes", [None, 3])
def test_the_first_skip_of_each_run_is_logged_and_then_their_share(caplog, settings, lanes):
    settings(report_in_loops=True)
    optimizer = gg.guard(optax.sgd(0.1))
    step = lambda state, bad: (optimizer.update(jnp.where(bad, jnp.nan, 1.0), state)[1], None)
    train = lambda is_bad: jax.lax.scan(step, optimizer.init(1.0), is_bad)
    is_bad = np.concatenate([np.arange(500) == 7, np.arange(100) % 10 > 0])
    for _ in range(2):
        jax.block_until_ready(
            jax.vmap(train)(np.stack([np.roll(is_bad, i) & (np.arange(600) > 5) for i in range(3)]))
            if lanes
            else train(is_bad)
        )
    gg.wait()
    lines = caplog.messages
    assert len(lines) == 10 and lines[:5] == lines[5:] and ("vmap lane [0]" in lines[0]) == bool(lanes)
    assert "skipped step 7, since the gradient was not finite" in lines[0] and "64 of 570 steps (11.2%)" in lines[4]


@pytest.mark.parametrize("transform", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_a_monitor_inside_the_guard_counts_the_skipped_steps(transform):
    records = []
    optimizer = gg.guard(gg.monitor(optax.adam(0.1), records.append, every=2))
    state, update = optimizer.init(jnp.ones(2)), transform(optimizer.update)
    for value in (1.0, jnp.nan, 1.0, 1.0, 1.0):
        _, state = update(jnp.full(2, value), state)
    gg.wait()
    assert [(record["step"], record["any_nonfinite"]) for record in records] == [(0, 0), (2, 1), (4, 0)]
    assert state.inner.inner[0].count == 4
