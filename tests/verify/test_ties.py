"""Wrong slopes that no custom rule is to blame for."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import blames
from wrong_slopes import findings

import gradguard as gg
from gradguard._diagnose.two_points.held import causes_of_change
from gradguard._report.evidence.wrong import Slopes, WrongGradient
from gradguard._report.messages import describe


def blamed(loss, x, pattern, analytic, numeric):
    (finding,) = findings(loss, x)
    assert (finding.kind, finding.severity) == ("wrong", "error") and blames(finding), finding
    assert finding.details["pattern"] == pattern and "custom" not in finding.cause
    assert (finding.details["analytic"], finding.details["numeric"]) == pytest.approx((analytic, numeric), abs=1e-4)
    return finding


@pytest.mark.slow
def test_the_outer_where_is_blamed_and_a_guard_with_the_right_slope_is_not():
    def loss(x):
        right = jnp.where(x != 0, jnp.tan(x), x)
        safe = jnp.where(x != 0, x, 1.0)
        return right + jnp.where(x != 0, (1 - jnp.cos(safe)) / safe, 0.0)  # culprit

    blamed(loss, 0.0, "guard", 1.0, 1.5)


@pytest.mark.slow
def test_kinks_that_should_cancel_name_each_other():
    def softplus(x):
        linear = jnp.maximum(x, 0)
        return linear + jnp.log1p(jnp.exp(-jnp.abs(x)))  # culprit

    finding = blamed(softplus, 0.0, "kink", 0.0, 0.5)
    assert f"jnp.maximum at test_ties.py:{finding.frames[0].line - 1}" in finding.cause


@pytest.mark.slow
def test_a_narrow_guard_in_a_loop_is_blamed_only_if_its_branch_has_the_wrong_slope():
    def turned(rate, slope_of_branch):
        def step(_, total):
            is_small = jnp.abs(rate) < 1e-5
            return total + lax.cond(is_small, lambda: slope_of_branch * rate, lambda: jnp.sin(rate))  # culprit

        return lax.fori_loop(0, 3, step, 0.0)

    assert "narrow" in blamed(lambda rate: turned(rate, 0.0), 0.0, "guard", 0.0, 3.0).cause
    assert findings(lambda rate: turned(rate, 1.0), 0.0) == []


@pytest.mark.slow
def test_a_zero_gradient_is_not_reported_beside_the_guard_that_causes_it():
    report = gg.explain(lambda x: jnp.where(x != 0, jnp.sin(x), 0.0), verify=True)(0.0)
    assert [finding.kind for finding in report.findings] == ["wrong"]


@pytest.mark.slow
def test_an_index_past_the_end_in_a_loop():
    def loss(table):
        def step(total, i):
            return total + jnp.sum(table[i] ** 2), None  # culprit

        return lax.scan(step, table[jnp.array([0, 2])].sum(), jnp.arange(5)[:, None])[0]

    finding = blamed(loss, jnp.array([1.0, 2.0, 3.0]), "index", 7.0, 19.0)
    assert finding.iterations == [3] and "index 3 is out of bounds for an axis of size 3" in finding.cause


@pytest.mark.slow
def test_a_true_kink_stays_a_warning_and_gets_its_line():
    def loss(x):
        bounded = jnp.clip(x, -jnp.inf, 5)
        return jax.nn.relu(bounded)  # culprit

    (finding,) = findings(loss, 0.0)
    assert (finding.kind, finding.severity) == (gg.Kind.UNVERIFIED, "warning") and blames(finding)


@pytest.mark.parametrize("has_rules", [False, True])
def test_custom_rules_are_mentioned_only_if_there_are_any(has_rules):
    finding = describe(WrongGradient(["x"], None, ("x", Slopes(0.0, 1.0, 1.0, ())), has_rules))
    assert finding.cause.startswith("Not located") and ("custom" in finding.cause) == has_rules


def test_a_bisection_finds_two_causes_among_many_in_few_runs():
    runs = []

    def measure(released):
        runs.append(released)
        return (released > 100) + 2.0 * (released > 3000)

    assert causes_of_change(measure, 4096) == [3000, 100]
    assert len(runs) <= 2 * 12 + 2
