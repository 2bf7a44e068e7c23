"""Programs that compute the same share an executable, and no others do."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BAD

import gradguard as gg
from gradguard._jax.config import listening
from gradguard._jaxpr.compile.executables import shared_jit

pytestmark = pytest.mark.proofs


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    with listening(listen):
        yield events


def in_a_scan(x):
    def step(total, shift):
        return total + lax.cond(shift > 1, lambda: jnp.log(x - shift), lambda: jax.nn.relu(x)).sum(), None

    return lax.scan(step, 0.0, jnp.arange(3.0))[0]


@pytest.mark.parametrize(
    "loss",
    [in_a_scan, lambda x: jnp.linalg.norm(x[1:]), lambda x: jnp.floor(gg.safe_sqrt(gg.check(x, x > 0, "ok"))).sum()],
    ids=["scan", "slope", "zero and check"],
)
def test_the_same_fault_again_compiles_nothing(loss, compilations):
    first = gg.explain(loss)(BAD)
    assert compilations
    compilations.clear()
    again = gg.explain(loss)(0.5 * BAD)
    assert not compilations and not again.ok
    assert [finding.identity for finding in again.findings] == [finding.identity for finding in first.findings]


def test_programs_that_differ_in_any_detail_keep_their_own_results():
    def variants():
        for constant in (0.0, -0.0, 2.0):
            yield lambda x, c=constant: x / c
            yield lambda x, c=constant: lax.fori_loop(0, 2, lambda _, y: y / c, x + 1)
            yield jax.jit(lambda x, c=constant: x / np.full(2, c, np.float32))
        for exponent in (2, 3):
            yield lambda x, n=exponent: (x + 1) ** n
        yield lambda x: (x, x + 1)[0] - (x + 1)
        yield lambda x: (x + 1) - x

    for fun in variants():
        np.testing.assert_array_equal(shared_jit(fun)(BAD), fun(jnp.asarray(BAD)))


def test_a_closed_over_array_is_not_kept_alive():
    table = jnp.ones(100_000)
    alive = weakref.ref(table)
    assert shared_jit(lambda x, table=table: x * table.sum())(2.0) == 200_000
    del table
    gc.collect()
    assert alive() is None
