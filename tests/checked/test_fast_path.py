"""`checked` around a jitted function, whose healthy calls aren't recorded."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import BAD, GOOD, assert_same, blames, report_raised_by

import gradguard as gg
from gradguard._calls import trees


def step(state, *, batch, flip=False):
    new = {"w": jnp.sqrt(state["w"] - batch), "count": state["count"] + 1}  # culprit
    return new, {"log": jnp.log(batch), "none": None, "flipped": -batch if flip else batch}


def start():
    return {"w": jnp.array([5.0, 8.0]), "count": jnp.int32(0)}


JITS = {
    "jit": lambda: jax.jit(step, static_argnames="flip"),
    "donating": lambda: jax.jit(step, static_argnames="flip", donate_argnums=0),
    "filter_jit": lambda: eqx.filter_jit(step),
}


@pytest.mark.parametrize("name", JITS)
def test_a_fault_after_healthy_calls_is_replayed_on_its_own_arguments(name):
    checked = gg.checked(JITS[name](), allow_inf="log")
    for flip in (False, True, False):
        assert_same(checked(start(), batch=BAD, flip=flip), JITS[name]()(start(), batch=BAD, flip=flip))
    state = start()
    finding = report_raised_by(lambda: checked(state, batch=3 * GOOD)).findings[0]
    assert blames(finding) and "-4.0" in finding.cause and state["w"].is_deleted() == (name == "donating")


def test_a_healthy_call_takes_no_tree_apart_twice(monkeypatch):
    checked = gg.checked(JITS["donating"]())
    checked(start(), batch=GOOD)
    monkeypatch.setattr(trees, "flatten", None)
    assert checked(start(), batch=GOOD)[0]["count"] == 1


def test_an_output_that_changes_its_dtype_is_watched():
    checked = gg.checked(jax.jit(lambda x: x * x))
    checked(jnp.int32(3))
    assert report_raised_by(lambda: checked(jnp.float32(1e30))).findings[0].kind == "nonfinite"


def test_a_failed_check_with_finite_outputs_raises_at_that_call():
    checked = gg.checked(jax.jit(lambda x: gg.check(x, x > 0, "positive") + 1, donate_argnums=0))
    checked(jnp.asarray(GOOD))
    with pytest.raises(gg.GradientError, match="positive"):
        checked(jnp.asarray(BAD))
