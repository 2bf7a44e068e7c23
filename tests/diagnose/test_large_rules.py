"""In a model with many parameters, a wrong rule is found and mended without verifying the whole gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradguard as gg
from gradguard._diagnose import verification
from gradguard._diagnose.fixes.excerpt import selection
from gradguard._diagnose.fixes.slopes import differences, judge
from gradguard._replay import replay

RANDOM = np.random.default_rng(0)
LAYERS = [{"w": np.float32(RANDOM.normal(size=(8, 8)) / 3), "b": np.float32(RANDOM.normal(size=8))} for _ in range(3)]
PARAMS, X = {"layers": LAYERS, "scale": np.float32(RANDOM.normal(size=8))}, np.float32(RANDOM.normal(size=(5, 8)))


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


def squash_backward(y, cotangent):
    return (-cotangent * (1 - y**2),)


squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), squash_backward)


def loss(params, x, weight=1.0):
    for layer in params["layers"]:
        x = jnp.sin(jnp.sin(x @ layer["w"]) @ layer["w"]) @ layer["w"] + layer["b"]
        x = (x + weight * squash(x)) @ np.eye(8)
    return jnp.sum(x * params["scale"])


@pytest.fixture(autouse=True)
def many_parameters(monkeypatch):
    monkeypatch.setattr(differences, "MAX_COMPILED_INPUTS", 40)


@pytest.mark.slow
@pytest.mark.proofs
def test_a_wrong_rule_ends_the_verification_and_gets_a_patch(monkeypatch):
    monkeypatch.setattr(verification, "verify_gradients", lambda *_: pytest.fail("the whole gradient was verified"))
    monkeypatch.setattr(replay, "LARGE_WORK", 0)
    monkeypatch.setattr(selection, "SMALL", 0)
    tested, regression = [], judge.Judge._regression
    spy = lambda self, *args: tested.append(self._run.replay.graph) or regression(self, *args)
    monkeypatch.setattr(judge.Judge, "_regression", spy)

    report = gg.explain(loss, verify=True)(PARAMS, X)
    wrong, untested = report.findings
    assert wrong.kind == "wrong" and len(wrong.leaves) == 6 and "squash" in wrong.cause
    assert (untested.kind, untested.leaves) == ("unverified", ["params['scale']"])
    assert "cotangent * (1 - y**2)" in report.patch()
    assert tested and not any(node.name == "dot_general" for graph in tested for node in graph.nodes)


@pytest.mark.slow
def test_a_wrong_rule_that_the_loss_doesnt_feel_decides_nothing():
    report = gg.explain(loss, verify=True)(PARAMS, X, np.float32(0))
    assert not report.findings
