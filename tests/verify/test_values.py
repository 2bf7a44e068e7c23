"""A custom rule must return its function's value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import blames

import gradguard as gg


@jax.custom_vjp
def softplus(x, offset):
    return jnp.log1p(jnp.exp(x))


softplus.defvjp(lambda x, offset: (jnp.logaddexp(x, 0) + offset, x), lambda x, g: (g * jax.nn.sigmoid(x), None))


def test_another_value_is_wrong_though_the_slope_is_right_and_another_formula_is_not():
    verify = jax.jit(gg.verify_grad(lambda x, offset: 100 + softplus(x, offset)))
    assert all(verify(x, np.float32(0)).ok for x in np.float32([-30, 0, 0.7, 30]))
    for offset in np.float32([1e-3, np.nan]):
        result = verify(np.float32(0.7), offset)
        assert result.verdict == "wrong" and "another value" in result.reason


@pytest.mark.slow
def test_the_rule_with_another_value_is_named():
    @jax.custom_jvp
    def arcsin(x):
        return jnp.arcsin(x)

    arcsin.defjvp(lambda xs, ts: (jnp.arccos(xs[0]), ts[0] / jnp.sqrt(1 - xs[0] ** 2)))

    def loss(x):
        pitch = arcsin(x)  # culprit
        return (pitch - 0.1) ** 2

    (finding,) = gg.explain(loss, verify=True)(0.5).findings
    assert blames(finding) and finding.details["pattern"] == "value"
    assert "returns the value 1.047 where arcsin itself gives 0.5236" in finding.cause


@pytest.mark.slow
def test_a_wrong_value_does_not_hide_behind_large_parameters():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x) + 1, x), lambda x, g: (g * jnp.cos(x),))
    (finding,) = gg.explain(lambda x: sine(x[0]) + (x[1] - 1e5), verify=True)(jnp.array([0, 1e5])).findings
    assert finding.details["pattern"] == "value"
