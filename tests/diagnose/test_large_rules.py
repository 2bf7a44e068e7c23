"""In a model with many parameters, a wrong rule is found and mended without verifying the whole gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import further

import gradguard as gg
from gradguard._diagnose import verification
from gradguard._diagnose.entry_points import loss_subject
from gradguard._diagnose.fixes.excerpt import selection
from gradguard._diagnose.fixes.slopes import differences, judge
from gradguard._diagnose.wrong.large import decided_by_rules
from gradguard._replay import replay
from gradguard._replay.replay import Replay
from gradguard._replay.run import Run

RANDOM = np.random.default_rng(0)
LAYERS = [{"w": np.float32(RANDOM.normal(size=(8, 8)) / 3), "b": np.float32(RANDOM.normal(size=8))} for _ in range(3)]
PARAMS, X = {"layers": LAYERS, "scale": np.float32(RANDOM.normal(size=8))}, np.float32(RANDOM.normal(size=(5, 8)))


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)


def squash_backward(y, cotangent):
    return (-cotangent * (1 - y**2),)


squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), squash_backward)


def loss(params, x):
    for layer in params["layers"]:
        x = jnp.sin(jnp.sin(x @ layer["w"]) @ layer["w"]) @ layer["w"] + layer["b"]
        x = (x + squash(x)) @ np.eye(8)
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


def decided(loss, *args):
    subject = loss_subject(loss, 0, False, args, {})
    return [list(found.leaves) for found in decided_by_rules(Run(Replay(subject, gradient=True)))]


def scaling(product):
    scale = jax.custom_vjp(product)
    scale.defvjp(lambda h, s: (h * s, (h, s)), lambda saved, g: (g * saved[1], 2 * g * saved[0]))  # wrong for `s`
    return scale


def in_a_loop(h, s):
    """A product that JAX can't differentiate in reverse mode."""
    return jax.lax.while_loop(lambda state: state[0] < 1, lambda state: (state[0] + 1, state[1] * s), (0, h))[1]


@pytest.mark.slow
@pytest.mark.parametrize("product", [lambda h, s: h * s, further(in_a_loop)])
def test_only_the_leaves_that_a_rule_spoils_are_named(product):
    scale = scaling(product)
    assert decided(lambda p: jnp.sum(scale(p["h"], p["s"]) ** 2), {"h": X[0], "s": X[1]}) == [["p['s']"], ["p['h']"]]


@pytest.mark.slow
def test_a_rule_isnt_blamed_for_a_gap_that_it_doesnt_cause():
    def stopped(x):
        return jnp.sum(0 * squash(x) + x * jax.lax.stop_gradient(x))

    assert decided(stopped, X[0]) == []
