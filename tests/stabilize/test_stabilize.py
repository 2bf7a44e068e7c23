import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammainc
from support import BAD, GOOD, assert_same, blames, further, root_loss

import gradguard as gg


def two_traps(x):
    entropy = jnp.where(x > 0, x * jnp.log(x), 0.0)  # culprit
    return jnp.sum(entropy) + jnp.linalg.norm(x - BAD) + jnp.sum(x**3)  # culprit


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.grad, gg.checked_grad, further(jax.jacrev)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.vmap(f)(jnp.stack([GOOD, x]))[1]])
def test_the_repaired_gradient_is_right(derivative, wrap):
    np.testing.assert_allclose(wrap(derivative(gg.stabilize(two_traps)))(jnp.asarray(BAD)), [4, 0], atol=1e-6)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    def loss(x):
        return jnp.linalg.norm(x[1:]) + jnp.where(x[0] > 0, x[0] ** 3, jnp.sqrt(-x[0]))

    np.testing.assert_allclose(jax.jacfwd(gg.stabilize(loss))(BAD), [3, 0])
    assert jax.jit(jax.hessian(gg.stabilize(loss)))(BAD)[0, 0] == 6
    assert_same(jax.hessian(gg.stabilize(root_loss))(GOOD), jax.hessian(root_loss)(GOOD))
    np.testing.assert_allclose(jax.jacrev(jax.grad(gg.stabilize(root_loss)))(GOOD), jax.hessian(root_loss)(GOOD))


@pytest.mark.slow
@pytest.mark.parametrize(("masked", "curvature"), [(jnp.sqrt, -1 / 32), (lambda x: x * jnp.log(x), 1 / 4)])
def test_the_hessian_of_a_where_trap(masked, curvature):
    loss = gg.stabilize(lambda x: jnp.sum(jnp.where(x > 0, masked(x), 0) + x**3))
    found = jax.jit(jax.hessian(loss))(jnp.array([-1.0, 0.0, 4.0]))
    np.testing.assert_allclose(found, np.diag([-6, 0, 24 + curvature]), rtol=1e-6)


@pytest.mark.slow
def test_reverse_over_reverse_through_a_where_trap():
    def loss(x):
        return jnp.where(x > 0, x * jnp.log(x), x**3)

    assert np.isnan(jax.grad(loss)(-1.0))
    assert jax.jit(jax.grad(jax.grad(gg.stabilize(loss))))(-1.0) == -6


@pytest.mark.slow
@pytest.mark.parametrize(("is_accelerator", "gradients"), [(False, 2), further(True, 26)])
def test_scratch_of_a_healthy_step(is_accelerator, gradients, monkeypatch):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    monkeypatch.setenv("_GRADGUARD_AS_ACCELERATOR", str(int(is_accelerator)))
    weights, x = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 4, jax.ShapeDtypeStruct((8, 512), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        memory = jax.jit(jax.grad(gg.stabilize(loss))).lower(weights, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < gradients * memory.output_size_in_bytes


@pytest.mark.matrix
def test_repeated_eigenvalues_get_the_true_gradient():
    weights = jnp.arange(9.0).reshape(3, 3)

    def loss(a):
        values, vectors = jnp.linalg.eigh(a)
        return jnp.sum(weights * ((vectors * values**2) @ vectors.T))

    a = jnp.diag(jnp.array([1.0, 1.0, 2.0]))
    truth = jax.grad(lambda a: jnp.sum(weights * jnp.linalg.matrix_power((a + a.T) / 2, 2)))(a)
    np.testing.assert_allclose(jax.grad(gg.stabilize(loss))(a), truth, atol=0.02)


@pytest.mark.slow
def test_a_masked_lane_with_a_singular_matrix():
    def loss(a):
        solved = jnp.linalg.solve(a[:, None, None] * jnp.eye(2), jnp.ones((2, 2, 1)))
        return jnp.where(a > 0, solved.sum((1, 2)), 0).sum()

    assert not np.isfinite(jax.grad(loss)(BAD)).all()
    np.testing.assert_allclose(jax.grad(gg.stabilize(loss))(BAD), [-2, 0])


@pytest.mark.slow
def test_a_really_infinite_gradient_stays_a_fault():
    with pytest.raises(gg.GradientError) as error:
        gg.checked_grad(gg.stabilize(root_loss))(BAD)
    assert blames(error.value.report.findings[0])
    assert not gg.stabilize(root_loss).repairs(BAD).ok


@pytest.mark.slow
def test_it_lists_its_repairs():
    report = gg.stabilize(two_traps).repairs(BAD)
    assert report.ok and len({finding.frames[0].line for finding in report.findings if blames(finding)}) == 2
    assert not gg.stabilize(two_traps).repairs(GOOD).findings


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jnp.sum(jnp.arccos(x) ** 2),  # strong zeros give a wrong 0
        further(lambda x: jnp.sum(gammainc(1.0, x))),  # they give NaN, and there is a limit
        lambda x: jnp.sum(jnp.sign(x) * jnp.sqrt(jnp.sqrt(x**2))),  # they give 0, and the slope is infinite
    ],
)
def test_the_list_of_repairs_agrees_with_the_gradient(loss):
    report = gg.stabilize(loss).repairs(BAD)
    assert report.findings and report.ok == np.isfinite(jax.grad(gg.stabilize(loss))(BAD)).all()
