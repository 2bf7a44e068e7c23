"""Gradients that are right, and yet useless."""

import math

import jax
import jax.numpy as jnp
import numpy as np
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


NOISE = np.random.default_rng(0).normal(size=(1000, 12)).astype(np.float32)
X, Y = np.meshgrid(*[np.linspace(-1, 1, 32, dtype=np.float32)] * 2)


def first_accepted(mean):
    def draw(noise):
        proposals = mean + noise
        is_accepted = proposals > 0  # culprit
        return proposals[jnp.argmax(is_accepted)]

    return jnp.mean(jax.vmap(draw)(NOISE))


def rejection_loop(mean):
    def propose(carry):
        key, own = jax.random.split(carry[0])
        return key, jax.random.normal(own)

    def draw(key):
        return mean + lax.while_loop(lambda carry: mean + carry[1] < 0, propose, (key, -9.0))[1]  # culprit

    return jnp.mean(jax.vmap(draw)(jax.random.split(jax.random.key(0), 1000)))


def metropolis(mean):
    def step(x, noise):
        proposal = x + noise[0]
        is_accepted = jax.scipy.stats.norm.logcdf(noise[1]) < ((x - mean) ** 2 - (proposal - mean) ** 2) / 2  # culprit
        return jnp.where(is_accepted, proposal, x), None

    return jnp.mean(lax.scan(step, jnp.zeros(200), NOISE.reshape(30, 2, 200))[0])


def payoff(price):
    final = price * jnp.exp(0.2 * NOISE)
    return jnp.mean(jnp.where(final > 1, final, 0))  # culprit


def discs(radius):
    def paint(image, centre):
        return jnp.where((X - centre) ** 2 + Y**2 < radius**2, 1.0, image), None  # culprit

    return jnp.mean(lax.scan(paint, jnp.zeros_like(X), jnp.array([-0.5, 0.5]))[0])


def level_set(level):
    return jnp.mean(jnp.heaviside(level - X**2 - Y**2, 0.5))  # culprit


def histogram(scale):
    return jnp.histogram(scale * NOISE.ravel(), jnp.linspace(-3, 3, 7))[0][2:4].sum() / NOISE.size  # culprit


@pytest.mark.parametrize(
    "loss, x, advice, slope",
    [
        (first_accepted, 0.5, "without rejection", 0.486),
        (rejection_loop, 0.5, "without rejection", 0.486),
        (metropolis, 1.0, "without rejection", 1.0),
        (payoff, 1.0, "Smooth the step", 2.59),
        (discs, 0.4, "finer grid", 4 * math.pi * 0.4 * (31 / 64) ** 2),
        (level_set, 0.3, "finer grid", math.pi * (31 / 64) ** 2),
        (histogram, 1.0, "nearest bins", -0.484),
    ],
)
def test_many_decisions_that_flip_add_up_to_another_slope(loss, x, advice, slope):
    (finding,) = findings(loss, x)
    assert (finding.kind, finding.severity) == ("misleading", "warning") and blames(finding)
    assert advice in finding.fix and finding.details["numeric"] == pytest.approx(slope, rel=0.5)


def huber(w):
    error = jnp.abs(w * NOISE - 1)
    return jnp.mean(jnp.where(error < 1, error**2 / 2, error - 0.5))


def interpolation(w):
    position = jnp.abs(3 * w * NOISE)
    below = position.astype(int)
    table, share = jnp.arange(30.0) ** 2, position - below
    return jnp.mean(table[below] * (1 - share) + table[below + 1] * share)


def routing(w):
    return 1e-3 * w + jnp.mean(jnp.where(w * NOISE[:, 0] > 0.5, NOISE[:, 1], NOISE[:, 2]))


@pytest.mark.parametrize("loss", [huber, interpolation, routing])
def test_decisions_without_jumps_or_with_random_ones_are_silent(loss):
    assert findings(loss, 1.0) == []


def policy_gradient(chance):
    action = jax.random.bernoulli(jax.random.key(0), chance, (100,))
    return -jnp.mean(jnp.where(action, jnp.log(chance), jnp.log1p(-chance)) * (3.0 * action))


def network(w):
    hidden = jax.nn.elu(jax.nn.leaky_relu(jax.nn.relu(w * NOISE) - 1)).reshape(500, 2, 12).max(1)
    gates, experts = lax.top_k(jax.nn.softmax(hidden), 2)
    return jnp.mean(gates * jnp.take_along_axis(hidden, experts, 1)) + jnp.interp(w * NOISE, X[0], X[0] ** 2).mean()


def pseudo_labels(w):
    return jnp.mean((lax.stop_gradient(w * NOISE) > 1) * w)


@pytest.mark.parametrize("loss", [policy_gradient, network, pseudo_labels])
def test_nothing_is_run_for_decisions_that_are_meant_to_have_no_slope(loss, monkeypatch):
    monkeypatch.setattr(TwoPoints, "__init__", None)
    assert findings(loss, 0.3) == []
