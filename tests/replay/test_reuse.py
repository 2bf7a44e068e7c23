"""A changed replay takes from the original's tape the values that it would compute itself, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradguard._jaxpr.graph import Graph
from gradguard._jaxpr.sites import CONTROL
from gradguard._replay import host, tape
from gradguard._replay.reuse import reusable_values
from gradguard._replay.tape import Plan, Tape

pytestmark = [pytest.mark.proofs, pytest.mark.usefixtures("on_cpu")]

X = np.float32([0.5, 2.0, 3.0])


def model(first=lambda x: x, scale=1.5, last=jnp.sqrt):
    def fun(x):
        x = first(x)
        for _ in range(20):
            x = x * scale + 1
        return last(x)

    return fun


def plan_of(fun):
    graph = Graph(jax.make_jaxpr(fun)(X).jaxpr, CONTROL)
    return Plan(graph, graph.outputs, fused=False)


@pytest.fixture
def original(monkeypatch):
    monkeypatch.setattr(tape, "SEGMENT_BYTES", 4 * X.nbytes)  # so that every fifth value is kept
    return Tape(plan_of(model()), [X])


def run_after(original, fun, x, monkeypatch):
    """The result, and the number of operations that were run for it."""
    plan, computed, compute = plan_of(fun), [], host.compute
    monkeypatch.setattr(host, "compute", lambda eqn, operands: computed.append(eqn) or compute(eqn, operands))
    (result,) = plan.results([x], reusable_values(original, plan.graph, [x]))
    return result, len(computed)


def test_what_comes_before_a_change_is_not_computed_again(original, monkeypatch):
    changed = model(last=jnp.log)
    result, count = run_after(original, changed, X, monkeypatch)
    np.testing.assert_array_equal(result, changed(X))
    assert 1 <= count <= 6


@pytest.mark.parametrize(
    ("changed", "x"),
    [(model(first=jnp.negative, last=abs), X), (model(scale=1.25), X), (model(), X + 1)],
    ids=["operation", "constant", "input"],
)
def test_all_that_follows_from_a_change_is_computed(original, monkeypatch, changed, x):
    result, count = run_after(original, changed, x, monkeypatch)
    np.testing.assert_array_equal(result, changed(x))
    assert count > 40
