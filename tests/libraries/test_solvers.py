"""Implicit derivatives of solves that were cut short, and events that have no slope."""

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from jax import lax

import gradguard as gg


def again(flow, k):
    return 0.95 * (1 + flow) / (1 + k * 0.05 * jnp.sqrt(1 + flow))


def recycle(k, steps):
    solver = optx.FixedPointIteration(1e-6, 1e-6)
    return optx.fixed_point(again, solver, jnp.array(0.0), args=k, max_steps=steps, throw=False).value


def unconverged(loss, *args):
    finding = gg.explain(loss, verify=True)(*args).findings[0]
    assert (finding.kind, finding.details["pattern"]) == ("wrong", "unconverged"), finding
    return finding


@pytest.mark.matrix
def test_a_fixed_point_that_is_cut_short_is_reported_with_its_residual():
    k = jnp.array(0.2)
    finding, flow = unconverged(lambda k: recycle(k, 10), k), recycle(k, 10)
    assert finding.operation == "optx.fixed_point" and "has not converged" in finding.cause
    np.testing.assert_allclose(finding.details["residual"], abs(again(flow, k) - flow), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_converged_fixed_point_passes():
    assert gg.verify_grad(lambda k: recycle(k, 1000))(jnp.array(0.2)).ok


@pytest.mark.slow
@pytest.mark.matrix
def test_the_residual_of_a_vmapped_root_is_the_worst_in_its_batch():
    def roots(targets):
        solve = lambda c: optx.root_find(
            lambda y, c: y**3 - c, optx.Newton(1e-6, 1e-6), jnp.array(1.0), c, max_steps=3, throw=False
        )
        return jax.vmap(lambda c: solve(c).value)(targets)

    targets = jnp.array([1.1, 30.0])
    finding = unconverged(lambda targets: jnp.sum(roots(targets)), targets)
    np.testing.assert_allclose(finding.details["residual"], abs(roots(targets)[1] ** 3 - 30), rtol=1e-4)


def by_jax(matrix, side):
    return jax.scipy.sparse.linalg.cg(matrix, side, maxiter=2)[0]


def by_lineax(matrix, side):
    operator = lx.MatrixLinearOperator(matrix, lx.positive_semidefinite_tag)
    return lx.linear_solve(operator, side, lx.CG(1e-6, 1e-6, max_steps=2), throw=False).value


@pytest.mark.slow
@pytest.mark.matrix
def test_conjugate_gradients_that_are_cut_short():
    diagonal, side = jnp.array([1.0, 3.0, 10.0, 30.0, 100.0]), jnp.ones(5)
    finding = unconverged(lambda d: jnp.sum(by_jax(jnp.diag(d), side) ** 2), diagonal)
    left = jnp.abs(diagonal * by_jax(jnp.diag(diagonal), side) - side).max()
    np.testing.assert_allclose(finding.details["residual"], left, rtol=1e-3)


def cube_root(c, steps, tangent_solve):
    newton = lambda f, y: lax.fori_loop(0, steps, lambda _, y: y - f(y) / jax.grad(f)(y), y)
    return lax.custom_root(lambda y: y**3 - c, jnp.array(1.0), newton, tangent_solve)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_converged_root_with_a_wrong_tangent_solve_is_not_called_unconverged():
    finding = gg.explain(lambda c: cube_root(c, 30, lambda g, y: 2 * y / g(1.0)), verify=True)(30.0).findings[0]
    assert finding.kind == "wrong" and finding.details["pattern"] is None
    assert unconverged(lambda c: cube_root(c, 3, lambda g, y: y / g(1.0)), 30.0).details["residual"] > 1


def landing_time(drag, event, t1=20.0):
    fall = diffrax.ODETerm(lambda t, y, drag: jnp.stack([-y[1], 9.81 - drag * y[1] ** 2]))
    start = jnp.array([60.0, 0.0])
    return diffrax.diffeqsolve(fall, diffrax.Euler(), 0.0, t1, 0.1, start, drag, event=event, max_steps=256).ts[-1]


def height(t, y, args, **kwargs):
    return y[0]


@pytest.mark.matrix
def test_an_event_without_a_root_finder_is_the_cause_of_its_zero_gradient():
    finding = gg.explain(lambda drag: landing_time(drag, diffrax.Event(height)))(0.02).findings[0]
    assert (finding.kind, finding.details["reason"]) == ("zero", "event")
    assert finding.operation == "diffrax.diffeqsolve" and "root finder" in finding.fix


@pytest.mark.slow
@pytest.mark.matrix
def test_the_advice_for_an_event_cures_it_and_one_that_never_happens_is_not_blamed():
    located = diffrax.Event(height, optx.Newton(1e-5, 1e-5))
    assert jax.grad(landing_time)(0.02, located) > 1
    too_short = gg.explain(lambda drag: landing_time(drag, diffrax.Event(height), t1=1.0))(0.02).findings[0]
    assert too_short.details["reason"] != "event"
