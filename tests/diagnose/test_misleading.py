"""Gradients that are right, and yet useless."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import blames

import gradguard as gg
from gradguard._calls.call import Call
from gradguard._diagnose.misleading import misleading_gradients
from gradguard._diagnose.two_points.run import TwoPoints
from gradguard._report.messages import describe


def findings(loss, x):
    """Those of the one stage, since all of `explain` takes twice as long."""
    traced = Call(loss, (jnp.asarray(x),), {}).trace()
    return list(map(describe, misleading_gradients(traced, [traced.closed], [jax.jit(jax.grad(loss))(x)])))


def dropped(contact):
    def height(start):
        def step(_, state):
            y, v = state
            v = v - 9.8e-3
            return contact(y + v * 1e-3, v)

        return lax.fori_loop(0, 700, step, (start, 0.0))[0]

    return height


@pytest.mark.slow
def test_a_bounce_is_named_with_the_slope_over_a_finite_step():
    def bounce(y, v):
        dragged = jnp.where(v < -100, 0.5 * v, v)
        return y, jnp.where((y < 0) & (v < 0), -0.9 * v, dragged)  # culprit

    (finding,) = gg.explain(dropped(bounce), verify=True)(1.0).findings
    assert (finding.kind, finding.severity) == ("misleading", "warning") and blames(finding)
    assert finding.details == pytest.approx({"analytic": 1.0, "numeric": 0.13, "step": 0.05}, abs=0.005)


@pytest.mark.slow
def test_a_mask_is_blamed_and_not_the_clamp_that_it_follows():
    def bounce(y, v):
        above = jnp.maximum(y, 0)
        return above, v - 1.9 * v * (y < 0)  # culprit

    (finding,) = findings(dropped(bounce), 1.0)
    assert blames(finding) and finding.details["analytic"] == 0


def test_a_penalty_contact_is_silent():
    assert findings(dropped(lambda y, v: (y, v + jnp.where(y < 0, -10 * y, 0))), 1.0) == []


def test_a_guard_at_this_point_is_no_moving_switch():
    assert findings(lambda w: lax.fori_loop(0, 8, lambda _, a: a + jnp.where(w * w < 1e-8, 0, w), 0.0), 0.0) == []


def logistic(rate, start=0.3):
    return lax.fori_loop(0, 60, lambda _, x: rate * x * (1 - x), start)  # culprit


def test_chaos_has_the_known_rate():
    """At 4 the logistic map doubles a change in each step."""
    (finding,) = findings(lambda start: logistic(4.0, start), 0.3)
    assert (finding.kind, finding.severity) == ("misleading", "warning") and blames(finding)
    assert "chaotic" in finding.cause and finding.details["rate"] == pytest.approx(2, rel=0.05)
    assert finding.details["horizon"] == round(math.log2(100))


@pytest.mark.parametrize(
    "loss, x",
    [
        (logistic, 3.5),
        (lambda a: lax.fori_loop(0, 100, lambda _, x: a * x, 1.0), 1.2),
        (lambda rate: rate + lax.stop_gradient(logistic(rate)), 3.9),
    ],
    ids=["periodic", "unstable", "stopped"],
)
def test_not_every_loop_is_chaotic(loss, x):
    assert findings(loss, x) == []


def test_nothing_is_run_without_a_suspect(monkeypatch):
    def layers(w):
        first = jax.nn.leaky_relu(w)
        return lax.fori_loop(0, 12, lambda _, h: jax.nn.relu(w * h), w) + first

    monkeypatch.setattr(TwoPoints, "__init__", None)
    assert findings(layers, 0.9) == []
