"""A library that raises, or returns an infinity, with a NaN of the user's behind that."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import optimistix as optx
import pytest
from support import blames

import gradguard as gg
from gradguard._cli.patching import patch


def asserted(x):
    y = jnp.log(x)  # culprit
    return eqx.error_if(y, jnp.isnan(y).any(), "The log went wrong. Look at x.").sum()


MIXED = jnp.array([1.0, -1.0])


def test_the_nan_behind_an_error_is_explained_quietly(caplog):
    finding = gg.explain(asserted)(MIXED).findings[0]
    assert blames(finding) and finding.title == "eqx.error_if failed: The log went wrong"
    assert finding.details["library_error"] == "The log went wrong. Look at x." and not caplog.records


def test_an_error_with_no_nan_behind_it_is_a_failed_check():
    def positive(x, unused):
        x = eqx.branched_error_if(x, x.min() < 0, jnp.argmin(x), ["First.", "Second. Mend it."])  # culprit
        return jnp.sum(x * jnp.nan_to_num(unused))

    (finding,) = gg.explain(positive)(MIXED, jnp.nan).findings
    assert (finding.kind, finding.fix) == ("check", "Mend it.") and blames(finding)


@pytest.mark.parametrize("form", ["checked", "checked_grad", "grad"])
def test_a_checked_call_raises_an_error_that_is_still_the_librarys(form):
    forms = {"checked": gg.checked(eqx.filter_jit(asserted)), "checked_grad": gg.checked_grad(asserted)}
    with pytest.raises(eqx.EquinoxRuntimeError) as caught:
        forms.get(form, jax.grad(gg.checked(asserted)))(MIXED)
    assert isinstance(caught.value, gg.GradientError) and blames(caught.value.report.findings[0])


@pytest.mark.parametrize("form", ["checked_grad", "in a scan", "accelerator"])
def test_inside_jit_the_librarys_error_is_raised_and_then_explained(form, request):
    if form == "accelerator":
        request.getfixturevalue("as_accelerator")
    reports = []
    gradient = jax.grad(gg.checked(asserted, on_fault=reports.append))
    step = jax.jit(lambda x: jax.lax.scan(lambda x, _: (x, gradient(x)), x, length=2)[1][0])
    if form == "checked_grad":
        step = jax.jit(gg.checked_grad(asserted, on_fault=reports.append))
    assert step(jnp.array([1.0, 2.0])).tolist() == [1, 0.5]
    with pytest.raises((RuntimeError, ValueError), match="The log went wrong"):
        step(MIXED).block_until_ready()
    gg.wait()
    assert [blames(report.findings[0]) for report in reports] == [True]


@pytest.mark.slow
@pytest.mark.proofs
def test_a_nan_gradient_that_goes_into_a_linear_solve():
    def loss(side):
        solution = lx.linear_solve(lx.MatrixLinearOperator(2 * jnp.eye(2)), side).value
        return jnp.linalg.norm(solution)  # culprit

    finding = gg.explain(loss)(jnp.zeros(2)).findings[0]
    assert blames(finding) and finding.phase == "backward" and finding.details["proof"]["change"] == "gg.safe_norm"


def outflow(t, level, k):
    return -k * jnp.log(level - t)  # culprit


def level(k, **options):
    options |= {"stepsize_controller": diffrax.PIDController(1e-3, 1e-3), "saveat": diffrax.SaveAt(ts=[1.0, 5.0])}
    return diffrax.diffeqsolve(diffrax.ODETerm(outflow), diffrax.Heun(), 0.0, 5.0, 0.1, 2.0, k, **options).ys


@pytest.mark.slow
def test_a_nan_in_front_of_which_a_solver_shrinks_its_step_to_nothing():
    finding = gg.explain(lambda k: level(k, max_steps=1000, throw=False), argnums=None)(0.0).findings[0]
    assert blames(finding) and "diffrax.diffeqsolve" in finding.cause and "library_error" not in finding.details


@pytest.mark.slow
def test_a_nan_that_the_solver_got_over_is_not_blamed():
    def stiff(k):
        term, steps = diffrax.ODETerm(lambda t, y, k: k * (1 - jnp.sqrt(y))), diffrax.PIDController(1e-6, 1e-6)
        options = {"stepsize_controller": steps, "max_steps": 40}  # the first step leaves the domain, and is rejected
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 100.0, 1.0, 4.0, k, **options).ys[-1]

    (finding,) = gg.explain(stiff, argnums=None)(10.0).findings
    assert finding.kind == "check" and "maximum number of solver steps" in finding.title


def residual(p, times):
    return jnp.sqrt(p * times) - times  # culprit


@pytest.mark.slow
def test_gradguard_run_explains_a_solve_that_only_returns_its_failure():
    reports = []
    with patch.patched(reports.append) as session:
        loss = lambda p, times: jnp.sum(residual(p, times) ** 2)
        optx.minimise(loss, optx.GradientDescent(0.1, 1e-3, 1e-3), 1.0, jnp.arange(3.0), max_steps=4, throw=False)
        session.finish()
    assert blames(reports[0].findings[0]) and "slope there is infinite" in reports[0].findings[0].cause
