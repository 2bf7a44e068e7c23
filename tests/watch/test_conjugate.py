"""Complex parameters whose gradient is conjugated once, or not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import blames

import gradguard as gg
from gradguard._audit.audit import DETECTORS

BATCHES = np.random.default_rng(0).normal(size=(60, 16, 6)).astype(np.float32).view(np.complex64)
PARAMS = {"w": np.zeros(3, np.complex64), "bias": np.float32(1)}


def loss(params, x):
    return jnp.mean(jnp.abs(x @ (params["w"] - np.complex64([1j, -2j, 0.5])) + params["bias"] + x[:, 0] ** 2 / 9) ** 2)


def train_step(optimizer, params, state, x, *, conjugates):
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, state = optimizer.update(jax.tree.map(jnp.conj, grads) if conjugates else grads, state)
    return optax.apply_updates(params, updates), state, value  # culprit


def findings(optimizer, conjugates, steps=30):
    reports, params = [], jax.tree.map(jnp.asarray, PARAMS)
    step = jax.jit(lambda params, state, x: train_step(optimizer, params, state, x, conjugates=conjugates))
    step, state = gg.watch(step, on_fault=reports.append), optimizer.init(params)
    for x in BATCHES[:steps]:
        params, state, _ = step(params, state, x)
    gg.wait()
    return [report.findings[0] for report in reports]


@pytest.mark.parametrize("optimizer", [optax.sgd(0.05, momentum=0.5), optax.adam(0.02)], ids=["momentum", "adam"])
def test_a_missing_conjugate_is_named_once_at_the_update(optimizer):
    (finding,) = findings(optimizer, conjugates=False)
    origin = finding.details["origin"]
    assert (origin["kind"], origin["leaves"], origin["factor"]) == ("conjugate", ["params['w']"], 1)
    assert blames(finding) and "jnp.conj" in finding.fix


@pytest.mark.slow
@pytest.mark.parametrize("conjugates, kind", [(True, "unstable"), (False, "conjugate")])
def test_a_high_learning_rate_is_told_from_it(conjugates, kind):
    origin = findings(optax.sgd(3.0), conjugates, steps=60)[-1].details["origin"]
    assert origin["kind"] == kind and origin["factor"] < 1


@pytest.mark.parametrize("rate", [0.3, -0.02], ids=["noisy", "ascent"])
def test_a_rising_loss_alone_is_not_taken_for_it(rate):
    assert findings(optax.adam(rate), conjugates=True, steps=60) == []


@pytest.mark.parametrize("conjugates", [False, True])
def test_an_audit_finds_it_in_the_users_step(conjugates):
    step = jax.jit(functools.partial(train_step, conjugates=conjugates), static_argnums=0)
    report = gg.audit(PARAMS, loss, BATCHES[0], train_step=step, skip=DETECTORS.keys() - {"overfit_one_batch"})
    assert ["conjugate" in finding.title for finding in report.findings] == ([] if conjugates else [True])
