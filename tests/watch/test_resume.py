"""A run that is resumed: its step numbers, and a state that comes in unsound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import further, report_raised_by
from watch import steps
from watch.steps import batch, origins, train

import gradguard as gg


def trained(**moments):
    """A state after a few steps, with some of Adam's moments changed by a function of them all."""
    state = train(steps.step, 5)
    adam, rest = state["moments"]
    return state | {"moments": (adam._replace(**{name: change(adam) for name, change in moments.items()}), rest)}


def resume(step, state, count=3):
    for index in range(count):
        state, _ = step(state, batch(index))
    return step.settle(state)


@pytest.mark.parametrize(
    ("leaf", "change"),
    [
        ("nu", lambda adam: -adam.nu - 1),
        ("mu", lambda adam: adam.mu.at[2].set(jnp.nan)),
        ("mu", lambda adam: adam.mu.at[2].set(-jnp.inf)),
        ("count", lambda adam: -adam.count),
    ],
)
def test_the_unsound_leaf_is_the_origin(leaf, change):
    report = report_raised_by(lambda: resume(gg.watch(steps.step, first_step=700), trained(**{leaf: change})))
    finding = report.findings[0]
    origin, name = finding.details["origin"], f"state['moments'][0].{leaf}"
    assert (origin["kind"], origin["step"], origin["leaves"]) == ("state", 700, [name])
    assert name in finding.fix and "optax" not in finding.fix


@pytest.mark.parametrize(
    "make", [optax.yogi, *map(further, [optax.rmsprop, optax.adabelief, optax.adafactor, optax.adadelta, optax.lamb])]
)
def test_other_optimizers_second_moments(make):
    optimizer, w = optax.apply_if_finite(make(1e-2), 3), jnp.ones(4)

    @jax.jit
    def step(state, x):
        value, grad = jax.value_and_grad(steps.loss)(state[0], x)
        updates, moments = optimizer.update(grad, state[1], state[0])
        return (state[0] + updates, moments), value

    state, _ = step((w, optimizer.init(w)), batch(0))
    damaged = w, jax.tree.map(lambda x: x - 900 if x.ndim else x, state[1])
    origin = report_raised_by(lambda: resume(gg.watch(step), damaged)).findings[0].details["origin"]
    assert origin["kind"] == "state" and not any(name.endswith(".mu") for name in origin["leaves"])


def test_a_checkpoint_that_is_restored_in_the_middle_of_a_run():
    step = gg.watch(steps.step)
    train(step, 20)
    report = report_raised_by(lambda: resume(step, trained(nu=lambda adam: -adam.nu - 1)))
    assert origins([report]) == [("state", 20, [])]


@pytest.mark.parametrize("has_loss", [True, False])
def test_an_infinite_second_moment_fails_no_step_and_gets_a_warning(has_loss):
    step = steps.step if has_loss else jax.jit(lambda state, x: (steps.plain_step(state, x)[0], None))
    with pytest.warns(gg.GradientWarning, match=r"unsound at step 0: state\['moments'\]\[0\].nu is inf at \[1\]"):
        resume(gg.watch(step, spikes=False), trained(nu=lambda adam: adam.nu.at[1].set(jnp.inf)))


def test_negative_weights_and_a_mask_are_not_blamed_for_a_faulty_line():
    step = gg.watch(jax.jit(lambda state, x: (state, jnp.log(x @ state["w"]).sum() + jnp.sum(0 * state["mask"]))))
    for w, mask in [(-jnp.ones(4), jnp.zeros(2)), (jnp.ones(4), jnp.array([0, -jnp.inf]))]:
        report = report_raised_by(functools.partial(resume, step, {"w": w, "mask": mask}))
        assert report.findings[0].details["origin"]["kind"] == "unknown"


def test_an_infinite_bound_is_not_blamed_though_a_finite_one_would_have_helped():
    @jax.jit
    def step(state, x):
        value, grad = jax.value_and_grad(lambda w: jnp.mean(x @ w))(state["w"])
        return state | {"w": state["w"] - jnp.exp(jnp.minimum(grad, state["bound"]))}, value

    def run():
        watched, state = gg.watch(step), {"w": jnp.ones(4), "bound": jnp.float32(jnp.inf)}
        for index in range(12):
            x = batch(index)
            x[3, 1] *= 1e6 if index == 10 else 1
            state, _ = watched(state, x)
        watched.settle(state)

    assert origins([report_raised_by(run)]) == [("batch", 10, [3])]


def test_steps_are_numbered_from_first_step():
    reports = []
    step = gg.watch(first_step=jnp.int32(1000), recover=True, on_fault=reports.append)(steps.step)
    step.settle(train(step, 12, bad=[4]))
    assert origins(reports) == [("batch", 1004, [3])] and reports[0].findings[0].details["left_out"] == [1004]
    assert reports[0].charts[0].x[0] == 1000


@pytest.mark.parametrize("first_step", [-1, 2.0, True, "3", None, np.ones(2, int)])
def test_a_bad_first_step_is_refused(first_step):
    with pytest.raises(ValueError, match="first_step must be a whole number"):
        gg.watch(steps.step, first_step=first_step)
