"""The verifiers judge the gradient that the user gets."""

import diffrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expressions import Oracle, generated
from support import blames, further

import gradguard as gg
from gradguard._float64 import stepwise


def versine(x):
    return (1 - jnp.cos(x)) / x**2


@jax.custom_vjp
def flipped(x):
    return x


flipped.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.slow
def test_both_numbers_are_shown():
    x = jnp.array([0.01, 1.0])
    result = jax.jit(jax.vmap(gg.verify_grad(versine)))(x)
    leaf = result.leaves["x"]
    assert result.ok.tolist() == [False, True] and result.verdict == "inaccurate"
    np.testing.assert_allclose(leaf.analytic, jax.jit(jax.vmap(jax.grad(versine)))(x), rtol=1e-5)
    assert leaf.numeric[0] == pytest.approx(-0.01 / 12, rel=1e-3) and leaf.rounding[0] > 1 > 1e-4 > leaf.rounding[1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_an_inaccurate_jacobian_shows_one_of_its_entries(mode):
    result = gg.verify_jacobian(versine, mode=mode)(jnp.array([0.5, 0.01]))
    leaf = result.leaves["x"]
    assert result.verdict == "inaccurate" and result.element("x") == [1]
    assert leaf.analytic == result.analytic[1, 1] and leaf.numeric == pytest.approx(-0.01 / 12, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, further(True)])
def test_no_leaf_hides_behind_a_larger_one(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(stepwise, "MAX_COMPILED_INPUTS", 0)

    def loss(p):
        return jnp.sum(p["w"] ** 2) + jnp.sum(flipped(p["tiny"])) + 1e-6 * versine(p["near_zero"])

    params = {"w": np.linspace(1, 2, 20_000, dtype="f"), "tiny": jnp.full(4, 1e-5), "near_zero": jnp.float32(0.01)}
    leaves = gg.verify_grad(loss)(params).leaves
    verdicts = {name: leaves[f"p['{name}']"].verdict for name in params}
    assert verdicts == {"w": "right", "tiny": "wrong", "near_zero": "inaccurate"}


@pytest.mark.slow
def test_a_cast_of_the_weights_is_excused_only_if_the_loss_does_not_mind():
    random = np.random.default_rng(0)
    x, y = np.float32(random.normal(size=(200, 3))), np.float32(random.normal(size=200))

    def fit(w):
        return jnp.mean(((x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32) - y) ** 2)

    def memory(decay):
        return (decay.astype(jnp.bfloat16).astype(jnp.float32) ** 1000 - 0.2) ** 2

    assert gg.verify_grad(fit)(np.linalg.lstsq(x, y)[0]).verdict == "right"
    assert gg.verify_grad(memory)(jnp.float32(0.999)).verdict == "inaccurate"


@pytest.mark.matrix
def test_an_adaptive_solver_may_take_other_steps_in_64_bits():
    def predators_and_prey(rates):
        def field(t, y, _):
            return y * jnp.stack([rates[0] - rates[1] * y[1], rates[2] * y[0] - rates[3]])

        options = {"saveat": dx.SaveAt(ts=jnp.linspace(0, 10, 20)), "stepsize_controller": dx.PIDController(1e-3, 1e-6)}
        return jnp.mean((dx.diffeqsolve(dx.ODETerm(field), dx.Tsit5(), 0, 10, 0.1, jnp.ones(2), **options).ys - 2) ** 2)

    verify = jax.jit(gg.verify_grad(predators_and_prey))
    results = [verify(jnp.array([1.5, 1, 1, 3]) * (1 + i * 1e-6)) for i in range(8)]
    assert not {result.verdict for result in results} & {"inaccurate", "wrong"}
    assert max(result.leaves["rates"].rounding for result in results) > 0.01


@pytest.mark.slow
def test_a_gamma_draw_is_the_same_in_64_bits():
    assert gg.verify_grad(lambda x: x * jax.random.gamma(jax.random.key(1), 1.3))(2.0).ok


@pytest.mark.matrix
def test_verdicts_agree_with_mpmath():
    far_off, close = [], []
    for expression in generated(5, seed=3):
        variables = tuple(range(expression.arity))
        verify = jax.jit(gg.verify_grad(expression.in_jax, variables))
        for point in expression.points(24):
            oracle, result = Oracle(expression, point), verify(*point)
            if oracle.fits_float32 and np.isfinite(own := np.float64(result.analytic)).all():
                if oracle.error_of(own) > 0.1 and oracle.condition < 100:
                    far_off.append(result.ok)
                elif oracle.error_of(own) < 1e-5:
                    close.append(result.ok)
    assert len(far_off) >= 5 and not any(far_off)
    assert len(close) >= 20 and np.mean(close) >= 0.95


def test_a_loss_that_rounds_to_zero_in_64_bits_refutes_nothing():
    assert gg.verify_grad(lambda x: jnp.log(1 + jnp.exp(-x)))(45.0).verdict == "inconclusive"


@pytest.mark.slow
def test_an_entry_is_judged_on_the_scale_of_its_parameter():
    def loss(p):
        share, resistance = p[0] / (p[0] + p[1]), p[2] * p[3] / (p[2] + p[3])
        return share + resistance + jnp.sum(jnp.tanh(p[4:]))

    verify = jax.jit(gg.verify_grad(loss))
    # The last entry is saturated, and as small beside its neighbour as the spoiled ones are.
    assert verify(np.float32([1030, 30, 5, 2, 1, 12])).ok
    for point, entry in [([10300, 3e-4, 5, 2, 1, 1], 0), ([3, 2, 7e6, 0.3, 1, 1], 2)]:
        result = verify(np.float32(point))
        assert result.verdict == "inaccurate" and result.element("p") == [entry]


@pytest.mark.slow
def test_the_line_that_spoils_one_entry_is_named():
    def loss(amounts):
        return amounts[0] / jnp.sum(amounts)  # culprit

    (finding,) = gg.explain(loss, verify=True)(np.float32([1030, 3e-4])).findings
    assert finding.kind == "inaccurate" and blames(finding) and "in one entry" in finding.cause
    assert finding.details["numeric"] == pytest.approx(3e-4 / 1030**2, rel=1e-3)
