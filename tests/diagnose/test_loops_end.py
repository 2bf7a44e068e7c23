"""A replay that changes values is cut short when a loop runs away, and is then no evidence."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from jax import lax
from jax.experimental.ode import odeint
from support import blames

import gradguard as gg
from gradguard._jax.config import enable_x64
from gradguard._replay import bounded
from gradguard._replay.bounded import BoundedFunction

pytestmark = pytest.mark.proofs


@pytest.fixture(autouse=True)
def no_hang(settings):
    """A loop that does run away fails its test with an "unverified" finding."""
    settings(time_budget=200)


def halvings(x, goal=1.0):
    """It never ends unless `x` is `goal` times a power of two."""
    return lax.while_loop(lambda s: s[0] != goal, lambda s: (s[0] / 2, s[1] + 1), (lax.stop_gradient(x), 0.0))[1]


@jax.custom_vjp
def loops_on_the_way_back(x):
    return x


loops_on_the_way_back.defvjp(lambda x: (x, x), lambda x, g: (g + 0 * halvings(x),))

NESTS = {
    "plain": halvings,
    "jit": jax.jit(halvings),
    "checkpoint": jax.checkpoint(halvings),
    "scan": lambda x: lax.scan(lambda c, _: (c + halvings(x), None), 0.0, length=3)[0],
    "cond": lambda x: lax.cond(x > 0, halvings, lambda x: 0.0, x),
    "vmap": lambda x: jax.vmap(halvings)(jnp.stack([x, 2 * x])).sum(),
    "while": lambda x: lax.while_loop(lambda c: c < 7, lambda c: c + halvings(x), 0.0),
    "backward pass": jax.grad(loops_on_the_way_back),
}


@pytest.mark.parametrize("nest", NESTS)
def test_loops_are_bounded_at_any_depth(nest):
    rerun = BoundedFunction(NESTS[nest], [np.float32(8)])
    result, finished = rerun(np.float32(64))
    assert finished and result == NESTS[nest](np.float32(64))
    assert not rerun(np.float32(7))[1]


def test_the_bound_grows_with_the_loop_as_the_user_runs_it(monkeypatch):
    monkeypatch.setattr(bounded, "SPARE_WORK", 1)
    count_to = lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)
    rerun = BoundedFunction(count_to, [np.int32(5000)])
    assert rerun(np.int32(20_000)) == (20_000, True)
    assert not rerun(np.int32(200_000))[1]


def test_an_accelerator_gets_fewer_spare_iterations(monkeypatch):
    """There the host waits for each iteration's test, so the CPU's millions would take minutes."""
    count_to = lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)
    for platform, finishes in (("cpu", True), ("cuda", False)):
        monkeypatch.setattr(bounded, "current_platform", lambda platform=platform: platform)
        assert BoundedFunction(count_to, [np.int32(1)])(np.int32(40_000))[1] == finishes


def test_a_solver_that_gives_up_is_cut_short_and_does_not_raise():
    rerun = BoundedFunction(lambda x: eqx.error_if(x, x < 0, "no convergence"), [np.float32(1)])
    assert rerun(np.float32(2)) == (2, True)
    assert not rerun(np.float32(-1))[1]


def test_a_nudge_that_is_cut_short_gives_no_finding():
    loss = lambda x: (x - 8) ** 2 * halvings(x)  # at its minimum, which only a nudge can tell from a plateau
    assert not gg.explain(loss)(8.0).findings


@pytest.mark.slow
def test_a_fix_that_is_cut_short_is_not_proven():
    def loss(x):
        root = jnp.sqrt(x)  # culprit
        # A NaN ends this loop at once, and nothing else does.
        return root + lax.while_loop(lambda y: y == y, jnp.cos, lax.stop_gradient(root))

    (finding,) = gg.explain(loss)(-1.0).findings
    assert blames(finding) and "proof" not in finding.details


def test_a_fix_is_proven_through_a_loop_that_the_nan_had_ended():
    def loss(x):
        root = jnp.sqrt(x)  # culprit
        return root + lax.while_loop(lambda y: y < 5000, lambda y: y + 1, lax.stop_gradient(root))

    (finding,) = gg.explain(loss)(-1.0).findings
    assert blames(finding) and finding.details["proof"]["finite"]


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_differences_that_are_cut_short_are_inconclusive(transform):
    assert transform(gg.verify_grad(lambda x: x * halvings(x)))(8.0).verdict == "inconclusive"


@pytest.mark.slow
def test_a_derivative_that_ends_only_in_32_bits_is_not_called_wrong():
    @jax.custom_vjp
    def same(x):
        return x

    absorbed = lambda g: lax.while_loop(lambda y: y + 1e-9 != y, lambda y: y * 1, g)
    same.defvjp(lambda x: (x, None), lambda _, g: (absorbed(g),))
    result = gg.verify_grad(same)(1.0)
    assert result.verdict == "inconclusive" and "loop" in result.reason


@pytest.mark.slow
def test_a_search_passes_over_points_at_which_a_loop_never_ends():
    def fun(x):
        doublings = lax.while_loop(lambda y: y < 1, lambda y: 2 * y, lax.stop_gradient(x))  # endless at 0
        return doublings / (x - 2)

    assert gg.sweep(fun, ranges={"x": (0, 3)}).found == {"x": 2.0}


@pytest.mark.slow
def test_training_that_is_cut_short_is_skipped():
    report = gg.audit(jnp.float32(8), lambda w, batch: w * halvings(w), jnp.ones(2), skip=["correct_gradients"])
    (outcome,) = [check for check in report.checks if check.name == "overfit_one_batch"]
    assert outcome.status == "skipped" and "cut short" in outcome.note
    assert [finding.kind for finding in report.findings] == ["unverified"] and not report.ok, report


def predation(t, y, rates):
    return jnp.stack([y[0] * (rates[0] - y[1]), y[1] * (y[0] - rates[1])])


def by_odeint(rates):
    field = lambda y, t, rates: predation(t, y, rates)
    return odeint(field, jnp.array([1.5, 0.7]), jnp.linspace(0.0, 3.0, 7), rates, rtol=1e-9, atol=1e-9)


def by_diffrax(adjoint):
    def solve(rates):
        controller = diffrax.PIDController(rtol=1e-9, atol=1e-9)
        problem = diffrax.ODETerm(predation), diffrax.Tsit5(), 0.0, 3.0, 0.1, jnp.array([1.5, 0.7]), rates
        return diffrax.diffeqsolve(*problem, stepsize_controller=controller, adjoint=adjoint).ys

    return solve


def by_newton(rates):
    residual = lambda y, rates: y**3 + y - rates
    return optimistix.root_find(residual, optimistix.Newton(1e-12, 1e-12), jnp.ones(2), rates).value


def matrix(rates):
    return jnp.diag(rates) + 0.3


def by_lineax(rates):
    operator = lineax.MatrixLinearOperator(matrix(rates), lineax.positive_semidefinite_tag)
    return lineax.linear_solve(operator, rates, lineax.CG(1e-12, 1e-12)).value


SOLVES = {
    "odeint": by_odeint,
    "diffrax": by_diffrax(diffrax.RecursiveCheckpointAdjoint()),
    "diffrax backsolve": by_diffrax(diffrax.BacksolveAdjoint()),
    "optimistix": by_newton,
    "lineax": by_lineax,
    "gmres": lambda rates: jax.scipy.sparse.linalg.gmres(matrix(rates), rates, tol=1e-12)[0],
    "rejection sampler": lambda rates: jax.random.gamma(jax.random.key(0), rates),
}


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("name", SOLVES)
def test_a_healthy_adaptive_solve_is_silent(name):
    with enable_x64(True):
        report = gg.explain(lambda rates: jnp.mean((SOLVES[name](rates) - 1) ** 2))(jnp.array([1.1, 0.9]))
    assert not report.findings, report
