"""Loops that do more than call the step: they change the state, or make a target network from it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same
from watch import runs, steps
from watch.steps import batch, origins

import gradguard as gg

KICKED = runs.FAULTY["kicked_momentum"](0)  # by example 9 of batch 70


def decayed(state):
    return state | {"params": jax.tree.map(lambda p: 0.999 * p, state["params"])}


def copied(state):
    return jax.tree.map(jnp.array, jax.device_get(state))


def train(run, step, change, at, without=()):
    state = jax.tree.map(jnp.copy, run.state)
    for index in range(run.steps):
        if index not in without:
            state, _ = step(state, run.batch(index, state))
        state = change(state) if index in at else state
    return state


@pytest.mark.parametrize(("change", "at"), [(decayed, range(120)), (decayed, [72]), (copied, [71])])
def test_a_batch_is_found_behind_a_change_that_a_rewind_could_not_repeat(change, at):
    with pytest.raises(gg.GradientError, match="not rewound") as caught:
        train(KICKED, gg.watch(KICKED.step, recover=True), change, at)
    assert origins([caught.value.report]) == [("batch", 70, [9])]


@pytest.mark.parametrize("at", range(3, 14))
def test_a_recovery_is_exact_or_refused_wherever_the_state_is_changed(at):
    run = runs.Run(steps.step, steps.new_state(), lambda index, state: batch(index, bad=[5]), 20)
    change = lambda state: state | {"w": 0.5 * state["w"]}
    reports = []
    step = gg.watch(run.step, recover=True, on_fault=reports.append)
    try:
        state = step.settle(train(run, step, change, [at]))
    except gg.GradientError:
        assert at >= 5 and "left_out" not in reports[0].findings[0].details
    else:
        assert_same(state, train(run, run.step, change, [at], without=[5]))
    assert origins(reports) == [("batch", 5, [3])]


def test_a_learning_rate_that_is_set_in_the_state_is_set_again():
    optimizer = optax.inject_hyperparams(optax.sgd)(0.03, 0.9)
    data = lambda index: KICKED.batch(index, None)
    run = runs.fitting(runs.squared_error(jax.nn.softplus), optimizer, KICKED.state["params"], data, 100)

    def slower(state):
        state["moments"].hyperparams["learning_rate"] = jnp.float32(0.029)
        return state

    step = gg.watch(run.step, recover=True, on_fault=lambda report: None)
    assert_same(step.settle(train(run, step, slower, [72])), train(run, run.step, slower, [72], without=[70]))


@pytest.mark.proofs
def test_a_change_that_wrecks_the_state_is_not_blamed_on_an_outlier_before_it():
    data = runs.regression(0, runs.changing({30: ("y", [2], lambda y: y + 40)}))
    run = runs.fitting(runs.squared_error(jax.nn.softplus), optax.sgd(0.03), KICKED.state["params"], data, 70)
    wreck = lambda state: state | {"params": [state["params"][0], jax.tree.map(lambda p: 1e3 * p, state["params"][1])]}
    with pytest.raises(gg.GradientError, match="not rewound, since no guilty batch was found") as caught:
        train(run, gg.watch(run.step, spikes=False, recover=True), wreck, [40])
    finding = caught.value.report.findings[0]
    assert finding.details["origin"]["kind"] == "unknown"
    assert "steps 40 and 41" in finding.fix and "64" not in finding.fix and "dtype" not in finding.fix


@pytest.mark.parametrize("error", [5000, np.nan])
def test_a_target_network_is_no_batch(error):
    optimizer = optax.sgd(0.03, momentum=0.9)
    data = runs.regression(0, runs.changing({30: ("y", [9], lambda y: y + error)}))

    @jax.jit
    def step(params, moments, target, batch):
        batch = batch | {"y": batch["y"] + 0.3 * runs.mlp(target, batch["x"])[:, 0]}
        value, grads = jax.value_and_grad(runs.squared_error(jax.nn.softplus))(params, batch)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, value

    watched, params = gg.watch(step, recover=True), KICKED.state["params"]
    target, moments = params, optimizer.init(params)
    with pytest.raises(gg.GradientError, match="not rewound") as caught:
        for index in range(60):
            params, moments, _ = watched(params, moments, target, data(index))
            target = params if index % 10 == 1 else target
    assert origins([caught.value.report]) == [("batch", 30, [9])]
