"""`checked` under forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BAD, GOOD, assert_same, blames, report_raised_by

import gradguard as gg


def roots(x):
    return 2 * jnp.sqrt(x)  # culprit


def in_a_loop(fun):
    return lambda x: lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, fun(state[1])), (0, x))[1]


MODES = {
    "jvp": lambda fun, x: jax.jvp(fun, (x,), (x + 1,)),
    "linearize": lambda fun, x: jax.linearize(fun, x)[1](x + 1),
    "jit of jacfwd": lambda fun, x: jax.jit(jax.jacfwd(fun))(x),
    "while_loop": lambda fun, x: jax.jvp(in_a_loop(jax.vmap(fun)), (x,), (x + 1,)),
}


@pytest.mark.proofs
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_an_infinite_tangent_is_located(mode):
    assert_same(mode(gg.checked(roots), jnp.asarray(GOOD)), mode(roots, jnp.asarray(GOOD)))
    report = report_raised_by(lambda: mode(gg.checked(roots), jnp.asarray(BAD)))
    assert report.patch()
    finding = report.findings[0]
    assert blames(finding) and finding.leaves == ["the tangent of output"]
    assert finding.details["proof"]["change"] == "a guard"


def test_on_an_accelerator_too(as_accelerator):
    assert blames(report_raised_by(lambda: MODES["while_loop"](gg.checked(roots), jnp.asarray(BAD))).findings[0])


def test_a_bad_tangent_that_comes_in_is_not_this_functions_fault():
    assert np.isnan(jax.jvp(gg.checked(roots), (GOOD,), (GOOD * np.nan,))[1]).all()


@pytest.mark.parametrize("compiled", [lambda fun: fun, jax.jit], ids=["eager", "jit"])
def test_the_tangent_of_aux_is_not_watched(compiled):
    with_norm = gg.checked(lambda x: (x**2, jnp.linalg.norm(x)))
    assert not compiled(jax.jacfwd(with_norm, has_aux=True))(jnp.zeros(2))[0].any()
