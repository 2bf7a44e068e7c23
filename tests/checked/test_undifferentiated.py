"""What JAX doesn't differentiate, such as a loss's metrics, isn't differentiated under a check either."""

import jax
import jax.numpy as jnp
import pytest
from support import assert_same, blames, report_raised_by

import gradguard as gg

ZEROS = jnp.zeros(2)
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@jax.custom_vjp
def with_nan_slope(w):
    return w.sum()


with_nan_slope.defvjp(lambda w: (w.sum(), w), lambda w, ct: (ct / w,))

METRICS = {
    "infinite slope": jnp.linalg.norm,
    "no reverse mode": lambda w: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, w.sum() + 1),
    "custom rule": with_nan_slope,
}


def fit(w):
    return jnp.sum((w - 1) ** 2)


def as_aux(check, metric):
    return jax.grad(check(lambda w: (fit(w), metric(w))), has_aux=True)


def dropped(check, metric):
    return jax.grad(lambda w: check(lambda w: (metric(w), fit(w)))(w)[1])


def passed_in(check, metric):
    return jax.grad(lambda w: check(lambda w, value: (fit(w), 2 * value))(w, metric(w)), has_aux=True)


def stored(check, metric):
    def loss(w, log):
        log["metric"] = metric(w)
        return fit(w)

    return jax.grad(lambda w: check(loss)(w, {}))


def mapped_in_a_jit(check, metric):
    both = jax.jit(jax.vmap(check(lambda w: (fit(w), metric(w)))))
    return jax.grad(lambda w: both(jnp.stack([w, w]))[0].sum())


@eager_and_jit
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("program", [as_aux, dropped, passed_in, stored, mapped_in_a_jit])
def test_a_metric_stays_out_of_the_gradient(program, metric, wrap):
    ours, theirs = (wrap(program(check, METRICS[metric]))(ZEROS) for check in (gg.checked, lambda f: f))
    assert_same(ours, theirs)


@pytest.mark.parametrize("metric", METRICS)
def test_under_stabilize(metric):
    assert_same(jax.jit(as_aux(gg.stabilize, METRICS[metric]))(ZEROS), as_aux(lambda f: f, METRICS[metric])(ZEROS))


@eager_and_jit
@pytest.mark.parametrize("metric", ["infinite slope", "no reverse mode"])
def test_a_metric_is_not_blamed_for_a_real_fault(metric, wrap):
    def loss(w):
        root = jnp.sqrt(w).sum()  # culprit
        return root, METRICS[metric](w)

    (finding,) = report_raised_by(lambda: wrap(jax.grad(gg.checked(loss), has_aux=True))(ZEROS)).findings
    assert blames(finding)


def test_an_output_that_is_multiplied_by_zero_is_differentiated():
    @gg.checked
    def terms(w):
        return fit(w), jnp.linalg.norm(w)  # culprit

    step = jax.jit(jax.grad(lambda w: jnp.stack(terms(w)) @ jnp.array([1.0, 0.0])))
    assert blames(report_raised_by(lambda: step(ZEROS)).findings[0])
